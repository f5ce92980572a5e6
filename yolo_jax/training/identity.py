"""Short texts that change when a user's code changes, so that a different run is never taken for the same one."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

from yolo_jax.storage import digest

MAX_DEPTH = 12
_MARKS = ("update", "initial_state", "gain")


def name_of(part: Any) -> str:
    while isinstance(part, functools.partial):
        part = part.func
    return getattr(part, "__name__", type(part).__name__)


def identify_part(part: Any) -> str:
    """A user's function or callable object, by its code and the values that it was given or refers to."""
    return f"{name_of(part)} ({digest(_traits(part, MAX_DEPTH))})"


def _traits(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, str | int | float | None):
        yield repr(value)
    elif isinstance(value, bytes) or (hasattr(value, "__array__") and not isinstance(value, type)):
        yield value
    else:
        yield name_of(value)
        for member in _members(value) if depth else ():
            yield from _traits(member, depth - 1)


def _members(value: Any) -> list[Any]:
    """What a value's behaviour depends on. A library's functions and classes are known by their names alone."""
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, dict):
        return [item for pair in value.items() for item in pair]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords, *map(vars(value).get, _MARKS)]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(function := inspect.unwrap(value), types.FunctionType):
        if function.__module__.startswith("yolo_jax.") or "site-packages" in function.__code__.co_filename:
            return []
        seen = inspect.getclosurevars(function)
        # A list that a function only refers to is usually one that it records into.
        referred = {name: x for name, x in (*seen.nonlocals.items(), *seen.globals.items()) if not isinstance(x, list)}
        return [
            function.__code__,
            function.__defaults__,
            function.__kwdefaults__,
            vars(function),
            sorted(referred.items()),
        ]
    if isinstance(value, type):
        return [inspect.getattr_static(value, name, None) for name in ("__call__", *_MARKS)]
    if callable(value) or dataclasses.is_dataclass(value):
        return [type(value), getattr(value, "__dict__", None)]
    return []
