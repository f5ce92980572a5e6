"""Match a model's classes with a dataset's, by name."""

import logging
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from yolo_jax.errors import UserError

logger = logging.getLogger(__name__)

DARKNET_SPELLINGS = {
    "motorbike": "motorcycle",
    "aeroplane": "airplane",
    "sofa": "couch",
    "pottedplant": "potted plant",
    "diningtable": "dining table",
    "tvmonitor": "tv",
}


def find_classes(wanted: Sequence[str], among: Sequence[str]) -> Int[np.ndarray, "wanted"]:
    """Each name's position in `among`, or −1. The exact spelling comes first, and then COCO's two spellings."""
    if tuple(wanted) == tuple(among):  # even if a name is repeated
        return np.arange(len(wanted))
    exact = {name: index for index, name in enumerate(among)}
    aliased = {DARKNET_SPELLINGS.get(name, name): index for name, index in exact.items() if name not in wanted}
    return np.array([exact.get(name, aliased.get(DARKNET_SPELLINGS.get(name, name), -1)) for name in wanted], int)


def known_classes(data: Sequence[str], model: Sequence[str]) -> Int[np.ndarray, "data"]:
    """For fine-tuning: each of the dataset's classes among the model's, or −1."""
    by_position = len(model) == len(data) and _are_nameless(model)
    return np.arange(len(data)) if by_position else find_classes(data, model)


def match_classes(model: Sequence[str], data: Sequence[str], origin: str) -> Int[np.ndarray, "model"]:
    """For each of the model's classes, its position among the dataset's; −1 where the dataset doesn't label it."""
    positions = find_classes(model, data)
    unknown = [data[index] for index in np.setdiff1d(np.arange(len(data)), positions)]
    if unknown and len(model) == len(data) and (_are_nameless(model) or _are_nameless(data)):
        logger.info(
            "The %s has no class names, so classes are matched by position.",
            "model" if _are_nameless(model) else "dataset",
        )
        return np.arange(len(model))
    if unknown:
        raise UserError(
            f"{origin} has classes that the model lacks: {', '.join(unknown)}. The model has: {', '.join(model)}. "
            "Rename the dataset's classes, or train the model on them."
        )
    if len(model) > len(data):
        logger.info("%s labels %d of the model's %d classes; the rest are not scored.", origin, len(data), len(model))
    return positions


def _are_nameless(classes: Sequence[str]) -> bool:
    return all(name == str(index) for index, name in enumerate(classes))
