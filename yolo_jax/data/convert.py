"""Writes splits as a TFDS dataset."""

import contextlib
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from etils import epath

from yolo_jax.data.example import Split
from yolo_jax.data.sources.walking import CONVERTED_FROM
from yolo_jax.errors import UserError
from yolo_jax.storage import absolute, is_remote

_EXAMPLES_PER_SHARD = 4096
_NAME_IN_TFDS = r"[^\r\n\ud800-\udfff]+"


def write_tfds(splits: Mapping[str, Split], out: epath.PathLike) -> None:
    """Makes the new folder `out`: an ArrayRecord dataset of the same bytes and labels, in the same order."""
    _check(splits)
    with new_folder(out, splits) as folder:
        _write(splits, folder)


@contextlib.contextmanager
def new_folder(out: epath.PathLike, splits: Mapping[str, Split]) -> Iterator[epath.Path]:
    """A draft that becomes `out` at the end, so that `out` is whole or absent."""
    if is_remote(out):
        raise UserError(f"{out}: a dataset can't be written to a bucket. Write to a local folder, and copy it there.")
    out = absolute(out)
    if out.exists():
        raise UserError(f"{out} already exists, and is never overwritten. Choose a new folder, or remove this one.")
    draft = out.parent / f".{out.name}.{uuid.uuid4().hex}"
    try:
        draft.mkdir(parents=True)
        try:
            yield draft
            _name_the_original(draft, splits)
            draft.rename(out)
        finally:
            draft.rmtree(missing_ok=True)
    except OSError as error:
        raise UserError(f"{out}: can't be written ({error}). Choose another folder.") from error


def _name_the_original(copy: epath.Path, splits: Mapping[str, Split]) -> None:
    """A copy inside its dataset's folder would otherwise be read as a part of that dataset, or in its stead."""
    names = (split.annotations[0].name for split in splits.values() if len(split) and not split.prepared)
    if original := next(filter(os.path.isabs, names), None):
        (copy / CONVERTED_FROM).write_bytes(os.fsencode(os.path.relpath(original, copy)))


def _check(splits: Mapping[str, Split]) -> None:
    if len({split.classes for split in splits.values()}) != 1:
        raise ValueError("Give at least one split, and the same classes in all.")
    for name, split in splits.items():
        if not re.fullmatch(r"[\w-]+", name) or name == "all":
            raise UserError(f"{split.origin}: TFDS does not allow a split to be called '{name}'. Rename it.")
        # TFDS keeps the names as the lines of a file, stripped, and without the blank ones.
        seen = {""}
        for class_name in split.classes:
            if class_name in seen or class_name != class_name.strip() or not re.fullmatch(_NAME_IN_TFDS, class_name):
                raise UserError(
                    f"{split.origin}: TFDS can't keep the broken, repeated or blank class {class_name!r}. Rename it."
                )
            seen.add(class_name)


def _write(splits: Mapping[str, Split], folder: epath.Path) -> None:
    import tensorflow_datasets as tfds  # a second, which only writing should pay

    integer_ids = all(isinstance(a.image_id, int | np.integer) for s in splits.values() for a in s.annotations)
    objects = {
        "bbox": tfds.features.BBoxFeature(),
        "label": tfds.features.ClassLabel(names=next(iter(splits.values())).classes),
        "is_crowd": np.bool_,
        "is_difficult": np.bool_,
        "area": np.float32,
    }
    features = {
        "image": tfds.features.Image(),
        "image/filename": tfds.features.Text(),
        "image/height": np.int64,  # 0 where the labels state no size
        "image/width": np.int64,
        **({"image/id": np.int64} if integer_ids else {"image/id_json": tfds.features.Text()}),
        "objects": tfds.features.Sequence(objects),
    }
    # The name is not the folder's, because readers treat some names, such as kitti, in their own way.
    identity = tfds.core.DatasetIdentity("detection", tfds.core.Version("1.0.0"), str(folder), module_name=__name__)
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    writer = tfds.core.SequentialWriter(info, _EXAMPLES_PER_SHARD, file_format="array_record")  # it doesn't shuffle
    writer.initialize_splits(list(splits))
    try:
        for name, split in splits.items():
            writer.add_examples({name: (_record(split, i, integer_ids) for i in range(len(split)))})
    finally:
        writer.close_all()


def _record(split: Split, index: int, integer_ids: bool) -> dict[str, Any]:
    annotation = split.annotations[index]
    height, width = annotation.size or (0, 0)
    return {
        "image": split.read_image(index),
        "image/filename": annotation.name.encode(errors="backslashreplace"),  # a file's name need not be UTF-8
        "image/height": height,
        "image/width": width,
        **({"image/id": annotation.image_id} if integer_ids else {"image/id_json": json.dumps(annotation.image_id)}),
        "objects": {
            "bbox": annotation.boxes[:, [1, 0, 3, 2]],
            "label": annotation.labels,
            "is_crowd": annotation.crowd,
            "is_difficult": annotation.difficult,
            "area": annotation.areas,
        },
    }
