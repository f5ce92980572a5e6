"""Each numbered folder holds files as that format version wrote them. They are never made again."""

import json
import shutil
from pathlib import Path

import pytest
from jobs import log_of
from samples import assert_close

import yolo_jax
from yolo_jax.training import checkpoints
from yolo_jax.weights import saved

VERSIONS = range(1, 1 + max(saved.FORMAT_VERSION, checkpoints.FORMAT_VERSION))


@pytest.fixture(params=VERSIONS)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(str(request.param)), tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", ["yolov5.npz", "run"])
def test_a_saved_model_gives_what_it_gave(expected, name):
    (found,) = yolo_jax.load(name, score=0, max_boxes=2).predict("data/images/val/0.jpg")
    assert found.names == expected[name]["names"]
    assert_close(
        [found.boxes.tolist(), found.scores.tolist()], [expected[name]["boxes"], expected[name]["scores"]], 1e-3
    )


def test_a_run_that_was_stopped_in_mid_epoch_ends_as_it_would_have(expected):
    lines = []
    yolo_jax.train(yolo_jax.load_config("run/config.yaml", out="run"), callback=lines.append)
    assert [line["step"] for line in lines] == [4, 6]
    assert_close([line["loss"] for line in log_of(Path("run"))], expected["losses"], 1e-3)
