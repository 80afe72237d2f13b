"""Shared tools for staging operands in scratchpads: new tiles, buffers and copies."""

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
    Kind,
    Load,
    Store,
    TileSize,
    loops,
    pointwise,
)
from kachel.ir.nodes import Node, find, rewrite
from kachel.ir.program import Body, Buffer, If, Parallel, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.allocation import allocated_bytes, bytes_at, smallest_sizes
from kachel.lowering.analysis.extents import WHOLE, upper_bound
from kachel.lowering.analysis.footprints import Subrange
from kachel.lowering.ascend.convolutions import WindowAxes
from kachel.lowering.ascend.cost_model import COSTS
from kachel.lowering.ascend.patterns import holds

T = TypeVar("T")

COPIES = 2
"""Double buffering: one copy is transferred while the core works on the other."""


class Stager:
    """Makes tiles and buffers. `pinned` has the names of the buffers that the author placed."""

    def __init__(
        self, kernel: Kernel, hardware: Hardware, pinned: frozenset[str], windows: WindowAxes
    ) -> None:
        self.hardware, self.pinned, self.windows = hardware, pinned, windows
        self.tiles, self.smallest = list(kernel.tiles), smallest_sizes(kernel)
        self.numbers = count()
        self.free_bytes = 0
        """What is left of the vector core's scratchpad, with the smallest tiles."""
        self.declared_factors = 0
        """The bytes that the program's own buffers take of `FACTORS`."""
        self.columns: dict[Buffer, list[int]] = {}
        """The positions of the cube's columns among the axes of each buffer of sums."""
        self.interleaved = frozenset[Buffer]()
        """Of the enclosing parallel loop. No box of these may be copied back whole."""
        self.notes: list[str] = []

    @property
    def whole(self) -> dict[Param, int]:
        return dict.fromkeys(self.smallest, WHOLE)

    def level(self, what: Holds) -> Level:
        return next(level for level in self.hardware.levels if level.holds is what)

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

    def unit_tile(self, axis: Index) -> Index:
        """Like `tile`, for one iteration at a time."""
        return Index(self.fresh(axis.label), axis.stop)

    def axes_to_tile(self, axes: Sequence[Index], volume: int) -> list[Index]:
        """The axes to tile so that the others can span `volume` points or fewer."""
        kept = sorted(
            axes, key=lambda axis: (upper_bound(axis.stop, self.smallest), -axes.index(axis))
        )
        while math.prod(max(1, upper_bound(axis.stop, self.smallest)) for axis in kept) > volume:
            kept.pop()
        return [axis for axis in axes if axis not in kept]

    def buffer(self, label: str, type: Type, shape: Iterable[Expr], what: Holds) -> Buffer:
        copies = 1 if what in (Holds.SUMS, Holds.BIAS) else COPIES
        extents = tuple(maximum(extent, 0) for extent in shape) or (ONE,)
        return Buffer(self.fresh(label), type, extents, level=self.level(what).name, copies=copies)

    def temporary(self, label: str, type: Type, axes: Iterable[Index], what: Holds) -> Load:
        """A new buffer with an element for each point of `axes`, subscripted by them."""
        axes = tuple(axis for axis in axes if axis.stop is not ONE)
        return Load(self.buffer(label, type, (axis.stop for axis in axes), what), axes or (ZERO,))

    def min_bytes(self, buffer: Buffer) -> int:
        level = self.hardware.scratchpads[buffer.level or ""]
        return allocated_bytes(buffer, level, bytes_at(buffer, self.smallest))

    def fits(self, buffer: Buffer, what: Holds) -> bool:
        return self.min_bytes(buffer) <= COSTS.staged_fraction * self.level(what).free

    def reserve(self, buffer: Buffer) -> bool:
        """Reserve space in the vector core's scratchpad, if enough is left for other buffers."""
        if (need := self.min_bytes(buffer)) > COSTS.staged_fraction * self.free_bytes:
            return False
        self.free_bytes -= need
        return True


@dataclass
class TileLoops:
    """Strip-mining: the loop over the tiles of each of some axes, outermost first."""

    tiles: dict[Index, Index] = field(default_factory=dict)

    @property
    def ranges(self) -> dict[Index, Subrange]:
        return {a: Subrange(t, ONE if t.step is ONE else t.length) for a, t in self.tiles.items()}

    def around(self, body: Body, generic: Generic, across_cores: bool = False) -> Body:
        """`generic` is the statement whose axes were tiled."""
        if across_cores and self.tiles:
            return (Parallel(tuple(self.tiles.values()), body, line=generic.line),)
        reductions = [self.tiles[a] for a in generic.axes_of(Kind.REDUCTION) if a in self.tiles]
        return loops(self.tiles.values(), body, reductions)


@dataclass(frozen=True)
class Transfer:
    """A buffer in a scratchpad, with the statements that copy in and copy out."""

    buffer: Buffer
    before: Body = ()
    after: Body = ()


def with_transfers(transfers: Sequence[Transfer], body: Iterable[Statement]) -> Body:
    return (
        *(Alloc(transfer.buffer) for transfer in transfers),
        *(statement for transfer in transfers for statement in transfer.before),
        *body,
        *(statement for transfer in transfers for statement in transfer.after),
    )


def copy(target: Load, value: Expr, axes: Sequence[Index], line: int) -> Body:
    """A copy over the `axes` that it uses. Its checks are skipped if any axis is empty."""
    store = Store(target.buffer, target.indices, value)
    own = [axis for axis in axes if axis in find((target.indices, value), Index)]
    result = (pointwise(own, store, line),)
    if not find(store, Check):
        return result
    return (If(all_of(apply("lt", ZERO, axis.stop) for axis in axes), result),)


def replaced(tree: T, moves: Mapping[Node, Expr]) -> T:
    """Replace some elements, where they are loaded or stored, and in the subscripts of others."""

    def rule(node: Node) -> Node | None:
        if isinstance(node, Store) and isinstance(new := moves.get(node.target), Load):
            return Store(new.buffer, *rewrite((new.indices, node.value), rule))
        if node in moves and moves[node] is not node:
            return rewrite(moves[node], rule)
        return node if isinstance(node, Buffer) else None

    return rewrite(tree, rule)
