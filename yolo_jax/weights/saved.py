"""The project's own model file: NumPy's .npz, with one array a variable and a JSON description."""

import dataclasses
import io
import json
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from flax import traverse_util

from yolo_jax.config import Model
from yolo_jax.errors import UserError
from yolo_jax.models import ModelSpec, is_head
from yolo_jax.recipes import validate
from yolo_jax.storage import replace_file, to_path

FORMAT_VERSION = 1
DESCRIPTION = "yolo_jax"
BEST_MODEL = "best.npz"  # in a run's folder


class Weights(NamedTuple):
    spec: ModelSpec
    variables: dict[str, Any]  # `params` and `batch_stats`, not folded

    @property
    def has_head(self) -> bool:
        """A partial Darknet file may end before it."""
        return any(map(is_head, traverse_util.flatten_dict(self.variables, sep="/")))


def save_model(path: epath.PathLike, weights: Weights) -> None:
    replace_file(to_path(path), encode_model(weights))


def encode_model(weights: Weights) -> bytes:
    arrays: dict[str, Any] = traverse_util.flatten_dict(weights.variables, sep="/")
    arrays[DESCRIPTION] = json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(weights.spec)})
    content = io.BytesIO()
    np.savez(content, **arrays)
    return content.getvalue()


def read_saved_model(content: bytes, path: epath.Path) -> Weights:
    arrays = dict(np.load(io.BytesIO(content), allow_pickle=False))
    description = json.loads(arrays.pop(DESCRIPTION).item())
    check_format_version(description.pop("format_version"), FORMAT_VERSION, path)
    description["architecture"] = validate(Model, description["architecture"], str(path))
    description["classes"] = tuple(description["classes"])
    return Weights(ModelSpec(**description), traverse_util.unflatten_dict(arrays, sep="/"))


def check_format_version(found: int, known: int, path: epath.Path) -> None:
    if found > known:
        raise UserError(f"{path} has format version {found}, and this release reads up to {known}. Upgrade yolo-jax.")
