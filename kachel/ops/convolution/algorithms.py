"""Which algorithms can compute a convolution. The cost model picks among them."""

from __future__ import annotations

import math
from dataclasses import replace

from kachel import hardware
from kachel.dsl.sizes import Shape
from kachel.ir.expr import ceil_div
from kachel.ops.arguments import three_axes
from kachel.ops.convolution.shapes import Layer
from kachel.ops.sources import preferences

_MAX_TERMS = 2048
"""Winograd's error grows as the square root of a sum's terms, to 1e-5 of the largest output."""
_MIN_CHANNELS = 8
"""With fewer channels the transforms cost more than they save, so they are not planned."""
_CELLS = {(1, 1): (1, 1, 1), (3, 1): (6, 4, 2), (5, 1): (4, 2, 2), (3, 2): (4, 4, 2)}
"""Cell sizes for an axis's (taps, stride). The largest is accurate only in 1-D kernels."""

_FETCH, _DATA_TRANSFORM, _FILTER_TRANSFORM = 5, 14, 65
"""Costs for each element, in multiplications. They were fitted on ResNet's layers on a Zen 1."""
_MIN_GAIN = 1.3
"""Winograd's kernel takes ten times as long to compile, and its products are less efficient."""


def candidate_cells(layer: Layer, output: Shape) -> list[Shape | None]:
    """Each is the `m` of Winograd's F(m, r) on the last two axes, or None for the direct sum."""
    depth, *taps = three_axes(layer.kernel)
    strides, extents = three_axes(layer.stride)[1:], three_axes(output)[1:]
    gaps = [
        gap if n > 1 else 1 for gap, n in zip(three_axes(layer.dilation)[1:], taps, strict=True)
    ]
    kinds = list(zip(taps, strides, strict=True))
    axes = list(zip(kinds, extents, gaps, strict=True))
    gaps_suit = all(gap == 1 or (step == 1 and gap <= extent) for (_, step), extent, gap in axes)
    suits = _CELLS.keys() >= set(kinds) and max(taps) > 1 and gaps_suit
    if layer.algorithm == "winograd" and not suits:
        raise ValueError(
            'algorithm="winograd" needs, on each of the last two axes, 1, 3 or 5 taps with no '
            "stride and a dilation of at most the output's size, or 3 with a stride of 2 and no "
            f"dilation; not kernel {layer.kernel}, stride {layer.stride} and dilation "
            f"{layer.dilation}"
        )
    if layer.algorithm == "direct" or not suits:
        return [None]
    cells = dict.fromkeys(
        tuple(_CELLS[kind][-1 if extent <= 2 * gap else size] for kind, extent, gap in axes)
        for size in ((0, 1) if 1 in taps else (1, 2))
    )
    if layer.algorithm == "winograd":
        return [*cells]
    pays = min(layer.channels, layer.outputs) >= _MIN_CHANNELS * max(strides) ** 2
    is_accurate = layer.channels * depth <= _MAX_TERMS
    is_wanted = pays and is_accurate and preferences(layer.hardware).winograd
    return [None, *cells] if is_wanted else [None]


def min_cycles(layer: Layer, batch: int, output: Shape, cell: Shape | None) -> float:
    """A lower bound on any plan: the multiplications alone, at the machine's peak."""
    machine = hardware.load(layer.hardware)
    element = layer.dtype.itemsize if cell is None and layer.dtype.name == "bfloat16" else 4
    peak = machine.cores * machine.vector.fma_units * machine.vector.bytes / element
    return (
        batch
        * layer.groups
        * layer.outputs
        * layer.channels
        * _products(layer, output, cell)
        / peak
    )


def estimated_cell(layer: Layer, batch: int, output: Shape, *, prepared: bool) -> Shape | None:
    """A choice that plans nothing, for a caller with many layers to compile."""
    pairs, channels = layer.outputs * layer.channels, layer.outputs + layer.channels

    def cost(cell: Shape | None) -> float:
        points = batch * _products(layer, output, cell)
        filters = pairs * _products(replace(layer, dilation=(1,) * len(output)), cell or (1,), cell)
        if cell is None:
            return points * pairs + _FETCH * filters
        transforms = _DATA_TRANSFORM * points * channels + _FILTER_TRANSFORM * filters * (
            not prepared
        )
        return (points * pairs + _FETCH * filters + transforms) * _MIN_GAIN

    return min(candidate_cells(layer, output), key=cost)


def _products(layer: Layer, output: Shape, cell: Shape | None) -> int:
    """For one item, one input channel and one output channel."""
    shapes = map(three_axes, (output, layer.kernel, layer.stride, layer.dilation, cell or ()))
    return math.prod(
        extent * taps
        if side == 1
        else ceil_div(extent, side * gap) * gap * ((side - 1) * step + taps)
        for extent, taps, step, gap, side in zip(*shapes, strict=True)
    )
