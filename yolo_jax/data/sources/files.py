"""Finding and reading a user's files."""

import functools
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial

from etils import epath

from yolo_jax.data.example import Annotation, Problem, Split
from yolo_jax.data.images import IMAGE_SUFFIXES, upright_size
from yolo_jax.data.limits import MOST_BYTES
from yolo_jax.data.sources.dataset import split_role
from yolo_jax.data.sources.stamps import note
from yolo_jax.errors import UserError, map_or_refuse
from yolo_jax.storage import absolute, is_remote, names_in, read_content, to_path
from yolo_jax.threads import map_ahead, reading_threads

IMAGE_FOLDERS = ("jpegimages", "images", "imgs", "img")
_NEVER_FOLDERS = IMAGE_SUFFIXES | {".txt", ".xml", ".json"}


class Files:
    """Answers from listings, made once per folder: in a bucket, a question about each file would be a request."""

    def __init__(self, *, keep_listings: bool = True) -> None:
        self._keep_listings = keep_listings
        self._listings: dict[str, frozenset[str]] = {}

    def names(self, folder: epath.PathLike) -> frozenset[str]:
        """What is in a folder, without hidden files and macOS's leavings. Empty if there is no such folder."""
        key = os.fspath(folder)
        if key not in self._listings:
            note(key)
            try:
                names = names_in(epath.Path(folder))
            except NotADirectoryError:
                names = set()
            except OSError as error:
                raise _cannot_read(folder, error) from error
            self._listings[key] = frozenset(name for name in names if name[0] != "." and name != "__MACOSX")
        return self._listings[key] if self._keep_listings else self._listings.pop(key)

    def walk(self, folder: epath.Path, suffixes: Collection[str], depth: int = 16) -> Iterator[epath.Path]:
        """The files with these suffixes, in order of name, down to `depth` folders below. Links are followed."""
        return (parent / name for parent, name in self.entries(folder, suffixes, depth))

    def entries(
        self, folder: epath.Path, suffixes: Collection[str], depth: int = 16
    ) -> Iterator[tuple[epath.Path, str]]:
        """Like `walk`, as folders and names: making a million paths takes long."""
        for name in sorted(self.names(folder)):
            suffix = name[name.rfind(".") :].lower()
            if suffix in suffixes:
                yield folder, name
            elif depth and suffix not in _NEVER_FOLDERS and _can_enter(folder, name):
                yield from self.entries(folder / name, suffixes, depth - 1)

    def paths(self, folder: epath.Path, suffixes: Collection[str], depth: int = 16) -> Iterator[str]:
        """Like `walk`, as texts."""
        last, start = None, ""
        for parent, name in self.entries(folder, suffixes, depth):
            if parent is not last:
                last, start = parent, posixpath.join(parent, "")
            yield start + name

    def folders(self, folder: epath.Path) -> list[epath.Path]:
        """Those directly in `folder` that `walk` would enter."""
        names = (name for name in self.names(folder) if posixpath.splitext(name)[1].lower() not in _NEVER_FOLDERS)
        return [folder / name for name in sorted(names) if _can_enter(folder, name)]

    def locate(self, written: str, folders: Sequence[epath.Path]) -> epath.Path | None:
        """A path from a label file or a list, taken from the first of `folders` that has it.

        It may be Windows's, or start in a folder that only another machine has, so its ever shorter tails are tried.
        """
        path = self._locate(written, map(os.fspath, folders))
        return None if path is None else to_path(path)

    def _locate(self, written: str, folders: Iterable[str]) -> str | None:
        tail, folders = posixpath.expanduser(written).replace("\\", "/").rstrip("/"), list(folders)
        while tail:
            for folder in folders:
                path = tail if is_remote(tail) else posixpath.join(folder, tail)
                if self._exists(path := str(absolute(path)) if is_remote(path) else posixpath.normpath(path)):
                    return path
            tail = tail.partition("/")[2]
        return None

    def locate_split(self, written: str, folders: Sequence[epath.Path]) -> epath.Path | None:
        """Like `locate`, but a tail that does not say which images it means, such as `images`, is not enough."""
        path, parts = self.locate(written, folders), written.replace("\\", "/").rstrip("/").split("/")
        whole = "/".join(part for part in parts if part not in (".", ".."))
        if (
            parts[0] == ".."
            and path
            and (inside := absolute(folders[-1] / whole)) != path
            and self._exists(str(inside))
        ):
            raise UserError(
                f"{written} could be {path} or, as Roboflow means it, {inside}. Write the one that you mean."
            )
        if path is None or split_role(parts[-1]) or not is_folder(path):
            return path
        tails = ["/".join(parts[start:]) for start, part in enumerate(parts) if split_role(part)]
        from_elsewhere = parts[0] == "" or ":" in parts[0]
        if from_elsewhere and not tails:
            return path
        places = [
            absolute(folder / posixpath.expanduser(tail)) for folder in folders for tail in (written, whole, *tails)
        ]
        return path if path in places or "://" in written else None

    def _exists(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        try:
            return name in self.names(folder)
        except UserError:  # a folder above the dataset may allow passing through it, but not listing it
            note(path)
            return epath.Path(path).exists()

    def locate_image(self, written: str, folders: Sequence[str], place: str, problems: list[Problem]) -> str:
        path = self._locate(written, folders)
        if path is None:
            raise missing_image(written, folders, place)
        if not path.endswith(written.replace("\\", "/").lstrip("./")):
            problems.append(Problem("image that is not where its path says, found by the path's end", place))
        return path

    def counterparts(self, folder: epath.Path, old: Collection[str], new: Collection[str]) -> list[epath.Path]:
        """`folder` with its last part that is among `old` exchanged for one of `new`: images/val gives labels/val."""
        for part in (folder, *folder.parents):
            if part.name.lower() in old:
                siblings = [name for name in sorted(self.names(part.parent)) if name.lower() in new]
                return [part.parent / name / folder.relative_to(part) for name in siblings]
        return []


def is_folder(path: epath.Path) -> bool:
    note(path)
    return path.is_dir()


def stem_of(path: str) -> str:
    return posixpath.splitext(path.rpartition("/")[2])[0]


def group_by_split(paths: Iterable[str], root: epath.Path) -> dict[str, list[str]]:
    """Files by the folder, on their way from `root`, that is named like a split."""
    groups: dict[str, list[str]] = defaultdict(list)
    start = len(str(root))
    name_for = functools.cache(lambda folder: next(filter(None, map(_split_of, folder[start:].split("/"))), ""))
    for path in paths:
        groups[name_for(path.rpartition("/")[0])].append(path)
    if "" in groups:
        groups["other" if "train" in map(split_role, groups) else "train"] = groups.pop("")
    return dict(groups)


def _split_of(folder: str) -> str | None:
    """train_set and test2 are not splits' own names, but their images must not be mixed."""
    decorated = re.fullmatch(r"(?:obj_)?([a-z]+?)[_ -]?(?:set|data|images|imgs|\d+)", folder.lower())
    return folder if split_role(folder) else decorated and split_role(decorated[1])


def read_bytes(path: epath.PathLike, kind: str = "label file") -> bytes:
    """`kind` sets the limit on its size."""
    note(path)
    try:
        if is_remote(path) or os.path.getsize(path) <= MOST_BYTES[kind]:
            return read_content(path)
    except OSError as error:
        raise _cannot_read(path, error) from error
    raise UserError(f"{path}: past the limit of {MOST_BYTES[kind] // 2**20:,} MiB for a {kind}. Check it, or split it.")


def read_all(paths: Sequence[str]) -> Iterator[bytes | UserError]:
    """Label files: from a bucket, many at once."""

    def read(path: str) -> bytes | UserError:
        try:
            return read_bytes(path)
        except UserError as error:
            return error

    if not (paths and is_remote(paths[0])):
        return map(read, paths)
    return map_ahead(read, paths, reading_threads(remote=True))


def decode_text(content: bytes, path: epath.PathLike) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: not UTF-8 text, at byte {error.start}. Save it as UTF-8.") from error


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each after its number."""
    return [(number, line) for number, line in enumerate(map(str.strip, text.splitlines()), 1) if line]


def read_lines(path: epath.Path) -> list[tuple[int, str]]:
    return numbered_lines(decode_text(read_bytes(path, "list"), path))


def labelled_extent(
    image: str, height: float, width: float, place: str, problems: list[Problem]
) -> tuple[tuple[float, float], tuple[int, int] | None]:
    """What to divide pixel coordinates by, and the size that the labels state, if they do."""
    if 1 <= height < float("inf") and 1 <= width < float("inf"):
        return (height, width), (round(height), round(width))
    problems.append(Problem("image with no stated size, measured instead", place))
    return upright_size(read_bytes(image, "image"), image), None


def split_of_files(
    origin: str,
    classes: Sequence[str],
    annotations: list[Annotation],
    problems: list[Problem],
    labels_at: str,
    class_ids: Sequence[int | str | None] = (),
) -> Split:
    """A split whose annotations are named by their images' paths."""
    annotations = _once_each(origin, annotations, problems)
    read, remote = partial(_read_image, annotations), any(is_remote(each.name) for each in annotations[:1])
    return Split(
        origin, tuple(classes), annotations, read, tuple(problems), labels_at, remote=remote, class_ids=class_ids
    )


def _once_each(origin: str, annotations: list[Annotation], problems: list[Problem]) -> list[Annotation]:
    by_name: dict[str, Annotation] = {}

    def add(each: Annotation) -> None:
        if (first := by_name.setdefault(each.name, each)) is each:
            return
        if (first.boxes.tobytes(), first.labels.tobytes()) != (each.boxes.tobytes(), each.labels.tobytes()):
            raise UserError(f"{origin}: two entries with different labels lead to {each.name}. Merge or correct them.")
        problems.append(Problem("image that is listed again, used once", each.name))

    map_or_refuse(add, annotations)
    return list(by_name.values())


def missing_image(written: str, folders: Iterable[epath.PathLike], place: str) -> UserError:
    looked_in = ", ".join(map(str, dict.fromkeys(folders)))
    return UserError(f"{place}: the image {written} is not in {looked_in}. Put it there, or remove its entry.")


def _can_enter(folder: epath.Path, name: str) -> bool:
    if name == "lost+found" or not is_folder(child := folder / name):
        return False
    links_back_up = f"{os.path.realpath(folder)}/".startswith(f"{os.path.realpath(child)}/")
    return not links_back_up


def _read_image(annotations: Sequence[Annotation], index: int) -> bytes:
    return read_bytes(annotations[index].name, "image")


def _cannot_read(path: epath.PathLike, error: OSError) -> UserError:
    if isinstance(error, FileNotFoundError) and os.path.islink(path):
        return UserError(f"{path}: a link to a file that is not there. Restore it, or remove the link.")
    return UserError(f"{path}: can't be read ({error.strerror or error}). Check that it exists and is readable.")
