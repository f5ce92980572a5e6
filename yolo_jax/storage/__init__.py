"""Files on a disk or in a bucket, through epath: written whole, and by one job at a time."""

from yolo_jax.storage.buckets import is_remote
from yolo_jax.storage.claim import Claim
from yolo_jax.storage.digest import digest
from yolo_jax.storage.paths import absolute, names_in, read_content, replace_file, to_path

__all__ = ["Claim", "absolute", "digest", "is_remote", "names_in", "read_content", "replace_file", "to_path"]
