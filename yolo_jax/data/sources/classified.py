"""Classified images as Annotations: one label each, whose box is the whole image."""

from collections.abc import Iterable
from functools import cache

import numpy as np

from yolo_jax.data.example import Annotation

FOR_CLASSIFICATION = "Use it with --task classification"
FOR_DETECTION = "Use it with --task detection"


def classified_annotations(names: Iterable[str], labels: Iterable[int]) -> list[Annotation]:
    """The annotations share their arrays, as there may be millions of them."""
    boxes, no, areas = _shared([0, 0, 1, 1], np.float32), _shared(False, bool), _shared(np.nan, np.float32)
    label_array = cache(lambda label: _shared(label, np.int32))
    return [
        Annotation(name, boxes, label_array(label), no, no, areas) for name, label in zip(names, labels, strict=True)
    ]


def _shared(row: object, dtype: type) -> np.ndarray:
    array: np.ndarray = np.array([row], dtype)
    array.flags.writeable = False
    return array
