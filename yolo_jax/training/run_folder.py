"""A run's folder: whose it is, and the files in it."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
from etils import epath

from yolo_jax.config import Config
from yolo_jax.data.example import Split
from yolo_jax.errors import UserError
from yolo_jax.recipes import differences, load_config, to_yaml
from yolo_jax.weights.loading import BEST_MODEL
from yolo_jax.weights.saved import replace_file

# Data and weights are known by their contents, so a run still resumes after they have moved.
PLACES = ("data", "data_dir", "weights", "out")


class RunFolder:
    """`inputs` identifies what the config can't: the contents of the data and weights, and the user's functions."""

    def __init__(self, config: Config, inputs: dict[str, str | None]) -> None:
        self.path = epath.Path(config.out or _default_name(config, inputs)).expanduser()
        self.best_model, self.checkpoints = self.path / BEST_MODEL, self.path / "checkpoints"
        self.curves, self.batch_picture = self.path / "curves.png", self.path / "batch.jpg"
        self.predictions_picture, self._metrics = self.path / "predictions.jpg", self.path / "metrics.jsonl"
        self._config, self._inputs = self.path / "config.yaml", self.path / "inputs.json"
        if self._inputs.exists() and self._config.exists():
            self._check_same_run(config, inputs)
        else:
            self._create(config, inputs)
        self.lines: list[dict[str, Any]] = []

    def rewind_log(self, step: int) -> None:
        """Keep the lines up to a checkpoint's step. Later ones will be written again."""
        if self._metrics.exists():
            lines = map(json.loads, self._metrics.read_text().splitlines())
            self.lines = [line for line in lines if line["step"] <= step]

    def log(self, line: dict[str, Any]) -> None:
        """The file is replaced whole: a bucket has no append, and a kill leaves no half line."""
        self.lines.append(line)
        replace_file(self._metrics, "".join(json.dumps(each) + "\n" for each in self.lines).encode())

    def _create(self, config: Config, inputs: dict[str, str | None]) -> None:
        for path in (
            self.best_model,
            self.checkpoints,
            self.curves,
            self.batch_picture,
            self.predictions_picture,
            self._metrics,
            self._config,
        ):
            if path.exists():
                raise UserError(f"{path} exists, and is not part of a run that can be resumed. Choose another --out.")
        self.path.mkdir(parents=True, exist_ok=True)
        replace_file(self._inputs, json.dumps(inputs, indent=2).encode())
        replace_file(self._config, to_yaml(dataclasses.replace(config, out=None)).encode())

    def _check_same_run(self, config: Config, inputs: dict[str, str | None]) -> None:
        stored = json.loads(self._inputs.read_text())
        changed = {name: (stored.get(name), now) for name, now in inputs.items() if stored.get(name) != now}
        changed |= {
            name: pair for name, pair in differences(load_config(self._config), config).items() if name not in PLACES
        }
        if changed:
            listed = "; ".join(f"{name} was {old}, and is now {new}" for name, (old, new) in changed.items())
            raise UserError(
                f"{self.path} holds a different run: {listed}. Repeat its settings to resume, or choose a new --out."
            )


def identify_split(split: Split) -> str:
    labels = (
        array for annotation in split.annotations for array in (annotation.boxes, annotation.labels, annotation.crowd)
    )
    return f"{len(split)} images ({digest([np.array(split.classes), *labels])})"


def digest(arrays: Iterable[np.ndarray]) -> str:
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(array.tobytes() + b"|")
    return hashed.hexdigest()[:8]


def _default_name(config: Config, inputs: dict[str, str | None]) -> str:
    """The same command finds its own folder again, and a different one gets a new folder."""
    settings = to_yaml(dataclasses.replace(config, **dict.fromkeys(PLACES))) + json.dumps(inputs)
    return f"runs/{epath.Path(str(config.data)).stem or 'run'}-{digest([np.array(settings)])}"
