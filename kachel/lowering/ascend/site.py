"""What the staging of statements adds: names, tiles and buffers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TypeVar

from kachel.dsl.limits import SIZE
from kachel.hardware import Hardware, Holds, Level
from kachel.ir.expr import ONE, ZERO, Expr, Index, Param, all_of, apply, maximum
from kachel.ir.kernel import (
    Alloc,
    Check,
    Generic,
    Kernel,
    Load,
    Store,
    TileSize,
    loops,
    pointwise,
    reduction_indices,
)
from kachel.ir.nodes import Node, find, rewrite
from kachel.ir.program import Body, Buffer, If, Parallel, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.allocation import bytes_at, footprint, smallest_sizes
from kachel.lowering.analysis.extents import WHOLE, most
from kachel.lowering.analysis.footprints import Range
from kachel.lowering.ascend.forms import holds

T = TypeVar("T")

COPIES = 2
"""Of a buffer that is filled or emptied while the core works on the other copy."""


class Site:
    """`pinned` has the names of the buffers that the author placed."""

    def __init__(self, kernel: Kernel, hardware: Hardware, pinned: frozenset[str]) -> None:
        self.hardware, self.pinned = hardware, pinned
        self.tiles, self.smallest = list(kernel.tiles), smallest_sizes(kernel)
        self.numbers = count()
        self.room = 0
        """What is left of the vector core's scratchpad, with the smallest tiles."""
        self.notes: list[str] = []

    @property
    def whole(self) -> dict[Param, int]:
        return dict.fromkeys(self.smallest, WHOLE)

    def level(self, what: Holds) -> Level:
        level = self.hardware.holder(what)
        assert level
        return level

    def holds(self, buffer: Buffer) -> Holds | None:
        return holds(buffer, self.hardware)

    def fresh(self, label: str) -> str:
        return f"{label}.s{next(self.numbers)}"

    def tile(self, axis: Index, align: int = 1, label: str = "") -> Index:
        """The variable of a loop over tiles, whose size is solved like the program's own."""
        size = Param(self.fresh(label or axis.label), Type.INDEX, (1, SIZE))
        self.tiles.append(TileSize(size, align, None))
        self.smallest[size] = align
        return Index(f"{size.name}.tile", axis.stop, size)

    def each(self, axis: Index) -> Index:
        """Like `tile`, for one iteration at a time."""
        return Index(self.fresh(axis.label), axis.stop)

    def too_long(self, axes: Sequence[Index], volume: int) -> list[Index]:
        """The axes to cut so that the others can span `volume` points or fewer."""
        kept = sorted(axes, key=lambda axis: (most(axis.stop, self.smallest), -axes.index(axis)))
        while math.prod(max(1, most(axis.stop, self.smallest)) for axis in kept) > volume:
            kept.pop()
        return [axis for axis in axes if axis not in kept]

    def buffer(self, label: str, type: Type, shape: Iterable[Expr], what: Holds) -> Buffer:
        copies = 1 if what in (Holds.SUMS, Holds.BIAS) else COPIES
        extents = tuple(maximum(extent, 0) for extent in shape) or (ONE,)
        return Buffer(self.fresh(label), type, extents, level=self.level(what).name, copies=copies)

    def over(self, label: str, type: Type, axes: Iterable[Index], what: Holds) -> Load:
        """An element for each point of some axes, in a new buffer."""
        axes = tuple(axis for axis in axes if axis.stop is not ONE)
        return Load(self.buffer(label, type, (axis.stop for axis in axes), what), axes or (ZERO,))

    def least(self, buffer: Buffer) -> int:
        level = self.hardware.scratchpads[buffer.level or ""]
        return footprint(buffer, level, bytes_at(buffer, self.smallest))

    def admits(self, buffer: Buffer) -> bool:
        """Set room aside for a buffer of the vector core, if it leaves as much for others."""
        if 2 * (need := self.least(buffer)) > self.room:
            return False
        self.room -= need
        return True


@dataclass
class Cuts:
    """The loops over the pieces of some axes, outermost first."""

    tiles: dict[Index, Index] = field(default_factory=dict)

    @property
    def ranges(self) -> dict[Index, Range]:
        return {
            axis: Range(tile, ONE if tile.step is ONE else tile.length)
            for axis, tile in self.tiles.items()
        }

    def around(self, body: Iterable[Statement], *, spread: bool = False, line: int = 0) -> Body:
        indices = tuple(self.tiles.values())
        if spread and indices:
            return (Parallel(indices, tuple(body), line=line),)
        return loops(indices, tuple(body))

    def around_terms(self, generic: Generic, body: Iterable[Statement]) -> Body:
        """Like `around`, where the tiles are of the serial axes of `generic`."""
        indices = tuple(self.tiles.values())
        return loops(indices, tuple(body), indices if reduction_indices(generic) else ())


@dataclass(frozen=True)
class Transfer:
    """A buffer in a scratchpad, with the statements that fill it and that empty it."""

    buffer: Buffer
    before: Body = ()
    after: Body = ()


def within(transfers: Sequence[Transfer], body: Iterable[Statement]) -> Body:
    return (
        *(Alloc(transfer.buffer) for transfer in transfers),
        *(statement for transfer in transfers for statement in transfer.before),
        *body,
        *(statement for transfer in transfers for statement in transfer.after),
    )


def copy(target: Load, value: Expr, axes: Sequence[Index], line: int) -> Body:
    """Over the `axes` of a statement that it uses. If they have no points, it raises nothing."""
    store = Store(target.buffer, target.indices, value)
    own = [axis for axis in axes if axis in find((target.indices, value), Index)]
    result = (pointwise(own, store, line),)
    if not find(store, Check):
        return result
    return (If(all_of(apply("lt", ZERO, axis.stop) for axis in axes), result),)


def moved(tree: T, moves: Mapping[Node, Expr]) -> T:
    """With other elements in place of some, where they are read and where they are written."""

    def rule(node: Node) -> Node | None:
        if isinstance(node, Store) and isinstance(new := moves.get(node.target), Load):
            return Store(new.buffer, new.indices, rewrite(node.value, rule))
        return node if isinstance(node, Buffer) else moves.get(node)

    return rewrite(tree, rule)
