"""The time of a loop nest as a function of the sizes of its `tiles`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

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
from kachel.lowering.cpu.cost.machine import (
    cut_cycles,
    fetch_cycles,
    makespan,
    overlapped,
    rate_for,
)
from kachel.lowering.cpu.cost.register_choice import best_tiles
from kachel.lowering.cpu.cost.register_tile import RegisterTile, cycles
from kachel.lowering.transforms.search import descend

_STATEMENT_CYCLES = 30
_FIRST_GUESS = 192


@dataclass(frozen=True)
class _Planned:
    work: GroupProfile
    registers: RegisterTile


class LoopModel:
    """Each group keeps the register tile that suits it at the sizes of `guess`."""

    def __init__(self, body: Body, guess: Sizes, hardware: Hardware) -> None:
        self.body, self.hardware = body, hardware
        self.groups: dict[Group, _Planned] = {}
        self.known: dict[object, tuple[float, int]] = {}
        self.private: set[Buffer] = set()
        blocks = [body, *(inner for s, _ in walk(body) for inner in bodies(s))]
        for block in blocks:
            for group, private in private_buffers(block).items():
                self.private |= private
                if not all(member.names.isdisjoint(guess) for member in group):
                    work = describe(group, private, guess)
                    self.groups[group] = _Planned(work, best_tiles(work, hardware)[0][1])
        inner = (s for s, around in walk(body) if around and isinstance(s, Alloc))
        self.local = {alloc.buffer for alloc in inner} - self.private
        self.revisited = list(_revisited(self.groups.values(), self.local))

    def sizes_for(self, tile: TileSize, loop: Index, largest: Sizes) -> list[int]:
        """Even cuts and small multiples of the register tiles inside, largest first."""
        extent = max(1, typical(loop.stop, largest))
        steps = {
            group.registers.step(axis)
            for group in self.groups.values()
            for axis in group.work.extents
            if tile.param in axis.stop.names
        }
        counts = {base << shift for base in (1, 3) for shift in range(extent.bit_length() + 1)}
        sizes = {tile.align << shift for shift in range(4)}
        for step in {1, *sorted(steps)[-2:], math.lcm(*steps)}:
            unit = math.lcm(step, tile.align)
            units = ceil_div(extent, unit)
            sizes |= {unit * ceil_div(units, count) for count in counts | {self.hardware.cores}}
            sizes |= {unit * count for count in counts if count < min(units, 16)}
        whole = round_up(extent, tile.align)
        return sorted({min(size, whole) for size in sizes}, reverse=True)

    def cycles(self, sizes: Sizes) -> float:
        near = sum(size_of(buffer, sizes) * buffer.copies for buffer in self.local)
        near += sum(access.bytes(_extents(work, sizes)) for work, access in self.revisited)
        pressure: float = max(1, near / budget(home_level(self.hardware))) ** 0.08
        return pressure * self.block(
            self.body, sizes, rate_for(near, self.hardware), self.hardware.cores
        )

    def block(self, body: Body, sizes: Sizes, rate: float, cores: int) -> float:
        return sum(
            self.statement(item, sizes, rate, cores)
            if isinstance(item, Statement)
            else self.group(item, sizes, rate) / cores
            for item in groups(body)
        )

    def statement(self, statement: Statement, sizes: Sizes, rate: float, cores: int) -> float:
        indices = indices_of(statement)
        shares = isinstance(statement, Parallel)
        each = sum(self.block(b, sizes, rate, 1 if shares else cores) for b in bodies(statement))
        count = trips(indices, sizes)
        total = each * (0.75 * whole_trips(indices, sizes) + 0.25 * count)
        return makespan(count, each, total, cores) if shares else total

    def group(self, members: Group, sizes: Sizes, rate: float) -> float:
        if members not in self.groups:
            return _STATEMENT_CYCLES
        work, registers = self.groups[members].work, self.groups[members].registers
        extents = _extents(work, sizes)
        key = members, tuple(extents.values())
        if key not in self.known:
            self.known[key] = self.costs(work, registers, extents)
        fixed, local_bytes = self.known[key]
        return fixed + 0.5 * local_bytes / rate

    def costs(
        self, work: GroupProfile, registers: RegisterTile, extents: Extents
    ) -> tuple[float, int]:
        """The cycles of a group apart from the tile's own buffers, and its traffic in those."""
        fetch, local = 0.0, 0
        nearest = home_level(self.hardware).rate
        compute = cycles(work, registers, extents, self.hardware)
        again = {access.buffer for _, access in self.revisited}
        for operand in work.operands:
            for access in operand.accesses:
                runs = access.runs(extents)
                if access.buffer in self.local or access.buffer in again:
                    local += math.prod(runs)
                if access.buffer not in self.local:
                    fetch += fetch_cycles(runs, min(rate_for(access.size, self.hardware), nearest))
                    compute += cut_cycles(runs) * (operand.is_target and work.is_stencil)
        return _STATEMENT_CYCLES + overlapped(compute, fetch), local


def _extents(work: GroupProfile, sizes: Sizes) -> Extents:
    return {axis: max(1, typical(axis.stop, sizes)) for axis in work.extents}


def _revisited(
    every: Iterable[_Planned], local: set[Buffer]
) -> Iterator[tuple[GroupProfile, Access]]:
    """An access to each outer array that several groups stream over, and so should stay near."""
    visits: Counter[Buffer] = Counter()
    for work in (group.work for group in every):
        whole = (o for o in work.main.operands if o.axes.issuperset(work.main.generic.axes))
        for buffer, access in {o.access.buffer: o.access for o in whole}.items():
            visits[buffer] += 1
            if visits[buffer] == 2 and buffer not in local:
                yield work, access


def choose_tile_sizes(
    nest: Statement,
    free: list[TileSize],
    sizes: Sizes,
    room: CapacityConstraints,
    hardware: Hardware,
    settle: Callable[..., dict[Param, int]],
) -> dict[Param, int]:
    """`settle` has the last word, given the best sizes, the options and their cost."""
    loops = {index.step: index for inner, _ in walk([nest]) for index in indices_of(inner)}
    guess = {**sizes, **{tile.param: _FIRST_GUESS for tile in free}}
    model = LoopModel(likely_path((nest,)), guess, hardware)
    whole = {**sizes, **{tile.param: WHOLE for tile in free}}
    options = {tile.param: model.sizes_for(tile, loops[tile.param], whole) for tile in free}

    def cost(choice: Mapping[Param, int]) -> float:
        trial = {**sizes, **choice}
        return math.inf if room.overfull(trial) else model.cycles(trial)

    ends = [{param: each[end] for param, each in options.items()} for end in (-1, 0)]
    return settle(descend(options, ends, cost), options, cost)
