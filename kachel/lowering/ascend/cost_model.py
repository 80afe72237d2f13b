"""The time of a loop nest on one core with scratchpads, as a function of its tile sizes.

A core has pipes that work at once. Its time is that of the busiest, plus the transfers that it has
to wait for because their buffers have no second copy.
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
from kachel.lowering.analysis.extents import Remembered
from kachel.lowering.analysis.iteration_counts import Sizes, loop_indices, trips, typical
from kachel.lowering.analysis.operands import Access, instructions
from kachel.lowering.ascend.forms import Contraction, holds, least_padded, moved_by

# Descriptions leave these out. They are guesses that favour long transfers, not measurements.
_START_CYCLES = 40
_RUN_BYTES = 64
"""Starting a contiguous run in memory costs as much as moving this many bytes."""
_UNHIDDEN = 0.1
"""The part of the other pipes' time that the busiest does not hide."""


class Pipe(StrEnum):
    VECTOR = "vector arithmetic"
    CUBE = "cube arithmetic"
    MEMORY = "memory transfers"
    FEED = "feeding the cube"
    WAIT = "waiting for transfers"


@dataclass(frozen=True)
class _Step:
    axes: tuple[Index, ...]
    loops: tuple[tuple[Index, bool], ...]
    """Those around it, each with whether its last tile makes the step shorter."""
    pipe: Pipe
    each: float
    """The cycles at each point."""
    padded: dict[Index, int]
    transfers: list[tuple[Access, float]]
    """In memory, with their rates."""
    waits: bool


class PipeModel:
    """`guess` has the smallest sizes of the tiles, and any dynamic sizes that are known."""

    def __init__(self, nest: Statement, guess: Sizes, hardware: Hardware, *, on_cube: bool) -> None:
        self.hardware, self.guess, self.on_cube = hardware, guess, on_cube
        cache = next((level for level in hardware.levels if not level.holds), None)
        self.read_rate = cache.rate if cache else hardware.memory_rate
        self.write_rate = (cache and cache.write_rate) or self.read_rate
        self.typical = Remembered(lambda value, sizes: max(1, typical(value, sizes)))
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
            (
                Access.of(element, axes, self.guess),
                self.write_rate if element in targets else self.read_rate,
            )
            for element in accesses(statement)
            if element.indices and not (element.buffer.values or holds(element.buffer, hardware))
        ]
        near = [buffer for buffer in find(statement, Buffer) if holds(buffer, hardware)]
        pipe, each, padded = self._work(statement, near)
        # Sums leave a cube in the shadow of the next tile's operands.
        is_hidden = any(b.copies > 1 or holds(b, hardware) is Holds.SUMS for b in near)
        return _Step(axes, loops, pipe, each, padded, transfers, not is_hidden)

    def _work(
        self, statement: Generic | Store, near: list[Buffer]
    ) -> tuple[Pipe, float, dict[Index, int]]:
        hardware, cube = self.hardware, self.hardware.cube
        if isinstance(statement, Store):
            return Pipe.VECTOR, 0, {}
        stores = find(statement, Store)
        target = stores[-1].buffer if stores else None
        product = Contraction.of(statement, hardware)
        if cube and product and holds(product.target.buffer, hardware) is Holds.SUMS:
            sharing = 1 if self.on_cube else max(1, hardware.cores / cube.count)
            padded = {least_padded(axes, n, self.guess): n for axes, n in product.sides(cube)}
            return Pipe.CUBE, sharing / math.prod(padded.values()), padded
        kinds = {holds(buffer, hardware) for buffer in near}
        if target and (moved_by(statement) or (kinds and Holds.VECTORS not in kinds)):
            level = hardware.scratchpads.get(target.level or "")
            pipe = Pipe.FEED if level and level.rate < math.inf else Pipe.MEMORY
            return pipe, target.type.bytes / level.rate if level else 0, {}
        operations = sum(
            trips(loop_indices(around), self.guess) * (1 + sum(map(instructions, _computed(inner))))
            for inner, around in walk(statement.body)
            if isinstance(inner, Store)
        )
        width = max([store.buffer.type.wide.bytes for store in stores], default=4)
        return (
            Pipe.VECTOR,
            operations * width / hardware.vector.bytes / hardware.vector.fma_units,
            {},
        )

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
            start = _START_CYCLES if step.axes else 1
            totals[step.pipe] += runs * start + full * points * step.each
            for access, rate in step.transfers:
                count, length = access.runs(extents)
                moving = full * count * (length + _RUN_BYTES) / rate
                totals[Pipe.WAIT if step.waits else Pipe.MEMORY] += moving
        return totals

    def cycles(self, sizes: Sizes) -> float:
        totals = self.pipes(sizes)
        waiting, busiest = totals.pop(Pipe.WAIT), max(totals.values())
        return waiting + busiest + _UNHIDDEN * (sum(totals.values()) - busiest)


def _computed(store: Store) -> list[Expr]:
    return [part for part in find(store.value, Expr) if part.type not in (Type.INDEX, Type.BOOL)]
