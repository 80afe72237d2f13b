"""Predicts the time of a loop nest on one core, as a function of its tile sizes.

It is a bottleneck model. A core's pipes work concurrently, so its time is that of the busiest, plus
the transfers that are not double-buffered.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import partial, reduce

from kachel.hardware import Hardware, Holds
from kachel.ir.affine import affine
from kachel.ir.expr import Expr, Index, Param, ceil_div, index, linear, round_up
from kachel.ir.kernel import Generic, Store, accesses, indices_of, strides_of, walk
from kachel.ir.nodes import find
from kachel.ir.program import Buffer, Parallel, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.extents import Memoised
from kachel.lowering.analysis.iteration_counts import Sizes, loop_indices, size_of, trips, typical
from kachel.lowering.analysis.operands import Access, Extents, instructions, is_array
from kachel.lowering.analysis.symbolic import least, limits, most, select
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
    run_gap: int = 3
    """Elements with no more than this between them count as one run."""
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
    """With im2col in `FACTORS`, taps stay whole if it holds this many smallest tiles of weights."""
    open_size: int = 256
    """What a size that is left open is taken to be, to order loops, axes and buffers."""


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
class _Transfer:
    """An access to main memory, which a DMA engine does as contiguous runs."""

    access: Access
    strides: dict[Index, Expr]
    """In elements, the shortest first. An axis that picks elements by data has none."""
    tensor_bytes: int
    rate: float

    @classmethod
    def of(cls, access: Access, sizes: Sizes, rate: float) -> _Transfer:
        element, strides = access.element, {}
        for axis, step in access.steps.items():
            steps = [affine(subscript, [axis]).step(axis) for subscript in element.indices]
            pairs = zip(strides_of(element.buffer), steps, strict=True)
            if step and None in steps:  # Clamped or wrapped at its ends.
                strides[axis] = index(abs(step))
            elif step:
                strides[axis] = linear((stride, abs(n or 0)) for stride, n in pairs)
        return cls(access, strides, size_of(element.buffer, sizes), rate)

    def cycles(self, extents: Extents, measure: Callable[[Expr], int]) -> float:
        length = runs = 1
        for axis, stride in self.strides.items():
            step, extent = measure(stride), extents[axis]
            continues = step <= length + COSTS.run_gap
            length = select(continues, length + (extent - 1) * step, length)
            runs = select(continues, runs, runs * extent)
        size, whole = length * self.access.buffer.type.bytes, self.tensor_bytes
        picks = math.prod(extents[a] for a, step in self.access.steps.items() if step is None)
        moved = runs * picks * (size + COSTS.run_bytes)
        # Short runs that are picked by data cost no more than fetching all that they lie in.
        if self.access.is_computed:
            whole = runs * (least(picks * size, whole) + COSTS.run_bytes)
        is_scattered = (picks > 1) & (size < COSTS.run_bytes)
        return select(is_scattered, least(moved, whole), moved) / self.rate


@dataclass(frozen=True)
class _Step:
    """The cost of one statement, apart from the tile sizes."""

    axes: tuple[Index, ...]
    loops: tuple[tuple[Index, bool], ...]
    """Those around it, each with whether its last tile makes the step shorter."""
    pipe: Pipe
    cycles_per_point: float
    padded: Padding
    transfers: list[_Transfer]
    waits: bool


def guessed(sizes: Sizes) -> dict[Param, int]:
    """With a number in the place of each `Symbolic`, for choices that cannot wait for its value."""
    ends = {param: limits(size) for param, size in sizes.items()}
    return {param: max(low, min(COSTS.open_size, high)) for param, (low, high) in ends.items()}


class PipeModel:
    """`sizes` has the smallest sizes of the tiles, and any dynamic sizes that are known."""

    def __init__(self, nest: Statement, sizes: Sizes, cores: CoreMapping) -> None:
        hardware = self.hardware = cores.hardware
        self.sizes, self.guess, self.on_cube = sizes, guessed(sizes), cores.on_cube(nest)
        cache = next((level for level in hardware.levels if not level.holds), None)
        self.read_rate = cache.rate if cache else hardware.memory_rate
        self.write_rate = (cache and cache.write_rate) or self.read_rate
        self.typical = Memoised(lambda value, sizes: most(1, typical(value, sizes)))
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
        rates = self.read_rate, self.write_rate
        transfers = [
            _Transfer.of(Access.of(e, axes, self.guess), self.sizes, rates[e in targets])
            for e in accesses(statement)
            if is_array(e) and not holds(e.buffer, hardware)
        ]
        local = [buffer for buffer in find(statement, Buffer) if holds(buffer, hardware)]
        pipe, cycles, padded = self._work(statement, local)
        # Writing out a cube's sums overlaps with loading the next tile's operands.
        is_hidden = any(b.copies > 1 or holds(b, hardware) is Holds.SUMS for b in local)
        return _Step(axes, loops, pipe, cycles, padded, transfers, not is_hidden)

    def _work(self, statement: Generic | Store, local: list[Buffer]) -> tuple[Pipe, float, Padding]:
        hardware, cube = self.hardware, self.hardware.cube
        if not isinstance(statement, Generic):
            return Pipe.VECTOR, sum(map(instructions, _computed(statement))), {}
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
            trips(loop_indices(around), self.sizes) * (1 + sum(map(instructions, _computed(inner))))
            for inner, around in walk(statement.body)
            if isinstance(inner, Store)
        )
        width = max([store.buffer.type.wide.bytes for store in stores], default=4)
        unit = hardware.vector
        return Pipe.VECTOR, operations * width / unit.bytes / unit.fma_units, {}

    def pipes(self, sizes: Sizes) -> dict[Pipe, float]:
        measure, counts = partial(self.typical, sizes=sizes), dict[Index, tuple[int, float]]()
        for loop in self.loops:
            stop, size = measure(loop.stop), measure(loop.step)
            if limits(stop)[0] >= 2**60:
                stop, size = trips([loop]), 1
            counts[loop] = ceil_div(stop, size), most(1.0, stop / size)
        stops = {stop: measure(stop) for stop in self.stops}
        totals = dict.fromkeys(Pipe, 0.0)
        for step in self.steps:
            runs = full = 1.0
            for loop, shortens in step.loops:
                runs, full = runs * counts[loop][0], full * counts[loop][shortens]
            extents, points = {}, 1.0
            for axis in step.axes:
                extents[axis] = stops[axis.stop]
                points *= round_up(extents[axis], step.padded.get(axis, 1))
            start = COSTS.start_cycles if step.axes or step.transfers else 1
            totals[step.pipe] += runs * start + full * points * step.cycles_per_point
            for transfer in step.transfers:
                moving = full * transfer.cycles(extents, measure)
                totals[Pipe.WAIT if step.waits else Pipe.MEMORY] += moving
        return totals

    def cycles(self, sizes: Sizes) -> float:
        totals = self.pipes(sizes)
        waiting, busiest = totals.pop(Pipe.WAIT), reduce(most, totals.values())
        return waiting + busiest + COSTS.unhidden_fraction * (sum(totals.values()) - busiest)


def _computed(store: Store) -> list[Expr]:
    return [part for part in find(store.value, Expr) if part.type not in (Type.INDEX, Type.BOOL)]
