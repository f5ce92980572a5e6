"""A run's curves."""

import io
import math
from collections.abc import Sequence
from typing import Any

from etils import epath
from matplotlib.figure import Figure

from yolo_jax.recipes import flatten

NOT_PLOTTED = ("step", "epoch", "skipped", "fitness")
COLUMNS = 4


def save_curves(path: epath.Path, lines: Sequence[dict[str, Any]]) -> None:
    """One panel for each value in metrics.jsonl."""
    lines = [flatten(line) for line in lines]
    names = sorted({name for line in lines for name in line if name not in NOT_PLOTTED})
    rows = math.ceil(len(names) / COLUMNS)
    figure = Figure(figsize=(3.4 * COLUMNS, 2.8 * rows), layout="tight")
    for index, name in enumerate(names, start=1):
        axes = figure.add_subplot(rows, COLUMNS, index, xlabel="update")
        axes.plot(*zip(*((line["step"], line[name]) for line in lines if name in line), strict=True), marker=".")
        axes.set_title(name, parse_math=False)
        axes.grid(alpha=0.3)
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    path.write_bytes(picture.getvalue())
