"""Prepared TFDS datasets, in ArrayRecord or TFRecord files."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource
from etils import epath
from google.protobuf.json_format import ParseError
from google.protobuf.message import DecodeError
from tensorflow_datasets.core.features.bounding_boxes_utils import BBoxFormat
from tensorflow_datasets.proto import tf_example_pb2

from yolo_jax.data.example import Annotation, Problem, Split
from yolo_jax.data.sources.cache import LabelIndex, cached_index, fingerprint
from yolo_jax.data.sources.cleaning import WrittenBox, clean_annotation
from yolo_jax.data.sources.dataset import Dataset
from yolo_jax.data.sources.tfrecord import TFRecordSource
from yolo_jax.errors import UserError

logger = logging.getLogger(__name__)

_SOURCES = {"array_record": ArrayRecordDataSource, "tfrecord": TFRecordSource}
_ONLY_CLASS = {"wider_face": "face"}  # datasets whose boxes have no label
_UPWARD_Y = ("kitti",)  # datasets that measure y from the bottom, which their features don't show
_LONG_SCAN = 5_000  # images
_REMEDY = "Copy or prepare the dataset again."


@dataclass(frozen=True)
class _Layout:
    """Where a dataset's records keep their labels."""

    objects: str
    label: str | None
    classes: tuple[str, ...]
    upward_y: bool


def open_prepared(folder: epath.Path) -> Dataset:
    """`folder` is the one that holds dataset_info.json."""
    try:
        info = tfds.builder_from_directory(folder).info
    except (OSError, ValueError, ParseError) as error:
        raise UserError(f"{folder}: TFDS can't read its metadata ({error}). {_REMEDY}") from error
    file_format = info.file_format.value if info.file_format else "tfrecord"
    if file_format not in _SOURCES:
        raise UserError(f"{folder}: its files are {file_format}. Prepare it with file_format='array_record'.")
    layout = _find_layout(folder, info)
    readers = {name: partial(_read_split, folder, split, file_format, layout) for name, split in info.splits.items()}
    return Dataset(str(folder), layout.classes, readers)


def _find_layout(folder: epath.Path, info: tfds.core.DatasetInfo) -> _Layout:
    def refusal(cause: str) -> UserError:
        return UserError(
            f"{folder}: the TFDS dataset '{info.name}' {cause}. Use one with an 'image', and one Sequence of a "
            "'bbox' (BBoxFeature, as fractions in y, x, y, x order) and a 'label' (ClassLabel)."
        )

    features = info.features if isinstance(info.features, tfds.features.FeaturesDict) else {}
    # By content, not by name: Open Images has its boxes in "bobjects", and labels of whole images in "objects".
    with_boxes = {
        key: dict(feature.feature.items())
        for key, feature in features.items()
        if isinstance(feature, tfds.features.Sequence)
        and isinstance(feature.feature, tfds.features.FeaturesDict)
        and "bbox" in feature.feature
    }
    if "image" not in features or not isinstance(features["image"], tfds.features.Image) or len(with_boxes) != 1:
        raise refusal("does not hold one image and one list of boxes per record")
    [(objects, fields)] = with_boxes.items()
    box_format = getattr(fields["bbox"], "bbox_format", "unstated")
    if box_format not in (None, BBoxFormat.REL_YXYX):  # older datasets have None, and only that format
        raise refusal(f"has boxes in another format ({box_format})")
    label = next((key for key in ("label", "type") if isinstance(fields.get(key), tfds.features.ClassLabel)), None)
    if label is None and info.name not in _ONLY_CLASS:
        raise refusal("has no class for each box")
    classes = fields[label].names if label else [_ONLY_CLASS[info.name]]
    return _Layout(objects, label, tuple(classes), info.name in _UPWARD_Y)


def _read_split(folder: epath.Path, split: tfds.core.SplitInfo, file_format: str, layout: _Layout) -> Split:
    origin = f"{folder} ({split.name})"
    if not split.num_examples:
        return Split(origin, layout.classes, [], [].__getitem__)
    shards = [epath.Path(path) for path in split.filepaths]
    try:
        key = f"labels-{fingerprint([folder / 'dataset_info.json', folder / 'features.json', *shards])}"
        records = _Records(origin, _SOURCES[file_format]([str(shard) for shard in shards]))
    except (OSError, RuntimeError) as error:
        raise UserError(f"{origin}: a file is missing or damaged ({error}). {_REMEDY}") from error
    if len(records.source) != split.num_examples:
        raise UserError(
            f"{origin}: {len(records.source)} records, where there should be {split.num_examples}. {_REMEDY}"
        )
    annotations, problems = cached_index(key, partial(_scan, records, layout))
    return Split(
        origin,
        layout.classes,
        annotations,
        records.image,
        tuple(problems),
        f"the feature '{layout.objects}'",
        prepared=True,
    )


@dataclass(frozen=True)
class _Records:
    """Reads the protocol buffers directly: TFDS's decoder is far slower, and also decodes masks that we don't use."""

    origin: str
    source: Any

    def features(self, index: int) -> Mapping[str, Any]:
        try:
            return tf_example_pb2.Example.FromString(self.source[index]).features.feature
        except (DecodeError, OSError, RuntimeError) as error:
            raise UserError(f"{self.origin}, record {index}: can't be read ({error}). {_REMEDY}") from error

    def image(self, index: int) -> bytes:
        return self.features(index)["image"].bytes_list.value[0]


def _scan(records: _Records, layout: _Layout) -> LabelIndex:
    count = len(records.source)
    if count >= _LONG_SCAN:
        logger.info("%s: reading the labels of %d images; this is done once", records.origin, count)
    problems: list[Problem] = []
    places = (f"{records.origin}, record {i}" for i in range(count))
    return [_annotation(records.features(i), layout, place, problems) for i, place in enumerate(places)], problems


def _annotation(features: Mapping[str, Any], layout: _Layout, place: str, problems: list[Problem]) -> Annotation:
    def values(*keys: str) -> Sequence[Any]:
        """Those of the first key that the record has."""
        kinds = ((features[key], features[key].WhichOneof("kind")) for key in keys if key in features)
        return next((list(getattr(feature, kind).value) for feature, kind in kinds if kind), [])

    def column(*fields: str, default: float) -> Sequence[Any]:
        return values(*(f"{layout.objects}/{field}" for field in fields)) or [default] * (len(corners) // 4)

    corners = values(f"{layout.objects}/bbox")
    columns = zip(
        column(layout.label or "", default=0),
        column("is_crowd", "is_group_of", default=0),
        column("is_difficult", "invalid", default=0),
        column("area", default=math.nan),
        strict=True,
    )
    boxes = []
    for i, (label, crowd, difficult, area) in enumerate(columns):
        y1, x1, y2, x2 = corners[4 * i : 4 * i + 4]
        if layout.upward_y:
            y1, y2 = 1 - y2, 1 - y1
        if not 0 <= label < len(layout.classes):
            raise UserError(
                f"{place}, object {i + 1}: there is no class {label}. Prepare it with a class for each box."
            )
        boxes.append(WrittenBox(f"{place}, object {i + 1}", (x1, y1, x2, y2), label, crowd == 1, difficult == 1, area))

    [name] = values("image/filename", "image/file_name") or [place.encode()]
    [height], [width] = values("image/height") or [0], values("image/width") or [0]
    [image_id] = values("image/id") or [json.loads(text) for text in values("image/id_json")] or [None]
    return clean_annotation(
        name.decode(errors="replace"),
        boxes,
        problems,
        size=(height, width) if height and width else None,
        image_id=image_id.decode() if isinstance(image_id, bytes) else image_id,
    )
