"""What `predict` prints and writes."""

import collections
import contextlib
import json
import logging
from collections.abc import Iterator
from typing import Any

from etils import epath
from tqdm import tqdm

from yolo_jax.inference import Classified, Found, Unreadable
from yolo_jax.inference.inputs import read_pixels

logger = logging.getLogger(__name__)


def report_detections(
    results: Iterator[Found | Classified | Unreadable], out: str | None, *, draw: bool
) -> tuple[int, int]:
    """Write `out`/detections.jsonl, or print a line an image. Gives the counts of all images and of unreadable ones."""
    folder, images, unreadable = epath.Path(out or "."), 0, 0
    if out:
        (folder / "pictures" if draw else folder).mkdir(parents=True, exist_ok=True)
    with (folder / "detections.jsonl").open("w") if out else contextlib.nullcontext() as file:
        for images, result in enumerate(tqdm(results, unit=" images", disable=None if out else True, leave=False), 1):
            if file:
                file.write(json.dumps(as_record(result)) + "\n")
            if isinstance(result, Unreadable):
                logger.warning(result.error)
                unreadable += 1
            elif draw:
                _draw(result, folder / "pictures" / f"{images:06d}-{epath.Path(str(result.image)).stem}.jpg")
            elif not file:
                print(f"{result.image}: {_summarise(result)}")
    if out:
        logger.info("%d images: %s", images, folder / "detections.jsonl")
    return images, unreadable


def as_record(result: Found | Classified | Unreadable) -> dict[str, Any]:
    if isinstance(result, Unreadable):
        return vars(result)
    record = vars(result) | {"scores": result.scores.astype(float).round(6).tolist(), "labels": result.labels.tolist()}
    return record | ({"boxes": result.boxes.astype(float).round(3).tolist()} if isinstance(result, Found) else {})


def _summarise(result: Found | Classified) -> str:
    if isinstance(result, Classified):
        return ", ".join(f"{name} {score:.2f}" for name, score in zip(result.names, result.scores, strict=True))
    return ", ".join(f"{count} {name}" for name, count in collections.Counter(result.names).items()) or "nothing found"


def _draw(result: Found | Classified, path: epath.Path) -> None:
    from yolo_jax.report.pictures import draw_result, save_picture  # slow to import, and rarely needed

    save_picture(path, draw_result(read_pixels(str(result.image)), result))
