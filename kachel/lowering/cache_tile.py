"""Choose the tiles that threads take and caches hold, and which operands to pack."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from kachel.dsl.expr import Index
from kachel.hardware import Hardware, Level
from kachel.lowering.loop_order import parallel_order, serial_order
from kachel.lowering.packing import layout
from kachel.lowering.register_tile import (
    PAGE,
    WAYS,
    RegisterTile,
    best_tiles,
    crowding,
    is_reused,
    must_stage,
)
from kachel.lowering.search import descend
from kachel.lowering.work import Access, Extents, Operand, Work, span

FORK_CYCLES = 6000
"""What starting and joining the threads costs."""

_TASK_CYCLES = 150
STREAMS = 16
"""How many runs a prefetcher follows at once."""
_RUN_START = 1800
"""Starting a run costs as much as reading this many bytes, divided by the level's rate."""


class Packing(StrEnum):
    EACH_TILE = "for each tile"
    AHEAD = "ahead"


@dataclass(frozen=True)
class Setting:
    """What surrounds a group."""

    cores: int
    ahead: Mapping[Operand, float] = field(default_factory=dict)
    """For each operand that may be packed ahead, the share of that cost that falls on one run."""


@dataclass(frozen=True)
class Tiling:
    registers: RegisterTile
    parallel: tuple[Index, ...]
    serial: tuple[Index, ...]
    """With `parallel`, the order of the loops."""
    sizes: dict[Index, int]
    packing: dict[Operand, Packing]
    threaded: bool
    cycles: float


def home_level(hardware: Hardware) -> Level:
    """The largest level that a core has to itself."""
    return [hardware.levels[0], *(level for level in hardware.levels if not level.shared)][-1]


def budget(level: Level) -> float:
    """A cache also holds what streams through it, so only a part can be counted on."""
    return (0.4 if level.shared else 0.6) * (level.capacity - level.reserved)


def rate_for(size: float, hardware: Hardware) -> float:
    """Bytes a cycle, for data of this size."""
    rates = (level.rate for level in hardware.levels if size <= budget(level))
    return next(rates, hardware.memory_rate)


def fetch_cycles(runs: tuple[int, int], rate: float) -> float:
    count, length = runs
    return count * (length / rate + _RUN_START / rate**2)


def overlapped(compute: float, fetch: float) -> float:
    """The time for both at once: the shorter hides behind the longer, but never quite."""
    return math.hypot(compute, fetch) + 0.1 * fetch


def makespan(tasks: int, longest: float, total: float, cores: int) -> float:
    """When the last core ends. Small tasks are preferred a little: they even out delays."""
    if cores == 1:
        return total
    return (
        min(
            -(-tasks // cores) * longest,
            total / cores + longest / 2 + (tasks < 2 * cores) * longest,
        )
        + 0.03 * longest
    )


def choose(work: Work, setting: Setting, hardware: Hardware) -> Tiling:
    best: Tiling | None = None
    for compute, registers in best_tiles(work, hardware):
        if best and compute / setting.cores > best.cycles:
            break
        model = _Model(work, registers, compute, setting, hardware)
        for cores in {1, setting.cores}:
            if cores == 1 or compute + model.traffic > 2 * FORK_CYCLES:
                tiling = model.search(cores)
                best = tiling if not best or tiling.cycles < best.cycles else best
    assert best
    return best


class _Supply(NamedTuple):
    """A way to bring an operand to one task, and its costs."""

    packing: Packing | None
    fetch: float
    """Cycles that arithmetic can hide."""
    delay: float
    """Cycles that it cannot."""
    ahead: float = 0
    """Cycles spent once, before all tasks."""
    resident: float = 0
    """Bytes that must stay near."""


class _Model:
    def __init__(
        self,
        work: Work,
        registers: RegisterTile,
        compute: float,
        setting: Setting,
        hardware: Hardware,
    ) -> None:
        self.work, self.registers, self.compute = work, registers, compute
        self.setting, self.hardware = setting, hardware
        self.operands = [operand for part in work.parts for operand in part.operands]
        self.reused = {o for o in work.main.operands if is_reused(o, work, registers)}
        accesses = [access for operand in self.operands for access in operand.accesses]
        touched = {a.buffer: math.prod(a.runs(work.extents)) for a in accesses}
        whole = sum({a.buffer: a.size for a in accesses}.values())
        self.home = home_level(hardware)
        self.rate = rate_for(whole, hardware)
        self.traffic = sum(touched.values()) / self.rate
        self.parallel, self.serial = parallel_order(work, registers), serial_order(work, registers)
        self.ahead = {
            operand: self.copy_cycles(operand, work.extents)
            + 3 * math.prod(operand.accesses[0].runs(work.extents)) / self.rate
            for operand in setting.ahead
        }
        self.axes = [axis for axis in work.parallel if axis not in work.unrolled]
        if work.accumulates and self.serial[0] not in work.unrolled:
            self.axes += [
                a for a in self.serial[:1] if registers.step(a) == 1 or a is registers.vector
            ]

    def search(self, cores: int) -> Tiling:
        extents = self.work.extents
        options = {axis: list(self.sizes_along(axis)) for axis in self.axes}
        largest, smallest = ({axis: options[axis][end] for axis in self.axes} for end in (0, -1))
        starts = [largest]
        for axis in (axis for axis in self.axes if axis in self.serial):
            # Few rows at a time make long runs of an operand that is read across its rows.
            few = next((size for size in options[axis] if size <= WAYS), smallest[axis])
            starts += [{**smallest, axis: largest[axis]}, {**largest, axis: few}]
        best = descend(
            options, starts, lambda sizes: self.evaluate({**extents, **sizes}, cores).cycles
        )
        return self.evaluate({**extents, **best}, cores)

    def sizes_along(self, axis: Index) -> Iterator[int]:
        """Even cuts, in whole register tiles, largest first."""
        step = self.registers.step(axis)
        units = -(-self.work.extents[axis] // step)
        cores = self.setting.cores
        parts = {base << shift for base in (1, 3, cores) for shift in range(units.bit_length() + 1)}
        for count in sorted({-(-units // part) for part in parts}, reverse=True):
            yield count * step

    def evaluate(self, sizes: dict[Index, int], cores: int) -> Tiling:
        work, extents = self.work, self.work.extents
        box = {axis: min(size, extents[axis]) for axis, size in sizes.items()}
        tasks = math.prod([-(-extents[axis] // box[axis]) for axis in work.parallel])
        blocks = math.prod([-(-extents[axis] // box[axis]) for axis in work.serial])
        share = math.prod([box[axis] / extents[axis] for axis in work.parallel])
        compute = self.compute * share

        def burden(supply: _Supply) -> float:
            return overlapped(compute, supply.fetch) + supply.delay + supply.ahead * cores / tasks

        supplies = [
            min(self.supplies(o, box, blocks, compute, cores), key=burden) for o in self.operands
        ]
        delay = sum([supply.delay for supply in supplies]) + _TASK_CYCLES * (blocks - 1 / tasks)
        resident = sum([supply.resident for supply in supplies])
        if blocks > 1:  # The sums go through memory, and so does all that comes before and after.
            results = math.prod([box[axis] for axis in work.parallel]) * work.element_bytes
            resident += results
            delay += (blocks + 2) * 4 * results / self.hardware.vector.bytes
        task = overlapped(compute, sum([supply.fetch for supply in supplies])) + delay
        task *= max(1, resident / budget(self.home)) ** 0.5
        total = task / share + (tasks - 1 / share) * (task - compute) / 2
        cycles = sum([supply.ahead for supply in supplies]) + makespan(tasks, task, total, cores)
        packing = {o: s.packing for o, s in zip(self.operands, supplies, strict=True) if s.packing}
        threaded = cores > 1 and tasks > 1
        order = self.parallel, self.serial
        return Tiling(
            self.registers, *order, sizes, packing, threaded, cycles + FORK_CYCLES * (cores > 1)
        )

    def supplies(
        self, operand: Operand, box: Extents, blocks: int, compute: float, cores: int
    ) -> Iterator[_Supply]:
        times = 1 if operand.axes.isdisjoint(self.serial) else blocks
        kept = self.reused_box(operand, box)
        fetch = sum([fetch_cycles(access.runs(box), self.rate) for access in operand.accesses])
        width = operand.value.type.bytes
        if operand not in self.reused or not must_stage(operand, self.registers.vector):
            direct, slowing = fetch * (1 + operand.is_target), 0.0
            if not operand.accesses:
                pass
            elif self.work.accumulates and not operand.is_target:
                direct, slowing = self.in_place(operand.accesses[0], box, fetch, bool(kept))
            elif self.work.accumulates and operand.accesses[0].step(self.registers.vector) not in (
                0,
                1,
            ):
                # Transposed results fill a line bit by bit, and nothing fetches it in advance.
                rows = {axis: self.registers.step(axis) for axis in self.parallel}
                is_crowded = crowding(operand.accesses[0], rows) > WAYS
                slowing = fetch * (4 if is_crowded else 0.5) / compute
            held = sum([math.prod(access.runs(kept)) for access in operand.accesses]) if kept else 0
            yield _Supply(None, direct * times, slowing * compute, resident=held)
        packed = operand.count(box) * width
        if operand in self.reused:
            # The fetch is prefetched during the tile before, if there is one.
            delay = (self.copy_cycles(operand, box) + 0.5 * fetch) * times
            # A window is used briefly, so its source and the results pass through the cache with it.
            yield _Supply(
                Packing.EACH_TILE,
                fetch * times,
                delay,
                resident=packed * (1 + 2 * operand.has_window),
            )
        if operand in self.setting.ahead:
            ahead = self.setting.ahead[operand] * (
                self.ahead[operand] / cores + FORK_CYCLES * (cores > 1)
            )
            held = operand.count(kept) * width if kept else 0
            yield _Supply(Packing.AHEAD, packed * times / self.rate, 0, ahead, held)

    def reused_box(self, operand: Operand, box: Extents) -> Extents | None:
        """The part of a block whose share of an operand is needed again, and so should stay near."""
        kept = dict(box)
        for axis in self.parallel:
            step = self.registers.step(axis)
            if box[axis] > step and axis not in operand.axes:
                return kept
            kept[axis] = min(step, box[axis])
        return None

    def in_place(
        self, access: Access, box: Extents, fetch: float, again: bool
    ) -> tuple[float, float]:
        """Its fetch, and how much it slows the arithmetic, if an operand is read where it lies."""
        registers, first = self.registers, self.hardware.levels[0]
        walked = {
            **{a: min(box[a], registers.step(a)) for a in self.work.parallel},
            **{a: box[a] for a in self.serial},
        }
        count, length = access.runs(walked)
        is_vector = access.step(registers.vector) != 0
        if crowding(access, walked if count <= STREAMS else registers.counts) > WAYS:
            return 2 * fetch, 0.25 * again
        if count <= STREAMS:
            return fetch, 0.03 * is_vector * again
        total = math.prod(access.runs(box))
        fetch = max(
            fetch, fetch_cycles((total // length, length), self.rate) * (1 if again else 1.3)
        )
        stride = abs(access.step(self.serial[-1]) or 1) * access.buffer.type.bytes
        # Rows a power of two apart crowd into a few of a cache's sets.
        spacing = math.gcd(stride, PAGE)
        if count * max(length + first.alignment, spacing) <= first.capacity:
            return fetch, 0.03 * again
        return fetch, (0.15 if count * spacing < budget(self.home) else 0.35) * again

    def copy_cycles(self, operand: Operand, box: Extents) -> float:
        lanes = self.hardware.vector.bytes // self.work.element_bytes or 1
        access = operand.accesses[0]
        width = min(lanes, access.runs(box)[1] // access.buffer.type.bytes)
        last = layout(operand, self.parallel + self.serial, self.registers)[-1]
        turned = all(abs(access.step(axis) or math.inf) > 2 for axis in last)
        if turned:
            width = min(width, span(last, box))
        return operand.count(box) / width * (3 + 5 * turned + operand.arithmetic / 2)
