"""Videos, a frame at a time, through PyAV."""

import contextlib
import itertools
import math
import pathlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import numpy as np

from yolo_jax.data.fitting import Pixels
from yolo_jax.errors import UserError
from yolo_jax.storage import to_path

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mkv", ".webm", ".avi", ".divx", ".wmv", ".asf", ".flv"}
    | {".mpg", ".mpeg", ".m1v", ".m2v", ".vob", ".ts", ".mts", ".m2ts", ".m2t", ".ogv", ".mxf", ".y4m", ".dv", ".nut"}
    | {".h264", ".264", ".h265", ".265", ".hevc", ".ivf", ".mjpeg", ".mjpg", ".rm", ".rmvb", ".dav", ".wtv"}
)
# A playlist under such a name could otherwise lead FFmpeg to other files, or to the network.
_CONTAINERS = {
    "format_whitelist": "mov,matroska,avi,asf,mpeg,mpegvideo,mpegts,flv,h264,hevc",
    "protocol_whitelist": "none",
}
_TICK = Fraction(1, 90_000)
_MISSING_SECONDS = 1  # before the end that a file states


class Replay:
    """A video's frames once more. Asked for in order, each is decoded once."""

    def __init__(self, path: str) -> None:
        self.path, self._next = path, math.inf

    def __reduce__(self) -> tuple[Any, ...]:
        return Replay, (self.path,)

    def pixels(self, number: int) -> Pixels:
        if number < self._next:
            self._frames, self._next = _decoded(self.path), 0
        frame, self._next = next(itertools.islice(self._frames, int(number - self._next), None), None), number + 1
        if frame is None:
            raise UserError(f"{self.path} has changed, and has no frame {number}.")
        return frame[1]


@dataclass(frozen=True)
class Frame:
    video: Replay
    number: int  # from 0
    time: float  # in seconds from the first
    pixels: Pixels  # upright
    pixel_aspect: Fraction  # a pixel's width over its height
    is_last: bool


def is_video(path: str) -> bool:
    return pathlib.PurePath(path).suffix.lower() in VIDEO_SUFFIXES


def frames(path: str) -> Iterator[Frame]:
    """A video that is seen to be damaged or cut short gives the frames before that, and then a UserError."""
    video, number, waiting, failure = Replay(path), 0, None, None
    try:
        for following in _decoded(path):
            if waiting:
                yield Frame(video, number, *waiting, is_last=False)
                number += 1
            waiting = following
    except UserError as error:
        failure = error
    if waiting:
        yield Frame(video, number, *waiting, is_last=not failure)
    if failure or not waiting:
        raise failure or UserError(f"{path}: this video has no frames. Replace or remove the file.")


def _decoded(path: str) -> Iterator[tuple[float, Pixels, Fraction]]:
    import av

    # Before 19, which needs Python 3.12, PyAV refuses a title that is not UTF-8.
    lenient: Any = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
    try:
        with (
            to_path(path).open("rb") as file,
            av.open(file, "r", options=_CONTAINERS, **lenient) as source,
        ):
            if (stream := source.streams.best("video")) is None:
                return
            video: Any = stream
            period, converter = 1 / float(video.guessed_rate or 25), av.video.reformatter.VideoReformatter()
            start, time = None, -period
            for frame in source.decode(video):
                # An AVI's frames are stamped in the order of decoding.
                stamp = frame.dts if source.format.name == "avi" else frame.pts
                moment = None if stamp is None else float(stamp * video.time_base)
                start = moment if start is None else start
                stated = -math.inf if moment is None or start is None else moment - start
                time = stated if stated > time + _TICK else time + period
                pixels = converter.reformat(frame, format="rgb24").to_ndarray()
                yield time, *_upright(pixels, video.sample_aspect_ratio or Fraction(1), frame)
            reached = time + (float((frame.duration or 0) * video.time_base) if start is not None else 0)
            if time >= 0 and reached + period + _MISSING_SECONDS < (
                length := _stated_seconds(source, video, start or 0)
            ):
                raise UserError(
                    f"{path} ends after {reached:.1f} of its {length:.1f} s. It was cut short: copy it again."
                )
    except (av.FFmpegError, OSError) as error:
        raise UserError(f"{path}: not a readable video ({error.strerror}). Replace or remove the file.") from error


def _stated_seconds(source: Any, stream: Any, start: float) -> float:
    """Sound may go on after the last picture, so the file's own length counts only if it has none."""
    if source.format.name == "avi":  # FFmpeg scales its duration to the bytes that are there
        return float(stream.frames * stream.time_base)
    if tagged := re.fullmatch(r"(\d+):(\d+):([\d.]+)", stream.metadata.get("DURATION", "")):  # Matroska's
        return sum(60**power * float(part) for power, part in enumerate(reversed(tagged.groups()))) - start
    if stream.duration:
        return float(stream.duration * stream.time_base)
    return (source.duration or 0) / 1e6 - start if len(source.streams) == 1 else 0


def _upright(pixels: Any, aspect: Fraction, frame: Any) -> tuple[Pixels, Fraction]:
    """The display matrix takes (x, y) to (a·x + c·y, b·x + d·y)."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels, aspect
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, aspect, a, d = pixels.swapaxes(0, 1), 1 / aspect, c, b
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]), aspect


class VideoWriter:
    """H.264 in MP4, with each frame at its own time. It has the first frame's size, made even."""

    def __init__(self, path: pathlib.Path, pixel_aspect: Fraction = Fraction(1)) -> None:
        import av

        self._file, self._frame = av.open(str(path), "w"), av.VideoFrame.from_ndarray
        self._stream: Any = self._file.add_stream("h264", options={"preset": "veryfast"})
        self._stream.time_base = self._stream.codec_context.time_base = _TICK
        self._stream.codec_context.sample_aspect_ratio = pixel_aspect
        self._tick = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.closing(self._file):
            self._file.mux(self._stream.encode())

    def add(self, pixels: Pixels, time: float) -> None:
        even = np.pad(pixels, [(0, len(pixels) % 2), (0, pixels.shape[1] % 2), (0, 0)], "edge")
        if self._tick < 0:
            self._stream.height, self._stream.width = even.shape[:2]
        frame = self._frame(even, "rgb24")
        self._tick = max(round(time / _TICK), self._tick + 1)
        frame.pts, frame.time_base = self._tick, _TICK
        self._file.mux(self._stream.encode(frame))
