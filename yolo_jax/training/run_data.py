"""The images that a run trains and validates on. A run that has begun keeps its own division of them."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from etils import epath

from yolo_jax.config import Config
from yolo_jax.data.classes import are_nameless
from yolo_jax.data.example import Split
from yolo_jax.data.sources import Dataset, open_classified, open_dataset
from yolo_jax.data.sources.checksums import checksums_of, identify_split
from yolo_jax.data.sources.descriptions import read_names
from yolo_jax.data.sources.division import GivenSplits, Move, apply_moves, as_held_out, choose_moves
from yolo_jax.errors import UserError
from yolo_jax.storage import absolute, to_path
from yolo_jax.training import first_format
from yolo_jax.training.run_folder import Record, read_record
from yolo_jax.weights.saved import BEST_MODEL

logger = logging.getLogger(__name__)


class RunData(NamedTuple):
    dataset: Dataset
    training: Split
    validation: Split
    moves: list[Move]
    taken_from: Record | None  # the earlier run whose division this is
    fresh_moves: Callable[[], list[Move]]  # gives those that a new run would make


def open_run_data(config: Config, earlier: Sequence[Record] = ()) -> RunData:
    """Divides the data as the first of the earlier runs that had the very same data did, or else anew."""
    opener = open_dataset if config.task == "detection" else open_classified
    dataset = opener(str(config.data), config.data_dir)
    given = _with_names(dataset.given_splits(), config.names)
    fresh_moves = functools.cache(lambda: choose_moves(given))
    record, moves = next(_earlier_moves(given, earlier), None) or (None, fresh_moves())
    training, validation = (
        dataclasses.replace(split, classes=given.training.classes) for split in dataset.for_training(moves)
    )
    return RunData(dataset, training, validation, moves, record, fresh_moves)


def identify_data(training: Split, validation: Split, version: int) -> dict[str, str | None]:
    """Gives the data's entries in a record of this format version."""
    identify = first_format.identify_split if version == 1 else identify_split
    return {"training data": identify(training), "validation data": identify(validation)}


def held_out_by(weights: epath.PathLike, dataset: Dataset) -> Split | None:
    """Gives those of the dataset's images that the run behind these weights held out, however the data has changed.

    Gives None if the weights are not a run's, or if the run held out none of these images.
    """
    path = to_path(weights)
    folder = path.parent if path.name == BEST_MODEL else path
    if not folder.is_dir() or not (record := read_record(folder)):
        return None
    if record.moves is not None and not any(move.use == "validation" for move in record.moves):
        return None
    try:
        given, moves = dataset.given_splits(), record.moves
    except UserError:  # No run can have been trained on this dataset.
        return None
    if moves is None:
        _, moves = next(_earlier_moves(_with_names(given, record.config.names), [record]), (None, None))
    if moves is None and given.validation is None and _is_named_by(record.config, dataset):
        raise UserError(
            f"{dataset.origin} has changed since {folder} was trained, and that run is too old to have a list of its "
            "held-out images. Score it on images that it has never seen, or on all of these with --split train."
        )
    held = {int(move.checksum, 16) for move in moves or () if move.use == "validation"}
    positions = [index for index, each in enumerate(checksums_of(given.training).tolist()) if each in held]
    return as_held_out(given.training, positions) if positions else None


def _is_named_by(config: Config, dataset: Dataset) -> bool:
    """A dataset's origin is its data.yaml, also when its folder was named."""
    origin, named = to_path(dataset.origin), absolute(str(config.data))
    return named == origin or (named == origin.parent and origin.suffix in (".yaml", ".yml", ".data"))


def _earlier_moves(given: GivenSplits, records: Sequence[Record]) -> Iterator[tuple[Record, list[Move]]]:
    """Gives each run that had the very same data, with its moves."""
    of_first_format = functools.cache(lambda: list(first_format.possible_moves(given)))
    identify = functools.cache(lambda version, *moves: identify_data(*apply_moves(given, moves), version))
    for record in records:
        for moves in of_first_format() if record.moves is None else [record.moves]:
            if identify(record.version, *moves).items() <= record.inputs.items():
                yield record, moves


def _with_names(given: GivenSplits, names_file: str | None) -> GivenSplits:
    training, validation = given
    if not (names_file and are_nameless(training.classes)):
        return given
    names = tuple(read_names(to_path(names_file)))
    if len(names) != len(training.classes):
        return given
    logger.info("The dataset has no class names, so it takes those of %s.", names_file)
    validation = None if validation is None else dataclasses.replace(validation, classes=names)
    return GivenSplits(dataclasses.replace(training, classes=names), validation)
