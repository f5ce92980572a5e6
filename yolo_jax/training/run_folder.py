"""A run's folder: whose it is, and the files in it."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from etils import epath

from yolo_jax.config import LOSS_PARTS, Config, is_plugin
from yolo_jax.errors import UserError
from yolo_jax.recipes import flatten, json_or_text, nest, read_recipe, to_yaml, validate
from yolo_jax.storage import Claim, digest, names_in, read_content
from yolo_jax.training.checkpoints import CHECKPOINTS
from yolo_jax.training.plugin_files import Source
from yolo_jax.weights.saved import BEST_MODEL

# Data and weights are known by their contents, so a run still resumes after they have moved.
PLACES = ("data", "data_dir", "weights", "cfg", "names", "out")
MAY_CHANGE = (*PLACES, "save_every", "save_seconds", "profile", "rematerialise", "patience")
CONFIG, INPUTS, METRICS = "config.yaml", "inputs.json", "metrics.jsonl"
CURVES, BATCH, ASSIGNMENT = "curves.png", "batch.jpg", "assignment.png"
EVENTS = "tensorboard/events.out.tfevents.{epoch:06d}"
PREDICTIONS = "predictions.jpg"  # a run writes it last of all

Inputs = Mapping[str, str | None]  # what the config can't identify: the data's and weights' contents, the user's code


def holds_results(folder: epath.Path, config: Config, inputs: Inputs) -> bool:
    """Of this run. Any other's are refused, unless it stopped before it had anything to lose."""
    names = names_in(folder)
    results = sorted(names & {BEST_MODEL, METRICS}) + [CHECKPOINTS] * bool(names_in(folder / CHECKPOINTS))
    if not names >= {INPUTS, CONFIG}:
        for name in [*results, *sorted(names & {CONFIG, CURVES, BATCH, PREDICTIONS})]:
            raise UserError(
                f"{folder / name} exists, and is not part of a run that can be resumed. Choose a new --out."
            )
    if results:
        _check_same_run(folder, config, inputs)
    return bool(results)


def describe_run(claim: Claim, config: Config, inputs: Inputs, sources: Mapping[str, Source]) -> None:
    """Each of the user's parts has a folder, as two files may have one name."""
    claim.write(INPUTS, json.dumps(inputs, indent=2).encode())
    claim.write(CONFIG, to_yaml(dataclasses.replace(_without_folders(config), out=None)).encode())
    for role, source in sources.items():
        for name, text in source.items():
            claim.write(f"plugins/{role}/{name}", text.encode())


def read_log(folder: epath.Path) -> list[dict[str, Any]]:
    with contextlib.suppress(FileNotFoundError):
        return list(map(json.loads, read_content(folder / METRICS).splitlines()))
    return []


def deciding_settings(config: Config) -> dict[str, Any]:
    """Those that the result depends on, under dotted keys."""
    settings = flatten(dataclasses.asdict(_without_folders(config)))
    return {name: value for name, value in settings.items() if name not in MAY_CHANGE}


def fingerprint(config: Config, inputs: Inputs) -> str:
    """The same command gives the same one, wherever its files are, and a different command another."""
    return digest([json.dumps([deciding_settings(config), inputs], default=repr)])


def _check_same_run(folder: epath.Path, config: Config, inputs: Inputs) -> None:
    stored = validate(Config, nest(read_recipe(folder / CONFIG)), str(folder / CONFIG))
    before = json.loads(read_content(folder / INPUTS)) | deciding_settings(stored)
    now = {**inputs, **deciding_settings(config)}
    changed = [name for name in before | now if before.get(name) != now.get(name)]
    if listed := "; ".join(f"{name} was {before.get(name)}, and is now {now.get(name)}" for name in changed):
        raise UserError(
            f"{folder} holds a different run: {listed}. Repeat its settings to resume, or choose a new --out."
        )


def _without_folders(config: Config) -> Config:
    """Plug-ins, too, are known by their contents. The settings' values are written one way, however they were given."""
    loss = config.loss
    names = {role: epath.Path(name).name for role in LOSS_PARTS if is_plugin(name := getattr(loss, role))}
    settings = {key: json_or_text(value) for key, value in sorted(loss.settings.items())}
    return dataclasses.replace(config, loss=dataclasses.replace(loss, settings=settings, **names))
