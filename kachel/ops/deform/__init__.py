"""Deformable convolution: checks, and the views that the kernels take."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from kachel.dsl.sizes import Shape
from kachel.ops.arguments import array, same_type
from kachel.ops.convolution import Padding, PerAxis
from kachel.ops.convolution.shapes import Layer, describe_layer
from kachel.ops.sources import Invocation, library_op
from kachel.runtime.memory import Array
from kachel.runtime.op import Target
from kachel.runtime.tensors import is_gpu, replayable


@replayable
def deform_conv2d(
    x: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    hardware: Target = "host",
) -> Array:
    """Convolve `x` with each tap moved by `offset`, sampled bilinearly and scaled by `mask`.

    `x` is [N, C, H, W], `weight` [O, C/G, FH, FW] or [G, O/G, C/G, FH, FW], `offset`
    [N, 2*DG*FH*FW, OH, OW] with dy before dx, and `mask` [N, DG*FH*FW, OH, OW].
    """
    call = _Call(x, offset, weight, bias, stride, padding, dilation, mask, hardware)
    op, operands, attributes = call.forward()
    y: Array = op(*operands, **attributes)
    return y.reshape(call.result)


@replayable
def deform_conv2d_grad(
    x: Array,
    offset: Array,
    weight: Array,
    grad_out: Array,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Array | None = None,
    hardware: Target = "host",
) -> tuple[Array, Array, Array, Array | None]:
    """The gradients of `x`, `offset`, `weight` and `mask`. The last is None without a mask."""
    call = _Call(x, offset, weight, None, stride, padding, dilation, mask, hardware)
    op, operands, attributes = call.backward(grad_out)
    of_x, of_offset, of_weight, of_mask = op(*operands, **attributes)
    return (
        of_x.reshape(x.shape),
        of_offset.reshape(offset.shape),
        of_weight.reshape(weight.shape),
        None if mask is None else of_mask.reshape(mask.shape),
    )


def invocation(
    x: Array, offset: Array, weight: Array, bias: Array | None, **options: Any
) -> Invocation:
    """The op that `deform_conv2d` calls when given every option, and the arguments of that call."""
    return _Call(x, offset, weight, bias, **options).forward()


class _Call:
    """What the two directions have in common."""

    def __init__(
        self,
        x: Array,
        offset: Array,
        weight: Array,
        bias: Array | None,
        stride: PerAxis,
        padding: Padding,
        dilation: PerAxis,
        mask: Array | None,
        hardware: Target,
    ) -> None:
        x, offset = array("x", x), array("offset", offset)
        weight, groups = _ungrouped(array("weight", weight), x.shape)
        options = stride, padding, dilation, groups, None, False, "direct", hardware
        self.layer = layer = describe_layer(weight, bias, *options)
        image = layer.input_spatial(x.shape, x.dtype)
        output = layer.output_spatial(image)
        batch, taps, pixels = len(x), math.prod(layer.kernel), math.prod(output)
        parts = _deformable_groups(offset.shape, taps, x.shape[1])
        offset = _operand("offset", offset, (batch, 2 * parts * taps, *output), layer)
        if mask is None:
            mask = np.broadcast_to(np.ones((), layer.dtype), (batch, parts * taps, *output))
        mask = _operand("mask", mask, (batch, parts * taps, *output), layer)
        weight, self.bias = layer.operands(weight, bias)
        self.result = (batch, groups * layer.outputs, *output)
        self.operands = (
            x,
            offset.reshape(batch, parts, taps, 2, pixels),
            mask.reshape(batch, parts, taps, pixels),
            weight.reshape(groups, layer.outputs, layer.channels, taps),
        )
        self.attributes = {
            "OW": output[1],
            "KW": layer.kernel[1],
            "stride": layer.stride,
            "dilation": layer.dilation,
            "before": tuple(before for before, _ in layer.pads(image)),
        }

    def forward(self) -> Invocation:
        return self._with("deform_conv2d", self.bias)

    def backward(self, grad_out: Array) -> Invocation:
        grad_out = _operand("grad_out", grad_out, self.result, self.layer)
        batch, _, height, width = self.result
        return self._with(
            "deform_conv2d_grad", grad_out.reshape(batch, *self.bias.shape, height * width)
        )

    def _with(self, name: str, last: Array) -> Invocation:
        hardware = self.layer.hardware
        file = "deform_whole" if is_gpu(hardware) else "deform"
        op = library_op(f"deform/{file}.tile", name, hardware)
        return op, (*self.operands, last), self.attributes


def _ungrouped(weight: Array, x: Shape) -> tuple[Array, int]:
    """The weight as [O, C/G, FH, FW], and G."""
    if len(x) != 4:
        raise ValueError(f"x must be [N, C, H, W], not of shape {x}")
    if weight.ndim == 5:
        return weight.reshape(math.prod(weight.shape[:2]), *weight.shape[2:]), len(weight) or 1
    if weight.ndim != 4:
        raise ValueError(
            f"weight must be [O, C/G, FH, FW] or [G, O/G, C/G, FH, FW], not of shape {weight.shape}"
        )
    each = weight.shape[1]
    if each and x[1] % each:
        raise ValueError(f"x must have a multiple of weight's {each} channels, not {x[1]}")
    return weight, x[1] // (each or 1) or 1


def _deformable_groups(offset: Shape, taps: int, channels: int) -> int:
    parts, rest = divmod(offset[1], 2 * taps) if len(offset) == 4 else (0, 0)
    if rest or not parts or channels % parts:
        raise ValueError(
            f"offset must be [N, 2 * DG * {taps}, OH, OW], where DG divides the {channels} "
            f"channels of x, not of shape {offset}"
        )
    return parts


def _operand(name: str, value: object, shape: Shape, layer: Layer) -> Array:
    operand = array(name, value)
    same_type(name, operand.dtype, "weight", layer.dtype)
    if operand.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {operand.shape}")
    return operand
