"""A short text that stands for some content."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np


def digest(parts: Iterable[Any]) -> str:
    """Of bytes, texts and arrays."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update((part if isinstance(part, bytes) else np.asarray(part).tobytes()) + b"|")
    return hashed.hexdigest()[:8]
