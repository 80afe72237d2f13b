"""Predicts the time of a loop nest on one core, as a function of its tile sizes.

It is a bottleneck model. A core's pipes work concurrently, so its time is that of the busiest, plus
the transfers that are not double-buffered.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import StrEnum

from kachel.hardware import Hardware, Holds
from kachel.ir.expr import Expr, Index
from kachel.ir.kernel import Generic, Store, accesses, indices_of, walk
from kachel.ir.nodes import find
from kachel.ir.program import Buffer, Parallel, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.extents import Memoised
from kachel.lowering.analysis.iteration_counts import Sizes, loop_indices, trips, typical
from kachel.lowering.analysis.operands import Access, instructions, is_array
from kachel.lowering.ascend.patterns import CubeProduct, copy_source, holds, least_padded

Padding = dict[Index, int]
"""The multiple that each of some axes is rounded up to."""


@dataclass(frozen=True)
class AscendCosts:
    """What descriptions leave out. All are guesses: none was fitted on a device."""

    start_cycles: int = 40
    """To start a vector instruction or a transfer."""
    run_bytes: int = 64
    """Starting a contiguous run in memory costs as much as moving this many bytes."""
    unhidden_fraction: float = 0.1
    """The part of the other pipes' time that the busiest does not hide."""
    side_overhead: int = 64
    """A core's partition this narrow spends as long on its transfers as on its work."""
    declared_fraction: float = 7 / 8
    """Of the vector scratchpad, for the program's buffers. The rest is for staged operands."""
    staged_fraction: float = 1 / 2
    """Of a cube's scratchpad, or of what is left of the vector one, for the smallest tile."""
    max_untiled_points: int = 256
    """A vector statement's axes stay whole as long as its smallest tile has no more points."""
    weight_tiles: int = 8
    """A window's taps stay whole if `FACTORS` holds this many smallest tiles of its weights."""


COSTS = AscendCosts()


@dataclass(frozen=True)
class CoreMapping:
    """Which kind of core runs a loop nest."""

    hardware: Hardware
    declared: frozenset[str]
    """The names of the buffers that staging did not add."""
    split: frozenset[str]
    """Those of the loops in which each vector core computes a partial result."""

    def is_split(self, nest: Statement) -> bool:
        return isinstance(nest, Parallel) and nest.indices[0].name in self.split

    def on_cube(self, nest: Statement) -> bool:
        """A loop whose declared buffers are all on a vector core runs there, and shares a cube."""
        kinds = {buffer: holds(buffer, self.hardware) for buffer in find(nest, Buffer)}
        declared = [kind for buffer, kind in kinds.items() if buffer.name in self.declared and kind]
        uses_cube = any(kind not in (None, Holds.VECTORS) for kind in declared or kinds.values())
        return uses_cube and not self.is_split(nest)


class Pipe(StrEnum):
    VECTOR = "vector arithmetic"
    CUBE = "cube arithmetic"
    MEMORY = "memory transfers"
    FEED = "feeding the cube"
    WAIT = "waiting for transfers"


@dataclass(frozen=True)
class _Step:
    """The cost of one statement, apart from the tile sizes."""

    axes: tuple[Index, ...]
    loops: tuple[tuple[Index, bool], ...]
    """Those around it, each with whether its last tile makes the step shorter."""
    pipe: Pipe
    cycles_per_point: float
    padded: Padding
    transfers: list[tuple[Access, float]]
    """Its accesses to main memory, with their rates."""
    waits: bool


class PipeModel:
    """`guess` has the smallest sizes of the tiles, and any dynamic sizes that are known."""

    def __init__(self, nest: Statement, guess: Sizes, cores: CoreMapping) -> None:
        hardware = self.hardware = cores.hardware
        self.guess, self.on_cube = guess, cores.on_cube(nest)
        cache = next((level for level in hardware.levels if not level.holds), None)
        self.read_rate = cache.rate if cache else hardware.memory_rate
        self.write_rate = (cache and cache.write_rate) or self.read_rate
        self.typical = Memoised(lambda value, sizes: max(1, typical(value, sizes)))
        self.steps = [
            self._step(statement, around)
            for statement, around in walk([nest])
            if isinstance(statement, Generic | Store)
            and not any(isinstance(outer, Generic) for outer in around)
        ]
        self.loops = list(dict.fromkeys(loop for step in self.steps for loop, _ in step.loops))
        self.stops = list(dict.fromkeys(axis.stop for step in self.steps for axis in step.axes))

    def _step(self, statement: Generic | Store, around: tuple[Statement, ...]) -> _Step:
        hardware, axes = self.hardware, indices_of(statement)
        lengths = set(find([axis.stop for axis in axes], Expr))
        outer = loop_indices(s for s in around if not isinstance(s, Parallel))
        loops = tuple((loop, loop in lengths) for loop in outer)
        stores = find(statement, Store)
        targets = {store.target for store in stores}
        transfers = [
            (Access.of(e, axes, self.guess), self.write_rate if e in targets else self.read_rate)
            for e in accesses(statement)
            if is_array(e) and not holds(e.buffer, hardware)
        ]
        local = [buffer for buffer in find(statement, Buffer) if holds(buffer, hardware)]
        pipe, cycles, padded = self._work(statement, local)
        # Writing out a cube's sums overlaps with loading the next tile's operands.
        is_hidden = any(b.copies > 1 or holds(b, hardware) is Holds.SUMS for b in local)
        return _Step(axes, loops, pipe, cycles, padded, transfers, not is_hidden)

    def _work(self, statement: Statement, local: list[Buffer]) -> tuple[Pipe, float, Padding]:
        hardware, cube = self.hardware, self.hardware.cube
        if not isinstance(statement, Generic):
            return Pipe.VECTOR, 0, {}
        stores = find(statement, Store)
        target = stores[-1].buffer if stores else None
        product = CubeProduct.of(statement, hardware)
        if cube and product and holds(product.target.buffer, hardware) is Holds.SUMS:
            sharing = 1 if self.on_cube else max(1, hardware.cores / cube.count)
            padded = {least_padded(axes, n, self.guess): n for axes, n in product.sides(cube)}
            return Pipe.CUBE, sharing / math.prod(padded.values()), padded
        kinds = {holds(buffer, hardware) for buffer in local}
        if target and (copy_source(statement) or (kinds and Holds.VECTORS not in kinds)):
            level = hardware.scratchpads.get(target.level or "")
            pipe = Pipe.FEED if level and level.rate < math.inf else Pipe.MEMORY
            return pipe, target.type.bytes / level.rate if level else 0, {}
        operations = sum(
            trips(loop_indices(around), self.guess) * (1 + sum(map(instructions, _computed(inner))))
            for inner, around in walk(statement.body)
            if isinstance(inner, Store)
        )
        width = max([store.buffer.type.wide.bytes for store in stores], default=4)
        unit = hardware.vector
        return Pipe.VECTOR, operations * width / unit.bytes / unit.fma_units, {}

    def pipes(self, sizes: Sizes) -> dict[Pipe, float]:
        measure, counts = self.typical, {}
        for loop in self.loops:
            stop, size = measure(loop.stop, sizes), measure(loop.step, sizes)
            whole = max(1, stop / size) if stop < 2**60 else trips([loop])
            counts[loop] = math.ceil(whole), whole
        stops = {stop: measure(stop, sizes) for stop in self.stops}
        totals = dict.fromkeys(Pipe, 0.0)
        for step in self.steps:
            runs, full = 1, 1.0
            for loop, shortens in step.loops:
                runs, full = runs * counts[loop][0], full * counts[loop][shortens]
            extents, points = {}, 1
            for axis in step.axes:
                extent = extents[axis] = stops[axis.stop]
                points *= extent + -extent % step.padded.get(axis, 1)
            start = COSTS.start_cycles if step.axes else 1
            totals[step.pipe] += runs * start + full * points * step.cycles_per_point
            for access, rate in step.transfers:
                count, length = access.runs(extents)
                moving = full * count * (length + COSTS.run_bytes) / rate
                totals[Pipe.WAIT if step.waits else Pipe.MEMORY] += moving
        return totals

    def cycles(self, sizes: Sizes) -> float:
        totals = self.pipes(sizes)
        waiting, busiest = totals.pop(Pipe.WAIT), max(totals.values())
        return waiting + busiest + COSTS.unhidden_fraction * (sum(totals.values()) - busiest)


def _computed(store: Store) -> list[Expr]:
    return [part for part in find(store.value, Expr) if part.type not in (Type.INDEX, Type.BOOL)]
