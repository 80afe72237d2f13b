"""Deformable convolution: checks, and the views that the kernels take."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from kachel.dsl.sizes import Shape
from kachel.ops.arguments import Padding, PerAxis, array, operand
from kachel.ops.convolution.shapes import describe_layer
from kachel.ops.sources import Invocation, library_op, preferences
from kachel.runtime.memory import Array
from kachel.runtime.op import Target
from kachel.runtime.tensors import replayable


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
    window: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
    op, operands, attributes = invocation(x, offset, weight, bias, mask, hardware, **window)
    y: Array = op(*operands, **attributes)
    return y.reshape(len(y), y.shape[1] * y.shape[2], *offset.shape[2:])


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
    window: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
    call = invocation(x, offset, weight, None, mask, hardware, "deform_conv2d_grad", **window)
    op, (*operands, grouped, _), attributes = call
    channels, pixels = grouped.shape[:2], offset.shape[2:]
    grad_out = operand("grad_out", grad_out, (len(x), math.prod(channels), *pixels), grouped.dtype)
    grad_y = grad_out.reshape(len(x), *channels, math.prod(pixels))
    of_x, of_offset, of_weight, of_mask = op(*operands, grouped, grad_y, **attributes)
    return (
        of_x.reshape(x.shape),
        of_offset.reshape(offset.shape),
        of_weight.reshape(weight.shape),
        None if mask is None else of_mask.reshape(mask.shape),
    )


def invocation(
    x: Array,
    offset: Array,
    weight: Array,
    bias: Array | None,
    mask: Array | None,
    hardware: Target,
    name: str = "deform_conv2d",
    **window: Any,
) -> Invocation:
    """The op with this name, and its arguments. The gradient takes `grad_y` for the last one."""
    x, offset = array("x", x), array("offset", offset)
    weight, groups = _ungrouped(array("weight", weight), x.shape)
    layer = describe_layer(weight, bias, **window, groups=groups, hardware=hardware)
    image = layer.input_spatial(x.shape, x.dtype)
    output = layer.output_spatial(image)
    batch, taps, pixels = len(x), math.prod(layer.kernel), math.prod(output)
    parts = _deformable_groups(offset.shape, taps, x.shape[1])
    offset = operand("offset", offset, (batch, 2 * parts * taps, *output), layer.dtype)
    if mask is None:
        mask = np.broadcast_to(np.ones((), layer.dtype), (batch, parts * taps, *output))
    mask = operand("mask", mask, (batch, parts * taps, *output), layer.dtype)
    weight, bias = layer.operands(weight, bias)
    operands = (
        x,
        offset.reshape(batch, parts, taps, 2, pixels),
        mask.reshape(batch, parts, taps, pixels),
        weight.reshape(groups, layer.outputs, layer.channels, taps),
        bias,
    )
    attributes = {
        "OW": output[1],
        "KW": layer.kernel[1],
        "stride": layer.stride,
        "dilation": layer.dilation,
        "before": tuple(before for before, _ in layer.pads(image)),
        "whole": preferences(layer.hardware).whole_tensors,
    }
    return library_op("deform/deform.tile", name, layer.hardware), operands, attributes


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
