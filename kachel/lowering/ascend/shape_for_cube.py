"""Pads buffers and aligns tiles to the cube's shape, whether staged by hand or by a pass."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NoReturn

from kachel.errors import CompileError
from kachel.hardware import Cube, Hardware, Holds, Loader
from kachel.ir.expr import Expr, Index, Param, ceil_div
from kachel.ir.kernel import Generic, Kernel, indices_of, walk
from kachel.ir.nodes import find, substitute
from kachel.ir.program import Buffer
from kachel.lowering.analysis.allocation import Scratchpads, smallest_sizes
from kachel.lowering.analysis.contractions import Axes, only_store
from kachel.lowering.analysis.extents import WHOLE, upper_bound
from kachel.lowering.analysis.liveness import live_ranges
from kachel.lowering.analysis.operands import arrays_in
from kachel.lowering.ascend.patterns import (
    CubeProduct,
    copy_source,
    element_of,
    holds,
    least_padded,
    windows,
)
from kachel.lowering.transforms.refusals import Places, describe, pin_of


def shape_for_cube(
    kernel: Kernel, hardware: Hardware, pinned: frozenset[str], places: Places
) -> tuple[Kernel, dict[Param, str]]:
    """Pad buffers and align tiles to the cube. Also gives the reason for each size that it fixes.

    Where the author placed an operand, a pinned size that the cube cannot take is refused.

    Before:  ms in tiles(M);            a: f16[ms, 20] @ L0A
    After:   ms in tiles(M, align=16);  a: f16[ms rounded up to 16, 32] @ L0A
    """
    if not hardware.cube:
        return kernel, {}
    shaper = _Shaper(kernel, hardware, hardware.cube, pinned, places)
    for generic in find(kernel.body, Generic):
        product = CubeProduct.of(generic, hardware)
        if product and holds(product.target.buffer, hardware) is Holds.SUMS:
            shaper.shape(product)
    shaper.check_types()
    padded = {old: old.but(shape=tuple(shape)) for old, shape in shaper.shapes.items()}
    kernel = kernel.with_body(substitute(kernel.body, padded))
    aligned = replace(kernel, tiles=tuple(shaper.tiles.values()))
    # If aligned tiles overflow a scratchpad, drop the optional alignments and rely on padding.
    sizes = smallest_sizes(aligned)
    if shaper.optional and Scratchpads(live_ranges(kernel.body), hardware).overfull(sizes):
        tiles = (t if t.param in shaper.optional else shaper.tiles[t.param] for t in kernel.tiles)
        aligned = replace(kernel, tiles=tuple(tiles))
    return aligned, shaper.reasons


class _Shaper:
    def __init__(
        self, kernel: Kernel, hardware: Hardware, cube: Cube, pinned: frozenset[str], places: Places
    ) -> None:
        self.kernel, self.hardware, self.cube = kernel, hardware, cube
        self.pinned, self.places = pinned, places
        self.tiles = {tile.param: tile for tile in kernel.tiles}
        self.smallest, self.whole = smallest_sizes(kernel), dict.fromkeys(self.tiles, WHOLE)
        loops = (index for statement, _ in walk(kernel.body) for index in indices_of(statement))
        self.loops = {index.length: index for index in loops if index.step in self.tiles}
        self.shapes: dict[Buffer, list[Expr]] = {}
        self.optional: set[Param] = set()
        self.reasons: dict[Param, str] = {}

    def shape(self, product: CubeProduct) -> None:
        elements = [
            element
            for element in (*arrays_in((product.left, product.right)), product.target)
            if holds(element.buffer, self.hardware) in (Holds.LEFT, Holds.RIGHT, Holds.SUMS)
        ]
        for axes, multiple in product.sides(self.cube):
            axis = least_padded(axes, multiple, self.smallest, self.whole)
            own = [element for element in elements if axis in element.names]
            self.align(axis, multiple, [element.buffer for element in own])
            for element in own:
                shape = self.shapes.setdefault(element.buffer, list(element.buffer.shape))
                for position, subscript in enumerate(element.indices):
                    if axis in subscript.names:
                        shape[position] = ceil_div(shape[position], multiple) * multiple
        if self.cube.loader:
            self.obey_loader(product, self.cube.loader)

    def align(self, axis: Index, multiple: int, buffers: list[Buffer]) -> None:
        """Align each tile loop that an axis was strip-mined into, from the innermost out."""
        by_hand = [buffer for buffer in buffers if buffer.name in self.pinned]
        loop = innermost = self.loops.get(axis.stop)
        while loop:
            assert isinstance(loop.step, Param)
            tile = self.tiles[loop.step]
            align = math.lcm(tile.align, multiple)
            if not (tile.pinned and tile.pinned % align):
                self.tiles[tile.param] = replace(tile, align=align)
                self.optional |= set() if by_hand or align == tile.align else {tile.param}
            elif by_hand and loop is innermost and tile.pinned < upper_bound(loop.stop, self.whole):
                nearest = max(1, tile.pinned // align) * align
                advice = f"{pin_of(tile, self.places)}; the nearest size that fits is {nearest}"
                self.refuse(by_hand[0], f"{tile.pinned} is no multiple of {multiple}", advice)
            loop = self.loops.get(loop.stop)

    def obey_loader(self, product: CubeProduct, loader: Loader) -> None:
        """Apply the loader's limits to the im2col copy that fills the left factor."""
        left = element_of(product.left)
        if not left or holds(left.buffer, self.hardware) is not Holds.LEFT:
            return
        for copy in find(self.kernel.body, Generic):
            store = only_store(copy)
            if not (store and store.buffer is left.buffer and (source := copy_source(copy))):
                continue
            pairs = zip(left.indices, store.indices, strict=True)
            rows = find([at for own, at in pairs if own in product.rows], Index)
            for window in windows(source, rows):
                if (problem := window.violation(loader)) and left.buffer.name in self.pinned:
                    advice = (
                        f"expand the window by im2col in {source.buffer.level or 'memory'} first"
                    )
                    self.refuse(left.buffer, problem, advice)
                self.one_row(product.rows, loader.width, left.buffer)

    def one_row(self, axes: Axes, multiple: int, buffer: Buffer) -> None:
        """Pin tiles to one row of the output, unless its width is a multiple of the loader's."""
        across = least_padded(axes, self.cube.m, self.smallest, self.whole)
        if (width := upper_bound(across.stop, self.whole)) % multiple == 0:
            return
        reason = f"the loader takes one row at a time, as {width} is no multiple of {multiple}"
        for loop in (self.loops.get(axis.stop) for axis in axes if axis is not across):
            if loop and isinstance(loop.step, Param):
                tile = self.tiles[loop.step]
                if not tile.pinned and tile.align == 1:
                    self.tiles[tile.param] = replace(tile, pinned=1)
                    self.reasons[tile.param] = reason
                elif (tile.pinned or 1) > 1 and buffer.name in self.pinned:
                    advice = f"{pin_of(tile, self.places)}; the largest size that fits is 1"
                    self.refuse(buffer, reason, advice)

    def check_types(self) -> None:
        for buffer in find(self.kernel.body, Buffer):
            is_factor = holds(buffer, self.hardware) in (Holds.LEFT, Holds.RIGHT)
            if is_factor and buffer.type not in self.cube.types:
                types = ", ".join(self.cube.types)
                self.refuse(buffer, f"the cube takes no {buffer.type}", f"it takes {types}")

    def refuse(self, buffer: Buffer, problem: str, advice: str) -> NoReturn:
        level = self.hardware.scratchpads[buffer.level or ""]
        others = [b for b in find(self.kernel.body, Buffer) if b.level == level.name]
        raise CompileError.at(
            self.places[buffer.name],
            f"the tiles do not fit {level.name} on {self.hardware.name}: {problem}",
            *(describe(other, level, self.smallest) for other in others),
            advice,
        )
