"""One image's result, as `predict` prints, writes and draws it."""

import collections
from typing import Any

from etils import epath

from yolo_jax.inference import Classified, Found, Unreadable
from yolo_jax.inference.inputs import Source, read_image


def as_record(result: Found | Classified | Unreadable) -> dict[str, Any]:
    if isinstance(result, Unreadable):
        return vars(result)
    record = vars(result) | {"scores": result.scores.astype(float).round(6).tolist(), "labels": result.labels.tolist()}
    return record | ({"boxes": result.boxes.astype(float).round(3).tolist()} if isinstance(result, Found) else {})


def summarise(result: Found | Classified) -> str:
    if isinstance(result, Classified):
        return ", ".join(f"{name} {score:.2f}" for name, score in zip(result.names, result.scores, strict=True))
    return ", ".join(f"{count} {name}" for name, count in collections.Counter(result.names).items()) or "nothing found"


def draw_detections(path: epath.Path, source: Source, result: Found | Classified) -> None:
    from yolo_jax.report.pictures import draw_result, save_picture  # slow to import, and rarely needed

    if not isinstance(image := read_image(source), Unreadable):
        save_picture(path, draw_result(image[1], result))
