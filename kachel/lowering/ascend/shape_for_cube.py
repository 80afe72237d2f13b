"""Pads buffers and aligns tiles to the cube's shape, whether staged by hand or by a pass."""

from __future__ import annotations

from dataclasses import replace

from kachel.hardware import Cube, Hardware, Holds
from kachel.ir.expr import ONE, Expr, Index
from kachel.ir.kernel import Generic, Kernel, Load, accesses, written
from kachel.ir.nodes import find
from kachel.ir.program import Buffer
from kachel.lowering.analysis.allocation import Scratchpads, smallest_sizes
from kachel.lowering.analysis.iteration_counts import Sizes
from kachel.lowering.analysis.liveness import live_ranges
from kachel.lowering.analysis.operands import arrays_in
from kachel.lowering.ascend.convolutions import Convolution, WindowAxes, axes_using
from kachel.lowering.ascend.cube_rules import CubeRules
from kachel.lowering.ascend.loader_rules import obey_loader
from kachel.lowering.ascend.patterns import CubeProduct, element_of, holds, least_padded
from kachel.lowering.ascend.shaper import Shaper
from kachel.lowering.transforms.refusals import Places

_ON_CUBE = (Holds.LEFT, Holds.RIGHT, Holds.SUMS)

Side = tuple[Index | None, int]
"""The axis that runs along a side of the cube, if any does, and the length of that side."""


def shape_for_cube(
    kernel: Kernel,
    hardware: Hardware,
    pinned: frozenset[str],
    places: Places,
    windows: WindowAxes,
    assumed: Sizes,
) -> tuple[Kernel, CubeRules]:
    """Pad buffers and align tiles to the cube. Also gives the rules that later passes must keep.

    Where the author placed an operand, a pinned size that the cube cannot take is refused.

    Before:  ms in tiles(M);            a: f16[ms, 20] @ L0A
    After:   ms in tiles(M, align=16);  a: f16[ms rounded up to 16, 32] @ L0A
    """
    if not (cube := hardware.cube):
        return kernel, CubeRules()
    shaper = Shaper(kernel, hardware, pinned, places)
    for generic in find(kernel.body, Generic):
        product = CubeProduct.of(generic, hardware)
        if product and shaper.is_in(product.target, Holds.SUMS):
            _shape(product, cube, windows, shaper)
        if any(holds(buffer, hardware) is Holds.BIAS for buffer in written([generic])):
            for element in accesses(generic):  # The bias, and its copy on the way there.
                if cube.blocked and shaper.is_in(element, Holds.BIAS, Holds.FACTORS):
                    shaper.pad(element.buffer, range(len(element.indices))[-1:], cube.n)
    for buffer in find(kernel.body, Buffer):
        if holds(buffer, hardware) in (Holds.LEFT, Holds.RIGHT) and buffer.type not in cube.types:
            types = ", ".join(cube.types)
            shaper.refuse(buffer, f"the cube takes no {buffer.type}", f"it takes {types}")
    kernel = shaper.padded()
    aligned = replace(kernel, tiles=tuple(shaper.tiles.values()))
    # If aligned tiles overflow a scratchpad, drop the optional alignments and rely on padding.
    sizes = {**smallest_sizes(aligned), **assumed}
    if shaper.optional and Scratchpads(live_ranges(kernel.body), hardware).overfull(sizes):
        tiles = (t if t.param in shaper.optional else shaper.tiles[t.param] for t in kernel.tiles)
        aligned = replace(kernel, tiles=tuple(tiles))
    return aligned, shaper.rules


def _shape(product: CubeProduct, cube: Cube, windows: WindowAxes, shaper: Shaper) -> None:
    def source_of(factor: Expr) -> Load | None:
        element = element_of(factor)
        return shaper.source_of(element) if element and shaper.is_in(element, *_ON_CUBE) else None

    left, right = source_of(product.left), source_of(product.right)
    conv = Convolution.of(product, left, windows) if left else None
    sides: list[Side] = [
        (least_padded(axes, multiple, shaper.smallest, shaper.whole), multiple)
        for axes, multiple in product.sides(cube)
    ]
    rows, columns, depth = sides
    if conv:
        is_one_tap = all(axis.stop is ONE for axis in product.generic.serial)
        rows = conv.across, rows[1]
        depth = conv.depth or (None if is_one_tap else depth[0]), depth[1]
    lefts, rights, sums = arrays_in(product.left), arrays_in(product.right), [product.target]
    _pad_to_cube(lefts + sums, rows, 0, shaper)
    _pad_to_cube(rights + sums, columns, 0, shaper)
    _pad_to_cube(lefts + rights, depth, 1, shaper)
    for element, side in (left, (None, 1) if conv else rows), (right, columns):
        if element and cube.blocked and shaper.is_in(element, Holds.FACTORS):
            _pad_to_blocks(element, side, depth, conv, shaper)
    if conv and cube.loader:
        obey_loader(conv, right, cube.loader, depth[1], shaper)


def _pad_to_cube(elements: list[Load], side: Side, spare: int, shaper: Shaper) -> None:
    """A side that no axis runs along still takes room: it becomes the buffers' `spare` new axis."""
    axis, multiple = side
    own = [e for e in elements if shaper.is_in(e, *_ON_CUBE) and (not axis or axis in e.names)]
    if axis:
        shaper.align(shaper.loops.get(axis.stop), multiple, [element.buffer for element in own])
    for element in own:
        positions = axes_using(element, [axis]) if axis else [len(element.indices) + spare]
        shaper.pad(element.buffer, positions, multiple)


def _pad_to_blocks(
    element: Load, side: Side, depth: Side, conv: Convolution | None, shaper: Shaper
) -> None:
    """Pad a factor in `FACTORS` to whole blocks. A convolution's tiles are whole blocks too."""
    buffer, rank = element.buffer, len(element.indices)
    outer, summed = (axes_using(element, [axis] if axis else []) for axis, _ in (side, depth))
    if conv:
        channel = conv.channel_of(element)
        summed = [rank if channel is None else channel]
    for positions, multiple in (outer, side[1]), (summed[:1], depth[1]):
        shaper.pad(buffer, positions, multiple)
        for extent in (buffer.shape[n] for n in positions if conv and n < rank):
            shaper.align(shaper.loop_of(extent), multiple, [buffer])
    if summed:
        shaper.rules.blocks[buffer.name] = summed[0], depth[1]
