"""Prints results on a terminal."""

from yolo_jax.text import Lines


def show(*lines: object, flush: bool = False) -> None:
    """Prints each argument on a line of its own, with users' text escaped. Only a `Lines` may span several."""
    print(Lines(map(str, lines)), flush=flush)
