"""The time of a loop nest as a function of the sizes of its `tiles`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from kachel.hardware import Hardware
from kachel.ir.expr import Index, Param, ceil_div, round_up
from kachel.ir.kernel import Alloc, Group, TileSize, bodies, groups, indices_of, walk
from kachel.ir.program import Body, Buffer, Parallel, Statement
from kachel.lowering.analysis.caches import budget, home_level
from kachel.lowering.analysis.capacity import CapacityConstraints
from kachel.lowering.analysis.dependences import private_buffers
from kachel.lowering.analysis.extents import WHOLE
from kachel.lowering.analysis.iteration_counts import Sizes, size_of, trips, typical, whole_trips
from kachel.lowering.analysis.likelihood import likely_path
from kachel.lowering.analysis.operands import Access, Extents
from kachel.lowering.analysis.profile import GroupProfile, describe
from kachel.lowering.cpu.cost import machine
from kachel.lowering.cpu.cost.parameters import COSTS
from kachel.lowering.cpu.cost.register_choice import best_tiles
from kachel.lowering.cpu.cost.register_tile import RegisterTile, cycles
from kachel.lowering.transforms.search import descend

_FIRST_GUESS = 192
"""The tile size at which register tiles are chosen."""
_MAX_MULTIPLE = 16


class LoopModel:
    """Each group keeps the register tile that suits it at the sizes of `guess`."""

    def __init__(self, body: Body, guess: Sizes, hardware: Hardware) -> None:
        self.body, self.hardware = body, hardware
        self.groups: dict[Group, tuple[GroupProfile, RegisterTile]] = {}
        self.known: dict[object, tuple[float, int]] = {}
        self.local = {s.buffer for s, around in walk(body) if around and isinstance(s, Alloc)}
        for block in [body, *(inner for s, _ in walk(body) for inner in bodies(s))]:
            for group, private in private_buffers(block).items():
                self.local -= private
                if not all(member.names.isdisjoint(guess) for member in group):
                    work = describe(group, private, guess, hardware.chooser)
                    self.groups[group] = work, best_tiles(work, hardware)[0][1]
        self.reused: dict[Buffer, tuple[GroupProfile, Access]] = {}
        """The outer arrays that several groups stream over. Their tiles should stay cached."""
        seen: set[Buffer] = set()
        for work, _ in self.groups.values():
            whole = (o for o in work.main.operands if o.axes.issuperset(work.main.generic.axes))
            for buffer, access in {o.access.buffer: o.access for o in whole}.items():
                if buffer in seen and buffer not in self.local:
                    self.reused.setdefault(buffer, (work, access))
                seen.add(buffer)

    def sizes_for(self, tile: TileSize, loop: Index, largest: Sizes) -> list[int]:
        """Even divisions, and small multiples of the register tiles inside. Largest first."""
        extent = max(1, typical(loop.stop, largest))
        steps = {
            registers.step(axis)
            for work, registers in self.groups.values()
            for axis in work.extents
            if tile.param in axis.stop.names
        }
        counts = {base << shift for base in (1, 3) for shift in range(extent.bit_length() + 1)}
        sizes = {tile.align << shift for shift in range(4)}
        for step in {1, *sorted(steps)[-2:], math.lcm(*steps)}:
            unit = math.lcm(step, tile.align)
            units = ceil_div(extent, unit)
            sizes |= {unit * ceil_div(units, count) for count in counts | {self.hardware.cores}}
            sizes |= {unit * count for count in counts if count < min(units, _MAX_MULTIPLE)}
        whole = round_up(extent, tile.align)
        return sorted({min(size, whole) for size in sizes}, reverse=True)

    def cycles(self, sizes: Sizes) -> float:
        resident = sum(size_of(buffer, sizes) * buffer.copies for buffer in self.local)
        resident += sum(a.bytes(_extents(work, sizes)) for work, a in self.reused.values())
        overflow = max(1, resident / budget(home_level(self.hardware)))
        rate = machine.rate_for(resident, self.hardware)
        total = self.block(self.body, sizes, rate, self.hardware.cores)
        return math.pow(overflow, COSTS.tile_overflow_power) * total

    def block(self, body: Body, sizes: Sizes, rate: float, cores: int) -> float:
        return sum(
            self.statement(item, sizes, rate, cores)
            if isinstance(item, Statement)
            else self.group(item, sizes, rate) / cores
            for item in groups(body)
        )

    def statement(self, statement: Statement, sizes: Sizes, rate: float, cores: int) -> float:
        indices, threaded = indices_of(statement), isinstance(statement, Parallel)
        each = sum(self.block(b, sizes, rate, 1 if threaded else cores) for b in bodies(statement))
        count, overhead = trips(indices, sizes), COSTS.partial_tile_overhead
        total = each * ((1 - overhead) * whole_trips(indices, sizes) + overhead * count)
        return machine.makespan(count, each, total, cores) if threaded else total

    def group(self, members: Group, sizes: Sizes, rate: float) -> float:
        if members not in self.groups:
            return COSTS.statement_cycles
        extents = _extents(self.groups[members][0], sizes)
        key = members, tuple(extents.values())
        if key not in self.known:
            self.known[key] = self.costs(*self.groups[members], extents)
        fixed, local_bytes = self.known[key]
        return fixed + COSTS.local_traffic * local_bytes / rate

    def costs(self, work: GroupProfile, tile: RegisterTile, extents: Extents) -> tuple[float, int]:
        """The cycles of a group apart from its resident buffers, and its traffic in those."""
        fetch, local = 0.0, 0
        compute = cycles(work, tile, extents, self.hardware)
        for operand in work.operands:
            for access in operand.accesses:
                runs = access.runs(extents)
                if access.buffer in self.local or access.buffer in self.reused:
                    local += math.prod(runs)
                if access.buffer not in self.local:
                    rate = machine.rate_for(access.size, self.hardware)
                    fetch += machine.fetch_cycles(runs, min(rate, home_level(self.hardware).rate))
                    compute += machine.cut_cycles(runs) * (operand.is_target and work.is_stencil)
        return COSTS.statement_cycles + machine.overlapped(compute, fetch), local


def _extents(work: GroupProfile, sizes: Sizes) -> Extents:
    return {axis: max(1, typical(axis.stop, sizes)) for axis in work.extents}


def choose_tile_sizes(
    nest: Statement,
    free: list[TileSize],
    sizes: Sizes,
    capacity: CapacityConstraints,
    hardware: Hardware,
    settle: Callable[..., dict[Param, int]],
) -> dict[Param, int]:
    """`settle` applies a tuning record, given the best sizes, the options and their cost."""
    loops = {index.step: index for inner, _ in walk([nest]) for index in indices_of(inner)}
    guess = {**sizes, **{tile.param: _FIRST_GUESS for tile in free}}
    model = LoopModel(likely_path((nest,)), guess, hardware)
    whole = {**sizes, **{tile.param: WHOLE for tile in free}}
    options = {tile.param: model.sizes_for(tile, loops[tile.param], whole) for tile in free}

    def cost(choice: Mapping[Param, int]) -> float:
        trial = {**sizes, **choice}
        return math.inf if capacity.overfull(trial) else model.cycles(trial)

    ends = [{param: each[end] for param, each in options.items()} for end in (-1, 0)]
    return settle(descend(options, ends, cost, hardware.chooser), options, cost)
