"""Choose the tiles that threads take and caches hold, and which operands to pack."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from kachel.dsl.expr import Index
from kachel.hardware import Hardware, Level
from kachel.lowering.estimate import size_of
from kachel.lowering.register_tile import RegisterTile, best_tiles, is_reused, must_stage
from kachel.lowering.work import Access, Extents, Operand, Work

FORK_CYCLES = 6000
"""What starting and joining the threads costs."""

_TASK_CYCLES = 150
_PAGE = 4096
_STREAMS = 24
"""How many runs a prefetcher follows at once."""
_RUN_START = 192
"""What starting a run costs, in bytes."""
_EXPOSED = 0.4
"""The share of a fetch that arithmetic does not hide."""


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
    sizes: dict[Index, int]
    packing: dict[Operand, Packing]
    threaded: bool
    cycles: float


def home_level(hardware: Hardware) -> Level:
    """The largest level that a core has to itself."""
    return [hardware.levels[0], *(level for level in hardware.levels if not level.shared)][-1]


def budget(level: Level) -> float:
    """A cache also holds what streams through it, so only a part can be counted on."""
    return 0.6 * (level.capacity - level.reserved)


def rate_for(size: float, hardware: Hardware) -> float:
    """Bytes a cycle, for data of this size."""
    rates = (level.rate for level in hardware.levels if size <= budget(level))
    return next(rates, hardware.memory_rate)


def fetch_cycles(runs: tuple[int, int], rate: float) -> float:
    return runs[0] * (runs[1] + _RUN_START) / rate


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


def serial_order(work: Work, registers: RegisterTile) -> tuple[Index, ...]:
    """Reduction axes follow the memory order of the operand that keeps its layout."""
    if not work.regroups or not work.accumulates:
        return work.serial
    operands = [o for o in work.main.operands if o.accesses and not o.is_target]
    operands.sort(key=lambda o: (not o.has_window, registers.vector in o.axes))

    def key(axis: Index) -> tuple[object, ...]:
        strides = [abs(o.accesses[0].step(axis) or math.inf) for o in operands if axis in o.axes]
        return registers.step(axis) > 1, axis is registers.vector, [-stride for stride in strides]

    return tuple(sorted(work.serial, key=key))


def panel_axis(operand: Operand, work: Work, registers: RegisterTile) -> Index | None:
    """The axis along which a packed copy is cut into panels, each as wide as the register tile."""
    plain = [axis for c in operand.coordinates or () if len(c) == 1 for axis in c]
    if registers.vector in operand.axes:
        is_cut = registers.vector in plain and registers.vector in work.parallel
        return registers.vector if is_cut and not operand.has_window else None
    rows = [a for a in plain if a in work.parallel and registers.step(a) > 1]
    across = (axis for axis in rows if operand.accesses[0].step(axis) == 1)
    return None if operand.has_window else next(across, None)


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
        whole = sum(size_of(buffer) for buffer in touched)
        self.home = home_level(hardware)
        self.rate = min(rate_for(whole, hardware), self.home.rate)
        self.traffic = sum(touched.values()) / self.rate
        self.serial = serial_order(work, registers)
        self.axes = [axis for axis in work.parallel if axis not in work.unrolled]
        if work.accumulates and self.serial[0] not in work.unrolled:
            self.axes += [
                a for a in self.serial[:1] if registers.step(a) == 1 or a is registers.vector
            ]
        self.volume = math.prod(work.extents[axis] for axis in work.main.generic.axes)

    def search(self, cores: int) -> Tiling:
        """Change one size at a time for as long as that helps, starting from both extremes."""
        extents = self.work.extents
        options = {axis: list(self.sizes_along(axis)) for axis in self.axes}
        known: dict[tuple[int, ...], Tiling] = {}

        def tiling(sizes: dict[Index, int]) -> Tiling:
            key = tuple(sizes.values())
            if key not in known:
                known[key] = self.evaluate({**extents, **sizes}, cores)
            return known[key]

        for end in (0, -1):
            sizes = {a: options[a][end if a in self.work.parallel else 0] for a in self.axes}
            while True:
                moves = [sizes]
                for axis in self.axes:
                    at = options[axis].index(sizes[axis])
                    near = {
                        *options[axis][max(0, at - 2) : at + 3],
                        options[axis][0],
                        options[axis][-1],
                    }
                    moves += [{**sizes, axis: size} for size in sorted(near, reverse=True)]
                move = min(moves, key=lambda sizes: tiling(sizes).cycles)
                if move is sizes:
                    break
                sizes = move
        return min(known.values(), key=lambda tiling: tiling.cycles)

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
        compute = self.compute * share / blocks
        packing: dict[Operand, Packing] = {}
        fetched = copied = ahead = resident = 0.0
        for operand in self.operands:
            times = 1 if operand.axes.isdisjoint(work.serial) else blocks
            options = list(self.options(operand, box, compute, cores))
            mode, fetch, copy, before, held = min(
                options, key=lambda o: _EXPOSED * o[1] + o[2] + o[3] * cores / (tasks * times)
            )
            packing.update({operand: mode} if mode else {})
            fetched, copied = fetched + fetch * times, copied + copy * times
            ahead, resident = ahead + before, resident + held
        if blocks > 1:
            results = math.prod([box[axis] for axis in work.parallel]) * work.element_bytes
            resident += results
            copied += (blocks + 1) * 2 * results / rate_for(2 * results, self.hardware)
        compute *= blocks
        task = (
            max(compute, fetched)
            + _EXPOSED * min(compute, fetched)
            + copied
            + _TASK_CYCLES * blocks
        )
        task *= max(1, resident / budget(self.home)) ** 0.5
        total = task / share + (tasks - 1 / share) * (task - compute) / 2
        cycles = ahead + makespan(tasks, task, total, cores) + FORK_CYCLES * (cores > 1)
        return Tiling(self.registers, sizes, packing, cores > 1 and tasks > 1, cycles)

    def options(
        self, operand: Operand, box: Extents, compute: float, cores: int
    ) -> Iterator[tuple[Packing | None, float, float, float, float]]:
        """Each way to supply an operand to one block, with what it costs.

        These are the cycles of fetching, of copying and of packing ahead, and the bytes to keep near.
        """
        registers, vector = self.registers, self.registers.vector
        again = any(box[a] > registers.step(a) for a in self.work.parallel if a not in operand.axes)
        runs = [access.runs(box) for access in operand.accesses]
        fetch = sum([fetch_cycles(run, self.rate) for run in runs])
        size = sum([count * length for count, length in runs])
        if operand not in self.reused or not must_stage(operand, vector):
            slowing = 0.0
            if self.work.accumulates and operand.accesses and not operand.is_target:
                fetch, slowing = self.in_place(operand.accesses[0], box, fetch, again)
            yield None, fetch * (1 + operand.is_target), slowing * compute, 0, size * again
        if operand not in self.reused:
            return
        packed = operand.count(box) * operand.value.type.bytes
        copy = self.copy_cycles(operand, box)
        fetch = sum([fetch_cycles(run, self.rate) for run in runs])
        yield Packing.EACH_TILE, 0, copy + fetch, 0, packed
        if operand in self.setting.ahead:
            extents = self.work.extents
            whole = (
                self.copy_cycles(operand, extents)
                + 3 * math.prod(operand.accesses[0].runs(extents)) / self.rate
            )
            before = self.setting.ahead[operand] * (whole / cores + FORK_CYCLES * (cores > 1))
            yield Packing.AHEAD, packed / self.rate, 0, before, packed * again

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
        if count <= _STREAMS:
            return fetch, 0.03 * is_vector * again
        total = math.prod(access.runs(box))
        fetch = max(fetch, 2 * fetch_cycles((total // length, length), self.rate))
        stride = abs(access.step(self.serial[-1]) or 1) * access.buffer.type.bytes
        # Rows a power of two apart crowd into a few of a cache's sets.
        occupied = count * max(length + first.alignment, math.gcd(stride, _PAGE))
        return fetch, (0.03 if occupied <= budget(first) else 0.35 if is_vector else 0.2) * again

    def copy_cycles(self, operand: Operand, box: Extents) -> float:
        registers = self.registers
        lanes = self.hardware.vector.bytes // self.work.element_bytes or 1
        access, panel = operand.accesses[0], panel_axis(operand, self.work, registers)
        width = min(lanes, access.runs(box)[1] // access.buffer.type.bytes)
        if panel and access.step(panel) == 1:
            width = min(width, registers.step(panel))
        turned = registers.vector in operand.axes and access.step(registers.vector) != 1
        return operand.count(box) / width * (2 + 3 * turned + operand.arithmetic / 2)
