"""Two 1×1 blocks that read the same input, computed as one block of twice the width."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from yolo_jax.layers.arrays import Features
from yolo_jax.layers.block import ConvBlock, Style


def side_by_side(
    parent: nn.Module, names: tuple[str, str], features: int, style: Style, x: Features, *, train: bool
) -> tuple[Features, Features]:
    """Returns the outputs of two ConvBlocks of `parent`, each of which keeps its own variables under its own name.

    Together they read `x` once, write its gradient once, and launch half as many kernels. Inference in float32 keeps
    them apart: it usually runs on a CPU or is exported, and there the split costs more than it saves.
    """
    pays = train or jnp.dtype(style.dtype) != jnp.float32
    if parent.is_initializing() or not (pays and style.has_plain_norm and style.has_plain_activation):
        first, second = (ConvBlock(features, 1, style, name=name)(x, train=train) for name in names)
        return first, second
    joined = {
        collection: jax.tree.map(lambda *halves: jnp.concatenate(halves, axis=-1), *(tree[name] for name in names))
        for collection in ("params", "batch_stats")
        if names[0] in (tree := parent.variables.get(collection, {}))
    }
    block = ConvBlock(2 * features, 1, style, parent=None)
    both, updated = block.apply(joined, x, train=train, mutable=["batch_stats"] if train else [])
    for collection, tree in updated.items():
        parent.put_variable(collection, names[0], jax.tree.map(lambda each: each[:features], tree))
        parent.put_variable(collection, names[1], jax.tree.map(lambda each: each[features:], tree))
    first, second = jnp.split(both, 2, axis=-1)
    return first, second
