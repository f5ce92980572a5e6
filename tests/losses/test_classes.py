import jax
import numpy as np
import optax
import pytest
from samples import assert_close

from yolo_jax.losses.classes import binary_cross_entropy


@pytest.mark.parametrize("targets", [np.linspace(0, 1, 9), np.arange(9) % 2 == 0])
def test_cross_entropy_in_closed_form_is_optaxs(targets):
    logits, both = np.linspace(-40, 40, 9), (binary_cross_entropy, optax.losses.sigmoid_binary_cross_entropy)
    assert_close(*(jax.vmap(jax.value_and_grad(each))(logits, targets) for each in both), 1e-6)
