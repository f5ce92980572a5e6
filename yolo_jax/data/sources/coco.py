"""COCO JSON: one file, or one per split."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from etils import epath

from yolo_jax.data.example import Annotation, Problem, Split
from yolo_jax.data.limits import TOO_DEEP
from yolo_jax.data.sources.cleaning import WrittenBox, clean_annotation, clean_class_name
from yolo_jax.data.sources.dataset import Dataset, split_role
from yolo_jax.data.sources.files import Files, is_folder, labelled_extent, read_bytes, split_of_files
from yolo_jax.errors import UserError, map_or_refuse

_LISTS = ("images", "annotations", "categories")
_OTHER_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")  # in COCO's own download
_EXPECTED = {
    "categories": "A category needs a whole-number or text id, and a name",
    "images": "An image needs an id, a file_name, and numbers as its width and height",
    "annotations": "An annotation needs an image_id, a category_id and a bbox of four numbers: [x, y, width, height]",
}
_MALFORMED = (KeyError, TypeError, ValueError, OverflowError, AttributeError)
Document = dict[str, Any]


def open_file(path: epath.Path, files: Files) -> Dataset:
    document = _parse(path)
    if not _is_coco(document):
        raise UserError(f"{path}: not COCO annotations. It must be an object with the lists {', '.join(_LISTS)}.")
    return _open(path, {path: document}, files)


def open_folder(folder: epath.Path, files: Files) -> Dataset | None:
    paths = list(files.walk(folder, {".json"}, depth=2))
    paths = [path for path in paths if not path.name.startswith(_OTHER_TASKS)] or paths
    documents = {path: document for path in paths if _is_coco(document := _parse(path, maybe_stray=True))}
    return _open(folder, documents, files) if documents else None


def _open(origin: epath.Path, documents: Mapping[epath.Path, Document], files: Files) -> Dataset:
    paths: dict[str, epath.Path] = {}
    for path in documents:
        name = _split_name(path) or ("train" if len(documents) == 1 else path.stem)
        if paths.setdefault(name, path) != path:
            raise UserError(
                f"{paths[name]} and {path} are both the split '{name}'. Give one of them, or move one away."
            )
    # The training split numbers the classes; another can only add to them.
    by_precedence = sorted(paths, key=lambda name: split_role(name) != "train")
    categories = {name: _categories(paths[name], documents[paths[name]]) for name in by_precedence}
    classes = list(dict.fromkeys(name for by_id in categories.values() for name in by_id.values()))
    readers = {
        name: partial(_read_split, path, documents[path], categories[name], classes, files)
        for name, path in paths.items()
    }
    return Dataset(str(origin), classes, readers, "COCO")


def _parse(path: epath.Path, *, maybe_stray: bool = False) -> Any:
    def without_outline(entry: Document) -> Document:
        entry.pop("segmentation", None)  # nine tenths of COCO's size
        return entry

    try:
        document = json.loads(read_bytes(path, "JSON file"), object_hook=without_outline)
        return {"annotations": [], **document} if _is_unlabelled(document) else document
    except RecursionError:
        raise UserError(f"{path}: {TOO_DEEP}. Check the file.") from None
    except ValueError as error:
        if maybe_stray and (text := getattr(error, "doc", None)) and not any(f'"{key}"' in text for key in _LISTS):
            return None
        raise UserError(f"{path}: not valid JSON ({error}). Correct it, or export it again.") from error


def _is_unlabelled(document: Any) -> bool:
    """As COCO's test splits are."""
    return isinstance(document, dict) and document.keys() <= {"images", "categories", "info", "licenses"}


def _is_coco(document: Any) -> bool:
    return isinstance(document, dict) and all(isinstance(document.get(key), list) for key in _LISTS)


def _split_name(path: epath.Path) -> str | None:
    """val2017 from instances_val2017.json, and valid from valid/_annotations.coco.json."""
    folder = path.parent.parent if path.parent.name.lower() == "annotations" else path.parent
    return next(filter(split_role, [*re.split(r"[\W_]", path.stem)[::-1], folder.name]), None)


def _entries(path: epath.Path, document: Document, key: str) -> Iterator[tuple[str, Any]]:
    start = f"{path}, {key}"
    return ((f"{start}[{i}]", entry) for i, entry in enumerate(document[key]))


@contextmanager
def _reading(place: str, key: str) -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        raise _malformed(place, key, error) from error


def _malformed(place: str, key: str, error: Exception) -> UserError:
    return UserError(f"{place}: {f'{error} is missing' if isinstance(error, KeyError) else error}. {_EXPECTED[key]}.")


def _key(written: Any) -> int | str:
    """One spelling for an id, which a file may give as 7, 7.0 and "7"."""
    if isinstance(written, str):
        return int(written) if written.isdecimal() else written
    if int(written) != written:
        raise ValueError(f"the id {written} is not whole")
    return int(written)


def _categories(path: epath.Path, document: Document) -> dict[int | str, str]:
    """Class names by category id, in order of id."""
    names: dict[int | str, str] = {}
    for place, category in _entries(path, document, "categories"):
        with _reading(place, "categories"):
            key, name = _key(category["id"]), clean_class_name(category["name"], place)
        if names.setdefault(key, name) != name:
            raise UserError(f"{place}: the id {key} is also that of '{names[key]}'. Give each category its own.")
    # Roboflow adds a category 0 that is only the parent of the others.
    if 0 in names and any(c.get("supercategory") == names[0] != c["name"] for c in document["categories"]):
        used = (entry.get("category_id") for entry in document["annotations"] if isinstance(entry, dict))
        if not any(category_id in (0, "0") for category_id in used):
            del names[0]
    return {key: names[key] for key in sorted(names, key=lambda key: (isinstance(key, str), key))}


def _image_folders(path: epath.Path) -> list[str]:
    """Where this file's images may be. A split's own folders come first, as splits may use the same file names."""
    names = dict.fromkeys(filter(None, (_split_name(path), path.stem.removeprefix("instances_"))))
    if "val" in map(split_role, names):
        names |= dict.fromkeys(("val", "valid", "validation"))
    patterns = [pattern.format(name) for name in names for pattern in ("{}", "images/{}", "{}/images")]
    patterns += ["", "images", "JPEGImages", "data"]
    folders = [root / pattern for root in (path.parent, path.parent.parent) for pattern in patterns]
    return [str(folder) for folder in folders if is_folder(folder)]


def _read_split(
    path: epath.Path,
    document: Document,
    categories: Mapping[int | str, str],
    classes: Sequence[str],
    files: Files,
) -> Split:
    spelled = {_key(each["id"]): each["id"] for each in document["categories"]}
    own = {
        name: spelled[key] if isinstance(spelled[key], str) else key for key, name in reversed(list(categories.items()))
    }
    class_ids = list(map(own.get, classes))
    images: dict[int | str, tuple[str, Document]] = {}
    for place, image in _entries(path, document, "images"):
        with _reading(place, "images"):
            if images.setdefault(_key(image["id"]), (place, image))[1] is not image:
                raise UserError(f"{place}: an earlier image has the id {image['id']} too. Give each image its own.")

    positions = {name: i for i, name in enumerate(classes)}
    boxes: dict[int | str, list[WrittenBox]] = {key: [] for key in images}

    def add_box(placed: tuple[str, Any]) -> None:
        place, entry = placed
        try:
            image_key, category_key = _key(entry["image_id"]), _key(entry["category_id"])
            x, y, width, height = map(float, entry["bbox"])
            crowd, difficult = bool(int(entry.get("iscrowd") or 0)), entry.get("difficult") == 1
            area = float(entry.get("area") or math.nan)  # exporters that have no area write 0
        except _MALFORMED as error:
            raise _malformed(place, "annotations", error) from error
        if image_key not in images:
            raise UserError(f"{place}: no image has the id {image_key}. Add the image, or remove the annotation.")
        if category_key not in categories:
            raise UserError(f"{place}: no category has the id {category_key}. Add it to the categories.")
        label = positions[categories[category_key]]
        boxes[image_key].append(WrittenBox(place, (x, y, x + width, y + height), label, crowd, difficult, area))

    map_or_refuse(add_box, _entries(path, document, "annotations"))
    if any(boxes.values()) and all(max(box.corners) < 1.5 for found in boxes.values() for box in found):
        raise UserError(f"{path}: every bbox is in fractions of its image. COCO's are in pixels: multiply them out.")

    folders, problems = _image_folders(path), list[Problem]()

    def annotate(key: int | str) -> Annotation:
        place, image = images[key]
        with _reading(place, "images"):
            written, height, width = image["file_name"], float(image.get("height") or 0), float(image.get("width") or 0)
        name = files.locate_image(str(written), folders, place, problems)
        extent, size = labelled_extent(name, height, width, place, problems)
        image_id = image["id"] if isinstance(image["id"], str) else key
        return clean_annotation(name, boxes.pop(key), problems, extent=extent, size=size, image_id=image_id)

    annotations = map_or_refuse(annotate, images)
    return split_of_files(str(path), classes, annotations, problems, f"the annotations of {path}", class_ids)
