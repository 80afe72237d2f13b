"""Solve the sizes of the program's own `tiles`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from kachel.dialect.kernel import Alloc, Generic, Kernel, TileSize, bodies, groups, indices_of, walk
from kachel.dsl.errors import CompileError, Where
from kachel.dsl.expr import Index, Param, index
from kachel.dsl.nodes import find, substitute
from kachel.dsl.program import Body, Buffer, Parallel, Statement
from kachel.hardware import Hardware
from kachel.lowering.cache_tile import (
    budget,
    fetch_cycles,
    home_level,
    makespan,
    overlapped,
    rate_for,
)
from kachel.lowering.estimate import Sizes, size_of, trips, typical, whole_trips
from kachel.lowering.placement import overflow
from kachel.lowering.private import private_buffers
from kachel.lowering.register_tile import RegisterTile, best_tiles, cycles
from kachel.lowering.search import descend
from kachel.lowering.work import Extents, Work, describe

_FIRST_GUESS = 192
_STATEMENT_CYCLES = 30


def solve_tile_sizes(
    kernel: Kernel, hardware: Hardware, places: Mapping[str, Where]
) -> tuple[Kernel, dict[Param, int]]:
    """Replace each `tile.size` by the constant that the cost model likes best.

    Larger tiles fetch shared operands less often; smaller ones keep buffers near and cores even.
    """
    steps = {index.step for statement, _ in walk(kernel.body) for index in indices_of(statement)}
    tiles = [tile for tile in kernel.tiles if tile.param in steps]
    sizes = {tile.param: tile.pinned or tile.align for tile in kernel.tiles}
    if problem := overflow(kernel.body, sizes, hardware):
        buffer, message, notes = problem
        raise CompileError.at(
            places[buffer.name], message, *notes, *_advice(kernel, sizes, hardware, places)
        )
    for nest in _nests(kernel.body):
        if free := [tile for tile in tiles if not tile.pinned and tile.param in nest.names]:
            sizes |= _solve(nest, free, sizes, kernel, hardware)
    body = substitute(kernel.body, {param: index(size) for param, size in sizes.items()})
    return replace(kernel, tiles=(), body=body), {tile.param: sizes[tile.param] for tile in tiles}


def _nests(body: Body) -> Iterator[Statement]:
    """The outermost statements that loop, whose tiles can be solved one statement at a time."""
    for statement in body:
        if indices_of(statement):
            yield statement
        else:
            for inner in bodies(statement):
                yield from _nests(inner)


def _solve(
    nest: Statement, free: list[TileSize], sizes: Sizes, kernel: Kernel, hardware: Hardware
) -> dict[Param, int]:
    loops = {index.step: index for inner, _ in walk([nest]) for index in indices_of(inner)}
    model = _Model((nest,), {**sizes, **{tile.param: _FIRST_GUESS for tile in free}}, hardware)
    whole = {**sizes, **{tile.param: 2**40 for tile in free}}
    options = {tile.param: model.sizes_for(tile, loops[tile.param], whole) for tile in free}
    has_pins = any(buffer.level for buffer in find(nest, Buffer))

    def cost(choice: Mapping[Param, int]) -> float:
        trial = {**sizes, **choice}
        return (
            math.inf if has_pins and overflow(kernel.body, trial, hardware) else model.cycles(trial)
        )

    ends = [{param: each[end] for param, each in options.items()} for end in (-1, 0)]
    return descend(options, ends, cost)


def _advice(
    kernel: Kernel, sizes: Sizes, hardware: Hardware, places: Mapping[str, Where]
) -> Iterator[str]:
    for tile in kernel.tiles:
        low, high = 0, (tile.pinned or 0) // tile.align
        while low < high:
            middle = (low + high + 1) // 2
            fits = not overflow(kernel.body, {**sizes, tile.param: middle * tile.align}, hardware)
            low, high = (middle, high) if fits else (low, middle - 1)
        if low:
            pin = f"{tile.param.label} is pinned to {tile.pinned} on line {places[tile.param.name].line}"
            yield f"{pin}; the largest size that fits is {low * tile.align}"


@dataclass(frozen=True)
class _Group:
    work: Work
    registers: RegisterTile


class _Model:
    def __init__(self, body: Body, guess: Sizes, hardware: Hardware) -> None:
        self.body, self.hardware = body, hardware
        self.groups: dict[tuple[Generic, ...], _Group] = {}
        self.known: dict[object, tuple[float, int]] = {}
        self.private: set[Buffer] = set()
        blocks = [body, *(inner for s, _ in walk(body) for inner in bodies(s))]
        for block in blocks:
            for group, private in private_buffers(block).items():
                self.private |= private
                if not all(member.names.isdisjoint(guess) for member in group):
                    work = describe(group, private, guess)
                    self.groups[group] = _Group(work, best_tiles(work, hardware)[0][1])
        inner = (s for s, around in walk(body) if around and isinstance(s, Alloc))
        self.local = {alloc.buffer for alloc in inner} - self.private

    def sizes_for(self, tile: TileSize, loop: Index, largest: Sizes) -> list[int]:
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
            units = -(-extent // unit)
            sizes |= {unit * -(-units // count) for count in counts | {self.hardware.cores}}
            sizes |= {unit * count for count in counts if count < min(units, 16)}
        whole = -(-extent // tile.align) * tile.align
        return sorted({min(size, whole) for size in sizes}, reverse=True)

    def cycles(self, sizes: Sizes) -> float:
        near = sum(size_of(buffer, sizes) * buffer.copies for buffer in self.local)
        pressure = max(1, near / budget(home_level(self.hardware))) ** 0.08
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

    def group(self, members: tuple[Generic, ...], sizes: Sizes, rate: float) -> float:
        if members not in self.groups:
            return _STATEMENT_CYCLES
        work, registers = self.groups[members].work, self.groups[members].registers
        extents = {axis: max(1, typical(axis.stop, sizes)) for axis in work.extents}
        key = members, tuple(extents.values())
        if key not in self.known:
            self.known[key] = self.costs(work, registers, extents)
        fixed, local_bytes = self.known[key]
        return fixed + 0.5 * local_bytes / rate

    def costs(self, work: Work, registers: RegisterTile, extents: Extents) -> tuple[float, int]:
        """The cycles of a group apart from the tile's own buffers, and its traffic in those."""
        fetch, local = 0.0, 0
        nearest = home_level(self.hardware).rate
        for access in (a for part in work.parts for o in part.operands for a in o.accesses):
            runs = access.runs(extents)
            if access.buffer in self.local:
                local += math.prod(runs)
            else:
                fetch += fetch_cycles(runs, min(rate_for(access.size, self.hardware), nearest))
        compute = cycles(work, registers, extents, self.hardware)
        return _STATEMENT_CYCLES + overlapped(compute, fetch), local
