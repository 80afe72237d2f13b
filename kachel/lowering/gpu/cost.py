"""Roughly how many cycles a GPU takes, to choose tile sizes and what the host loops over."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Set
from typing import NamedTuple

from kachel.hardware import Gpu, Hardware
from kachel.ir.expr import Index, Param, ceil_div
from kachel.ir.kernel import Alloc, Group, Kind, TileSize, bodies, groups, indices_of, walk
from kachel.ir.nodes import find
from kachel.ir.program import Body, Buffer, For, If, Parallel, Statement
from kachel.lowering.analysis.allocation import bytes_at
from kachel.lowering.analysis.capacity import CapacityConstraints
from kachel.lowering.analysis.dependences import private_buffers
from kachel.lowering.analysis.extents import WHOLE, upper_bound
from kachel.lowering.analysis.iteration_counts import Sizes, loop_indices, operations, trips
from kachel.lowering.analysis.operands import Access
from kachel.lowering.gpu.axes import movements
from kachel.lowering.gpu.contractions import BlockContraction, as_contraction
from kachel.lowering.gpu.cost_record import COSTS
from kachel.lowering.gpu.formulas import is_formula
from kachel.lowering.transforms.search import descend


class Cost(NamedTuple):
    """Of one block."""

    instructions: float
    """Counted for whole warps."""
    bytes: float
    """To and from global memory."""
    waiting: float
    """Cycles of memory latency, which other resident blocks can hide."""


class _GroupFacts(NamedTuple):
    """What is known about a group whatever the tile sizes."""

    contraction: BlockContraction | None
    operations: list[int]
    moving: list[Access]


def resident_blocks(shared_bytes: int, gpu: Gpu, hardware: Hardware) -> int:
    """Occupancy: the blocks that one multiprocessor holds at once."""
    level = hardware.levels[0]
    fitting = level.capacity // (shared_bytes + level.reserved + 1)
    return max(1, min(gpu.threads // gpu.block, fitting))


class GpuCostModel:
    """Its methods take the values of the tile sizes that are not solved yet."""

    def __init__(self, gpu: Gpu, hardware: Hardware) -> None:
        self.gpu, self.hardware = gpu, hardware
        self.groups: dict[Group, _GroupFacts] = {}
        self.private: dict[Body, frozenset[Buffer]] = {}

    def is_wide(self, item: Statement | Group, sizes: Sizes, host: tuple[Index, ...] = ()) -> bool:
        """Whether it is to run on many blocks. `host` has the variables of the loops around it."""
        match item:
            case tuple():
                return bool(item[0].parallel)
            case Parallel():
                return not item.accumulated
            case If(_, then, otherwise):
                return any(self.is_wide(each, sizes, host) for each in groups(then + otherwise))
            case For(index, body, None) if is_formula(index.stop, host):
                launches = trips([index], sizes) * self.grid(body, sizes, (*host, index))
                return launches < self.launch(1, (item,), sizes)
        return False

    def grid(self, body: Body, sizes: Sizes, host: tuple[Index, ...] = ()) -> float:
        """The cycles of statements outside any launch."""
        total = 0.0
        for item in groups(body):
            match item:
                case Alloc(buffer):
                    capacity = self.hardware.memory_capacity or math.inf
                    fraction = min(bytes_at(buffer, sizes), 2**62) / capacity
                    total += self.gpu.launch * (fraction * COSTS.memory_fraction) ** 2
                case tuple() if item[0].parallel:
                    on_chip = self.in_registers(body)
                    total += self.cycles(*self.group(item, sizes, self.hardware.cores, on_chip), 0)
                case Parallel(indices, inner, ()):
                    total += self.launch(trips(indices, sizes), inner, sizes)
                case Parallel(indices, inner):  # Its longest axis is split among the cores.
                    blocks = min(self.hardware.cores, max(trips([i], sizes) for i in indices))
                    tasks = ceil_div(trips(indices, sizes), blocks)
                    total += self.launch(blocks, inner, sizes, tasks)
                case If(_, then, otherwise):
                    total += self.gpu.launch + self.grid(then + otherwise, sizes, host)
                case For(index, inner, None) if is_formula(index.stop, host):
                    launches = trips([index], sizes) * self.grid(inner, sizes, (*host, index))
                    total += min(launches, self.launch(1, (item,), sizes))
                case _:
                    total += self.launch(1, item if isinstance(item, tuple) else (item,), sizes)
        return total

    def launch(self, blocks: int, body: Body, sizes: Sizes, turns: int = 1) -> float:
        arrays = {alloc.buffer for alloc in find(body, Alloc) if alloc.buffer.shape}
        registers, free = self.in_registers(body), self.hardware.levels[0].free
        shared = sum(bytes_at(buffer, sizes) for buffer in arrays - registers)
        cost = self.block(body, sizes, arrays if shared <= free else registers)
        return self.cycles(blocks, Cost(*(turns * part for part in cost)), min(shared, free))

    def in_registers(self, body: Body) -> frozenset[Buffer]:
        if body not in self.private:
            inner = (self.in_registers(each) for s in body for each in bodies(s))
            self.private[body] = frozenset().union(*private_buffers(body).values(), *inner)
        return self.private[body]

    def cycles(self, blocks: int, cost: Cost, shared: int) -> float:
        hardware, each = self.hardware, ceil_div(blocks, self.hardware.cores)
        waves = ceil_div(each, resident_blocks(shared, self.gpu, hardware))
        rate = hardware.levels[1].rate if hardware.levels[1:] else hardware.memory_rate
        busy = math.hypot(cost.instructions / hardware.vector.fma_units, cost.bytes / rate)
        return self.gpu.launch + each * busy + waves * cost.waiting

    def block(self, body: Body, sizes: Sizes, on_chip: Set[Buffer]) -> Cost:
        """The buffers that are `on_chip` are in shared memory or in registers."""
        parts = [(0, Cost(0, 0, 0))]
        for item in groups(body):
            if isinstance(item, tuple):
                parts.append(self.group(item, sizes, 1, on_chip))
            elif inner := bodies(item):
                times = trips(indices_of(item), sizes)
                parts += [(times, self.block(each, sizes, on_chip)) for each in inner]
            elif not isinstance(item, Alloc):
                waiting = self.gpu.latency / COSTS.overlapped_loads
                parts.append((1, Cost(operations([item]), 0, waiting)))
        return Cost(*(sum(times * cost[at] for times, cost in parts) for at in range(3)))

    def group(
        self, group: Group, sizes: Sizes, cores: int, on_chip: Set[Buffer]
    ) -> tuple[int, Cost]:
        """The number of tiles, and the cost of one."""
        gpu, axes = self.gpu, list(dict.fromkeys(loop_indices(group)))
        if group not in self.groups:
            work = [operations(member.body) for member in group]
            found = as_contraction(group, frozenset(), gpu)
            self.groups[group] = _GroupFacts(found, work, movements(group, axes))
        contraction, work, moving = self.groups[group]
        extents = {axis: trips([axis], sizes) for axis in axes}
        touched: Counter[Buffer] = Counter()
        for access in moving:
            count, length = access.runs(extents)
            touched[access.buffer] += count * max(gpu.transaction, length)
        moved = sum(
            min(size, bytes_at(b, sizes)) for b, size in touched.items() if b not in on_chip
        )
        warps = gpu.block // gpu.warp
        if contraction and (shape := contraction.shape(self.hardware, cores > 1, sizes)):
            return cores, Cost(shape.cycles * self.hardware.vector.fma_units, moved / cores, 0)
        points = trips(group[0].parallel, sizes)
        tiles, spare = ceil_div(points, gpu.block), max(1, gpu.block // points)
        latency = gpu.latency / min(COSTS.max_coarsening, ceil_div(tiles, cores))
        instructions = steps = 0.0
        for member, each in zip(group, work, strict=True):
            lanes = spare if Kind.REDUCTION in member.kinds else 1
            terms = max(1, trips(member.serial, sizes) / lanes)
            instructions += min(warps, ceil_div(points * lanes, gpu.warp)) * terms * each
            steps += terms - 1
        waiting = latency * (1 + steps / COSTS.overlapped_loads)
        return tiles, Cost(instructions, moved / tiles, waiting)


def choose_tile_sizes(
    nest: Statement,
    free: list[TileSize],
    sizes: Sizes,
    limits: CapacityConstraints,
    model: GpuCostModel,
) -> dict[Param, int]:
    """A size is its whole axis, or its alignment times a power of two."""
    loops = {index.step: index for inner, _ in walk([nest]) for index in indices_of(inner)}
    largest = {**sizes, **{tile.param: WHOLE for tile in free}}
    options = {}
    for tile in free:
        units = max(
            1, ceil_div(min(WHOLE, upper_bound(loops[tile.param].stop, largest)), tile.align)
        )
        counts = {units, *(1 << power for power in range(units.bit_length()))}
        options[tile.param] = [count * tile.align for count in sorted(counts, reverse=True)]

    def cost(choice: Mapping[Param, int]) -> float:
        trial = {**sizes, **choice}
        return math.inf if limits.overfull(trial) else model.grid((nest,), trial)

    ends = [{param: each[end] for param, each in options.items()} for end in (0, -1)]
    return descend(options, ends, cost)
