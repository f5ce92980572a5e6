"""A new run's first variables: made anew, or taken from weights as far as they fit."""

import logging
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

from yolo_jax.compiling import compiler_options
from yolo_jax.data.classes import pair_classes
from yolo_jax.layers.focus import kernel_for_focus, kernel_without_focus
from yolo_jax.models import ModelSpec, initialise, is_head
from yolo_jax.recipes import as_flag
from yolo_jax.weights import Weights
from yolo_jax.weights.darknet_order import convs_in_file_order
from yolo_jax.weights.shapes import check_fit, variable_shapes

logger = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]


def fitting_part(weights: Weights, spec: ModelSpec) -> Weights:
    """What the run's choice of parts leaves of the weights: with another neck or head, only the backbone.

    YOLOv5's 6×6 stem and Focus are two forms of one conv, so either loads as the other.
    """
    old = weights.spec
    if old.cfg or spec.cfg or old.builder or spec.builder or old.parts.backbone != spec.parts.backbone:
        return weights
    arrays = traverse_util.flatten_dict(weights.variables, sep="/")
    if old.architecture.focus != spec.architecture.focus and spec.parts.backbone in ("cspdarknet", "cspdarknet-spp"):
        places, convert = ("backbone/stem/", "backbone/focus/conv/"), kernel_for_focus
        if old.architecture.focus:
            places, convert = (places[1], places[0]), kernel_without_focus
        arrays[f"params/{places[0]}kernel"] = convert(arrays[f"params/{places[0]}kernel"])
        arrays = {name.replace(*places): array for name, array in arrays.items()}
    if len({(each.parts.neck, each.parts.head, each.parts.pyramid == "none") for each in (old, spec)}) > 1:
        arrays = {name: array for name, array in arrays.items() if name.split("/")[1] == "backbone"}
    return Weights(old, traverse_util.unflatten_dict(arrays, sep="/"))


def check_weights(model: nn.Module, spec: ModelSpec, weights: Weights, source: str) -> None:
    """Everything but the head must fit, unless one of the two is only the start of the other."""
    found = {name: array.shape for name, array in in_our_names(weights, spec).items() if not is_head(name)}
    needed = {name: shape for name, shape in variable_shapes(model).items() if not is_head(name)}
    theirs, shared = weights.spec, [name for name in needed if name in found]
    if shared and _is_partial(weights, spec):
        needed = {name: needed[name] for name in shared}
    elif (theirs.task, spec.task) == ("detection", "classification"):
        found = {name: found[name] for name in shared}
    own, chosen = vars(theirs.architecture), vars(spec.architecture)
    differing = [name for name in ("backbone", "focus", "halve_last") if own[name] != chosen[name]]
    flags = [as_flag(f"model.{name}", own[name]) for name in ("family", "depth", "width", *differing)]
    remedy = "its own --cfg" if theirs.cfg else " ".join(flags)
    check_fit(found, needed, source, f"Choose the recipe of its model, or {remedy}.")


def first_variables(model: nn.Module, spec: ModelSpec, weights: Weights | None, seed: int) -> dict[str, Any]:
    shapes, loaded = variable_shapes(model), in_our_names(weights, spec) if weights else {}
    body = {name: loaded[name] for name in shapes if name in loaded and not is_head(name)}

    def make_the_rest(key: jax.Array) -> dict[str, jax.Array]:
        arrays = traverse_util.flatten_dict(initialise(model, key), sep="/")
        return {name: array for name, array in arrays.items() if name not in body}

    new = jax.device_get(jax.jit(make_the_rest, compiler_options=compiler_options())(jax.random.key(seed)))
    if weights:
        kept = _head_rows(new, loaded, spec, weights.spec)
        logger.info(_describe_loading(body, new, bool(kept), spec, weights.spec))
        new |= kept
    return traverse_util.unflatten_dict(body | new, sep="/")


def _is_partial(weights: Weights, spec: ModelSpec) -> bool:
    if not weights.has_head or (weights.spec.task, spec.task) == ("classification", "detection"):
        return True
    is_darknet = weights.spec.architecture.family != "yolov5" and not weights.spec.builder
    return is_darknet and len(jax.tree.leaves(weights.variables)) < sum(
        len(conv.arrays) for conv in convs_in_file_order(weights.spec)
    )


def in_our_names(weights: Weights, spec: ModelSpec) -> Arrays:
    """A cfg has no names, so to or from one, convs are paired by their order."""
    arrays = traverse_util.flatten_dict(weights.variables, sep="/")
    if (weights.spec.cfg is None and spec.cfg is None) or weights.spec.builder or spec.builder:
        return arrays
    theirs, ours = (
        sorted(convs_in_file_order(each), key=lambda conv: -1 if conv.level is None else conv.level)
        for each in (weights.spec, spec)
    )
    names: dict[str, str] = {}
    for of_head in (False, True):
        lists = ([conv for conv in convs if (conv.level is not None) == of_head] for convs in (theirs, ours))
        for old, new in zip(*lists, strict=False):
            names |= zip(old.arrays, new.arrays, strict=True) if len(old.arrays) == len(new.arrays) else {}
    return {names.get(name, f"{name} (unpaired)"): array for name, array in arrays.items()}


def _head_rows(new: Arrays, loaded: Arrays, spec: ModelSpec, old: ModelSpec) -> Arrays:
    """The head, with the old rows for boxes, objectness and known classes. Empty if the old head has another form."""
    fixed, head = 5 if spec.task == "detection" else 0, [name for name in new if is_head(name)]

    def form(array: np.ndarray, of: ModelSpec) -> tuple[float, ...]:
        return *array.shape[:-1], array.shape[-1] / (fixed + len(of.classes))

    if old.task != spec.task or any(
        name not in loaded or form(loaded[name], old) != form(new[name], spec) for name in head
    ):
        return {}
    # The last axis is anchors × (x, y, w, h, objectness, classes), or a classifier's classes.
    rows = pair_classes(spec.classes, old.classes)
    sources, known = np.concatenate([np.arange(fixed), fixed + rows]), np.concatenate([np.ones(fixed, bool), rows >= 0])
    kept = {}
    for name in head:
        old_rows = loaded[name].reshape(*new[name].shape[:-1], -1, fixed + len(old.classes))[..., sources]
        kept[name] = np.where(known, old_rows, new[name].reshape(old_rows.shape)).reshape(new[name].shape)
    return kept


def _describe_loading(body: Arrays, new: Arrays, kept_head: bool, spec: ModelSpec, old: ModelSpec) -> str:
    loaded, fresh = (sum(name.endswith("/kernel") and not is_head(name) for name in each) for each in (body, new))
    convs = f"Loaded {loaded} of the {loaded + fresh} convs before the head"
    if not kept_head:
        return f"{convs}. Made anew: {f'the other {fresh}, and ' if fresh else ''}the head."
    unknown = [name for name, row in zip(spec.classes, pair_classes(spec.classes, old.classes), strict=True) if row < 0]
    return (
        f"{convs}, and the head for {'boxes, objectness and ' if spec.task == 'detection' else ''}"
        f"{len(spec.classes) - len(unknown)} of {len(spec.classes)} classes. "
        f"Made anew: {', '.join(unknown) or 'nothing'}."
    )
