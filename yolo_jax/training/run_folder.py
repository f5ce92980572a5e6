"""A run's folder: whose it is, and the files in it."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from etils import epath

from yolo_jax.config import LOSS_PARTS, Config, is_plugin
from yolo_jax.errors import UserError
from yolo_jax.recipes import differences, json_or_text, nest, read_recipe, to_yaml, validate
from yolo_jax.training.identity import digest
from yolo_jax.training.plugin_files import Source
from yolo_jax.weights.loading import BEST_MODEL
from yolo_jax.weights.saved import replace_file

# Data and weights are known by their contents, so a run still resumes after they have moved.
PLACES = ("data", "data_dir", "weights", "cfg", "names", "out")
METRICS, PREDICTIONS = "metrics.jsonl", "predictions.jpg"  # a run writes the second last of all


class RunFolder:
    """`inputs` identifies what the config can't: the contents of the data and weights, and the user's functions."""

    def __init__(self, path: epath.PathLike, config: Config, inputs: dict[str, str | None]) -> None:
        self.path = epath.Path(path).expanduser()
        config = _without_folders(config)
        self.best_model, self.checkpoints = self.path / BEST_MODEL, self.path / "checkpoints"
        self.curves, self.batch_picture = self.path / "curves.png", self.path / "batch.jpg"
        self.predictions_picture, self._metrics = self.path / PREDICTIONS, self.path / METRICS
        self.assignment_picture = self.path / "assignment.png"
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

    def keep_copies(self, sources: Mapping[str, Source]) -> None:
        """Each part has a folder, as two files may have one name."""
        for role, source in sources.items():
            for name, text in source.items():
                (self.path / "plugins" / role / name).parent.mkdir(parents=True, exist_ok=True)
                replace_file(self.path / "plugins" / role / name, text.encode())

    def rewind_log(self, step: int) -> None:
        """Keep the lines up to a checkpoint's step. Later ones will be written again."""
        lines = read_log(self.path)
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
        before = validate(Config, nest(read_recipe(self._config)), str(self._config))
        changed |= {name: pair for name, pair in differences(before, config).items() if name not in PLACES}
        if changed:
            listed = "; ".join(f"{name} was {old}, and is now {new}" for name, (old, new) in changed.items())
            raise UserError(
                f"{self.path} holds a different run: {listed}. Repeat its settings to resume, or choose a new --out."
            )


def read_log(folder: epath.Path) -> list[dict[str, Any]]:
    path = folder / METRICS
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def fingerprint(config: Config, inputs: Mapping[str, str | None]) -> str:
    """The same command gives the same one, wherever its files are, and a different command another."""
    nowhere: dict[str, Any] = dict.fromkeys(PLACES)
    return digest([to_yaml(dataclasses.replace(_without_folders(config), **nowhere)) + json.dumps(inputs)])


def _without_folders(config: Config) -> Config:
    """Plug-ins, too, are known by their contents. The settings' values are written one way, however they were given."""
    loss = config.loss
    names = {role: epath.Path(name).name for role in LOSS_PARTS if is_plugin(name := getattr(loss, role))}
    settings = {key: json_or_text(value) for key, value in sorted(loss.settings.items())}
    return dataclasses.replace(config, loss=dataclasses.replace(loss, settings=settings, **names))
