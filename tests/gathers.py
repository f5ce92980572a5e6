"""Finds the gathers that a TPU is bad at in a lowered program."""

import math
import re

GATHER = re.compile(r'"stablehlo\.gather".*: \(tensor<([\dx]*)x(\w+)>, tensor<([\dx]*)x\w+>\)')


def slow_gathers(text, pixels):
    """Returns those with `pixels` indices or more, and those from batches of float images with a last axis of 3."""
    lines = [line for line in text.splitlines() if '"stablehlo.gather"' in line]
    assert lines
    slow = []
    for line in lines:
        operand, dtype, indices = GATHER.search(line).groups()
        operand, indices = ([int(side) for side in shape.split("x")] for shape in (operand, indices))
        count = math.prod(indices[: int(re.search(r"index_vector_dim = (\d+)|$", line)[1] or 0)])
        if count >= pixels or ("f" in dtype and len(operand) >= 4 and operand[-1] == 3):
            slow.append((operand, dtype, indices))
    return slow
