"""Choose the tiles that threads take and caches hold, and with them all else about a group."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from kachel.hardware import Hardware
from kachel.ir.expr import Index, ceil_div
from kachel.lowering.analysis.caches import budget, home_level
from kachel.lowering.analysis.operands import Operand
from kachel.lowering.analysis.profile import GroupProfile
from kachel.lowering.cpu.cost.machine import FORK_CYCLES, WAYS, makespan, overlapped
from kachel.lowering.cpu.cost.packing_model import OperandCost, Packing, PackingModel, Task
from kachel.lowering.cpu.cost.register_choice import best_tiles
from kachel.lowering.cpu.cost.register_tile import RegisterTile, cycles
from kachel.lowering.transforms.search import descend

_TASK_CYCLES = 150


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


@dataclass(frozen=True)
class TilingProblem:
    """A group in its place. `ahead` is as for `PackingModel`."""

    work: GroupProfile
    cores: int
    ahead: Mapping[Operand, float]
    hardware: Hardware

    def best(self) -> Tiling:
        best: Tiling | None = None
        for compute, registers in best_tiles(self.work, self.hardware):
            if best and compute / self.cores > best.cycles:
                break
            supplier = PackingModel(self.work, registers, self.ahead, self.hardware)
            is_large = compute + supplier.traffic > 2 * FORK_CYCLES
            for team in sorted({1, self.cores if is_large else 1}):
                tiling = Search(supplier, compute, team).best()
                best = tiling if not best or tiling.cycles < best.cycles else best
        assert best
        return best

    def search(self, registers: RegisterTile, threaded: bool) -> Search:
        compute = cycles(self.work, registers, self.work.extents, self.hardware)
        supplier = PackingModel(self.work, registers, self.ahead, self.hardware)
        return Search(supplier, compute, self.cores if threaded else 1)


class Search:
    """Among the tilings with one register tile and one number of cores."""

    def __init__(self, supplier: PackingModel, compute: float, cores: int) -> None:
        self.supplier, self.compute, self.cores = supplier, compute, cores
        work, registers = supplier.work, supplier.registers
        # Only the outermost serial axis is cut, which keeps the order of a sum.
        self.blocked = [
            axis
            for axis in supplier.serial[:1]
            if work.accumulates and (registers.step(axis) == 1 or axis is registers.vector)
        ]
        self.options = {
            axis: _even_cuts(work.extents[axis], registers.step(axis), cores)
            for axis in (*work.parallel, *self.blocked)
            if axis not in work.unrolled
        }

    def best(self) -> Tiling:
        options = self.options
        largest, smallest = ({axis: options[axis][end] for axis in options} for end in (0, -1))
        starts = [largest]
        for axis in (axis for axis in self.blocked if axis in options):
            # Few rows at a time make long runs of an operand that is read across its rows.
            few = next((size for size in options[axis] if size <= WAYS), smallest[axis])
            starts += [{**smallest, axis: largest[axis]}, {**largest, axis: few}]
        return self.tiling(descend(options, starts, lambda sizes: self.tiling(sizes).cycles))

    def tiling(
        self, sizes: Mapping[Index, int], packing: Mapping[Operand, Packing] | None = None
    ) -> Tiling:
        """With that `packing`, as far as it is possible, or else with the cheapest."""
        sizes = {**self.supplier.work.extents, **sizes}
        return _evaluate(self.supplier, sizes, packing, self.compute, self.cores)


def _even_cuts(extent: int, step: int, cores: int) -> list[int]:
    """Sizes that are whole register tiles, largest first."""
    units = ceil_div(extent, step)
    parts = {base << shift for base in (1, 3, cores) for shift in range(units.bit_length() + 1)}
    return sorted({ceil_div(units, part) * step for part in parts}, reverse=True)


def _evaluate(
    supplier: PackingModel,
    sizes: dict[Index, int],
    packing: Mapping[Operand, Packing] | None,
    compute: float,
    cores: int,
) -> Tiling:
    work, hardware, extents = supplier.work, supplier.hardware, supplier.work.extents
    box = {axis: min(size, extents[axis]) for axis, size in sizes.items()}
    tasks = math.prod([ceil_div(extents[axis], box[axis]) for axis in work.parallel])
    whole_tasks = math.prod([extents[axis] / box[axis] for axis in work.parallel])
    blocks = math.prod([ceil_div(extents[axis], box[axis]) for axis in work.serial])
    task = Task(box, blocks, compute / whole_tasks, cores)

    def burden(supply: OperandCost) -> float:
        return overlapped(task.compute, supply.fetch) + supply.delay + supply.ahead * cores / tasks

    def cheapest(operand: Operand) -> OperandCost:
        ways = list(supplier.ways(operand, task))
        wanted = [
            way for way in ways if packing is not None and way.packing is packing.get(operand)
        ]
        return min(wanted or ways, key=burden)

    supplies = {operand: cheapest(operand) for operand in work.operands}
    chosen = supplies.values()
    fetch, ahead = sum([s.fetch for s in chosen]), sum([s.ahead for s in chosen])
    delay = sum([s.delay for s in chosen]) + _TASK_CYCLES * (blocks - 1 / tasks)
    resident = sum([s.resident for s in chosen])
    if blocks > 1:  # The sums go through memory, and so does all that comes before and after.
        results = math.prod([box[axis] for axis in work.parallel]) * work.element_bytes
        resident += results
        delay += (blocks + 2) * 4 * results / hardware.vector.bytes
    each = overlapped(task.compute, fetch) + delay
    each *= max(1, resident / budget(home_level(hardware))) ** 0.5
    total = each * whole_tasks + (tasks - whole_tasks) * (each - task.compute) / 2
    return Tiling(
        work,
        supplier.registers,
        supplier.parallel,
        supplier.serial,
        sizes,
        {operand: supply.packing for operand, supply in supplies.items() if supply.packing},
        threaded=cores > 1 and tasks > 1,
        cycles=ahead + makespan(tasks, each, total, cores) + FORK_CYCLES * (cores > 1),
    )
