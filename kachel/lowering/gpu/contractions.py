"""Chooses the block tile, the register tile and the split-K factor of a contraction."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from kachel.hardware import Gpu, Hardware
from kachel.ir.expr import Cond, Param, ceil_div
from kachel.ir.kernel import Check, Generic, Group, Kind, Load, Store, accesses, update_of
from kachel.ir.nodes import find
from kachel.ir.program import Buffer
from kachel.lowering.analysis.contractions import Axes, contraction_of
from kachel.lowering.analysis.iteration_counts import Sizes, operations, trips
from kachel.lowering.analysis.operands import Operand
from kachel.lowering.analysis.profile import describe
from kachel.lowering.gpu.axes import by_stride, movements, power_of_two
from kachel.lowering.gpu.formulas import is_known_to_host


@dataclass(frozen=True)
class ContractionCosts:
    """Fitted to the times of contractions on an H100. Waits are in latencies of global memory."""

    depth: int = 16
    """The terms that are copied to shared memory at a time. Fewer would need more barriers."""
    max_splits: int = 256
    copy_instructions: int = 4
    """To copy one element to shared memory."""
    guard_instructions: int = 8
    """For each conditional in such a copy."""
    result_cycles: int = 2
    spare_registers: int = 32
    """For addresses and counters."""
    overlap_norm: int = 3
    """Issuing and shared memory traffic overlap in part: their times combine as this p-norm."""
    tile_wait: float = 0.5
    gathered_tile_wait: float = 2
    wave_wait: int = 4
    merge_launches: float = 0.5
    """The launch that merges a split-K costs this much of a lone one."""


COSTS = ContractionCosts()


@dataclass(frozen=True)
class Shape:
    """Each pair is along the rows, then along the columns."""

    threads: tuple[int, int]
    steps: tuple[int, int]
    """The results of one thread."""
    depth: int
    tiles: int
    splits: int
    """Split-K: the blocks that share the terms of each tile. A call with more tiles uses fewer."""
    cycles: float

    @property
    def sides(self) -> tuple[int, int]:
        return self.threads[0] * self.steps[0], self.threads[1] * self.steps[1]


@dataclass(frozen=True)
class BlockContraction:
    """A contraction with its axes in the order of their strides. Lanes go along the columns."""

    group: Group
    main: Generic
    factors: tuple[Operand, Operand]
    sides: tuple[Axes, Axes]
    """The rows and the columns."""
    batch: Axes
    terms: Axes

    @property
    def store(self) -> Store:
        return find(self.main.body, Store)[0]

    def shape(self, hardware: Hardware, is_launch: bool, sizes: Sizes) -> Shape | None:
        """The fastest. None if there is too little reuse to pay for shared memory."""
        shapes = self.shapes(hardware, is_launch, sizes)
        return min(shapes, key=lambda s: hardware.chooser.estimate(s.cycles), default=None)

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
        depth = min(COSTS.depth, power_of_two(2 * terms - 1))
        cores = hardware.cores if is_launch else 1
        waits = ceil_div(terms, depth)
        most_splits = min(waits, COSTS.max_splits) if is_launch and self.may_split() else 1
        lengths = {ceil_div(waits, n) for n in range(1, most_splits + 1)}

        # `busy` is one block's cycles for `depth` terms, if nothing makes it wait.
        copying = [_copy_instructions(factor) for factor in self.factors]
        is_gathered = any(find(e.indices, Load) for e in find(self.store.value, Load))
        waiting = gpu.latency * (COSTS.gathered_tile_wait if is_gathered else COSTS.tile_wait)
        powers = [1 << n for n in range(gpu.block.bit_length())]
        widths = [n for n in reversed(powers) if gpu.warp // 8 <= n < gpu.block]
        for across, tall, wide in product(widths, powers[:4], powers[:4]):
            down = gpu.block // across
            height, length = down * tall, across * wide
            copied = depth * (height + length) / gpu.block
            registers = (tall * wide + tall + wide + copied) * width // 4 + COSTS.spare_registers
            resident = min(gpu.threads, int(gpu.registers / registers)) // gpu.block
            if resident < 2 and tall * wide > 1:
                continue
            loads = ceil_div(tall, in_load) + ceil_div(wide, in_load)
            fetching = (height * copying[0] + length * copying[1]) / gpu.block
            issued = depth * (tall * wide + loads + fetching)
            moved = depth * max(loads, (tall + wide) * width / 8) + 2 * copied
            p = COSTS.overlap_norm
            busy = warps * (issued**p / hardware.vector.fma_units**p + moved**p) ** (1 / p)
            tiles = batch * ceil_div(rows, height) * ceil_div(columns, length)
            for each in sorted(lengths, reverse=True):
                splits = ceil_div(waits, each)
                blocks = ceil_div(tiles * splits, cores)
                waves = ceil_div(blocks, max(1, resident))
                cycles = blocks * (each * busy + warps * tall * wide * COSTS.result_cycles)
                cycles += waves * (each * waiting + COSTS.wave_wait * gpu.latency)
                if splits > 1:
                    parts = (splits + 1) * batch * rows * columns * width
                    rate = cores * hardware.levels[-1].rate
                    cycles += gpu.launch * COSTS.merge_launches + parts / rate
                yield Shape((down, across), (tall, wide), depth, tiles, splits, cycles)

    def may_split(self) -> bool:
        is_sized = all(is_known_to_host(axis.stop) for axis in self.main.axes)
        return is_sized and Kind.ORDERED not in self.main.kinds and bool(update_of(self.store))


def _copy_instructions(factor: Operand) -> int:
    guards = COSTS.guard_instructions * len(find(factor.value, Cond))
    return COSTS.copy_instructions + guards + len(factor.accesses) - 1


def as_contraction(group: Group, private: frozenset[Buffer], gpu: Gpu) -> BlockContraction | None:
    """The group's longest reduction, if it combines two factors that can be packed."""
    if len(group[0].parallel) < 2 or not any(member.serial for member in group):
        return None
    part = describe(group, private, {}).main
    main, factors = part.generic, [operand for operand in part.operands if not operand.is_target]
    if len(factors) != 2 or not all(factor.coordinates for factor in factors):
        return None
    left, right = factors
    found = contraction_of(main, (left.value, right.value))
    if not found or find(found.target, Check):
        return None

    def ordered(axes: Axes, tree: object) -> Axes:
        own = [axis for axis in main.axes if axis in axes]
        moving = [a for a in movements(tree, own) if a.buffer not in private]
        return tuple(by_stride(own, moving, gpu.transaction))

    stores = [Load(s.buffer, s.indices) for s in find(group, Store) if s.buffer not in private]
    rows, columns, terms = found.rows, found.columns, main.serial
    if ordered(rows + columns, stores)[-1] in rows:
        left, right, rows, columns = right, left, columns, rows
    if Kind.ORDERED not in main.kinds:
        terms = ordered(terms, max(factors, key=lambda factor: trips(factor.axes)).value)
    sides = ordered(rows, left.value), ordered(columns, stores)
    return BlockContraction(group, main, (left, right), sides, found.batch, terms)


def rows_suit_blocks(members: list[Group], columns: list[Axes], hardware: Hardware) -> bool:
    """Whether to fuse by rows: each must be contiguous, and no contraction may lose its tiles."""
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
