"""Student's intervals over seeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE = 0.95


class Interval(NamedTuple):
    mean: float
    margin: float  # half its width; infinite for one value

    @property
    def excludes_zero(self) -> bool:
        return abs(self.mean) > self.margin


def interval(values: Sequence[float]) -> Interval:
    """For the mean of independent values that are about normal. For a paired comparison, give the differences."""
    count = len(values)
    if count < 2:
        return Interval(values[0], np.inf)
    quantile = stats.t.ppf((1 + CONFIDENCE) / 2, count - 1)
    return Interval(float(np.mean(values)), float(quantile * np.std(values, ddof=1) / np.sqrt(count)))
