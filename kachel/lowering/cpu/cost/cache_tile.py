"""Cache blocking: the search for a group's tile sizes, packing and use of threads."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from kachel.hardware import Hardware
from kachel.ir.expr import Index, Param, ceil_div, span_of
from kachel.lowering.analysis.caches import budget, home_level
from kachel.lowering.analysis.iteration_counts import WIDE_RANGE
from kachel.lowering.analysis.operands import Operand
from kachel.lowering.analysis.profile import GroupProfile
from kachel.lowering.cpu.cost.machine import is_worth_threads, makespan, overlapped
from kachel.lowering.cpu.cost.packing_model import OperandCost, Packing, PackingModel, Task
from kachel.lowering.cpu.cost.parameters import COSTS, threshold
from kachel.lowering.cpu.cost.register_choice import best_tiles
from kachel.lowering.cpu.cost.register_tile import RegisterTile, cycles
from kachel.lowering.transforms.search import descend


@dataclass(frozen=True)
class Tiling:
    work: GroupProfile
    registers: RegisterTile
    parallel: tuple[Index, ...]
    serial: tuple[Index, ...]
    """With `parallel`, the order of the loops."""
    sizes: dict[Index, int]
    packing: dict[Operand, Packing]
    threaded: bool
    cycles: float
    startup: float
    """The cycles that using threads adds, or would add."""


@dataclass(frozen=True)
class TilingProblem:
    """A group, and the cores that are free where it stands. `ahead` is as for `PackingModel`."""

    work: GroupProfile
    cores: int
    ahead: Mapping[Operand, float]
    hardware: Hardware
    migrating: float = 0
    """The bytes that threads would have to take from the cache of the core that is running."""

    @property
    def startup(self) -> float:
        moved = self.migrating * (1 - 1 / self.cores)
        return threshold("fork_cycles", self.hardware) + moved / COSTS.migration_rate

    @cached_property
    def best(self) -> Tiling:
        best: Tiling | None = None
        for compute, registers in best_tiles(self.work, self.hardware):
            needed = compute * _share(self.work, registers)
            if best and needed / self.cores > best.cycles:
                continue
            model = PackingModel(self.work, registers, self.ahead, self.hardware)
            is_large = is_worth_threads(needed + model.traffic, self.hardware)
            for cores in sorted({1, self.cores if is_large else 1}):
                tiling = TilingSearch(model, compute, cores, self.startup).best()
                best = tiling if not best or tiling.cycles < best.cycles else best
        assert best
        return best

    def search(self, registers: RegisterTile, threaded: bool) -> TilingSearch:
        compute = cycles(self.work, registers, self.work.extents, self.hardware)
        model = PackingModel(self.work, registers, self.ahead, self.hardware)
        return TilingSearch(model, compute, self.cores if threaded else 1, self.startup)


class TilingSearch:
    """Among the tilings with one register tile and one number of cores."""

    def __init__(self, model: PackingModel, compute: float, cores: int, startup: float) -> None:
        self.model, self.compute, self.cores, self.startup = model, compute, cores, startup
        work, registers = model.work, model.registers
        self.share = _share(work, registers)
        # Only the outermost serial axis is blocked, which keeps the order of a sum.
        self.blocked = [
            axis
            for axis in model.serial[:1]
            if work.accumulates and (registers.step(axis) == 1 or axis is registers.vector)
        ]
        self.options = {
            axis: _even_sizes(work.extents[axis], registers.step(axis), cores)
            for axis in (*work.parallel, *self.blocked)
            if axis not in work.unrolled
        }

    def best(self) -> Tiling:
        options = self.options
        largest, smallest = ({axis: options[axis][end] for axis in options} for end in (0, -1))
        starts = [largest]
        for axis in (axis for axis in self.blocked if axis in options):
            # An operand that is read across its rows has long runs if a block has few rows.
            few = next((n for n in options[axis] if n <= COSTS.cache_ways), smallest[axis])
            starts += [{**smallest, axis: largest[axis]}, {**largest, axis: few}]
        chooser = self.model.hardware.chooser
        return self.tiling(descend(options, starts, lambda at: self.tiling(at).cycles, chooser))

    def tiling(
        self, sizes: Mapping[Index, int], packing: Mapping[Operand, Packing] | None = None
    ) -> Tiling:
        """With that `packing`, as far as it is possible, or else with the cheapest."""
        model, cores, work, hardware = self.model, self.cores, self.model.work, self.model.hardware
        extents, sizes = work.extents, {**work.extents, **sizes}
        box = {axis: min(size, extents[axis]) for axis, size in sizes.items()}
        tasks = math.prod([ceil_div(extents[axis], box[axis]) for axis in work.parallel])
        whole_tasks = math.prod([extents[axis] / box[axis] for axis in work.parallel])
        blocks = math.prod([ceil_div(extents[axis], box[axis]) for axis in work.serial])
        # Outside a triangle or a band, whole tasks are skipped, and register tiles in the others.
        running = max(work.region.share(extents, box), self.share)
        density = self.share / running
        task = Task(box, blocks, density * self.compute / whole_tasks, cores)

        def task_cycles(cost: OperandCost) -> float:
            return overlapped(task.compute, cost.fetch) + cost.stall + cost.ahead * cores / tasks

        def cheapest(operand: Operand) -> OperandCost:
            ways = list(model.options(operand, task))
            wanted = [w for w in ways if packing is not None and w.packing is packing.get(operand)]
            return hardware.chooser.cheapest(wanted or ways, task_cycles)

        costs = {operand: cheapest(operand) for operand in work.operands}
        chosen = costs.values()
        stall = sum([cost.stall for cost in chosen]) + COSTS.task_cycles * (blocks - 1 / tasks)
        resident = sum([cost.resident for cost in chosen])
        if blocks > 1:  # Partial sums go through memory for each block, the fill and the epilogue.
            results = math.prod([box[axis] for axis in work.parallel]) * work.element_bytes
            resident += results
            stall += (blocks + 2) * COSTS.partial_sum_cycles * results / hardware.vector.bytes
        each = overlapped(task.compute, sum([cost.fetch for cost in chosen])) + stall
        each *= max(1, resident / budget(home_level(hardware))) ** COSTS.task_overflow_power
        overhead = (tasks - whole_tasks) * (each - task.compute) * COSTS.partial_task_overhead
        are_unequal = any(box[axis] < extents[axis] for axis in work.uneven_axes)
        longest = each / max(density, 0.5) if are_unequal else each * running
        loops = makespan(tasks, longest, (each * whole_tasks + overhead) * running, cores)
        total = sum([cost.ahead for cost in chosen]) + loops + self.startup * (cores > 1)
        total *= self.slowdown_when_short(box)
        packed = {operand: cost.packing for operand, cost in costs.items() if cost.packing}
        threaded, order = cores > 1 and tasks > 1, (model.parallel, model.serial)
        return Tiling(work, model.registers, *order, sizes, packed, threaded, total, self.startup)

    def slowdown_when_short(self, box: Mapping[Index, int]) -> float:
        """A penalty for a plan that relies on the length of an axis which may be very short."""
        work, registers = self.model.work, self.model.registers
        short = [axis for axis in work.parallel if _may_be_short(axis, work)]
        if not (short and work.accumulates) or len(short) == len(work.parallel):
            return 1
        others = (axis for axis in work.parallel if axis not in short)
        tasks = math.prod([ceil_div(work.extents[axis], box[axis]) for axis in others])
        is_uneven = tasks % self.cores > 0 and tasks < 4 * self.cores
        flaws = is_uneven + (registers.vector in short)
        return 1 + COSTS.short_axis_penalty * flaws


def _may_be_short(axis: Index, work: GroupProfile) -> bool:
    """Whether it is a size with a wide range, and no tile."""
    is_size = all(isinstance(name, Param) for name in axis.stop.names)
    return is_size and 0 < span_of(axis.stop)[0] * WIDE_RANGE < work.extents[axis]


def _share(work: GroupProfile, registers: RegisterTile) -> float:
    """The fraction of its box's register tiles that a group runs, with more for masked terms."""
    share = work.region.share(work.extents, {axis: registers.step(axis) for axis in work.extents})
    if (band := work.main.band) and any(registers.vector in s.steps for s in band.region.slacks):
        inside = work.region.share(work.extents, dict.fromkeys(work.extents, 1))
        return share + COSTS.masked_edge * (share - inside)
    return share


def _even_sizes(extent: int, step: int, cores: int) -> list[int]:
    """Multiples of `step` that divide an axis into nearly equal tiles, largest first."""
    units = ceil_div(extent, step)
    parts = {base << shift for base in (1, 3, cores) for shift in range(units.bit_length() + 1)}
    return sorted({ceil_div(units, part) * step for part in parts}, reverse=True)
