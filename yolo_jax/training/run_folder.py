"""A run's folder: whose it is, and the files in it."""

import dataclasses
import json
from typing import Any

from etils import epath

from yolo_jax.config import Config
from yolo_jax.errors import UserError
from yolo_jax.recipes import differences, load_config, to_yaml
from yolo_jax.training.identity import digest
from yolo_jax.weights.loading import BEST_MODEL
from yolo_jax.weights.saved import replace_file

# Data and weights are known by their contents, so a run still resumes after they have moved.
PLACES = ("data", "data_dir", "weights", "cfg", "names", "out")


class RunFolder:
    """`inputs` identifies what the config can't: the contents of the data and weights, and the user's functions."""

    def __init__(self, config: Config, inputs: dict[str, str | None]) -> None:
        self.path = epath.Path(config.out or _default_name(config, inputs)).expanduser()
        self.best_model, self.checkpoints = self.path / BEST_MODEL, self.path / "checkpoints"
        self.curves, self.batch_picture = self.path / "curves.png", self.path / "batch.jpg"
        self.predictions_picture, self._metrics = self.path / "predictions.jpg", self.path / "metrics.jsonl"
        self._config, self._inputs = self.path / "config.yaml", self.path / "inputs.json"
        results = [path for path in (self.best_model, self._metrics) if path.exists()]
        results += self.checkpoints.iterdir() if self.checkpoints.exists() else []
        if not (self._inputs.exists() and self._config.exists()):
            self._refuse_to_overwrite(
                [*results, self._config, self.curves, self.batch_picture, self.predictions_picture]
            )
            self._create(config, inputs)
        elif results:
            self._check_same_run(config, inputs)
        else:  # it stopped before it had anything to lose
            self._create(config, inputs)
        self.lines: list[dict[str, Any]] = []

    def rewind_log(self, step: int) -> None:
        """Keep the lines up to a checkpoint's step. Later ones will be written again."""
        lines = list(map(json.loads, self._metrics.read_text().splitlines())) if self._metrics.exists() else []
        if step == 0 and (lines[-1]["epoch"] > 1 if lines else self.best_model.exists()):
            raise UserError(f"{self.path} holds a run, but no checkpoint to resume it from. Choose a new --out.")
        self.lines = [line for line in lines if line["step"] <= step]

    def log(self, line: dict[str, Any]) -> None:
        """The file is replaced whole: a bucket has no append, and a kill leaves no half line."""
        self.lines.append(line)
        replace_file(self._metrics, "".join(json.dumps(each) + "\n" for each in self.lines).encode())

    def _refuse_to_overwrite(self, paths: list[epath.Path]) -> None:
        for path in paths:
            if path.exists():
                raise UserError(f"{path} exists, and is not part of a run that can be resumed. Choose a new --out.")

    def _create(self, config: Config, inputs: dict[str, str | None]) -> None:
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


def _default_name(config: Config, inputs: dict[str, str | None]) -> str:
    """The same command finds its own folder again, and a different one gets a new folder."""
    nowhere: dict[str, Any] = dict.fromkeys(PLACES)
    settings = to_yaml(dataclasses.replace(config, **nowhere)) + json.dumps(inputs)
    return f"runs/{epath.Path(str(config.data)).stem or 'run'}-{digest([settings])}"
