"""Convolution, normalisation and activation: the block that every model repeats."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from yolo_jax.layers.activations import ACTIVATIONS, silu
from yolo_jax.layers.arrays import Features
from yolo_jax.layers.convolution import Convolution
from yolo_jax.layers.norm import BatchNorm

# U(±1/√fan_in), which YOLOv5 inherits from PyTorch.
kernel_init = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


@dataclass(frozen=True)
class Style:
    """What all the blocks of one model share."""

    activation: Callable[[Array], Array] = silu
    norm: Callable[..., nn.Module] = BatchNorm
    epsilon: float = 1e-3
    momentum: float = 0.97
    axis_name: str | None = None  # the devices that a norm pools over
    dtype: DTypeLike = jnp.float32  # of activations; parameters and statistics are always float32
    rematerialise: bool = False  # the backward pass keeps only each block's input, and computes the rest again

    @property
    def has_plain_activation(self) -> bool:
        """Whether it is built in. A user's own may have variables, or mix channels."""
        return self.activation in ACTIVATIONS.values()

    @property
    def has_plain_norm(self) -> bool:
        """Whether it is BatchNorm itself, all of whose variables have one value for each channel."""
        return getattr(self.norm, "func", self.norm) is BatchNorm

    def make_norm(self) -> nn.Module:
        return self.norm(self.epsilon, self.momentum, self.axis_name, name="norm")


class ConvBlock(nn.Module):
    """Given variables from `fold_norms`, it runs as a conv with a bias and no norm."""

    features: int
    size: int
    style: Style
    stride: int = 1
    groups: int = 1
    padding: int | None = None  # on each side; by default (size − 1) // 2
    normalised: bool = True  # otherwise it has a bias
    bias_init: nn.initializers.Initializer = nn.initializers.zeros

    @nn.compact
    def __call__(self, x: Features, *, train: bool) -> Features:
        if self.style.rematerialise and train:
            return nn.remat(lambda block, x: block._apply(x, train=True))(self, x)
        return self._apply(x, train=train)

    @nn.nowrap
    def _apply(self, x: Features, *, train: bool) -> Features:
        style = self.style
        kernel = self.param("kernel", kernel_init, (self.size, self.size, x.shape[-1] // self.groups, self.features))
        conv = Convolution(x.astype(style.dtype), kernel, self.stride, self.padding)
        y = conv.output()
        if not self.normalised or self.has_variable("params", "bias"):
            y += self.param("bias", self.bias_init, (self.features,)).astype(style.dtype)
            return style.activation(y)
        norm = style.make_norm()
        if type(norm).__call__ is BatchNorm.__call__ and style.has_plain_activation:
            return norm(y, train=train, conv=conv, activation=style.activation)
        return style.activation(norm(y, train=train, conv=conv))


class BareConv(nn.Module):
    """With no bias, norm or activation."""

    features: int
    size: int

    @nn.compact
    def __call__(self, x: Features) -> Features:
        kernel = self.param("kernel", kernel_init, (self.size, self.size, x.shape[-1], self.features))
        return Convolution(x, kernel).output()


class ConvChain(nn.Module):
    """Blocks in a row, each given as (features, size)."""

    blocks: tuple[tuple[int, int], ...]
    style: Style

    @nn.compact
    def __call__(self, x: Features, *, train: bool) -> Features:
        for index, (features, size) in enumerate(self.blocks):
            x = ConvBlock(features, size, self.style, name=f"conv{index}")(x, train=train)
        return x


def alternating(features: int, length: int, *, first: int) -> tuple[tuple[int, int], ...]:
    """Darknet's habit: 3×3 blocks of `features`, in turn with 1×1 blocks of half as many. `first` is 3 or 1."""
    pair = [(features, 3), (features // 2, 1)]
    return tuple(pair[(index + (first == 1)) % 2] for index in range(length))


def fold_norms(variables: Mapping[str, Any], epsilon: float) -> dict[str, Any]:
    """Variables for inference alone, with each ConvBlock's norm folded into its kernel. Takes NumPy or JAX arrays."""

    def fold(params: Any, statistics: Any) -> Any:
        if not isinstance(params, Mapping):
            return params
        if params.keys() != {"kernel", "norm"}:
            return {name: fold(child, statistics.get(name, {})) for name, child in params.items()}
        gain = params["norm"]["scale"] / (statistics["norm"]["variance"] + epsilon) ** 0.5
        return {"kernel": params["kernel"] * gain, "bias": params["norm"]["bias"] - gain * statistics["norm"]["mean"]}

    # The statistics stay for any norm that is not part of a ConvBlock.
    return {**variables, "params": fold(variables["params"], variables.get("batch_stats", {}))}
