"""Class losses."""

from jaxtyping import Array, Float
from optax.losses import sigmoid_binary_cross_entropy, smooth_labels, softmax_cross_entropy

PerClass = Float[Array, "*batch classes"]


def smoothed(targets: PerClass, smoothing: float) -> PerClass:
    """For independent classes: 1 − ε/2 and ε/2."""
    return targets * (1 - smoothing) + smoothing / 2


def cross_entropy(logits: PerClass, targets: PerClass, smoothing: float, *, softmax: bool) -> Float[Array, "*batch"]:
    """Summed over the classes."""
    if softmax:
        return softmax_cross_entropy(logits, smooth_labels(targets, smoothing))
    return sigmoid_binary_cross_entropy(logits, smoothed(targets, smoothing)).sum(axis=-1)
