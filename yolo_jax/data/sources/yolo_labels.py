"""YOLO txt labels: a file per image, a row per box."""

import codecs
import math
import posixpath
from collections.abc import Sequence

from etils import epath

from yolo_jax.data.example import Problem, Split
from yolo_jax.data.sources.cleaning import NO_LABEL_FILE, WrittenBox, clean_annotation
from yolo_jax.data.sources.dataset import split_role
from yolo_jax.data.sources.files import Files, decode_text, numbered_lines, read_bytes, split_of_files
from yolo_jax.errors import UserError

MOST_UNNAMED_CLASSES = 100_000
_LARGEST_FRACTION = 1.5  # past this, a coordinate is not a fraction that overshoots
_ROW = "A row is 'class x_centre y_centre width height', or a class and three or more x y pairs"


def read_split(
    origin: str,
    images: Sequence[str],
    classes: Sequence[str],
    files: Files,
    problems: list[Problem],
    *,
    whole_folders: bool,
) -> Split:
    """`classes` is empty if they have no names. With `whole_folders`, labels that no image claims are problems."""
    image_folders = dict.fromkeys(posixpath.dirname(image) for image in images)
    label_folders = {folder: _label_folders(epath.Path(folder), files) for folder in image_folders}
    label_files = {folder: _label_files(candidates, files) for folder, candidates in label_folders.items()}
    unclaimed = {path for by_stem in label_files.values() for path in by_stem.values()}
    annotations = []
    for image in images:
        folder, name = posixpath.split(image)
        if path := label_files[folder].get(posixpath.splitext(name)[0]):
            unclaimed.discard(path)
            boxes = _read_boxes(path, len(classes), problems)
        else:
            problems.append(Problem(NO_LABEL_FILE, image))
            boxes = []
        annotations.append(clean_annotation(image, boxes, problems))
    if whole_folders:
        strays = [path for path in unclaimed if path.stem not in ("classes", "labels") and not split_role(path.stem)]
        problems += [Problem("label file with no image, left out", str(path)) for path in sorted(strays)]
    labels_at = " and ".join(f"{folder}/*.txt" for folder in next(iter(label_folders.values()), []))
    return split_of_files(origin, classes, annotations, problems, f"{labels_at}, under the images' own names")


def _label_folders(image_folder: epath.Path, files: Files) -> list[epath.Path]:
    found = files.counterparts(image_folder, ("images", "jpegimages"), ("labels",))
    head, images, tail = f"{image_folder}/".rpartition("/images/")
    usual = [epath.Path(f"{head}/labels/{tail}")] if images else []  # named in the message even if it is absent
    return [*(found or usual), image_folder]


def _label_files(folders: Sequence[epath.Path], files: Files) -> dict[str, epath.Path]:
    """Paths by stem; the first folder's win."""
    return {path.stem: path for folder in reversed(folders) for path in files.walk(folder, {".txt"}, depth=0)}


def _read_boxes(path: epath.Path, class_count: int, problems: list[Problem]) -> list[WrittenBox]:
    content, name = read_bytes(path), str(path)
    lines = numbered_lines(decode_text(content, path))
    if content.startswith(codecs.BOM_UTF8):
        problems.append(Problem("label file with a byte-order mark, read without it", name))
    if b"\r\n" in content:
        problems.append(Problem("label file with Windows line ends, read as usual", name))
    if not lines:
        problems.append(Problem("empty label file, used as background", name))
    return [_parse_row(line, f"{name}, line {number}", class_count, problems) for number, line in lines]


def _parse_row(line: str, place: str, class_count: int, problems: list[Problem]) -> WrittenBox:
    try:
        # Commas or spaces, never both: "0 0,5 0,5 0,2 0,2" must not pass for a polygon.
        label, *values = map(float, line.split("," if "," in line else None))
    except ValueError:
        raise UserError(f"{place}: {line[:60]!r} is not a row of numbers. {_ROW}, with decimal points.") from None
    if len(values) == 5:
        raise UserError(f"{place}: a sixth column could be a score, a track or an angle. Remove it. {_ROW}.")
    if len(values) < 4 or len(values) % 2:
        raise UserError(f"{place}: the row has {len(values) + 1} columns. {_ROW}.")
    if not math.isfinite(label + sum(values)):  # min and max would hide a polygon's NaN
        raise UserError(f"{place}: a number is NaN or infinite. Correct or remove the row.")
    if not label.is_integer() or not 0 <= label < (class_count or MOST_UNNAMED_CLASSES):
        known = (
            f"the {class_count} names are numbered 0 to {class_count - 1}" if class_count else "classes count from 0"
        )
        raise UserError(f"{place}: there is no class {label:g}; {known}. Correct the row, or add to the names.")
    if (largest := max(values, key=abs)) > _LARGEST_FRACTION or largest < -_LARGEST_FRACTION:
        raise UserError(
            f"{place}: {largest:g} looks like pixels, but YOLO labels are fractions from 0 to 1. "
            "Divide by the image's width and height."
        )
    if len(values) == 4:
        x, y, width, height = values
        return WrittenBox(place, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), int(label))
    problems.append(Problem("polygon, read as the box around it", place))
    xs, ys = values[::2], values[1::2]
    return WrittenBox(place, (min(xs), min(ys), max(xs), max(ys)), int(label))
