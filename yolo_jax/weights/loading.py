"""Open any kind of weights, and check them against the model that they describe."""

import io
import pickle
import zipfile
import zlib
from typing import Any

import flax.linen as nn
import jax
from etils import epath
from flax import traverse_util

from yolo_jax.errors import UserError
from yolo_jax.models import initialise
from yolo_jax.weights.saved import DESCRIPTION, Weights, read_saved_model
from yolo_jax.weights.yolov5_pt import read_yolov5_pt

BEST_MODEL = "best.npz"  # in a run's folder


def read_weights(source: epath.PathLike) -> Weights:
    """`source` is a run's folder, a saved model or a YOLOv5 .pt."""
    path = epath.Path(source).expanduser()
    if path.is_dir():
        path /= BEST_MODEL
    if not path.exists():
        raise UserError(f"{path}: no such file. Weights are a run's folder, a saved model or a YOLOv5 .pt.")
    content = path.read_bytes()
    if not content.startswith(b"PK"):
        raise UserError(f"{path} is not a whole saved model, or a .pt from PyTorch 1.6 or later. Name one of those.")
    try:
        is_ours = f"{DESCRIPTION}.npy" in zipfile.ZipFile(io.BytesIO(content)).namelist()
        return (read_saved_model if is_ours else read_yolov5_pt)(content, path)
    except (
        zipfile.BadZipFile,
        zlib.error,
        pickle.UnpicklingError,
        EOFError,
        LookupError,
        AttributeError,
        TypeError,
        ValueError,
    ) as error:
        raise UserError(
            f"{path} is not a whole saved model or YOLOv5 .pt ({error}). If it was cut short, copy it again."
        ) from error


def variable_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return shapes_of(jax.eval_shape(lambda: initialise(model, jax.random.key(0))))


def shapes_of(variables: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in traverse_util.flatten_dict(variables, sep="/").items()}


def check_fit(found: dict[str, tuple[int, ...]], needed: dict[str, tuple[int, ...]], source: str, remedy: str) -> None:
    for name in {**needed, **found}:
        if found.get(name) != needed.get(name):
            raise UserError(
                f"{source} doesn't fit the model: {name} is {found.get(name, 'absent')} in the file "
                f"and {needed.get(name, 'absent')} in the model. {remedy}"
            )
