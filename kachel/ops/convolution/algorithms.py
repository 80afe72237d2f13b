"""Which algorithms can compute a convolution. The cost model picks among them."""

from __future__ import annotations

import math

from kachel import hardware
from kachel.dsl.sizes import Shape
from kachel.ir.expr import ceil_div
from kachel.ops.arguments import three_axes
from kachel.ops.convolution.shapes import Layer

_MAX_TERMS = 2048
"""Winograd's error grows with the root of the terms summed. Here it is 1e-5 of the largest."""
_MIN_CHANNELS = 8
"""With fewer, the transforms cost more than they save, and planning them is wasted."""
_CELLS = {(1, 1): (1, 1, 1), (3, 1): (6, 4, 2), (5, 1): (4, 2, 2), (3, 2): (4, 4, 2)}
"""By an axis's taps and stride, largest first. The first is accurate only along a single axis."""


def candidate_cells(layer: Layer, output: Shape) -> list[Shape | None]:
    """The sizes of Winograd's cells along the last two axes, and None for the direct sum."""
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
    machine = hardware.load(layer.hardware)
    is_accelerator = machine.cube or machine.gpu
    pays = min(layer.channels, layer.outputs) >= _MIN_CHANNELS * max(strides) ** 2
    is_accurate = layer.channels * depth <= _MAX_TERMS
    if layer.algorithm == "direct" or not suits:
        return [None]
    if layer.algorithm == "auto" and (is_accelerator or not (pays and is_accurate)):
        return [None]
    cells = [
        tuple(_CELLS[kind][-1 if extent <= 2 * gap else size] for kind, extent, gap in axes)
        for size in ((0, 1) if 1 in taps else (1, 2))
    ]
    return [*[None] * (layer.algorithm == "auto"), *dict.fromkeys(cells)]


def fewest_cycles(layer: Layer, batch: int, output: Shape, cell: Shape | None) -> float:
    """The multiplications alone at the machine's peak. No plan can do better."""
    machine = hardware.load(layer.hardware)
    shapes = map(three_axes, (output, layer.kernel, layer.stride, layer.dilation, cell or ()))
    products = math.prod(
        extent * taps
        if side == 1
        else ceil_div(extent, side * gap) * gap * ((side - 1) * step + taps)
        for extent, taps, step, gap, side in zip(*shapes, strict=True)
    )
    element = layer.dtype.itemsize if cell is None and layer.dtype.name == "bfloat16" else 4
    peak = machine.cores * machine.vector.fma_units * machine.vector.bytes / element
    return batch * layer.groups * layer.outputs * layer.channels * products / peak
