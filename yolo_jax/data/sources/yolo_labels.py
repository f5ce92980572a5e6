"""YOLO txt labels: a file per image, a row per box."""

import codecs
import math
import posixpath
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from yolo_jax.data.example import Annotation, Problem, Split
from yolo_jax.data.limits import MOST_BOXES
from yolo_jax.data.sources.cleaning import NO_LABEL_FILE, WrittenBox, clean_annotation, clean_class_name, too_many_boxes
from yolo_jax.data.sources.dataset import split_role
from yolo_jax.data.sources.files import (
    Files,
    decode_text,
    numbered_lines,
    read_all,
    read_lines,
    split_of_files,
    stem_of,
)
from yolo_jax.errors import UserError, map_or_refuse
from yolo_jax.storage import to_path

MOST_UNNAMED_CLASSES = 100_000
_LARGEST_FRACTION = 1.5  # past this, a coordinate is not a fraction that overshoots
_ROW = "A row is 'class x_centre y_centre width height', or a class and three or more x y pairs"


class Classes(NamedTuple):
    names: Sequence[str]  # empty if they have none
    root: epath.Path  # the dataset's folder
    declared: bool  # by a data.yaml or a .data file


def read_split(
    origin: str, images: Sequence[str], classes: Classes, files: Files, problems: list[Problem], *, whole_folders: bool
) -> Split:
    """With `whole_folders`, labels that no image claims are problems."""
    image_folders = dict.fromkeys(posixpath.dirname(image) for image in images)
    label_folders = {folder: _label_folders(to_path(folder), files) for folder in image_folders}
    label_files = {folder: _label_files(candidates, files) for folder, candidates in label_folders.items()}
    numbering = {folder: _numbering(each, classes, files) for folder, each in label_folders.items()}
    paths = [label_files[posixpath.dirname(image)].get(stem_of(image)) for image in images]
    contents = read_all([path for path in paths if path])

    def annotate(pair: tuple[str, str | None]) -> Annotation:
        image, path = pair
        if path is None:
            problems.append(Problem(NO_LABEL_FILE, image))
            return clean_annotation(image, [], problems)
        if isinstance(content := next(contents), UserError):
            raise content
        return clean_annotation(image, _boxes(content, path, numbering[posixpath.dirname(image)], problems), problems)

    annotations = map_or_refuse(annotate, zip(images, paths, strict=True))
    owners = Counter(path for _, path in dict.fromkeys(zip(images, paths, strict=True)) if path)
    problems += [Problem("label file of two images, used for both", path) for path, n in owners.items() if n > 1]
    if whole_folders:
        unclaimed = {path for by_stem in label_files.values() for path in by_stem.values()}.difference(paths)
        strays = [
            x for x in unclaimed if stem_of(x).lower() not in ("classes", "labels") and not split_role(stem_of(x))
        ]
        problems += [Problem("label file with no image, left out", path) for path in sorted(strays)]
    labels_at = " and ".join(f"{folder}/*.txt" for folder in next(iter(label_folders.values()), []))
    return split_of_files(origin, classes.names, annotations, problems, f"{labels_at}, under the images' own names")


def is_names_file(name: str) -> bool:
    return name.lower() in ("classes.txt", "_darknet.labels") or name.lower().endswith(".names")


def read_names(path: epath.Path) -> list[str]:
    lines = read_lines(path)
    for expected, (number, _) in enumerate(lines, 1):
        if number != expected:
            raise UserError(f"{path}, line {expected}: a blank line may or may not be a class. Name it or remove it.")
    return [clean_class_name(name, str(path)) for _, name in lines]


def _numbering(folders: Sequence[epath.Path], classes: Classes, files: Files) -> Sequence[int]:
    """The dataset's class for each number in these folders' labels. LabelImg gives each folder its own classes.txt."""
    above = (each for folder in folders for each in folder.parents if str(each).startswith(str(classes.root)))
    # Darknet keeps other datasets' .names beside the one that a .data file names.
    counts = (lambda name: name.lower() == "classes.txt") if classes.declared else is_names_file
    path = next(
        (each / name for each in (*folders, *above) for name in sorted(files.names(each)) if counts(name)), None
    )
    positions = {name: index for index, name in enumerate(classes.names)}
    own = read_names(path) if path and positions else []
    if own == list(classes.names[: len(own)]) or all(positions.get(name, at) == at for at, name in enumerate(own)):
        return range(len(classes.names))
    if classes.declared:
        raise UserError(
            f"{path} numbers the classes {', '.join(own[:10])}, and the dataset's own list has another order. The "
            "labels may follow either. Make them agree, or remove that file."
        )
    return [positions[name] for name in own]


def _label_folders(image_folder: epath.Path, files: Files) -> list[epath.Path]:
    found = files.counterparts(image_folder, ("images", "jpegimages"), ("labels",))
    head, images, tail = f"{image_folder}/".rpartition("/images/")
    usual = [epath.Path(f"{head}/labels/{tail}")] if images else []  # named in the message even if it is absent
    return [*(found or usual), image_folder]


def _label_files(folders: Sequence[epath.Path], files: Files) -> dict[str, str]:
    """Paths by stem; the first folder's win."""
    return {stem_of(path): path for folder in reversed(folders) for path in files.paths(folder, {".txt"}, depth=0)}


def _boxes(content: bytes, name: str, numbering: Sequence[int], problems: list[Problem]) -> list[WrittenBox]:
    if len(lines := numbered_lines(decode_text(content, name))) > MOST_BOXES:
        raise too_many_boxes(name)
    if content.startswith(codecs.BOM_UTF8):
        problems.append(Problem("label file with a byte-order mark, read without it", name))
    if b"\r\n" in content:
        problems.append(Problem("label file with Windows line ends, read as usual", name))
    if not lines:
        problems.append(Problem("empty label file, used as background", name))
    return [_parse_row(line, f"{name}, line {number}", numbering, problems) for number, line in lines]


def _parse_row(line: str, place: str, numbering: Sequence[int], problems: list[Problem]) -> WrittenBox:
    class_count = len(numbering)
    try:
        # Commas or spaces, never both: "0 0,5 0,5 0,2 0,2" must not pass for a polygon.
        label, *values = map(float, line.rstrip(",").split("," if "," in line else None))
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
    number = numbering[int(label)] if class_count else int(label)
    if len(values) == 4:
        x, y, width, height = values
        return WrittenBox(place, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), number)
    problems.append(Problem("polygon, read as the box around it", place))
    xs, ys = values[::2], values[1::2]
    return WrittenBox(place, (min(xs), min(ys), max(xs), max(ys)), number)
