import sys

import jax
import numpy as np
import pytest
from samples import assert_close

from yolo_jax.compiling import CPU_OPTIONS, Recompiled, compiler_options
from yolo_jax.losses import ciou_loss


def test_the_steps_options_change_no_value(monkeypatch):
    """With wide vectors, CIoU's arctangent is wrong."""
    monkeypatch.setenv("XLA_FLAGS", "")
    boxes = np.random.default_rng(0).random((2, 1, 999, 4), np.float32) + np.float32([0, 0, 1, 1])
    assert compiler_options() == CPU_OPTIONS
    assert_close(Recompiled(jax.pmap(ciou_loss))(*boxes), ciou_loss(*boxes), 1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_compiled_steps_are_freed_when_memory_maps_run_short(monkeypatch):
    def step(x):
        traced.append(x.shape[0])
        return 2 * x

    monkeypatch.setattr("yolo_jax.compiling.MOST_MAPS", 10**9)
    traced, doubled = [], Recompiled(jax.pmap(step))
    assert [doubled(np.ones((1, size))).sum() for size in (2, 3, 2)] == [4, 6, 4] and traced == [2, 3]
    monkeypatch.setattr("yolo_jax.compiling.MOST_MAPS", 0)
    assert [doubled(np.ones((1, size))).sum() for size in (4, 2)] == [8, 4] and traced == [2, 3, 4, 2]
