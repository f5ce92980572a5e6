"""The layouts of YOLO txt datasets: a data.yaml, a Darknet .data file, or a bare folder."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import yaml
from etils import epath

from yolo_jax.data.example import Problem, Split
from yolo_jax.data.images import IMAGE_SUFFIXES
from yolo_jax.data.limits import TOO_DEEP
from yolo_jax.data.sources.cleaning import clean_class_name
from yolo_jax.data.sources.dataset import Dataset, split_role
from yolo_jax.data.sources.files import Files, group_by_split, is_folder, read_bytes, read_lines
from yolo_jax.data.sources.yolo_labels import MOST_UNNAMED_CLASSES, Classes, is_names_file, read_names, read_split
from yolo_jax.errors import UserError, map_or_refuse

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
        or [path for path in yamls if b"names" in read_bytes(path) and "names" in _parse_yaml(path)]
        or list(files.walk(folder, {".data"}, depth=0))
        or list(files.walk(folder / "data", {".data"}, depth=0))
    )
    if len(found) > 1:
        raise UserError(f"{folder} describes several datasets. Give one of them: {', '.join(map(str, found))}.")
    if not found:
        return None
    return (open_yaml if found[0] in yamls else open_darknet)(found[0], files)


def open_folder(folder: epath.Path, files: Files) -> Dataset:
    """Splits come from lists such as train.txt, or else from the names of the images' folders."""
    name_files = [at / name for at, name in files.entries(folder, {".txt", ".names", ".labels"}) if is_names_file(name)]
    # The training split numbers the classes; another can only add to them.
    name_files.sort(
        key=lambda path: (path.parent != folder, "train" not in map(split_role, path.relative_to(folder).parts))
    )
    first, *others = [read_names(path) for path in name_files] or [[]]
    classes = first + [name for name in dict.fromkeys(name for names in others for name in names) if name not in first]
    for one, other in itertools.pairwise(sorted(name_files, key=lambda path: path.parent)):
        if one.parent == other.parent and read_names(one) != read_names(other):
            raise UserError(f"{one} and {other} name different classes. Make them agree, or remove one.")
    known = Classes(classes, folder, declared=False)
    readers = {
        path.stem: partial(_read_entries, f"{folder} ({path.stem})", [path.name], [folder], known, files)
        for path in files.walk(folder, {".txt"}, depth=0)
        if split_role(path.stem)
    }
    listed = set(map(split_role, readers))
    readers |= {
        name: partial(_read_images, f"{folder} ({name})", images, known, files)
        for name, images in group_by_split(files.paths(folder, IMAGE_SUFFIXES), folder).items()
        if not listed or (split_role(name) == "val" and "val" not in listed)
    }
    if not readers:
        raise UserError(
            f"{folder}: no dataset here. It holds no images, data.yaml, COCO JSON, VOC XML or prepared TFDS dataset. "
            "Check the path."
        )
    return _dataset(folder, classes, readers, [])


def _parse_yaml(path: epath.Path) -> dict[str, Any]:
    try:
        # BaseLoader builds nothing but text, lists and maps, so that a class called "no" is not False.
        settings = yaml.load(read_bytes(path, "YAML file"), yaml.BaseLoader)
    except RecursionError:
        raise UserError(f"{path}: {TOO_DEEP}. Check the file.") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path}: not valid YAML ({' '.join(str(error).split())}). Correct it.") from error
    return settings if isinstance(settings, dict) else {}


def _open_description(path: epath.Path, settings: Mapping[str, Any], files: Files) -> Dataset:
    settings = {key: value for key, value in settings.items() if value not in _NULLS}
    for key in (key for key in ("path", "nc") if not isinstance(settings.get(key, ""), str)):
        raise UserError(f"{path}: '{key}' must be one value, and not a list or a map.")
    if "kpt_shape" in settings:
        raise UserError(f"{path}: 'kpt_shape' means that its rows hold key points. Export the dataset as boxes.")
    # `path` is often one that only its author's machine has; then the file's own folder serves.
    root = files.locate(str(settings.get("path", "")), [path.parent])
    roots = list(dict.fromkeys([root or path.parent, path.parent]))
    roots += [path.parent.parent] * (path.suffix.lower() == ".data" and path.parent.name == "cfg")  # Darknet's own
    known = Classes(classes := _classes(path, settings, roots, files), roots[0], declared=True)
    if "default" in settings and not any(map(split_role, settings)):  # CVAT's name for a task with no subset
        settings["train"] = settings["default"]
    readers, notes = {}, []
    for name in filter(split_role, settings):
        entries = settings[name] if isinstance(settings[name], list) else [settings[name]]
        if not all(isinstance(entry, str) for entry in entries):
            raise UserError(f"{path}: '{name}' must be a folder of images, a .txt list of images, or a list of these.")
        # Roboflow names all three splits, whichever it has.
        if (split_role(name) == "test" or entries == ["../valid/images"]) and not any(
            files.locate_split(entry, roots) for entry in entries
        ):
            notes.append(f"the '{name}' images are not there, so that split is left out")
        else:
            readers[name] = partial(_read_entries, f"{path} ({name})", entries, roots, known, files)
    if not readers:
        raise UserError(
            f"{path} names no split. Add 'train' and 'val', each a folder of images or a .txt list of them."
        )
    return _dataset(path, classes, readers, notes)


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
    if not names and int(count or 0) > MOST_UNNAMED_CLASSES:
        raise UserError(f"{path}: {count} classes are past the limit of {MOST_UNNAMED_CLASSES:,}. Correct the number.")
    return names or [str(i) for i in range(int(count or 0))]


def _read_entries(
    origin: str, entries: Sequence[str], roots: Sequence[epath.Path], classes: Classes, files: Files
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
        if is_folder(path):
            found = list(files.paths(path, IMAGE_SUFFIXES))
        else:
            whole_folders, found = False, _listed_images(path, roots, files, problems)
        if not found:
            raise UserError(f"{origin}: no images in {path}. Give the folder that holds them, or a list of them.")
        images += found
    return read_split(origin, images, classes, files, problems, whole_folders=whole_folders)


def _listed_images(path: epath.Path, roots: Sequence[epath.Path], files: Files, problems: list[Problem]) -> list[str]:
    folders, name = list(map(str, dict.fromkeys([path.parent, *roots]))), str(path)
    return map_or_refuse(
        lambda line: files.locate_image(line[1].strip('"'), folders, f"{name}, line {line[0]}", problems),
        read_lines(path),
    )


def _read_images(origin: str, images: Sequence[str], classes: Classes, files: Files) -> Split:
    return read_split(origin, images, classes, files, [], whole_folders=True)


def _dataset(
    origin: epath.Path, classes: Sequence[str], readers: Mapping[str, Callable[[], Split]], notes: list[str]
) -> Dataset:
    if not classes:  # only the labels can tell how many there are, so every split is read now
        splits = dict(zip(readers, map_or_refuse(lambda read: read(), readers.values()), strict=True))
        highest = max((max(a.labels.tolist(), default=-1) for s in splits.values() for a in s.annotations), default=-1)
        classes = tuple(str(i) for i in range(highest + 1))
        notes += [f"no class names were found, so the classes are called 0 to {highest}"] * bool(classes)
        readers = {name: partial(replace, split, classes=classes) for name, split in splits.items()}
    return Dataset(str(origin), classes, readers, "YOLO txt", notes)
