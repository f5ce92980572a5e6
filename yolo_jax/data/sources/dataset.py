"""A dataset's splits, and the choice of which to train and validate on."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from yolo_jax.data.example import Annotation, Problem, Split
from yolo_jax.errors import UserError

logger = logging.getLogger(__name__)

HELD_OUT_FRACTION = 0.1
_SPLIT_NAME = re.compile(r"(?:(trainval)|(train)(?:ing)?|(val)(?:id|idation)?|(test)(?:ing)?)(?:[_-]?\d{4})?")


def split_role(name: str) -> str | None:
    """What a split's name says that it is for: train, val, test or trainval. "Valid" and "val2017" are both val."""
    match = _SPLIT_NAME.fullmatch(name.lower())
    return "".join(match.groups("")) if match else None


class Dataset:
    """Splits that number their classes alike. Each is read when it is first asked for."""

    def __init__(
        self,
        origin: str,
        classes: Iterable[str],
        readers: Mapping[str, Callable[[], Split]],
        kind: str = "",
        notes: Sequence[str] = (),
    ) -> None:
        """`kind` names its format. `notes` are what the user is to be told whenever it is opened."""
        self.origin, self.kind, self.notes = origin, kind, notes
        self.classes = tuple(classes)
        self.split_names = tuple(readers)
        self._readers = readers
        self._splits: dict[str, Split] = {}

    def split(self, name: str) -> Split:
        """The split of this name, or of one that means the same."""
        own_name = self.own_name(name)
        if own_name not in self._splits:
            self._splits[own_name] = self.read(own_name)
            log_problems(self._splits[own_name].origin, self._splits[own_name].problems)
        return self._splits[own_name]

    def read(self, name: str) -> Split:
        """Like `split`, but neither kept nor logged: for a dataset that is made of others."""
        return self._readers[self.own_name(name)]()

    def for_training(self) -> tuple[Split, Split]:
        """The splits to train and to validate on. Both have labels, and no image is in both."""
        name = self._find("train") or self._find("trainval") or self._only_name()
        if name is None:
            raise UserError(f"{self.origin} has no training split. Name one of {', '.join(self.split_names)} 'train'.")
        train, validation_name = _require_boxes(self.split(name)), self._find("val")
        if validation_name is None or validation_name == name:
            train, validation = _hold_out(train, "there is no separate validation split")
        else:
            train, validation = _separate(train, self.split(validation_name))
        return _require_boxes(train), _require_boxes(validation)

    def for_evaluation(self, name: str | None = None, *, labelled: bool = True) -> Split:
        """The named split; by default the validation split, or the only one. "held-out" is what a run validates on."""
        if name == "held-out" or not (name or self._only_name() or self._find("val")):
            return self.for_training()[1]
        if name is None and split_role(self._only_name() or "") in ("train", "trainval"):
            logger.warning(
                "%s has only training images. For those that a run left out, use --split held-out", self.origin
            )
        split = self.split(name or self._only_name() or "val")
        return _require_boxes(split) if labelled or not len(split) else split

    def own_name(self, name: str) -> str:
        own_name = self._find(name)
        if own_name is None:
            raise UserError(f"{self.origin} has no split '{name}'. Choose one of: {', '.join(self.split_names)}.")
        return own_name

    def _only_name(self) -> str | None:
        return self.split_names[0] if len(self.split_names) == 1 else None

    def _find(self, name: str) -> str | None:
        if name in self.split_names:
            return name
        role = split_role(name)
        alike = [own_name for own_name in self.split_names if role and split_role(own_name) == role]
        if len(alike) > 1:
            raise UserError(f"{self.origin}: '{name}' could mean {' or '.join(alike)}. Keep or name only one of them.")
        return alike[0] if alike else None


def log_problems(origin: str, problems: Sequence[Problem]) -> None:
    first_places = {problem.kind: problem.place for problem in reversed(problems)}
    for kind, count in Counter(problem.kind for problem in problems).items():
        logger.warning("%s: %d × %s; the first is %s", origin, count, kind, first_places[kind])


def without_boxes(split: Split) -> UserError | None:
    if not len(split):
        return UserError(f"{split.origin}: it has no images. Add some, or use another split.")
    if not any(len(annotation.boxes) for annotation in split.annotations):
        return UserError(
            f"{split.origin}: no boxes in its {len(split)} images. Labels were looked for in "
            f"{split.labels_at or 'its records'}. Put them there, or use a split that has labels."
        )
    return None


def _require_boxes(split: Split) -> Split:
    if error := without_boxes(split):
        raise error
    return split


def _hold_out(split: Split, reason: str) -> tuple[Split, Split]:
    has_boxes = np.array([len(annotation.boxes) > 0 for annotation in split.annotations])
    if has_boxes.sum() < 2:
        raise UserError(f"{split.origin}: one labelled image is too few to both train and validate on. Add more.")
    # RandomState's stream is frozen, so that a newer NumPy holds out the same images.
    order = np.random.RandomState(0).permutation(len(split))
    labelled, backgrounds = order[has_boxes[order]], order[~has_boxes[order]]
    held = {
        *labelled[: max(1, round(HELD_OUT_FRACTION * len(labelled)))].tolist(),
        *backgrounds[: int(HELD_OUT_FRACTION * len(backgrounds))].tolist(),
    }
    logger.warning("%s: %s, so %d of its %d images are held out", split.origin, reason, len(held), len(split))
    train = _without(split, held)
    return train, replace(_without(split, set(range(len(split))) - held), origin=f"{split.origin} (held out)")


def _separate(train: Split, validation: Split) -> tuple[Split, Split]:
    """Leaves each image in only one split: in validation, unless that would take too much from training."""
    in_train, in_validation = _shared_images(train, validation)
    if not in_train:
        return train, validation
    message = "%s: %d images are in both the training and the validation split, and are left out of this one"
    if len(train) - len(in_train) >= len(in_train):
        logger.warning(message, train.origin, len(in_train))
        return _without(train, in_train), validation
    if len(in_validation) < len(validation):
        logger.warning(message, validation.origin, len(in_validation))
        return train, _without(validation, in_validation)
    return _hold_out(train, "every validation image is also a training image")


def _shared_images(first: Split, second: Split) -> tuple[set[int], set[int]]:
    """The positions, in each, of the images that are in both. Only those that look alike by their labels are read."""

    def hints(annotation: Annotation) -> tuple[Hashable, Hashable]:
        # Classified images all have the same box, and each class may have a 1.jpg, so the classes count too.
        file_name = annotation.name.rpartition("/")[2]
        return annotation.name, (file_name, annotation.boxes.tobytes(), annotation.labels.tobytes())

    def digests(split: Split, others: Iterable[Annotation]) -> dict[int, bytes]:
        known = {hint for annotation in others for hint in hints(annotation)}
        suspects = (i for i, annotation in enumerate(split.annotations) if not known.isdisjoint(hints(annotation)))
        return {i: hashlib.sha256(split.read_image(i)).digest() for i in suspects}

    ours = digests(first, second.annotations)
    theirs = digests(second, (first.annotations[i] for i in ours))  # so a large `first` is never held as hints
    common = set(ours.values()) & set(theirs.values())
    return {i for i in ours if ours[i] in common}, {i for i in theirs if theirs[i] in common}


def _without(split: Split, left_out: set[int]) -> Split:
    kept = [i for i in range(len(split)) if i not in left_out]
    return replace(
        split, annotations=[split.annotations[i] for i in kept], read_image=partial(_read_kept, split.read_image, kept)
    )


def _read_kept(read_image: Callable[[int], bytes], kept: Sequence[int], index: int) -> bytes:
    return read_image(kept[index])
