"""Random access to TFRecord files, without TensorFlow."""

import struct
from collections.abc import Sequence

import numpy as np
from etils import epath
from jaxtyping import Int

from yolo_jax import hosts
from yolo_jax.data.sources.cache import Arrays, cached_arrays, fingerprint
from yolo_jax.errors import UserError
from yolo_jax.storage import is_remote, read_content
from yolo_jax.threads import reading_threads

# A record is its length, the length's checksum, the payload, and the payload's checksum.
_HEADER = struct.Struct("<QI")
_FOOTER_SIZE = 4


class TFRecordSource:
    """The payloads of some files, as one sequence. Safe to read from many threads."""

    def __init__(self, paths: Sequence[epath.PathLike]) -> None:
        self._paths = [epath.Path(path) for path in paths]
        self._spans = cached_arrays(f"offsets-{fingerprint(self._paths)}", self._scan)["spans"]

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: int) -> bytes:
        shard, start, length = self._spans[index].tolist()
        return read_content(self._paths[shard], start, length)

    def _scan(self) -> Arrays:
        threads = reading_threads(remote=is_remote(self._paths[0]))
        spans = hosts.share_out(self._spans_in, range(len(self._paths)), threads, "files of records")
        return {"spans": np.concatenate(spans)}

    def _spans_in(self, shard: int) -> Int[np.ndarray, "records 3"]:
        path, spans, position = self._paths[shard], [], 0
        size = path.stat().length
        with path.open("rb") as file:
            while position + _HEADER.size <= size:
                file.seek(position)
                length, _ = _HEADER.unpack(file.read(_HEADER.size))
                spans.append((shard, position + _HEADER.size, length))
                position += _HEADER.size + length + _FOOTER_SIZE
        if position != size:
            raise UserError(f"{path}: cut short, or not an uncompressed TFRecord file. Copy or prepare it again.")
        return np.array(spans, np.int64).reshape(-1, 3)
