"""Collects the padding of buffers and the alignment of tiles, or refuses what cannot have them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NoReturn

from kachel.errors import CompileError
from kachel.hardware import Hardware, Holds
from kachel.ir.expr import ONE, ZERO, Expr, Index, Param, ceil_div
from kachel.ir.kernel import Generic, Kernel, Load, TileSize, indices_of, redirect, walk
from kachel.ir.nodes import find, substitute
from kachel.ir.program import Buffer
from kachel.lowering.analysis.allocation import smallest_sizes
from kachel.lowering.analysis.contractions import only_store
from kachel.lowering.analysis.extents import WHOLE, upper_bound
from kachel.lowering.ascend.cube_rules import CubeRules
from kachel.lowering.ascend.patterns import copy_source, holds
from kachel.lowering.transforms.refusals import Places, describe, pin_of


class Shaper:
    """`pinned` has the names of the buffers that the author placed."""

    def __init__(
        self, kernel: Kernel, hardware: Hardware, pinned: frozenset[str], places: Places
    ) -> None:
        self.kernel, self.hardware, self.pinned, self.places = kernel, hardware, pinned, places
        self.tiles = {tile.param: tile for tile in kernel.tiles}
        self.smallest, self.whole = smallest_sizes(kernel), dict.fromkeys(self.tiles, WHOLE)
        loops = (index for statement, _ in walk(kernel.body) for index in indices_of(statement))
        self.loops = {index.length: index for index in loops if index.step in self.tiles}
        self.copies = {
            store.buffer: (generic.axes, store.target, source)
            for generic in find(kernel.body, Generic)
            if (store := only_store(generic)) and (source := copy_source(generic))
        }
        """By the buffer that a plain copy fills: its axes, its target and its source."""
        self.padding: dict[Buffer, dict[int, int]] = {}
        self.optional: set[Param] = set()
        """The tiles that are aligned only to save padding."""
        self.rules = CubeRules()

    def is_in(self, element: Load, *kinds: Holds) -> bool:
        return holds(element.buffer, self.hardware) in kinds

    def source_of(self, element: Load) -> Load | None:
        """What was copied to an element, in terms of the element's own variables."""
        if element.buffer not in self.copies:
            return None
        axes, target, source = self.copies[element.buffer]
        pairs = zip(target.indices, element.indices, strict=True)
        moves = {a: at - own + a for own, at in pairs for a in find(own, Index) if a in axes}
        return Load(source.buffer, substitute(source.indices, moves))

    def loop_of(self, extent: Expr) -> Index | None:
        """The innermost loop over tiles whose length an extent follows."""
        loops = (self.loops[part] for part in find(extent, Expr) if part in self.loops)
        return max(loops, key=lambda loop: loop.depth, default=None)

    def tile_of(self, loop: Index | None) -> TileSize | None:
        return self.tiles.get(loop.step) if loop and isinstance(loop.step, Param) else None

    def length_of(self, loop: Index) -> int:
        """The most that a variable ranges over, with tiles as large as they can be."""
        return upper_bound(loop.stop, {p: tile.pinned or WHOLE for p, tile in self.tiles.items()})

    def pad(self, buffer: Buffer, positions: Iterable[int], multiple: int) -> None:
        """A position past the buffer's last axis adds one, of which one element is used."""
        padding = self.padding.setdefault(buffer, {})
        padding |= {n: math.lcm(multiple, padding.get(n, 1)) for n in positions}

    def align(self, loop: Index | None, multiple: int, buffers: list[Buffer]) -> None:
        """Align a loop over tiles, and each loop that it was strip-mined from."""
        by_hand, innermost = [buffer for buffer in buffers if buffer.name in self.pinned], loop
        while loop and (tile := self.tile_of(loop)):
            align = math.lcm(tile.align, multiple)
            if not (tile.pinned and tile.pinned % align):
                self.tiles[tile.param] = replace(tile, align=align)
                self.optional |= set() if by_hand or align == tile.align else {tile.param}
            elif by_hand and loop is innermost and tile.pinned < upper_bound(loop.stop, self.whole):
                problem = f"{tile.pinned} is no multiple of {multiple}"
                nearest = max(1, tile.pinned // align) * align
                self.refuse(by_hand[0], problem, self.advice(tile, "nearest", nearest))
            loop = self.loops.get(loop.stop)

    def pin(self, tile: TileSize, size: int, reason: str) -> None:
        self.tiles[tile.param] = replace(tile, pinned=size)
        self.rules.reasons[tile.param] = reason

    def padded(self) -> Kernel:
        body, moves = self.kernel.body, {}
        for old, padding in self.padding.items():
            added = {n: ONE for n in sorted(padding) if n >= len(old.shape)}
            extents = [(e, padding.get(n, 1)) for n, e in (*enumerate(old.shape), *added.items())]
            new = moves[old] = old.but(shape=tuple(ceil_div(e, each) * each for e, each in extents))
            if zeros := (ZERO,) * len(added):
                body = redirect(body, {old: lambda at, b=new, z=zeros: Load(b, at + z)})
        return self.kernel.with_body(substitute(body, moves))

    def advice(self, tile: TileSize, which: str, size: int) -> str:
        return f"{pin_of(tile, self.places)}; the {which} size that fits is {size}"

    def refuse(self, buffer: Buffer, problem: str, advice: str) -> NoReturn:
        level = self.hardware.scratchpads[buffer.level or ""]
        others = [b for b in find(self.kernel.body, Buffer) if b.level == level.name]
        raise CompileError.at(
            self.places[buffer.name],
            f"the tiles do not fit {level.name} on {self.hardware.name}: {problem}",
            *(describe(other, level, self.smallest) for other in others),
            advice,
        )
