"""What a Cloud Storage bucket needs, and epath has no word for. It is all done with epath's own client, gcsfs."""

import base64
import contextlib
import os
import pathlib
from collections.abc import Iterator
from typing import Any

from etils import epath
from etils.epath.backend import fsspec_backend

from yolo_jax.errors import BucketError

reached: dict[str, str] = {}  # a path in each bucket that this process has used
_CLIENTS = ("gcsfs", "aiohttp", "google.auth", "google.api_core", "requests")


def is_remote(path: epath.PathLike) -> bool:
    return os.fspath(path).startswith("gs://")


def client(path: epath.PathLike) -> Any:
    """By default it keeps listings for ever, and so misses, or cuts short, what another process has written."""
    filesystem = fsspec_backend.fs(path)
    reached.setdefault(_split(path)[0], os.fspath(path))
    filesystem.dircache.use_listings_cache = False
    filesystem.dircache.clear()
    return filesystem


def is_clients_error(error: BaseException | None) -> bool:
    return type(error).__module__.startswith(_CLIENTS)


@contextlib.contextmanager
def naming(path: epath.PathLike) -> Iterator[None]:
    """The client has already tried again. A missing object is the only failure that says anything about the file."""
    try:
        yield
    except FileNotFoundError:
        raise
    except Exception as error:
        raise BucketError(f"{path}: {str(error).strip() or type(error).__name__}") from error


def generation(path: epath.PathLike) -> int:
    """It changes with every write, and is 0 if there is no such object."""
    with contextlib.suppress(FileNotFoundError), naming(path):
        return int(client(path).call("GET", "b/{}/o/{}", *_split(path), json_out=True)["generation"])
    return 0


def answers(path: epath.PathLike) -> bool:
    """Whether its bucket does, if only to refuse."""
    try:
        generation(f"gs://{_split(path)[0]}/{_split(path)[1] or '-'}")
    except BucketError as error:
        return not (is_clients_error(error.__cause__) or isinstance(error.__cause__, TimeoutError))
    return True


def upload(path: epath.PathLike, content: bytes | pathlib.Path, over: int | None = None) -> bool:
    """An object appears whole or not at all. False if its generation was no longer `over`."""
    filesystem = client(path)
    with naming(path):
        try:
            if isinstance(content, bytes):
                filesystem.pipe_file(os.fspath(path), content, if_generation_match=over)
            else:
                filesystem.put_file(str(content), os.fspath(path), if_generation_match=over)
        except FileNotFoundError:
            raise OSError("there is no such bucket") from None
        except OSError as error:
            if isinstance(error, FileExistsError) or type(error).__name__ == "GenerationMismatchError":
                return False
            raise
    return True


def objects_under(prefix: str) -> Iterator[tuple[str, str]]:
    """Gives each path that starts with the prefix, with its generation, in order of name."""
    return ((path, about["generation"]) for path, about in _listing(prefix))


def md5_digests_in(folder: str) -> dict[str, bytes]:
    """Gives the MD5 digest of each object in a folder, without reading any. A composite object has none."""
    listed = _listing(f"{folder}/", delimiter="/")
    return {path: base64.b64decode(about["md5Hash"]) for path, about in listed if about.get("md5Hash")}


def _listing(prefix: str, **query: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Asks for a page at a time, as the client's own listing is all in memory."""
    bucket, start = _split(prefix)
    page: dict[str, Any] = {}
    while "items" not in page or "nextPageToken" in page:
        with contextlib.suppress(FileNotFoundError), naming(prefix):
            token, page = page.get("nextPageToken"), {}
            page = client(prefix).call(
                "GET", "b/{}/o", bucket, prefix=start or None, pageToken=token, json_out=True, **query
            )
        yield from ((f"gs://{bucket}/{each['name']}", each) for each in page.setdefault("items", []))


def _split(path: epath.PathLike) -> tuple[str, str]:
    bucket, _, name = os.fspath(path).removeprefix("gs://").partition("/")
    return bucket, name
