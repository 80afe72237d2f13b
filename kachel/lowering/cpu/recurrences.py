"""Runs many independent recurrences side by side: each step is a statement over a tile of them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, groupby

from kachel.hardware import Hardware
from kachel.ir.dependences import defined_in
from kachel.ir.expr import ONE, Expr, Index, ceil_div, index, maximum, round_up
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    Kind,
    Load,
    Store,
    accesses,
    as_loops,
    map_bodies,
)
from kachel.ir.nodes import find, substitute
from kachel.ir.program import Body, For, If, Parallel, Statement
from kachel.lowering.analysis.caches import budget, home_level
from kachel.lowering.analysis.effort import operations_in
from kachel.lowering.analysis.iteration_counts import size_of, trips
from kachel.lowering.analysis.operands import Access, instructions, is_array
from kachel.lowering.cpu.private_rows import with_private_rows
from kachel.lowering.cpu.sink_stores import sink_stores
from kachel.lowering.cpu.transposed_rows import (
    MAX_INTERLEAVED,
    Row,
    rows_to_transpose,
    with_transposed,
)
from kachel.lowering.emit.expansion import enlarged, with_axes

_MIN_STEPS = 16
_TRANSPOSED_BYTE_COST = 16
"""In scalar instructions, times the bytes of a vector."""
_VECTORS_IN_FLIGHT = 4
"""So many hide the latency of one step."""
_MIN_STREAMED_BYTES, _MAX_STREAMED_BYTES = 1 << 10, 1 << 13
"""Of a tile's part of each row: enough for the prefetcher, and few enough to stay in L1."""


def vectorise_recurrences(kernel: Kernel, hardware: Hardware) -> Kernel:
    """A tile of a parallel axis sinks into the sequential loops, and private data gets its axis.

    Before:  parallel j in N: (h = 0;  for t in T: (h = f(h, x[t, j]);  y[t, j] = h))
    After:   parallel js in tiles(N): (h: f32[js];  for t in T: generic j in js: (h[j] = ...))
    """
    numbers = count()

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            nest = isinstance(statement, Parallel) and _nest_of(statement, hardware)
            yield nest.build(numbers) if nest else map_bodies(statement, block)

    result = kernel.with_body(block(kernel.body))
    # A scalar that was set under a test is now an element.
    return kernel if result == kernel else sink_stores(result)


def _step(element: Load, axis: Index) -> int | None:
    """In elements. Clamps at the ends of a long axis do not count."""
    return Access.of(element, (axis,), {}).step(axis)


def _nest_of(loop: Parallel, hardware: Hardware) -> _Nest | None:
    if loop.accumulated or any(axis.step is not ONE for axis in loop.indices):
        return None
    inner = defined_in(loop.body)
    body = tuple(x for s in loop.body for x in (as_loops((s,)) if _is_ordered(s) else (s,)))
    sweeps = [statement for statement in body if isinstance(statement, For)]
    arrays = [alloc.buffer for alloc in find(body, Alloc) if alloc.buffer.shape]
    if not sweeps or not all(map(_is_plain, body)) or any(Alloc(x) not in body for x in arrays):
        return None
    elements = [each for each in accesses(sweeps) if is_array(each)]
    own = [each for each in elements if each.buffer in inner]
    is_divergent = any(each.running for each in find(body, For))
    if is_divergent or any(each.buffer.level or find(each.indices, Load) for each in own):
        return None
    shared = [each for each in elements if each.buffer not in inner]
    long = [axis for axis in loop.indices if trips([axis]) > MAX_INTERLEAVED]
    if not long or not any(axis in each.names for each in accesses(body) for axis in long):
        return None

    def scattered(axis: Index) -> int:
        return sum(abs(_step(each, axis) or 0) > MAX_INTERLEAVED for each in shared)

    lane = min(reversed(long), key=scattered)
    axes = (*(axis for axis in loop.indices if axis not in long), lane)
    varying = {*axes, *inner}
    ranges = [a.stop for s in body if isinstance(s, Generic) for a in s.axes]
    if not all(
        x.names.isdisjoint(varying) for x in (*ranges, *(n for a in arrays for n in a.shape))
    ):
        return None
    steps = hardware.chooser.threshold("min_recurrence_steps", _MIN_STEPS)
    sweeps = [
        each
        for each in sweeps
        if each.index.step is ONE and each.index.stop.names.isdisjoint(varying)
        if trips([each.index]) >= steps and not find(each.body, For)
    ]
    rows = {each: rows_to_transpose(each, axes, inner) for each in sweeps}
    transposed = [each for each in sweeps if rows[each] and _repays(each, rows[each], hardware)]
    streamed = [each for each in sweeps if not rows[each] and _walks_down(each, lane)]
    if not (transposed or streamed or own):
        return None
    loop = loop.but(body=body)
    if not (transposed or streamed):
        loop = with_private_rows(loop, lane, MAX_INTERLEAVED)
    nest = _Nest(loop, axes, transposed, streamed, hardware)
    private = sum(map(size_of, arrays)) * nest.width * trips(axes[:-1])
    return nest if private <= budget(hardware.levels[-1]) / hardware.cores else None


def _repays(sweep: For, rows: list[Row], hardware: Hardware) -> bool:
    """Whether a step has the arithmetic to repay transposing. Else a few rows run as scalars."""
    copied = (
        row.elements[0].type.bytes * (bool(row.loaded) + (row.stored is not None)) for row in rows
    )
    each = hardware.chooser.threshold("transposed_byte_cost", _TRANSPOSED_BYTE_COST)
    parts = (part for part in operations_in(find(sweep.body, Expr)) if find(part, Load))
    return sum(map(instructions, parts)) * hardware.vector.bytes >= each * sum(copied)


def _is_ordered(statement: Statement) -> bool:
    return isinstance(statement, Generic) and set(statement.kinds) == {Kind.ORDERED}


def _is_plain(statement: Statement) -> bool:
    """Whether it is a statement over a box, or else has no sum or row that could take the lanes."""
    inner = [] if isinstance(statement, Generic) else find(statement, Statement)
    return all(isinstance(x, Alloc | Store | If | For) or _is_ordered(x) for x in inner)


def _walks_down(sweep: For, lane: Index) -> bool:
    """Whether each step takes another row of an array, along which the lanes lie."""
    return any(
        0 < abs(_step(each, lane) or 0) <= MAX_INTERLEAVED < abs(_step(each, sweep.index) or 0)
        for each in accesses(sweep.body)
    )


@dataclass
class _Nest:
    loop: Parallel
    axes: tuple[Index, ...]
    """Those that sink: the very short ones, and last the one that is tiled."""
    transposed: list[For]
    """The sweeps along rows that are contiguous."""
    streamed: list[For]
    """The sweeps across such rows."""
    hardware: Hardware
    width: int = field(init=False)

    def __post_init__(self) -> None:
        """Choose the size of a tile."""
        lane, hardware = self.axes[-1], self.hardware
        arrays = [each.buffer for each in accesses(self.loop.body) if is_array(each)]
        size = max(4, *(buffer.type.bytes for buffer in arrays))
        lanes, length = max(1, hardware.vector.bytes // size), trips([lane])
        others = trips(axis for axis in self.loop.indices if axis not in self.axes)
        most = _VECTORS_IN_FLIGHT * lanes
        if self.streamed and not self.transposed:
            depth = sum(trips([each.index]) for each in self.streamed[1:])  # Rows that are reread.
            cached = budget(hardware.levels[-1]) / hardware.cores / max(1, depth)
            most = int(max(_MIN_STREAMED_BYTES, min(_MAX_STREAMED_BYTES, cached))) // size
        parts = round_up(ceil_div(length, most), hardware.cores // math.gcd(others, hardware.cores))
        self.width = round_up(ceil_div(length, parts), lanes)

    def build(self, numbers: Iterator[int]) -> Parallel:
        *short, lane = self.axes
        tile = Index(f"{lane.name}.tile", lane.stop, index(self.width))
        own = Index(lane.name, tile.length)
        axes = (own, *short) if self.streamed else (*short, own)
        body = substitute(self.loop.body, {lane: tile + own})
        sweeps = {new: old for old, new in zip(self.loop.body, body, strict=True)}
        sunk = [each for each in body if sweeps[each] in self.transposed + self.streamed]
        line, inner = self.loop.line, defined_in(body)

        def at_each_point(statements: Body) -> Generic:
            return Generic(axes, (Kind.PARALLEL,) * len(axes), tuple(as_loops(statements)), line)

        pieces: list[Statement] = []
        allocs = [each for each in body if isinstance(each, Alloc)]
        rest = (each for each in body if not isinstance(each, Alloc))
        for is_apart, run in groupby(rest, lambda x: x in sunk or isinstance(x, Generic)):
            statements = tuple(run)
            pieces += statements if is_apart else [at_each_point(statements)]
        uses = Counter(name for piece in pieces for name in piece.names)
        carried = {name for piece in sunk for name in piece.names}
        result: list[Statement] = []
        larger = {}
        for buffer in (alloc.buffer for alloc in allocs):
            larger[buffer] = enlarged(buffer, (maximum(axis.stop, 0) for axis in axes))
        for piece in pieces:
            if isinstance(piece, For):
                steps = For(piece.index, (at_each_point(piece.body),), None, piece.is_reduction)
                room = budget(home_level(self.hardware)) / 2
                result += with_transposed(steps, inner, room, f"r{next(numbers)}")
            elif isinstance(piece, Generic) and piece.axes != axes:
                kinds = (Kind.PARALLEL,) * len(axes) + piece.kinds
                result.append(piece.but(axes=axes + piece.axes, kinds=kinds))
            else:
                local = [b for b in larger if not b.shape and uses[b] == 1 and b in piece.names]
                local = [buffer for buffer in local if buffer not in carried]
                larger = {old: new for old, new in larger.items() if old not in local}
                result.append(piece.but(body=(*map(Alloc, local), *vars(piece)["body"])))
        expanded = (*map(Alloc, larger.values()), *with_axes(tuple(result), larger, axes))
        indices = (*(axis for axis in self.loop.indices if axis not in self.axes), tile)
        return Parallel(indices, expanded, line=line)
