"""A job's drawn pictures and videos. Each name has a digest of its source's place, so none replaces another."""

import dataclasses
import hashlib
import itertools
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from yolo_jax.bulk.ledger import key_of
from yolo_jax.data.video import Frame, VideoWriter
from yolo_jax.inference import Unreadable
from yolo_jax.inference.addresses import Address
from yolo_jax.inference.inputs import read_again
from yolo_jax.storage import replace_file
from yolo_jax.threads import map_ahead

DRAWING_THREADS = 8


class Answer(NamedTuple):
    address: Address
    number: int  # of its frame
    is_last: bool  # of its source
    frame: Frame | None  # if it is to be drawn
    result: Any = None


def drawing(answers: Iterator[Answer], folder: epath.Path, font: str | None) -> Iterator[Answer]:
    """A source's last answer is passed on only when its file is written."""
    from yolo_jax.report.pictures import save_picture  # slow to import, and rarely needed

    def path_of(answer: Answer, suffix: str) -> epath.Path:
        place = hashlib.sha256(key_of(answer.address).encode()).hexdigest()[:12]
        return folder / f"{epath.Path(answer.result.image).stem[:56]}-{place}{suffix}"

    def draw(answer: Answer) -> Answer:
        if isinstance(answer.result, Unreadable):
            return answer
        if frame := answer.frame:
            pixels = np.asarray(answer.result.draw(frame.pixels, font=font))
            return answer._replace(frame=dataclasses.replace(frame, pixels=pixels))
        if not isinstance(image := read_again(answer.address), Unreadable):
            save_picture(path_of(answer, ".jpg"), answer.result.draw(image, font=font))
        return answer

    drawn = map_ahead(draw, answers, DRAWING_THREADS)
    for first in drawn:
        last = first
        if first.frame:
            with tempfile.TemporaryDirectory() as temporary:
                with VideoWriter(draft := pathlib.Path(temporary, "draft.mp4"), first.frame.pixel_aspect) as video:
                    for last in itertools.chain([first], drawn):
                        if last.frame:
                            video.add(last.frame.pixels, last.frame.time)
                        if last.is_last:
                            break
                        yield last
                replace_file(path_of(first, ".mp4"), draft)
        yield last
