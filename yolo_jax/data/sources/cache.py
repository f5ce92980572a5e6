"""What is slow to find out about a dataset, kept in the user's cache folder under its files' fingerprint."""

import hashlib
import json
import logging
import os
import uuid
import zipfile
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np
from etils import epath

from yolo_jax.data.example import Annotation, Problem
from yolo_jax.machine import cache_folder

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1  # raise it when a reader would find something else in the same files
_BOX_FIELDS = ("boxes", "labels", "crowd", "difficult", "areas")
Arrays = dict[str, np.ndarray]
LabelIndex = tuple[list[Annotation], list[Problem]]


def fingerprint(paths: Iterable[epath.Path]) -> str:
    digest = hashlib.sha256(str(_FORMAT_VERSION).encode())
    for path in paths:
        stat = path.stat()
        # epath's times are whole seconds, and a small local file can be written twice in one.
        time = stat.mtime if "://" in str(path) else os.stat(path).st_mtime_ns
        digest.update(repr((str(path), stat.length, time)).encode())
    return digest.hexdigest()[:32]


def cached_arrays(key: str, compute: Callable[[], Arrays]) -> Arrays:
    """The cache only saves time: a damaged entry is made again, and a folder that can't be written is no error."""
    path = epath.Path(cache_folder()) / f"{key}.npz"
    try:
        with path.open("rb") as file:
            return dict(np.load(file))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        pass
    arrays = compute()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")  # other processes may be writing the same entry
        with draft.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
        draft.replace(path)
    except OSError as error:
        logger.warning("%s can't be written (%s), so the dataset will be scanned again next time", path, error)
    return arrays


def cached_index(key: str, scan: Callable[[], LabelIndex]) -> LabelIndex:
    """`scan` must find at least one image."""
    arrays = cached_arrays(key, lambda: _pack(*scan()))
    images, problems = json.loads(arrays["json"].tobytes())
    spans = pairwise(accumulate((count for *_, count in images), initial=0))
    annotations = [
        Annotation(
            name=name,
            size=size and tuple(size),
            image_id=image_id,
            **{field: arrays[field][start:end] for field in _BOX_FIELDS},
        )
        for (name, size, image_id, _), (start, end) in zip(images, spans, strict=True)
    ]
    return annotations, [Problem(*problem) for problem in problems]


def _pack(annotations: Sequence[Annotation], problems: Sequence[Problem]) -> Arrays:
    images = [(a.name, a.size, a.image_id, len(a.boxes)) for a in annotations]
    text = json.dumps([images, [(problem.kind, problem.place) for problem in problems]])
    arrays = {field: np.concatenate([getattr(a, field) for a in annotations]) for field in _BOX_FIELDS}
    return arrays | {"json": np.frombuffer(text.encode(), np.uint8)}
