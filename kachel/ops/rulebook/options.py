"""Checks the grid and the window of a sparse convolution."""

from __future__ import annotations

import math
import reprlib

from kachel.dsl.sizes import Shape
from kachel.hardware import Hardware
from kachel.ops.arguments import PerAxis, choice, integer, per_axis
from kachel.ops.rulebook.search import Search

MAX_TAPS = 1 << 15


def checked_search(
    spatial_shape: PerAxis,
    kernel_size: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    submanifold: bool,
    hardware: str | Hardware = "host",
) -> Search:
    choice("submanifold", submanifold, (False, True))
    shape, kernel = checked_shape(spatial_shape), checked_kernel(kernel_size)
    steps, gaps = _three("stride", stride, 1), _three("dilation", dilation, 1)
    pads = _three("padding", padding, 0)
    if submanifold:
        pads = _centring(kernel, steps, gaps)
    search = Search(shape, kernel, steps, pads, gaps, hardware)
    if min(search.out_shape) < 1:
        raise ValueError(
            f"spatial_shape {shape} with padding {pads} must hold a kernel_size of {kernel} "
            f"at dilation {gaps}"
        )
    return search


def _three(name: str, value: object, least: int) -> Shape:
    entries = per_axis(value, 3)
    if len(entries) != 3:
        raise ValueError(f"{name} must be one integer or three, not {reprlib.repr(value)}")
    return tuple([integer(name, entry, least) for entry in entries])


def checked_shape(spatial_shape: PerAxis) -> Shape:
    return _three("spatial_shape", spatial_shape, 1)


def checked_kernel(kernel_size: PerAxis) -> Shape:
    kernel = _three("kernel_size", kernel_size, 1)
    if math.prod(kernel) > MAX_TAPS:
        raise ValueError(f"kernel_size must have at most {MAX_TAPS} taps, not {kernel}")
    return kernel


def _centring(kernel: Shape, stride: Shape, dilation: Shape) -> Shape:
    if stride != (1, 1, 1):
        raise ValueError(f"stride must be 1 for a submanifold rulebook, not {stride}")
    if not all(taps % 2 for taps in kernel):
        raise ValueError(f"kernel_size must be odd for a submanifold rulebook, not {kernel}")
    return tuple(taps // 2 * gap for taps, gap in zip(kernel, dilation, strict=True))
