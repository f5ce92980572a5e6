"""The first host lists the images that are left, all hosts predict their shares, and the first joins the lines."""

import contextlib
import itertools
import json
import logging
import pathlib
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from etils import epath
from tqdm import tqdm

from yolo_jax import hosts
from yolo_jax.bulk.ledger import Ledger, key_of, needing_temporary_space, whole_path
from yolo_jax.bulk.parts import PROGRESS, Entry, PartWriter, part_names, read_parts
from yolo_jax.errors import UserError
from yolo_jax.inference import Unreadable
from yolo_jax.inference.addresses import Address, addresses
from yolo_jax.inference.predictor import Predictor
from yolo_jax.report.detections import as_record, draw_detections
from yolo_jax.stopping import StopRequest
from yolo_jax.storage import Claim, absolute, digest, names_in, read_content, to_path
from yolo_jax.threads import map_ahead

logger = logging.getLogger(__name__)

RESULT, PICTURES, JOB = "detections.jsonl", "pictures", f"{PROGRESS}/job.json"
DRAWING_THREADS = 8


def predict_to_folder(
    model: Predictor[Any],
    sources: Sequence[str],
    out: epath.PathLike,
    *,
    split: str | None = None,
    data_dir: str | None = None,
    draw: bool = False,
) -> tuple[int, int]:
    """Gives the counts of all the sources' images, and of the unreadable ones."""
    folder = to_path(out)
    job = {"settings": model.identity(), "sources": [json.dumps([str(absolute(x)), split, data_dir]) for x in sources]}
    with contextlib.ExitStack() as cleanup:
        with hosts.together(), needing_temporary_space(sqlite3.Error):
            hosts.agree(model.identity() | {"the list of sources": digest(job["sources"]), "draw": draw})
            if is_first := hosts.is_first():
                _earlier_sources(folder, job)  # to refuse before a long listing
                drawn = f"{absolute(folder / PICTURES)}/"
                images = (each for source in sources for each in addresses(source, split, data_dir))
                ledger = Ledger(each for each in images if not whole_path(each).startswith(drawn))
                cleanup.callback(ledger.close)
                if not ledger.count_existing():
                    raise UserError(f"{sources[0]}: no such file or folder, or none of its images. Check the path.")
                _enter_earlier(ledger, folder, job, draw=draw)
            claim = cleanup.enter_context(Claim(folder))
            if is_first:
                claim.write(JOB, json.dumps(job).encode())
                _write_lines(claim, _left(claim), (f"[{position}, {address}]" for position, address in ledger.left()))
            left = hosts.gather(ledger.count_images() - ledger.count_lines() if is_first else 0, "the images")[0]
            parts, share = PartWriter(claim, _mark(job)), slice(hosts.index(), None, hosts.count())
        with StopRequest() as request, parts, (folder / _left(claim)).open("rb") as file:
            own = map(json.loads, itertools.islice(file, share.start, None, share.step))
            entries = request.watch(_predict(model, own, folder / PICTURES if draw else None))
            total, hidden = len(range(left)[share]), None if is_first else True
            for entry in tqdm(entries, total=total, unit=" images", disable=hidden, leave=False):
                parts.add(entry)
        with hosts.together(), needing_temporary_space(sqlite3.Error):
            hosts.gather(None, "the last image")
            return hosts.gather(_finish(ledger, claim, _mark(job)) if is_first else (0, 0), "the result")[0]


def _mark(job: dict[str, Any]) -> str:
    """In the name of each part, so that those of a job that started at the same time are never taken for its own."""
    return digest([json.dumps(job["settings"])])


def _earlier_sources(folder: epath.Path, job: dict[str, Any]) -> list[str]:
    """Of the last job in the folder, which must have had the same settings."""
    try:
        earlier = json.loads(read_content(folder / JOB))
    except FileNotFoundError:
        if RESULT in names_in(folder):
            raise UserError(f"{folder / RESULT} exists, and is never overwritten. Choose a new --out.") from None
        return []
    before, now = earlier["settings"], job["settings"]
    changed = [f"{name} was {old}, and is now {now.get(name)}" for name, old in before.items() if old != now.get(name)]
    if changed and part_names(folder, _mark(earlier)):
        raise UserError(
            f"{folder} holds other results: {'; '.join(changed)}. Repeat its settings, or choose a new --out."
        )
    return earlier["sources"]


def _enter_earlier(ledger: Ledger, folder: epath.Path, job: dict[str, Any], *, draw: bool) -> None:
    """Images that could not be read are tried again. Those that have left a source's folder leave the result."""
    may_drop = set(_earlier_sources(folder, job)) <= set(job["sources"])
    for entry in read_parts(folder, part_names(folder, _mark(job))):
        current = not entry.failed and entry.drawn >= draw
        is_known = ledger.enter(entry.key, entry.stamp, entry.line, failed=False, current=current)
        if not (is_known or entry.failed or may_drop):
            raise UserError(
                f"{folder} holds results for other images, such as {json.loads(entry.line)['image']}. "
                "Name those too, or choose a new --out."
            )
    if done := ledger.count_lines():
        logger.info("%d of %d images are already done.", done, ledger.count_images())


def _predict(model: Predictor[Any], numbered: Iterator[Any], pictures: epath.Path | None) -> Iterator[Entry]:
    def finish(pair: tuple[Any, tuple[int, Address]]) -> Entry:
        result, (position, address) = pair
        if isinstance(result, Unreadable):
            logger.warning("%s", result.error)
        elif pictures is not None:
            draw_detections(pictures / f"{position:06d}-{epath.Path(result.image).stem}.jpg", address, result)
        line = json.dumps(as_record(result))
        return Entry(key_of(address), address.stamp, pictures is not None, isinstance(result, Unreadable), line)

    asked, answered = itertools.tee((position, Address(*address)) for position, address in numbered)
    pairs = zip(model.try_predict(each for _, each in asked), answered, strict=True)
    return map(finish, pairs) if pictures is None else map_ahead(finish, pairs, DRAWING_THREADS)


def _finish(ledger: Ledger, claim: Claim, mark: str) -> tuple[int, int]:
    for entry in read_parts(claim.folder, part_names(claim.folder, f"{mark}.{claim.token}")):
        ledger.enter(entry.key, entry.stamp, entry.line, failed=entry.failed)
    if missing := ledger.count_images() - ledger.count_lines():
        raise UserError(f"The lines of {missing} images are gone from {claim.folder / PROGRESS}. Run this again.")
    _write_lines(claim, RESULT, ledger.lines())
    lists = [name for name in names_in(claim.folder / PROGRESS) if name.endswith(".left")]
    claim.check()
    for name in lists:
        (claim.folder / PROGRESS / name).unlink(missing_ok=True)
    logger.info("%d images: %s", ledger.count_images(), claim.folder / RESULT)
    return ledger.count_images(), ledger.count_failures()


def _left(claim: Claim) -> str:
    return f"{PROGRESS}/{claim.token}.left"


def _write_lines(claim: Claim, name: str, lines: Iterable[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with needing_temporary_space(OSError), open(draft := pathlib.Path(folder, "lines"), "w") as file:
            file.writelines(f"{line}\n" for line in lines)
        claim.write(name, draft)
