"""The first host lists the images that are left, all hosts predict their shares, and the first joins the lines."""

import collections
import contextlib
import itertools
import json
import logging
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath
from tqdm import tqdm

from yolo_jax import hosts
from yolo_jax.bulk.labels import write_labels
from yolo_jax.bulk.ledger import Ledger, key_of, whole_path
from yolo_jax.bulk.parts import (
    PROGRESS,
    Entry,
    PartWriter,
    needing_temporary_space,
    part_names,
    read_parts,
    write_lines,
)
from yolo_jax.bulk.pictures import Answer, drawing
from yolo_jax.data.video import Frame
from yolo_jax.errors import UserError
from yolo_jax.inference import Unreadable
from yolo_jax.inference.addresses import Address, addresses
from yolo_jax.inference.inputs import Source, images_at
from yolo_jax.inference.predictor import Predictor
from yolo_jax.report.detections import as_record
from yolo_jax.stopping import StopRequest
from yolo_jax.storage import Claim, absolute, digest, names_in, read_content, to_path

logger = logging.getLogger(__name__)

RESULT, PICTURES, JOB = "detections.jsonl", "pictures", f"{PROGRESS}/job.json"


def predict_to_folder(
    model: Predictor[Any],
    sources: Sequence[str],
    out: epath.PathLike,
    *,
    split: str | None = None,
    data_dir: str | None = None,
    draw: bool = False,
    font: str | None = None,
    txt: bool = False,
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
                write_lines(claim, _left(claim), ledger.left())
            left = hosts.gather(ledger.count_images() - ledger.count_done() if is_first else 0, "the images")[0]
            parts, share = PartWriter(claim, _mark(job)), slice(hosts.index(), None, hosts.count())
        with StopRequest() as request, parts, (folder / _left(claim)).open("rb") as file:
            own = map(json.loads, itertools.islice(file, share.start, None, share.step))
            entries = request.watch(_predict(model, own, folder / PICTURES if draw else None, font))
            total, hidden = len(range(left)[share]), None if is_first else True
            with tqdm(total=total, unit=" images", disable=hidden, leave=False) as progress:
                for entry in entries:
                    parts.add(entry)
                    progress.total += not entry.is_last  # a video's length is known only at its end
                    progress.update()
        with hosts.together(), needing_temporary_space(sqlite3.Error):
            hosts.gather(None, "the last image")
            counts = _finish(ledger, claim, _mark(job)) if is_first else (0, 0)
            if txt and is_first:
                write_labels(claim, ledger, sources, model.classes)
            return hosts.gather(counts, "the result")[0]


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
        is_known = ledger.enter(entry, current=current)
        if not (is_known or entry.failed or may_drop):
            raise UserError(
                f"{folder} holds results for other images, such as {json.loads(entry.line)['image']}. "
                "Name those too, or choose a new --out."
            )
    ledger.drop_unfinished()
    if done := ledger.count_done():
        logger.info("%d of %d images are already done.", done, ledger.count_images())


def _predict(
    model: Predictor[Any], addressed: Iterator[Any], pictures: epath.Path | None, font: str | None
) -> Iterator[Entry]:
    waiting: collections.deque[Answer] = collections.deque()

    def images() -> Iterator[Source]:
        for fields in addressed:
            for number, image in enumerate(images_at(address := Address(*fields))):
                frame = image if isinstance(image, Frame) else None
                waiting.append(Answer(address, number, not frame or frame.is_last, frame if pictures else None))
                yield image

    answers: Iterator[Answer] = (waiting.popleft()._replace(result=result) for result in model.try_predict(images()))
    for address, frame, is_last, _, result in drawing(answers, pictures, font) if pictures else answers:
        if failed := isinstance(result, Unreadable):
            logger.warning("%s", result.error)
        yield Entry(
            key_of(address), address.stamp, bool(pictures), failed, json.dumps(as_record(result)), frame, is_last
        )


def _finish(ledger: Ledger, claim: Claim, mark: str) -> tuple[int, int]:
    for entry in read_parts(claim.folder, part_names(claim.folder, f"{mark}.{claim.token}")):
        ledger.enter(entry)
    ledger.drop_unfinished()
    if missing := ledger.count_images() - ledger.count_done():
        raise UserError(f"The lines of {missing} images are gone from {claim.folder / PROGRESS}. Run this again.")
    write_lines(claim, RESULT, (line for _, line in ledger.keyed_lines()))
    lists = [name for name in names_in(claim.folder / PROGRESS) if name.endswith(".left")]
    claim.check()
    for name in lists:
        (claim.folder / PROGRESS / name).unlink(missing_ok=True)
    logger.info("%d images: %s", ledger.count_images(), claim.folder / RESULT)
    return ledger.count_images(), ledger.count_failures()


def _left(claim: Claim) -> str:
    return f"{PROGRESS}/{claim.token}.left"
