"""Which algorithms can compute a convolution. The cost model picks among them."""

from __future__ import annotations

import math

from kachel import hardware
from kachel.ops.arguments import Shape, three_axes
from kachel.ops.conv_shapes import Layer

_MOST_TERMS = 2048
"""Winograd's error grows with the root of the terms summed. Here it is 1e-5 of the largest."""
_FEWEST_CHANNELS = 8
"""With fewer, the transforms cost more than they save, and planning them is wasted."""


def candidate_cells(layer: Layer, output: Shape) -> list[Shape | None]:
    """The sizes of Winograd's cells along the last two axes, and None for the direct sum."""
    depth, *taps = three_axes(layer.kernel)
    steps = three_axes(layer.stride)[1:] + three_axes(layer.dilation)[1:]
    suits = set(taps) in ({3}, {1, 3}) and set(steps) == {1}
    if layer.algorithm == "winograd" and not suits:
        raise ValueError(
            'algorithm="winograd" needs 3 taps or 1 on each of the last two axes, and no stride or '
            f"dilation there, not kernel {layer.kernel}, stride {layer.stride} and dilation "
            f"{layer.dilation}"
        )
    has_cube = hardware.load(layer.hardware).cube is not None
    pays = min(layer.channels, layer.outputs) >= _FEWEST_CHANNELS and not has_cube
    is_accurate = layer.channels * depth <= _MOST_TERMS
    if layer.algorithm == "direct" or not suits:
        return [None]
    if layer.algorithm == "auto" and not (pays and is_accurate):
        return [None]
    # Along one axis alone, larger cells are accurate enough.
    sides = (4, 2) if taps == [3, 3] else (6, 4)
    extents = three_axes(output)[1:]
    cells = [
        tuple(
            1 if n == 1 else 2 if extent <= 2 else side
            for n, extent in zip(taps, extents, strict=True)
        )
        for side in sides
    ]
    return [*[None] * (layer.algorithm == "auto"), *dict.fromkeys(cells)]


def fewest_cycles(layer: Layer, batch: int, output: Shape, cell: Shape | None) -> float:
    """The multiplications alone at the machine's peak. No plan can do better."""
    machine = hardware.load(layer.hardware)
    axes = zip(three_axes(output), three_axes(layer.kernel), three_axes(cell or ()), strict=True)
    products = math.prod(-(-extent // side) * (side + taps - 1) for extent, taps, side in axes)
    element = layer.dtype.itemsize if cell is None and layer.dtype.name == "bfloat16" else 4
    peak = machine.cores * machine.vector.fma_units * machine.vector.bytes / element
    return batch * layer.groups * layer.outputs * layer.channels * products / peak
