"""Classification datasets with a folder per class, directly or under a folder per split."""

import logging
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from etils import epath

from yolo_jax.data.example import Problem, Split
from yolo_jax.data.images import IMAGE_SUFFIXES
from yolo_jax.data.sources.classified import FOR_DETECTION, classified_annotations
from yolo_jax.data.sources.cleaning import clean_class_name
from yolo_jax.data.sources.dataset import Dataset, split_role
from yolo_jax.data.sources.files import IMAGE_FOLDERS, Files, read_bytes, split_of_files
from yolo_jax.errors import UserError

logger = logging.getLogger(__name__)

_OTHER_IMAGES = frozenset({".gif", ".heic", ".heif", ".jp2", ".jxl", ".pgm", ".ppm"})
# What tells boxes from the captions and metadata that also lie beside images.
_SIGNS_OF_BOXES = {
    ".txt": re.compile(rb"^\W*\d+([ \t,]+-?[\d.][\d.eE+-]*){4}", re.MULTILINE),
    ".xml": re.compile(rb"<bndbox>"),
    ".json": re.compile(rb'"bbox"\s*:'),
}
_MOST_SAMPLED = 100  # label files of each kind
_LAYOUT = "Put each class's images in a folder of its name, such as cat/1.jpg or train/cat/1.jpg"


class _Contents(NamedTuple):
    """A folder that may hold class folders."""

    path: epath.Path
    folders: dict[str, list[str]]  # the images at any depth in each folder that has some
    loose: list[str]
    problems: list[Problem]


def open_folder(root: epath.Path, files: Files) -> Dataset:
    if path := _file_of_boxes(root, files):
        raise UserError(
            f"{root} looks like a detection dataset, as {path} holds boxes. {FOR_DETECTION}, "
            "or give a folder that holds only class folders."
        )
    top = _contents(root, files)
    splits = _find_splits(top, files)
    classes = _find_classes(splits)
    if splits.get("train") is not top:
        strays = top.loose + [image for name, images in top.folders.items() if name not in splits for image in images]
        if strays:
            logger.warning(
                "%s: %d × image in no split's folder, left out; the first is %s", root, len(strays), strays[0]
            )
    readers = {name: partial(_read_split, f"{root} ({name})", split, classes) for name, split in splits.items()}
    return Dataset(str(root), classes, readers)


def looks_classified(root: epath.Path, files: Files) -> bool:
    """Whether there are class folders, and no image has a YOLO label file."""
    if any(_named_like_images(root, ".txt", files)):
        return False
    try:
        return bool(_find_classes(_find_splits(_contents(root, files), files)))
    except UserError:
        return False


def _named_like_images(root: epath.Path, suffix: str, files: Files) -> Iterator[epath.Path]:
    if candidates := list(files.entries(root, {suffix})):
        stems = {posixpath.splitext(name)[0] for _, name in files.entries(root, IMAGE_SUFFIXES)}
        yield from (folder / name for folder, name in candidates if posixpath.splitext(name)[0] in stems)


def _file_of_boxes(root: epath.Path, files: Files) -> epath.Path | None:
    for suffix, sign in _SIGNS_OF_BOXES.items():
        paths = files.walk(root, {suffix}, depth=2) if suffix == ".json" else _named_like_images(root, suffix, files)
        written = (path for path in paths if path.stat().length)  # backgrounds have empty files
        if found := next((path for path in islice(written, _MOST_SAMPLED) if sign.search(read_bytes(path))), None):
            return found
    return None


def _contents(path: epath.Path, files: Files) -> _Contents:
    folders: dict[str, list[str]] = {}
    problems = []

    def images_in(folder: epath.Path, **limit: int) -> list[str]:
        images = []
        for parent, name in files.entries(folder, IMAGE_SUFFIXES | _OTHER_IMAGES, **limit):
            if posixpath.splitext(name)[1].lower() in IMAGE_SUFFIXES:
                images.append(f"{parent}/{name}")
            else:
                problems.append(Problem("image in a format that isn't read, left out", f"{parent}/{name}"))
        return images

    for folder in files.folders(path):
        if images := images_in(folder):
            folders[folder.name] = images
        else:
            problems.append(Problem("folder with no images, left out", str(folder)))
    return _Contents(path, folders, images_in(path, depth=0), problems)


def _find_splits(top: _Contents, files: Files) -> dict[str, _Contents]:
    """A folder called "train" may be a split or a class. What is in it and beside it tells which."""

    def inside(name: str) -> _Contents:
        contents = _contents(top.path / name, files)
        unzipped_twice = list(contents.folders) == [name] and not contents.loose
        return _contents(contents.path / name, files) if unzipped_twice else contents

    named = {name: inside(name) for name in top.folders if split_role(name)}
    nested = [contents for contents in named.values() if len(contents.folders) > 1]
    if 2 * len(named) > len(top.folders) or (nested and len(named) > 1):
        return named
    if nested and not nested[0].loose:
        others = [inside(name).folders.keys() for name in top.folders if name not in named]
        if not all(names and names.isdisjoint(nested[0].folders) for names in others):
            raise UserError(
                f"{nested[0].path} could be a split or a class. If it is a split, give it as the dataset, or name "
                "the other splits 'val' and 'test'. If it is a class, rename it."
            )
    return {"train": top}


def _find_classes(splits: Mapping[str, _Contents]) -> list[str]:
    """Those of the training split, and of each split that shares one with it. test/unknown/ adds none."""
    leader = min(splits.values(), key=lambda split: (split_role(split.path.name) != "train", -len(split.folders)))
    own = set(_class_names(leader))
    classes = own.union(*(names for split in splits.values() if own.intersection(names := _class_names(split))))
    if not leader.folders:
        found = f"its {len(leader.loose)} images are in no class folder" if leader.loose else "it holds no images"
        raise UserError(f"{leader.path}: {found}. {_LAYOUT}.")
    if generic := next((name for name in leader.folders if name.lower() in IMAGE_FOLDERS), None):
        raise UserError(
            f"{leader.path / generic} is not named like a class. If the class folders are inside it, give it as the "
            f"dataset. If this is a detection dataset, {FOR_DETECTION.lower()}."
        )
    if len(classes) == 1:
        raise UserError(
            f"{leader.path}: '{min(classes)}' is the only class, and there must be two or more. Add another, or, if "
            f"the class folders are inside it, give {leader.path / min(leader.folders)} as the dataset."
        )
    if _are_splits_in_other_words(classes):
        raise UserError(
            f"{leader.path}: the folders {', '.join(sorted(classes))} look like splits, not classes. "
            "Name them 'train', 'val' and 'test', with the class folders inside."
        )
    return sorted(classes)


def _class_names(contents: _Contents) -> list[str]:
    return [clean_class_name(name, f"{contents.path}/{name}") for name in contents.folders]


def _are_splits_in_other_words(names: Iterable[str]) -> bool:
    """Such as train_set and test_set; but not freight_train and steam_train."""
    roles = [next(filter(None, map(split_role, re.split(r"[\W_]", name))), None) for name in names]
    return all(roles) and len(set(roles)) > 1


def _read_split(origin: str, contents: _Contents, classes: Sequence[str]) -> Split:
    positions, names = {name: i for i, name in enumerate(classes)}, _class_names(contents)
    if not positions.keys() & names:
        raise UserError(
            f"{contents.path}: its images have no labels, as none is in a folder named after a class, such as "
            f"'{classes[0]}'. Sort them into class folders, or move this folder out of the dataset."
        )
    images = [image for found in contents.folders.values() for image in found]
    labels = [positions[name] for name, found in zip(names, contents.folders.values(), strict=True) for _ in found]
    problems = contents.problems + [Problem("image in no class folder, left out", image) for image in contents.loose]
    if split_role(contents.path.name) == "train":
        absent = sorted(positions.keys() - names)
        problems += [Problem("class that only another split has images of", f"'{name}'") for name in absent]
    return split_of_files(origin, classes, classified_annotations(images, labels), problems, "the folders' names")
