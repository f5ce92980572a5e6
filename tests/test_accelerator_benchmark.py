"""The accelerator benchmark's budget and data. `benchmarks/accelerator.py --rehearse` runs its real cases."""

import importlib
import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest

from examples import ROOT
from yolo_jax.data.sources import open_dataset


@pytest.fixture
def budget(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "benchmarks/workers"))
    return importlib.import_module("budget")


def python(code):
    return [sys.executable, "-c", f"import time; from figures import *; {code}"]


def test_a_failure_or_a_hang_costs_only_its_own_case(budget, tmp_path):
    results, case = budget.Results(tmp_path, "A machine."), budget.Case
    for cases in [
        [case("fails", "yolo_jax", python("report(STEP, 900, 600, 300); 1 / 0"), math.inf)],
        [case("hangs", "peer", python("time.sleep(600)"), 0)],
        [
            case("works", "peer", python("report(STEP, 200)"), math.inf),
            case("warm-up", "peer", python("report(STEP, 1); time.sleep(600)"), math.inf, is_warm_up=True),
        ],
    ]:
        budget.run_side_by_side(cases, results, math.inf)
    budget.run_side_by_side([case("late", "peer", python("report(STEP, 1)"), math.inf)], results, deadline=0)

    saved = [json.loads(line) for line in Path("results.jsonl").read_text().splitlines()]
    assert [(each["case"], each["values"], each["passed"]) for each in saved] == [
        ("fails", [900, 600, 300], True),
        ("fails", [], False),
        ("hangs", [], False),
        ("works", [200], True),
        ("late", [], True),
    ]
    table = Path("table.md").read_text()
    assert "ZeroDivisionError" in table and "| peer | 200 | **3.00×** |" in table and "--cases late" in table
    assert "Traceback" in Path("log.txt").read_text()


def test_copies_of_photos_differ_only_in_their_bytes(budget, shared):
    photos = open_dataset(str(shared / "data/coco128")).split("train").only(range(3))
    copies = importlib.import_module("accelerator").distinct_copies(photos, 7)
    assert len({split.read_image(index) for split in (photos, copies) for index in range(len(split))}) == 10
    for index in range(7):
        np.testing.assert_array_equal(copies[index].image, photos[index % 3].image)
        assert copies.annotations[index] is photos.annotations[index % 3]
