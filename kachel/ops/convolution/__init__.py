"""Convolution: views that bring every rank and layout to one form, and the choice of a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from kachel.dsl.sizes import Shape
from kachel.hardware import Hardware
from kachel.ops.arguments import Padding, PerAxis, array, choice, three_axes
from kachel.ops.convolution.algorithms import candidate_cells, min_cycles
from kachel.ops.convolution.dynamic import dynamic_kernel, splits_batch, typical_spatial
from kachel.ops.convolution.gradients import checked_gradient, derived_gradient, transposed_layer
from kachel.ops.convolution.shapes import Layer, describe_layer
from kachel.ops.sources import Invocation, library_op
from kachel.runtime import Op
from kachel.runtime.memory import Array
from kachel.runtime.op import Target
from kachel.runtime.specialise import magnitude
from kachel.runtime.tensors import replayable, takes_tensors
from kachel.runtime.tensors.replay import Constant
from kachel.runtime.tensors.views import empty_on_same_device


@replayable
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
    call = _call_for(layer, x.shape, x.dtype, prepared=False)
    y, source, target = call.views(x)
    call.op(source, *layer.operands(weight, bias), out=target, **call.attributes)
    return y


@takes_tensors
def conv_grad(
    x: Array,
    weight: Array,
    grad_y: Array,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
    algorithm: str = "auto",
    only: str | None = None,
    hardware: Target = "host",
) -> tuple[Array | None, Array | None]:
    """The gradients of `x` and of `weight`, given that of `conv`'s result before its activation.

    With `only="x"` or `only="weight"`, the other is None.
    """
    choice("only", only, (None, "x", "weight"))
    x, weight = array("x", x), array("weight", weight)
    options = stride, padding, dilation, groups, None, channels_last, algorithm, hardware
    layer = describe_layer(weight, None, *options)
    operands = layer, x, weight, checked_gradient(layer, x, grad_y)
    of_x = None
    if only != "weight" and (transposed := transposed_layer(layer, x, weight)):
        flipped, sides = transposed
        of_x = conv(
            grad_y,
            flipped,
            padding=sides,
            dilation=dilation,
            groups=groups,
            channels_last=channels_last,
            algorithm=algorithm,
            hardware=hardware,
        )
    elif only != "weight":
        of_x = derived_gradient("x", *operands)
    return of_x, None if only == "x" else derived_gradient("w", *operands)


@takes_tensors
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
    dynamic: bool = False,
) -> Callable[[Array], Array]:
    """`conv` as a function of `x` alone. It copies the weights now, and packs them only once.

    With `dynamic`, one compilation serves every batch and spatial size, a little more slowly.
    """
    options = stride, padding, dilation, groups, activation, channels_last, algorithm, hardware
    return _Prepared(weight, bias, options, dynamic)


class _Prepared(Constant):
    def __init__(
        self, weight: Array, bias: Array | None, options: tuple[Any, ...], dynamic: bool = False
    ) -> None:
        weight = array("weight", weight).copy()
        bias = None if bias is None else array("bias", bias).copy()
        self._layer = describe_layer(weight, bias, *options, dynamic=dynamic)
        self.hardware = self._layer.hardware
        self._arguments = (
            weight,
            bias,
            (*deepcopy(options[:-1]), self.hardware),
            self._layer.dynamic,
        )
        self._bound: dict[Op, Op] = {}

    @replayable
    def __call__(self, x: Array) -> Array:
        x = array("x", x)
        call = _call_for(self._layer, x.shape, x.dtype, prepared=True)
        if call.op not in self._bound:
            weight, bias = self._layer.operands(*self._arguments[:2])
            self._bound[call.op] = call.op.bind(w=weight, bias=bias)
        y, source, target = call.views(x)
        op = self._bound[call.op]
        if call.splits_batch:
            for n in range(len(x)):
                op(source[n : n + 1], out=target[n : n + 1], **call.attributes)
        else:
            op(source, out=target, **call.attributes)
        return y

    def __reduce__(self) -> tuple[Any, ...]:
        """Packed weights suit one CPU, so another process packs its own."""
        return _Prepared, self._arguments


def invocation(x: Array, weight: Array, bias: Array | None, **options: Any) -> Invocation:
    """The op that `conv` calls when given every option, and the arguments of that call."""
    x, weight = array("x", x), array("weight", weight)
    layer = describe_layer(weight, bias, **options)
    call = _call_for(layer, x.shape, x.dtype, prepared=False)
    _, source, target = call.views(x)
    return call.op, (source, *layer.operands(weight, bias)), {**call.attributes, "out": target}


@dataclass(frozen=True)
class _ConvCall:
    """A layer's call for one shape of input."""

    op: Op
    attributes: dict[str, Any]
    layer: Layer
    result: Shape
    splits_batch: bool

    def views(self, x: Array) -> tuple[Array, Array, Array]:
        """A new result, then `x` and that result as [N, G, C, D, H, W]."""
        y = empty_on_same_device(x, self.result, self.layer.dtype)
        return y, self.layer.six_axes(x), self.layer.six_axes(y)


@lru_cache(maxsize=4096)
def _call_for(layer: Layer, shape: Shape, dtype: np.dtype[Any], *, prepared: bool) -> _ConvCall:
    """Batches of one order of magnitude share their code, so they share the algorithm too."""
    spatial = layer.input_spatial(shape, dtype)
    if layer.dynamic:
        candidate_cells(layer, layer.output_spatial(spatial))  # Refuse what any layer refuses.
        typical = layer.arranged(1, (layer.groups * layer.channels,), typical_spatial(layer))
    else:
        typical = (math.isqrt(math.prod(magnitude(shape[0]))), *shape[1:])
    return _call_with(layer, shape, _best_cell(layer, typical, prepared=prepared))


@lru_cache(maxsize=4096)
def _best_cell(layer: Layer, shape: Shape, *, prepared: bool) -> Shape | None:
    """Branch and bound: plan the algorithms in order of their lower bounds, while one can win."""
    # Compare untuned plans, as the model may overestimate one that was measured to be faster.
    if isinstance(layer.hardware, Hardware):
        layer = replace(layer, hardware=replace(layer.hardware, tuned=()))

    def cycles(cell: Shape | None) -> int:
        call = _call_with(layer, shape, cell)
        _, source, target = call.views(np.empty(shape, layer.dtype))
        # With the strides of a real call, which can then reuse the winner's plan.
        outputs = layer.groups * layer.outputs
        weight = np.empty((outputs, layer.channels, *layer.kernel), layer.dtype)
        bias = np.empty(outputs, layer.dtype) if layer.has_bias else None
        operands = dict(zip(("w", "bias"), layer.operands(weight, bias), strict=True))
        op, operands = (call.op.bind(**operands), {}) if prepared else (call.op, operands)
        return op.cycles(source, **operands, out=target, **call.attributes)

    output = layer.output_spatial(layer.input_spatial(shape, layer.dtype))
    bounds = {
        cell: min_cycles(layer, shape[0], output, cell) for cell in candidate_cells(layer, output)
    }
    best, *others = sorted(bounds, key=bounds.__getitem__)
    least = cycles(best) if others else 0
    for cell in others:
        if bounds[cell] < least and (predicted := cycles(cell)) < least:
            best, least = cell, predicted
    return best


def _call_with(layer: Layer, shape: Shape, cell: Shape | None) -> _ConvCall:
    """With Winograd's method on cells of this size, or else directly."""
    batch = shape[0]
    inner = layer.input_spatial(shape, layer.dtype)
    outer = layer.output_spatial(inner)
    before, after = layer.kernel_pads(inner)
    attributes: dict[str, Any] = {
        "stride": three_axes(layer.stride),
        "dilation": three_axes(layer.dilation),
        "before": before,
        "after": after,
        "relu": layer.relu,
    }
    file, name = ("winograd", "winograd_conv") if cell else ("conv", "conv")
    if cell:
        attributes["cell"] = cell
    if layer.dynamic:
        op, attributes = dynamic_kernel(layer, batch, inner, name, attributes)
    else:
        op = library_op(f"convolution/{file}.tile", name, layer.hardware)
    return _ConvCall(
        op,
        attributes,
        layer,
        result=layer.arranged(batch, (layer.groups * layer.outputs,), outer),
        splits_batch=splits_batch(layer),
    )
