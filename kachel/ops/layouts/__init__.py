"""The blocked layouts of Ascend chips, for any integer or float type of up to 8 bytes."""

from __future__ import annotations

import math

from kachel.dsl.sizes import Shape
from kachel.ir.expr import ceil_div
from kachel.ops.arguments import as_bits, integer, numbers, per_group, three_axes
from kachel.ops.sources import hardware_key, library_op
from kachel.runtime.memory import Array
from kachel.runtime.op import Target
from kachel.runtime.tensors import replayable

_BLOCK_BYTES = 32


@replayable
def to_nc1hwc0(x: Array, groups: int = 1, *, hardware: Target = "host") -> Array:
    """[N, C, H, W] as [N, G*C1, H, W, C0], or [N, C, D, H, W] as [N, D, G*C1, H, W, C0]."""
    x, block = _operand("x", x, "N, C, H, W", "N, C, D, H, W")
    groups = integer("groups", groups, 1)
    batch, channels, *spatial = x.shape
    channels = per_group("channels of x", channels, groups)
    view = (batch, groups, channels, *three_axes(x.shape[2:]))
    y = _move("to_nc1hwc0", x, view, hardware, C0=block)
    return y.reshape(batch, *spatial[:-2], groups * y.shape[3], *y.shape[4:])


@replayable
def from_nc1hwc0(x: Array, channels: int, groups: int = 1, *, hardware: Target = "host") -> Array:
    """The inverse of `to_nc1hwc0`. `channels` counts those of all groups."""
    x, block = _operand("x", x, "N, C1, H, W, C0", "N, D, C1, H, W, C0")
    channels, groups = integer("channels", channels, 0), integer("groups", groups, 1)
    each = per_group("channels", channels, groups)
    blocks = ceil_div(each, block)
    batch, *depth, _, height, width, _ = x.shape
    expected = (batch, *depth, groups * blocks, height, width, block)
    if x.shape != expected:
        raise ValueError(
            f"x must have shape {expected} for channels={channels}, groups={groups} "
            f"and {x.dtype.name}, not {x.shape}"
        )
    view = (batch, math.prod(depth), groups, blocks, height, width, block)
    y = _move("from_nc1hwc0", x, view, hardware, C=each)
    return y.reshape(batch, channels, *depth, height, width)


@replayable
def to_fractal_z(weight: Array, groups: int = 1, *, hardware: Target = "host") -> Array:
    """[O, C/G, *kernel] as [G*KD*C1*KH*KW, ceil(O/G/16), 16, C0]."""
    weight, block = _operand("weight", weight, "O, C, KH, KW", "O, C, KD, KH, KW")
    groups = integer("groups", groups, 1)
    outputs = per_group("output channels of weight", weight.shape[0], groups)
    view = (groups, outputs, weight.shape[1], *three_axes(weight.shape[2:]))
    y = _move("to_fractal_z", weight, view, hardware, C0=block)
    return y.reshape(math.prod(y.shape[:5]), *y.shape[5:])


def _operand(name: str, value: object, *forms: str) -> tuple[Array, int]:
    """The checked array, and C0: how many of its elements fill a block."""
    x = numbers(name, value, "biuf")
    if x.ndim not in [len(form.split(",")) for form in forms]:
        raise ValueError(f"{name} must be [{'] or ['.join(forms)}], not of shape {x.shape}")
    return x, _BLOCK_BYTES // x.itemsize


def _move(name: str, x: Array, view: Shape, hardware: Target, **sizes: int) -> Array:
    op = library_op("layouts/layouts.tile", name, hardware_key(hardware))
    y: Array = op(as_bits(x).reshape(view), **sizes)
    return y.view(x.dtype.newbyteorder("="))
