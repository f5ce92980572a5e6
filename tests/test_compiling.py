import jax
import numpy as np
from samples import assert_close

from yolo_jax.compiling import CPU_OPTIONS, Recompiled, compiler_options
from yolo_jax.losses import ciou_loss


def test_the_steps_options_change_no_value(monkeypatch):
    """With wide vectors, CIoU's arctangent is wrong."""
    monkeypatch.setenv("XLA_FLAGS", "")
    boxes = np.random.default_rng(0).random((2, 1, 999, 4), np.float32) + np.float32([0, 0, 1, 1])
    assert compiler_options() == CPU_OPTIONS
    assert_close(Recompiled(jax.pmap(ciou_loss))(*boxes), ciou_loss(*boxes), 1e-5)
