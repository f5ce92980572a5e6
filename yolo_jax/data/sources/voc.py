"""Pascal VOC: an XML file per image, with or without ImageSets."""

import posixpath
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple
from xml.etree import ElementTree

from etils import epath

from yolo_jax.data.example import Annotation, Problem, Split
from yolo_jax.data.images import IMAGE_SUFFIXES
from yolo_jax.data.sources.cleaning import NO_LABEL_FILE, WrittenBox, clean_annotation, clean_class_name
from yolo_jax.data.sources.dataset import Dataset, split_role
from yolo_jax.data.sources.files import (
    IMAGE_FOLDERS,
    Files,
    group_by_split,
    labelled_extent,
    missing_image,
    read_bytes,
    read_lines,
    split_of_files,
)
from yolo_jax.errors import UserError

_LABEL_FOLDERS = ("annotations", "annotation", "labels", "xml", "xmls")


class _Labels(NamedTuple):
    filename: str
    height: float
    width: float
    objects: list[tuple[str, list[float], bool]]  # the class, the corners, and whether it is difficult


def open_folder(folder: epath.Path, files: Files) -> Dataset | None:
    # The classes are known only from the objects, so every split's files are parsed now.
    labels = {path: parsed for path in files.walk(folder, {".xml"}) if (parsed := _parse(path))}
    if not labels:
        return None
    classes = sorted({name for parsed in labels.values() for name, _, _ in parsed.objects})
    reader = _Reader(folder, labels, classes, files)
    lists: dict[str, list[epath.Path]] = {}
    for path in files.walk(folder, {".txt"}, depth=4):
        if path.parts[-3:-1] == ("ImageSets", "Main") and split_role(path.stem):
            lists.setdefault(path.stem, []).append(path)
    readers = {name: partial(reader.read_listed, name, paths) for name, paths in lists.items()} or {
        name: partial(reader.read_unlisted, name, paths) for name, paths in group_by_split(labels, folder).items()
    }
    return Dataset(str(folder), classes, readers)


def _parse(path: epath.Path) -> _Labels | None:
    try:
        root = ElementTree.fromstring(read_bytes(path))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{path}: not valid XML ({error}). Correct it, and save it as UTF-8.") from error
    if root.tag != "annotation":
        return None
    objects = []
    for number, element in enumerate(root.findall("object"), 1):
        place = f"{path}, object {number}"
        name, box = clean_class_name(element.findtext("name"), place), element.find("bndbox")
        if box is None:
            raise UserError(f"{place}: it has no <bndbox>. Add one, or remove the object.")
        corners = [_number(box.findtext(tag), tag, place) for tag in ("xmin", "ymin", "xmax", "ymax")]
        objects.append((name, corners, element.findtext("difficult", "").strip().lower() in ("1", "true")))
    height, width = (_number(root.findtext(f"size/{tag}") or "0", tag, str(path)) for tag in ("height", "width"))
    return _Labels(root.findtext("filename", "").strip(), height, width, objects)


def _number(text: str | None, tag: str, place: str) -> float:
    try:
        return float(text or "")
    except ValueError:
        found = "missing" if text is None else repr(text)
        raise UserError(f"{place}: <{tag}> is {found}. It must be a number of pixels, such as 12 or 12.5.") from None


class _Reader:
    """Pairs parsed XML files with their images."""

    def __init__(
        self, root: epath.Path, labels: Mapping[epath.Path, _Labels], classes: Sequence[str], files: Files
    ) -> None:
        self.root, self.labels, self.files = root, labels, files
        self.positions = {name: i for i, name in enumerate(classes)}
        self.paths_by_stem = {path.with_suffix(""): path for path in labels}
        self.images_for = cache(self._images_for)

    def read_listed(self, name: str, lists: Sequence[epath.Path]) -> Split:
        problems: list[Problem] = []
        annotations = []
        folders = [path.parents[2] / "Annotations" for path in lists]
        for path, folder in zip(lists, folders, strict=True):
            for number, line in read_lines(path):
                stem = folder / (posixpath.splitext(line)[0] if line.lower().endswith(tuple(IMAGE_SUFFIXES)) else line)
                if stem in self.paths_by_stem:
                    annotations.append(self._annotation(self.paths_by_stem[stem], problems))
                else:
                    image = self._image(stem.parent, stem.name, "", f"{path}, line {number}")
                    annotations.append(_background(image, problems))
        return self._split(name, annotations, problems, folders)

    def read_unlisted(self, name: str, paths: Sequence[epath.Path]) -> Split:
        problems: list[Problem] = []
        annotations = [self._annotation(path, problems) for path in paths]
        folders = list(dict.fromkeys(path.parent for path in paths))
        images = {image for folder in folders for image in self.images_for(folder).values()}
        unlabelled = images - {annotation.name for annotation in annotations}
        annotations += [_background(image, problems) for image in sorted(unlabelled)]
        return self._split(name, annotations, problems, folders)

    def _split(
        self, name: str, annotations: list[Annotation], problems: list[Problem], folders: Sequence[epath.Path]
    ) -> Split:
        labels_at = ", ".join(f"{folder}/*.xml" for folder in folders)
        return split_of_files(f"{self.root} ({name})", list(self.positions), annotations, problems, labels_at)

    def _annotation(self, path: epath.Path, problems: list[Problem]) -> Annotation:
        labels, place = self.labels[path], str(path)
        image = self._image(path.parent, path.stem, labels.filename, place)
        boxes = [
            WrittenBox(f"{place}, object {number}", corners, self.positions[name], difficult=difficult)
            for number, (name, corners, difficult) in enumerate(labels.objects, 1)
        ]
        extent, size = labelled_extent(image, labels.height, labels.width, place, problems)
        return clean_annotation(image, boxes, problems, extent=extent, size=size)

    def _image(self, label_folder: epath.Path, stem: str, filename: str, place: str) -> str:
        # Files get renamed and <filename> stays behind, so the XML file's own name counts first.
        images = self.images_for(label_folder)
        if image := images.get(stem) or images.get(posixpath.splitext(filename)[0]):
            return image
        raise missing_image(f"{stem}.*", self._image_folders(label_folder), place)

    def _image_folders(self, label_folder: epath.Path) -> list[epath.Path]:
        return [*self.files.counterparts(label_folder, _LABEL_FOLDERS, IMAGE_FOLDERS), label_folder]

    def _images_for(self, label_folder: epath.Path) -> dict[str, str]:
        """Paths by stem, of the images that a folder of XML files describes."""
        folders = reversed(self._image_folders(label_folder))
        return {path.stem: str(path) for folder in folders for path in self.files.walk(folder, IMAGE_SUFFIXES, depth=0)}


def _background(image: str, problems: list[Problem]) -> Annotation:
    problems.append(Problem(NO_LABEL_FILE, image))
    return clean_annotation(image, [], problems)
