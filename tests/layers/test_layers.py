import jax
import numpy as np
import pytest
from samples import assert_close

from yolo_jax.layers import BatchNorm, ConvBlock, Style, convolve, fold_norms, max_pool

random = np.random.default_rng(0)


def normal(*shape):
    return random.normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2), (6, 2), (5, 3)])
def test_convolve_and_its_gradients_equal_a_sum_over_taps(size, stride):
    def by_taps(x, kernel):
        pad = (size - 1) // 2
        x = jax.numpy.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)])
        rows, columns = x.shape[1] - size + 1, x.shape[2] - size + 1
        return sum(
            x[:, i : i + rows : stride, j : j + columns : stride] @ kernel[i, j] for i, j in np.ndindex(size, size)
        )

    def with_gradients(function):
        y, back = jax.vjp(function, x, kernel)
        return y, back(jax.numpy.cos(y))

    x, kernel = normal(2, 10, 7, 3), normal(size, size, 3, 4)
    actual = jax.jit(lambda: with_gradients(lambda *both: convolve(*both, stride)))()
    assert_close(actual, jax.jit(lambda: with_gradients(by_taps))())


def test_batch_norm_is_right_far_from_zero():
    x, norm = 1000 + 0.1 * normal(4, 5, 5, 3), BatchNorm(epsilon=1e-5, momentum=0.9)
    y, state = norm.apply(norm.init(jax.random.key(0), x, train=True), x, train=True, mutable="batch_stats")
    exact = x.astype(float).reshape(-1, 3)
    np.testing.assert_allclose(y, (x - exact.mean(0)) / np.sqrt(exact.var(0) + 1e-5), atol=5e-3)
    assert_close(
        state["batch_stats"], {"mean": 0.1 * exact.mean(0), "variance": 0.9 + 0.1 * exact.var(0, ddof=1)}, 1e-5
    )


def test_batch_norm_over_devices_has_the_gradient_of_the_plain_formula():
    x, weights, norm = normal(8, 3, 3, 2) + 3 * normal(8, 1, 1, 2), normal(8, 3, 3, 2), BatchNorm(1e-3, 0.9, "devices")
    variables = norm.init(jax.random.key(0), x, train=False)

    def pooled(x):
        on_device = jax.vmap(
            lambda x: norm.apply(variables, x, train=True, mutable="batch_stats")[0], axis_name="devices"
        )
        return (on_device(x.reshape(4, 2, 3, 3, 2)).reshape(x.shape) * weights).sum()

    def plain(x):
        return ((x - x.mean((0, 1, 2))) / (x.var((0, 1, 2)) + 1e-3) ** 0.5 * weights).sum()

    assert_close(jax.value_and_grad(pooled)(x), jax.value_and_grad(plain)(x))


def test_folding_changes_nothing():
    block, x = ConvBlock(4, 3, Style(epsilon=0.1)), normal(2, 6, 6, 3)
    variables = jax.tree.map(lambda leaf: abs(normal(*leaf.shape)), block.init(jax.random.key(0), x, train=False))
    folded = fold_norms(variables, 0.1)
    assert folded["params"].keys() == {"kernel", "bias"}
    assert_close(block.apply(folded, x, train=False), block.apply(variables, x, train=False), 1e-5)


def test_two_pools_of_5_are_one_of_9():
    x = normal(1, 12, 11, 2) - 5
    expected = [[x[0, max(i - 4, 0) : i + 5, max(j - 4, 0) : j + 5].max((0, 1)) for j in range(11)] for i in range(12)]
    np.testing.assert_array_equal(max_pool(max_pool(x, 5), 5)[0], expected)
