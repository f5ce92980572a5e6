import jax
import numpy as np
import pytest

from yolo_jax.ops.ranking import top_k


@pytest.mark.parametrize(("length", "k"), [(7, 7), (100, 30), (1001, 50), (5003, 9)])
def test_top_k_equals_a_stable_sort(length, k):
    random = np.random.default_rng(0)
    distinct = random.random(length, np.float32)
    sparse = np.where(np.arange(length) >= length - 3, distinct, -np.inf)
    values = np.stack([distinct, np.round(distinct * 200), np.zeros_like(distinct), sparse, np.sort(distinct)])
    largest, indices = jax.jit(jax.vmap(lambda row: top_k(row, k)))(values)
    np.testing.assert_array_equal(indices, np.argsort(-values, kind="stable")[:, :k])
    np.testing.assert_array_equal(largest, -np.sort(-values)[:, :k])
