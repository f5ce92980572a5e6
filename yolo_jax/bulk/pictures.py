"""A job's drawn pictures and videos. Each is named by its source's position, so none replaces another."""

import itertools
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from yolo_jax.data.video import VideoWriter
from yolo_jax.inference import Unreadable
from yolo_jax.inference.addresses import Address
from yolo_jax.inference.inputs import read_again
from yolo_jax.storage import replace_file
from yolo_jax.threads import map_ahead

DRAWING_THREADS = 8


class Answer(NamedTuple):
    position: int  # of its source
    address: Address
    frame: int
    is_last: bool  # of its source
    pixels: Any  # of a frame that is to be drawn
    result: Any = None


def drawing(answers: Iterator[Answer], folder: epath.Path, font: str | None) -> Iterator[Answer]:
    """A source's last answer is passed on only when its file is written."""
    from yolo_jax.report.pictures import save_picture  # slow to import, and rarely needed

    def path_of(answer: Answer, suffix: str) -> epath.Path:
        return folder / f"{answer.position:06d}-{epath.Path(answer.result.image).stem[:60]}{suffix}"

    def draw(answer: Answer) -> Answer:
        if isinstance(answer.result, Unreadable):
            return answer
        if answer.pixels is not None:
            return answer._replace(pixels=np.asarray(answer.result.draw(answer.pixels, font=font)))
        if not isinstance(image := read_again(answer.address), Unreadable):
            save_picture(path_of(answer, ".jpg"), answer.result.draw(image, font=font))
        return answer

    drawn = map_ahead(draw, answers, DRAWING_THREADS)
    for first in drawn:
        last = first
        if first.pixels is not None:
            with tempfile.TemporaryDirectory() as temporary:
                with VideoWriter(draft := pathlib.Path(temporary, "draft.mp4")) as video:
                    for last in itertools.chain([first], drawn):
                        if last.pixels is not None:
                            video.add(last.pixels, last.result.time)
                        if last.is_last:
                            break
                        yield last
                replace_file(path_of(first, ".mp4"), draft)
        yield last
