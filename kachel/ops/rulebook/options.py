"""Checks the grid and the window of a sparse convolution."""

from __future__ import annotations

import math
import reprlib

from kachel.dsl.sizes import Shape
from kachel.hardware import Hardware
from kachel.ops.arguments import MAX_OPTION, PerAxis, choice, integer, per_axis
from kachel.ops.rulebook.search import MAX_AXES, Search

MAX_TAPS = 1 << 15


def checked_search(
    axes: int,
    spatial_shape: PerAxis,
    kernel_size: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    submanifold: bool,
    transposed: bool,
    output_padding: PerAxis,
    hardware: str | Hardware = "host",
) -> Search:
    choice("submanifold", submanifold, (False, True))
    choice("transposed", transposed, (False,) if submanifold else (False, True))
    shape, kernel = checked_shape(spatial_shape, axes), checked_kernel(kernel_size, axes)
    steps, gaps = sizes("stride", stride, axes, 1), sizes("dilation", dilation, axes, 1)
    pads = sizes("padding", padding, axes, 0)
    extra = sizes("output_padding", output_padding, axes, -MAX_OPTION)
    if any(extra) and not transposed:
        raise ValueError(f"output_padding must be 0 unless transposed, not {extra}")
    if submanifold:
        pads = _centring(kernel, steps, gaps)
    search = Search(shape, kernel, steps, pads, gaps, hardware, extra if transposed else None)
    if min(search.out_shape) < 1:
        need = "leave an output with" if transposed else "hold"
        raise ValueError(
            f"spatial_shape {shape} with padding {pads} must {need} a kernel_size of {kernel} "
            f"at dilation {gaps}"
        )
    return search


def sizes(name: str, value: object, axes: int | None, least: int) -> Shape:
    """One integer for each axis. With `axes` None, a sequence has its own and an integer three."""
    entries = per_axis(value, 3 if axes is None else axes)
    if not 1 <= len(entries) <= MAX_AXES:
        raise ValueError(f"{name} must have 1 to {MAX_AXES} axes, not {len(entries)}")
    if axes not in (None, len(entries)):
        raise ValueError(
            f"{name} must be one integer or one for each of {axes} spatial axes, "
            f"not {reprlib.repr(value)}"
        )
    return tuple([integer(name, entry, least) for entry in entries])


def checked_shape(spatial_shape: PerAxis, axes: int | None = None) -> Shape:
    return sizes("spatial_shape", spatial_shape, axes, 1)


def checked_kernel(kernel_size: PerAxis, axes: int | None = None) -> Shape:
    kernel = sizes("kernel_size", kernel_size, axes, 1)
    if math.prod(kernel) > MAX_TAPS:
        raise ValueError(f"kernel_size must have at most {MAX_TAPS} taps, not {kernel}")
    return kernel


def _centring(kernel: Shape, stride: Shape, dilation: Shape) -> Shape:
    if max(stride) != 1:
        raise ValueError(f"stride must be 1 for a submanifold rulebook, not {stride}")
    if not all(taps % 2 for taps in kernel):
        raise ValueError(f"kernel_size must be odd for a submanifold rulebook, not {kernel}")
    return tuple(taps // 2 * gap for taps, gap in zip(kernel, dilation, strict=True))
