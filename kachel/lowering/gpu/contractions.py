"""Sums of products whose factors many results share, and the best tiles for them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from kachel.hardware import Gpu, Hardware
from kachel.ir.expr import Cond, Index, Param, ceil_div
from kachel.ir.kernel import (
    Check,
    Generic,
    Group,
    Kind,
    Load,
    Store,
    accesses,
    loaded,
    update_of,
)
from kachel.ir.nodes import Node, find, rewrite
from kachel.ir.program import Buffer
from kachel.lowering.analysis.iteration_counts import Sizes, operations, trips
from kachel.lowering.analysis.operands import Operand
from kachel.lowering.analysis.profile import describe
from kachel.lowering.gpu.axes import by_stride, movements, power_of_two
from kachel.lowering.gpu.formulas import is_known_to_host

Axes = tuple[Index, ...]

_DEPTH = 16
"""The terms that are copied at a time. Fewer would spend more of the time at barriers."""
_COPY_INSTRUCTIONS = 4
_SPARE_REGISTERS = 32
_MAX_SPLITS = 256


@dataclass(frozen=True)
class Shape:
    """Each pair is along the rows, then along the columns."""

    threads: tuple[int, int]
    steps: tuple[int, int]
    """The results of one thread."""
    depth: int
    tiles: int
    splits: int
    """So many blocks share the terms of each tile. If a call has more tiles, fewer do."""
    cycles: float

    @property
    def sides(self) -> tuple[int, int]:
        return self.threads[0] * self.steps[0], self.threads[1] * self.steps[1]


@dataclass(frozen=True)
class Contraction:
    """Each of `sides` has the axes that move just that factor. Lanes go along the second."""

    group: Group
    main: Generic
    factors: tuple[Operand, Operand]
    sides: tuple[Axes, Axes]
    batch: Axes
    terms: Axes

    @property
    def store(self) -> Store:
        return find(self.main.body, Store)[0]

    def shape(self, hardware: Hardware, is_launch: bool, sizes: Sizes) -> Shape | None:
        """The quickest. None if too little is shared to pay for the copies."""
        shapes = self.shapes(hardware, is_launch, sizes)
        return min(shapes, key=lambda shape: shape.cycles, default=None)

    def shapes(self, hardware: Hardware, is_launch: bool, sizes: Sizes) -> Iterator[Shape]:
        gpu = hardware.gpu
        assert gpu
        # A plan for few tiles also serves many, but not the other way round.
        dynamic = [name for name in self.main.names if isinstance(name, Param)]
        sizes = {**{p: p.limits[0] for p in dynamic if p.limits and is_launch}, **sizes}
        rows, columns, terms = (trips(axes, sizes) for axes in (*self.sides, self.terms))
        if min(rows, columns, 4 * terms) < gpu.warp // 2:
            return
        batch, width = trips(self.batch, sizes), self.store.buffer.type.wide.bytes
        in_load, warps = max(1, gpu.widest_load // width), gpu.block // gpu.warp
        depth, cores = min(_DEPTH, power_of_two(2 * terms - 1)), hardware.cores if is_launch else 1
        waits = ceil_div(terms, depth)
        most_splits = min(waits, _MAX_SPLITS) if is_launch and self.may_split() else 1
        lengths = {ceil_div(waits, n) for n in range(1, most_splits + 1)}

        # Fitted to an H100. `busy` is one block's cycles for a part, if nothing makes it wait.
        copying = [
            _COPY_INSTRUCTIONS * (1 + 2 * len(find(f.value, Cond))) + len(f.accesses) - 1
            for f in self.factors
        ]
        is_gathered = any(find(e.indices, Load) for e in find(self.store.value, Load))
        waiting = gpu.latency * (2 if is_gathered else 0.5)
        powers = [1 << n for n in range(gpu.block.bit_length())]
        widths = [n for n in reversed(powers) if gpu.warp // 8 <= n < gpu.block]
        for across, tall, wide in product(widths, powers[:4], powers[:4]):
            height, length = gpu.block // across * tall, across * wide
            copied = depth * (height + length) / gpu.block
            registers = (tall * wide + tall + wide + copied) * width // 4 + _SPARE_REGISTERS
            resident = min(gpu.threads, int(gpu.registers / registers)) // gpu.block
            if resident < 2 and tall * wide > 1:
                continue
            loads = ceil_div(tall, in_load) + ceil_div(wide, in_load)
            fetching = (height * copying[0] + length * copying[1]) / gpu.block
            issued = depth * (tall * wide + loads + fetching)
            moved = depth * max(loads, (tall + wide) * width / 8) + 2 * copied
            busy = warps * (issued**3 / hardware.vector.fma_units**3 + moved**3) ** (1 / 3)
            tiles = batch * ceil_div(rows, height) * ceil_div(columns, length)
            for each in sorted(lengths, reverse=True):
                splits = ceil_div(waits, each)
                blocks = ceil_div(tiles * splits, cores)
                waves = ceil_div(blocks, max(1, resident))
                cycles = blocks * (each * busy + warps * tall * wide * 2)
                cycles += waves * (each * waiting + 4 * gpu.latency)
                if splits > 1:
                    parts = (splits + 1) * batch * rows * columns * width
                    cycles += gpu.launch / 2 + parts / (cores * hardware.levels[-1].rate)
                yield Shape(
                    (gpu.block // across, across), (tall, wide), depth, tiles, splits, cycles
                )

    def may_split(self) -> bool:
        is_sized = all(is_known_to_host(axis.stop) for axis in self.main.axes)
        return is_sized and Kind.ORDERED not in self.main.kinds and bool(update_of(self.store))


def as_contraction(group: Group, private: frozenset[Buffer], gpu: Gpu) -> Contraction | None:
    """The group's longest sum must use two factors and nothing else that can raise or is read."""
    if len(group[0].parallel) < 2 or not any(member.serial for member in group):
        return None
    part = describe(group, private, {}).main
    main, factors = part.generic, [operand for operand in part.operands if not operand.is_target]
    match main.body:
        case (Store() as store,) if len(factors) == 2 and all(f.coordinates for f in factors):
            known = store.target, *(factor.value for factor in factors)
        case _:
            return None
    blanks: dict[Node, Node] = {x: Param(f"blank{n}", x.type) for n, x in enumerate(known)}
    rest = rewrite(store.value, blanks.get)
    if (
        find([rest, store.indices], Check)
        or loaded(rest)
        or not rest.names.isdisjoint(main.axes)
        or not store.target.names.isdisjoint(main.serial)
    ):
        return None

    def ordered(axes: set[Index], tree: object) -> Axes:
        own = [axis for axis in main.axes if axis in axes]
        moving = [a for a in movements(tree, own) if a.buffer not in private]
        return tuple(by_stride(own, moving, gpu.transaction))

    stores = [Load(s.buffer, s.indices) for s in find(group, Store) if s.buffer not in private]
    left, right = factors
    lanes = ordered(set(left.axes ^ right.axes) - set(main.serial), stores)[-1:]
    if left.axes.issuperset(lanes):
        left, right = right, left
    parallel = set(main.parallel)
    rows = ordered(parallel & (left.axes - right.axes), left.value)
    columns = ordered(parallel & (right.axes - left.axes), stores)
    batch = tuple(axis for axis in main.parallel if axis not in rows + columns)
    terms = main.serial
    if Kind.ORDERED not in main.kinds:
        terms = ordered(set(terms), max(factors, key=lambda factor: trips(factor.axes)).value)
    if not (rows and columns):
        return None
    return Contraction(group, main, (left, right), (rows, columns), batch, terms)


def rows_suit_blocks(members: list[Group], columns: list[Axes], hardware: Hardware) -> bool:
    """A block needs rows that are whole in memory, and a contraction needs tiles of its own."""
    gpu, rows = hardware.gpu, trips(column[-1] for column in columns)
    assert gpu
    for at, group in enumerate(members):
        own, found = {column[at] for column in columns}, as_contraction(group, frozenset(), gpu)
        others = {axis for member in group for axis in member.axes} - own
        is_across = any(
            e.indices and e.indices[-1] in own and not e.names.isdisjoint(others)
            for e in accesses(group)
        )
        if is_across or (found and found.shape(hardware, True, {})):
            return False
    each = operations(member for group in members for member in group) / rows
    return rows >= hardware.cores or each < gpu.launch * gpu.warp
