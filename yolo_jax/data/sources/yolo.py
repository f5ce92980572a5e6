"""The layouts of YOLO txt datasets: a data.yaml, a Darknet .data file, or a bare folder."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import yaml
from etils import epath

from yolo_jax.data.example import Problem, Split
from yolo_jax.data.images import IMAGE_SUFFIXES
from yolo_jax.data.sources.cleaning import clean_class_name
from yolo_jax.data.sources.dataset import Dataset, split_role
from yolo_jax.data.sources.files import Files, group_by_split, read_bytes, read_lines
from yolo_jax.data.sources.yolo_labels import read_split
from yolo_jax.errors import UserError

logger = logging.getLogger(__name__)

_NULLS = ("", "~", "null", "Null", "NULL", "None")


def open_yaml(path: epath.Path, files: Files) -> Dataset:
    return _open_description(path, _parse_yaml(path), files)


def open_darknet(path: epath.Path, files: Files) -> Dataset:
    pairs = (line.partition("=") for _, line in read_lines(path))
    settings = {key.strip(): value.strip() for key, _, value in pairs}
    return _open_description(path, settings | {"nc": settings.get("classes", "")}, files)


def open_described_folder(folder: epath.Path, files: Files) -> Dataset | None:
    """The dataset that a data.yaml or a .data file in this folder describes, if there is one."""
    yamls = list(files.walk(folder, {".yaml", ".yml"}, depth=0))
    found = (
        [path for path in yamls if path.stem == "data"]
        or [path for path in yamls if "names" in _parse_yaml(path)]
        or list(files.walk(folder, {".data"}, depth=0))
    )
    if len(found) > 1:
        raise UserError(f"{folder} describes several datasets. Give one of them: {', '.join(map(str, found))}.")
    if not found:
        return None
    return (open_yaml if found[0] in yamls else open_darknet)(found[0], files)


def open_folder(folder: epath.Path, files: Files) -> Dataset:
    """Splits come from lists such as train.txt, or else from the names of the images' folders."""
    texts = list(files.walk(folder, {".txt", ".names"}))
    name_files = [path for path in texts if path.suffix == ".names" or path.name == "classes.txt"]
    classes = read_names(name_files[0]) if name_files else []
    if differing := next((path for path in name_files if read_names(path) != classes), None):
        raise UserError(f"{name_files[0]} and {differing} name different classes. Make them agree, or remove one.")
    readers = {
        path.stem: partial(_read_entries, f"{folder} ({path.stem})", [path.name], [folder], classes, files)
        for path in texts
        if split_role(path.stem) and path.parent == folder
    } or {
        name: partial(_read_images, f"{folder} ({name})", images, classes, files)
        for name, images in group_by_split(files.walk(folder, IMAGE_SUFFIXES), folder).items()
    }
    if not readers:
        raise UserError(
            f"{folder}: no dataset here. It holds no images, data.yaml, COCO JSON, VOC XML or prepared TFDS dataset. "
            "Check the path."
        )
    return _dataset(folder, classes, readers)


def _parse_yaml(path: epath.Path) -> dict[str, Any]:
    try:
        # BaseLoader builds nothing but text, lists and maps, so that a class called "no" is not False.
        settings = yaml.load(read_bytes(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path}: not valid YAML ({' '.join(str(error).split())}). Correct it.") from error
    return settings if isinstance(settings, dict) else {}


def _open_description(path: epath.Path, settings: Mapping[str, Any], files: Files) -> Dataset:
    settings = {key: value for key, value in settings.items() if value not in _NULLS}
    if "kpt_shape" in settings:
        raise UserError(f"{path}: 'kpt_shape' means that its rows hold key points. Export the dataset as boxes.")
    # `path` is often one that only its author's machine has; then the file's own folder serves.
    root = files.locate(str(settings.get("path", "")), [path.parent])
    roots = list(dict.fromkeys([root or path.parent, path.parent]))
    classes = _classes(path, settings, roots, files)
    readers = {}
    for name in filter(split_role, settings):
        entries = settings[name] if isinstance(settings[name], list) else [settings[name]]
        if not all(isinstance(entry, str) for entry in entries):
            raise UserError(f"{path}: '{name}' must be a folder of images, a .txt list of images, or a list of these.")
        if split_role(name) == "test" and not any(files.locate_split(entry, roots) for entry in entries):
            logger.info("%s: the '%s' images are not there, so that split is left out", path, name)
        else:
            readers[name] = partial(_read_entries, f"{path} ({name})", entries, roots, classes, files)
    if not readers:
        raise UserError(
            f"{path} names no split. Add 'train' and 'val', each a folder of images or a .txt list of them."
        )
    return _dataset(path, classes, readers)


def _classes(path: epath.Path, settings: Mapping[str, Any], roots: Sequence[epath.Path], files: Files) -> list[str]:
    names, count = settings.get("names", []), str(settings.get("nc", ""))
    if isinstance(names, str):
        names_file = files.locate(names, roots)
        if names_file is None:
            raise UserError(f"{path}: 'names' is {names!r}, which is no file. Give a list of names, or a file of them.")
        names = read_names(names_file)
    elif isinstance(names, dict):
        if missing := [i for i in range(len(names)) if str(i) not in names]:
            raise UserError(f"{path}: 'names' has no class {missing[0]}. Number the names from 0, with no gaps.")
        names = [names[str(i)] for i in range(len(names))]
    names = [clean_class_name(name, f"{path}, names[{i}]") for i, name in enumerate(names)]
    if count and not (count.isdecimal() and len(names) in (0, int(count))):
        raise UserError(f"{path}: the number of classes is {count}, but there are {len(names)} names. Make them agree.")
    return names or [str(i) for i in range(int(count or 0))]


def read_names(path: epath.Path) -> list[str]:
    lines = read_lines(path)
    for expected, (number, _) in enumerate(lines, 1):
        if number != expected:
            raise UserError(f"{path}, line {expected}: a blank line may or may not be a class. Name it or remove it.")
    return [clean_class_name(name, str(path)) for _, name in lines]


def _read_entries(
    origin: str, entries: Sequence[str], roots: Sequence[epath.Path], classes: Sequence[str], files: Files
) -> Split:
    """A split given as folders of images and lists of images."""
    images: list[str] = []
    problems: list[Problem] = []
    whole_folders = True
    for entry in entries:
        path = files.locate_split(entry, roots)
        if path is None:
            raise UserError(
                f"{origin}: no such file or folder as {entry} in {' or '.join(map(str, roots))}. Correct it."
            )
        if path.is_dir():
            found = [str(image) for image in files.walk(path, IMAGE_SUFFIXES)]
        else:
            whole_folders, folders = False, list(dict.fromkeys([path.parent, *roots]))
            found = [files.locate_image(line, folders, f"{path}, line {n}", problems) for n, line in read_lines(path)]
        if not found:
            raise UserError(f"{origin}: no images in {path}. Give the folder that holds them, or a list of them.")
        images += found
    return read_split(origin, images, classes, files, problems, whole_folders=whole_folders)


def _read_images(origin: str, images: Sequence[epath.Path], classes: Sequence[str], files: Files) -> Split:
    return read_split(origin, [str(image) for image in images], classes, files, [], whole_folders=True)


def _dataset(origin: epath.Path, classes: Sequence[str], readers: Mapping[str, Callable[[], Split]]) -> Dataset:
    if classes:
        return Dataset(str(origin), classes, readers)
    # Only the labels can tell how many classes there are, so every split is read now.
    splits = {name: read() for name, read in readers.items()}
    highest = max((max(a.labels.tolist(), default=-1) for s in splits.values() for a in s.annotations), default=-1)
    numbers = tuple(str(i) for i in range(highest + 1))
    if numbers:
        logger.warning("%s: no class names were found, so the classes are called 0 to %d", origin, highest)
    return Dataset(str(origin), numbers, {name: partial(replace, s, classes=numbers) for name, s in splits.items()})
