"""One image's result, as `predict` prints and writes it."""

import collections
from typing import Any

from yolo_jax.inference import Classified, Found, Unreadable
from yolo_jax.report.terminal import printable


def as_record(result: Found | Classified | Unreadable) -> dict[str, Any]:
    if isinstance(result, Unreadable):
        return vars(result)
    record: dict[str, Any] = {"image": result.image}
    record |= {} if result.time is None else {"frame": result.frame, "time": round(result.time, 6)}
    record |= {"width": result.width, "height": result.height}
    record |= {"boxes": result.boxes.astype(float).round(3).tolist()} if isinstance(result, Found) else {}
    scores = result.scores.astype(float).round(6).tolist()
    return record | {"scores": scores, "labels": result.labels.tolist(), "names": result.names}


def summarise(result: Found | Classified) -> str:
    if isinstance(result, Classified):
        parts = [f"{name} {score:.2f}" for name, score in zip(result.names, result.scores, strict=True)]
    else:
        parts = [f"{count} {name}" for name, count in collections.Counter(result.names).items()]
    moment = "" if result.time is None else f", frame {result.frame} at {result.time:.3f} s"
    return printable(f"{result.image}{moment}: {', '.join(parts) or 'nothing found'}")
