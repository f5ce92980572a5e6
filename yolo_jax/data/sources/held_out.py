"""Chooses the images to validate on, for a dataset that has no validation split.

Near-duplicates form a group, and a hash of a group's contents decides whether it is held out, so the choice for one
group doesn't depend on the others. The cases in which it must (a small dataset, a video that gains or loses frames)
are covered by the user's cache, which remembers the side of every image that has been given one.
"""

import enum
import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from yolo_jax import hosts
from yolo_jax.data.example import Split
from yolo_jax.data.sources.cache import key_for, load_arrays, store_arrays
from yolo_jax.data.sources.checksums import checksums_of
from yolo_jax.data.sources.near_duplicates import Thumbnails, group_near_duplicates, have_near_duplicates, thumbnails_of
from yolo_jax.errors import UserError

# These are shares of the labelled images. The last is passed only where no smaller group can be held out.
EXPECTED_SHARE, LEAST_SHARE, GREATEST_SHARE = 0.1, 0.05, 0.25

Sides = Int[np.ndarray, "images"]
Group = Int[np.ndarray, "members"]


class Side(enum.IntEnum):
    UNDECIDED = 0
    TRAINING = 1
    HELD_OUT = 2
    NEITHER = 3  # a new image that is a near-duplicate of images on both sides


def choose_sides(split: Split) -> Sides:
    """Gives each image's Side. Both the training and the held-out side get at least one image with boxes."""
    labelled = np.array([len(annotation.boxes) > 0 for annotation in split.annotations])
    if labelled.sum() < 2:
        raise UserError(f"{split.origin}: one labelled image is too few to both train and validate on. Add more.")
    key, checksums = key_for("held out", split.origin), checksums_of(split).tolist()
    stored = load_arrays(key)
    remembered = dict(zip(stored["checksums"].tolist(), stored["sides"].tolist(), strict=True)) if stored else {}
    sides = hosts.from_first(np.array([remembered.get(each, Side.UNDECIDED) for each in checksums], np.int8))
    if sides.all() and _has_both_sides(sides, labelled):
        return sides

    thumbnails, names = thumbnails_of(split), [annotation.name for annotation in split.annotations]
    if hosts.is_first():  # Rounding could give another host other groups.
        groups = sorted(group_near_duplicates(thumbnails, names, checksums), key=lambda group: _draw(group, checksums))
        sides = _extend(sides, groups, split, labelled, thumbnails)
        if not _has_both_sides(sides, labelled):  # All the images of one side have been removed from the dataset.
            sides = _extend(np.zeros_like(sides), groups, split, labelled, thumbnails)
        remembered |= {each: side for each, side in zip(checksums, sides.tolist(), strict=True) if side != Side.NEITHER}
        known, their_sides = np.array([*remembered], np.uint64), np.array([*remembered.values()], np.int8)
        store_arrays(key, {"checksums": known, "sides": their_sides})
    return hosts.from_first(sides)


def _extend(
    earlier: Sides, groups: Sequence[Group], split: Split, labelled: Bool[np.ndarray, "images"], thumbnails: Thumbnails
) -> Sides:
    """Gives the undecided images a side, and moves no other. The groups are in the order of their draws."""
    sides, checksums = earlier.copy(), checksums_of(split).tolist()
    for group in groups:
        if earlier[group].any() and not earlier[group].all():
            sides[group] = _follow_their_group(earlier[group], thumbnails[group])

    undecided = [group for group in groups if not sides[group[0]]]
    total, held = labelled.sum(), labelled[sides == Side.HELD_OUT].sum()
    least, class_sizes = max(LEAST_SHARE * total, 1), _images_by_class(split, range(len(split)))

    def may_leave_training(group: Group) -> bool:
        """A group that has most of a class's images is needed to learn that class."""
        own_sizes = _images_by_class(split, group.tolist()) if len(group) > 1 else {}
        return all(2 * size <= class_sizes[label] for label, size in own_sizes.items())

    for group in undecided:
        size = labelled[group].sum()
        is_wanted = _draw(group, checksums) < EXPECTED_SHARE or (held < least and size > 0)
        if is_wanted and held + size <= max(GREATEST_SHARE * total, 1) and may_leave_training(group):
            sides[group], held = Side.HELD_OUT, held + size

    others = [group for group in undecided if not sides[group[0]] and labelled[group].any()]
    if held < least and (possible := [group for group in others if len(group) > 1 and may_leave_training(group)]):
        sides[min(possible, key=len)] = Side.HELD_OUT
    elif held < least:
        # These images are all of one scene, or of one for each class. Its last tenth shares the least with the rest.
        for group in others:
            members = group[labelled[group]]
            if len(members) > 1:
                last = members[-max(round(EXPECTED_SHARE * len(members)), 1) :]
                copies = members[np.isin(checksums_of(split)[members], checksums_of(split)[last])]
                sides[copies if len(copies) < len(members) else last] = Side.HELD_OUT
    sides[sides == Side.UNDECIDED] = Side.TRAINING
    return sides


def _follow_their_group(sides: Sides, thumbnails: Thumbnails) -> Sides:
    """Gives the sides of one group's images, some of which are new."""
    is_new, is_held, is_trained = (sides == side for side in (Side.UNDECIDED, Side.HELD_OUT, Side.TRAINING))
    if not is_trained.any():
        return np.full_like(sides, Side.HELD_OUT)
    unseen = thumbnails[is_held][~have_near_duplicates(thumbnails[is_held], thumbnails[is_trained])]
    sides = sides.copy()
    sides[is_new] = np.where(have_near_duplicates(thumbnails[is_new], unseen), Side.NEITHER, Side.TRAINING)
    return sides


def _draw(group: Group, checksums: Sequence[int]) -> float:
    """Gives a number from 0 to 1 that looks random, and depends only on the group's images."""
    least = min(checksums[index] for index in group.tolist())
    return int.from_bytes(hashlib.sha256(least.to_bytes(8)).digest()[:6]) / 2**48


def _images_by_class(split: Split, positions: Sequence[int]) -> Counter[int]:
    return Counter(label for index in positions for label in set(split.annotations[index].labels.tolist()))


def _has_both_sides(sides: Sides, labelled: Bool[np.ndarray, "images"]) -> bool:
    return {Side.TRAINING, Side.HELD_OUT} <= set(sides[labelled].tolist())
