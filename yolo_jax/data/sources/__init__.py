"""Opens a dataset in any of the formats, from what the user typed."""

import os
import re

from etils import epath

from yolo_jax.data.sources import coco, voc, yolo
from yolo_jax.data.sources.dataset import Dataset
from yolo_jax.data.sources.files import Files
from yolo_jax.errors import UserError

__all__ = ["Dataset", "open_dataset"]

# Only these exact names start a download: a bare "coco" is more likely a folder that isn't there.
DOWNLOADABLE = ("voc/2007", "voc/2012", "coco/2014", "coco/2017")
_TFDS_NAME = re.compile(r"[a-zA-Z]\w*(/\w[\w.-]*)?(:\d+\.\d+\.\d+)?")
_FILE_OPENERS = {".yaml": yolo.open_yaml, ".yml": yolo.open_yaml, ".data": yolo.open_darknet, ".json": coco.open_file}


def open_dataset(data: epath.PathLike, data_dir: epath.PathLike | None = None) -> Dataset:
    """Opens a dataset's folder, a data.yaml, a Darknet .data file, a COCO JSON file, or a TFDS name.

    A name is looked for in `data_dir`, by default TFDS_DATA_DIR or ~/tensorflow_datasets.
    """
    data, files = os.fspath(data), Files()
    path = epath.Path(data).expanduser().resolve()
    if not data or not path.exists():
        root = epath.Path(data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
        return _open_name(data, root.expanduser().resolve(), files)
    if path.is_dir():
        return _open_folder(path, files)
    if opener := _FILE_OPENERS.get(path.suffix.lower()):
        return opener(path, files)
    raise UserError(f"{path}: not a dataset. Give a data.yaml, a .data file, a COCO JSON file or a dataset's folder.")


def _open_folder(folder: epath.Path, files: Files) -> Dataset:
    # A folder may hold its labels in two formats, so those that say more come first.
    for open_format in (_open_prepared, yolo.open_described_folder, coco.open_folder, voc.open_folder):
        if dataset := open_format(folder, files):
            return dataset
    return yolo.open_folder(folder, files)


def _open_name(name: str, data_dir: epath.Path, files: Files) -> Dataset:
    if not _TFDS_NAME.fullmatch(name):
        raise UserError(f"{name}: no such file or folder. Check the path.")
    if dataset := _open_prepared(data_dir / name.replace(":", "/"), files):
        return dataset
    if name not in DOWNLOADABLE:
        raise UserError(
            f"{name}: no such file or folder, and no TFDS dataset of that name is prepared in {data_dir}. "
            f"Check the path or the data directory. The names that can be downloaded are {', '.join(DOWNLOADABLE)}."
        )
    from yolo_jax.data.sources.tfds_download import download_and_prepare

    return _open_folder(download_and_prepare(name, data_dir), Files())


def _open_prepared(folder: epath.Path, files: Files) -> Dataset | None:
    """The newest version of the TFDS dataset in or under `folder`, if there is one."""
    found = [path.parent for path in files.walk(folder, {".json"}, depth=3) if path.name == "features.json"]
    found = [path for path in found if "dataset_info.json" in files.names(path) and "incomplete." not in path.name]
    if not found:
        return None
    versions = [path for path in found if re.fullmatch(r"\d+\.\d+\.\d+", path.name)]
    if folder in found or len(found) == 1:
        chosen = min(found)
    elif versions == found and len({path.parent for path in found}) == 1:
        chosen = max(found, key=lambda path: [int(number) for number in path.name.split(".")])
    else:
        raise UserError(f"{folder} holds several TFDS datasets. Give one of them: {', '.join(map(str, found))}.")
    from yolo_jax.data.sources.tfds import open_prepared  # TFDS takes a second to import

    return open_prepared(chosen)
