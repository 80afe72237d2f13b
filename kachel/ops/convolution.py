"""Convolution: views that bring every rank and layout to one form, and the choice of a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from kachel.ops.arguments import Shape, array, three_axes
from kachel.ops.conv_shapes import Layer, describe_layer
from kachel.ops.sources import library_op
from kachel.runtime import Op, empty
from kachel.runtime.memory import Array
from kachel.runtime.op import Target

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[PerAxis]


def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: str | None = None,
    channels_last: bool = False,
    algorithm: str = "auto",
    hardware: Target = "host",
) -> Array:
    """Cross-correlate `x` with `weight` over 1, 2 or 3 axes, add `bias` and apply `activation`.

    `x` and the result are [N, C, *spatial], or [N, *spatial, C] with `channels_last`. `weight` is
    [O, C/groups, *kernel]. `padding` is an integer, an integer or a (before, after) pair for each
    axis, "valid" or "same". `activation` is None or "relu".
    """
    x, weight = array("x", x), array("weight", weight)
    options = stride, padding, dilation, groups, activation, channels_last, algorithm, hardware
    layer = describe_layer(weight, bias, *options)
    launch = _launch(layer, x.shape, x.dtype, prepared=False)
    y, source, target = launch.views(x)
    launch.op(source, *layer.operands(weight, bias), out=target, **launch.attributes)
    return y


def prepare_conv(
    weight: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: str | None = None,
    channels_last: bool = False,
    algorithm: str = "auto",
    hardware: Target = "host",
) -> Callable[[Array], Array]:
    """`conv` as a function of `x` alone. It copies the weights now, and packs them only once."""
    weight = array("weight", weight)
    options = stride, padding, dilation, groups, activation, channels_last, algorithm, hardware
    layer = describe_layer(weight, bias, *options)
    kept_weight, kept_bias = (operand.copy() for operand in layer.operands(weight, bias))
    bound: dict[Op, Callable[..., object]] = {}

    def prepared(x: Array) -> Array:
        x = array("x", x)
        launch = _launch(layer, x.shape, x.dtype, prepared=True)
        if launch.op not in bound:
            bound[launch.op] = launch.op.bind(w=kept_weight, bias=kept_bias)
        y, source, target = launch.views(x)
        bound[launch.op](source, out=target, **launch.attributes)
        return y

    return prepared


def invocation(
    x: Array, weight: Array, bias: Array | None, **options: Any
) -> tuple[Op, tuple[Array, ...], dict[str, Any]]:
    """The op that `conv` calls when given every option, and the arguments of that call."""
    x, weight = array("x", x), array("weight", weight)
    layer = describe_layer(weight, bias, **options)
    launch = _launch(layer, x.shape, x.dtype, prepared=False)
    _, source, target = launch.views(x)
    return launch.op, (source, *layer.operands(weight, bias)), {**launch.attributes, "out": target}


def _choose_kernel(
    layer: Layer, output: Shape, attributes: dict[str, Any], *, prepared: bool
) -> tuple[Op, dict[str, Any]]:
    """The op that computes a result of shape [N, G, O, OD, OH, OW], and its attributes.

    This is the one place where `layer.algorithm` counts. It runs once for each shape of input.
    Each op takes `x`, `w` and `bias` as conv.tile does; if `prepared`, the last two get bound.
    """
    return library_op("conv.tile", "conv", layer.hardware), attributes


@dataclass(frozen=True)
class _Launch:
    """A layer's call for one shape of input."""

    op: Op
    attributes: dict[str, Any]
    layer: Layer
    result: Shape
    source: Shape
    target: Shape
    """With `source`, the kernel's axes in the order that they have in the caller's arrays."""

    def views(self, x: Array) -> tuple[Array, Array, Array]:
        """A new result, then `x` and that result as [N, G, C, D, H, W]."""
        y = empty(self.result, self.layer.dtype)
        source, target = x.reshape(self.source), y.reshape(self.target)
        if self.layer.channels_last:
            return y, source.transpose(0, 4, 5, 1, 2, 3), target.transpose(0, 4, 5, 1, 2, 3)
        return y, source, target


@lru_cache(maxsize=4096)
def _launch(layer: Layer, shape: Shape, dtype: np.dtype[Any], *, prepared: bool) -> _Launch:
    def arranged(channels: Shape, spatial: Shape) -> Shape:
        return shape[:1] + (spatial + channels if layer.channels_last else channels + spatial)

    inner = layer.input_spatial(shape, dtype)
    outer = layer.output_spatial(inner)
    before, after = zip(*layer.pads(inner), strict=True)
    attributes = {
        "stride": three_axes(layer.stride),
        "dilation": three_axes(layer.dilation),
        "before": three_axes(before, 0),
        "after": three_axes(after, 0),
        "relu": layer.relu,
    }
    output = (shape[0], layer.groups, layer.outputs, *three_axes(outer))
    return _Launch(
        *_choose_kernel(layer, output, attributes, prepared=prepared),
        layer,
        result=arranged((layer.groups * layer.outputs,), outer),
        source=arranged((layer.groups, layer.channels), three_axes(inner)),
        target=arranged(output[1:3], output[3:]),
    )
