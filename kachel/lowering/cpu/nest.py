"""Build the loop nest for the tiling of one group."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from kachel.hardware import Hardware
from kachel.ir.expr import TRUE, Index, ceil_div, index, maximum, span_of
from kachel.ir.kernel import (
    REGISTERS,
    Alloc,
    Generic,
    Group,
    Kind,
    Load,
    accumulates_in_place,
    join,
    loops,
    redirect,
    reduction_indices,
)
from kachel.ir.nodes import Node, names_in, rewrite
from kachel.ir.program import Body, Buffer, For, If, Parallel
from kachel.lowering.analysis.footprints import Subrange
from kachel.lowering.analysis.operands import Operand
from kachel.lowering.codegen.tails import when
from kachel.lowering.cpu.cost.cache_tile import Tiling
from kachel.lowering.cpu.cost.interleaved_streams import needs_interleaving
from kachel.lowering.cpu.cost.loop_order import has_panels
from kachel.lowering.cpu.cost.packing_model import Packing
from kachel.lowering.cpu.edges import has_diagonal_guard, is_idle_outside, pieces
from kachel.lowering.cpu.elastic import elastic_axis, elastic_tasks
from kachel.lowering.cpu.packing import pack
from kachel.lowering.cpu.prefetch import Prefetcher
from kachel.lowering.cpu.prefetch_gathers import for_each_step, for_each_tile, in_loops
from kachel.lowering.emit.reductions import MAX_CHAIN
from kachel.lowering.transforms.long_sums import blocked, from_zero
from kachel.lowering.transforms.simplify import runs_once, simplified
from kachel.lowering.transforms.subranges import restricted

_MIN_RESTARTED_TERMS = 32
"""From this length, a block is summed from zero, and then added to the running total."""
_MAX_RESTARTED_BLOCKS = 128
"""This many of those additions in sequence fit the error budget that `MAX_CHAIN` leaves."""


@dataclass
class Nest:
    """Builds this:

    for each task:                        on threads, if that pays
        what comes before the main part   only if that is split off
        for each block of its serial axis:
            copies of packed operands
            for each register tile: the main part, with the others unless it is split off
        what comes after it

    `plan` schedules statements that are added inside a task, and `fresh` gives suffixes for names.
    """

    tiling: Tiling
    hardware: Hardware
    plan: Callable[[Body], Body]
    fresh: Callable[[], str]

    def __post_init__(self) -> None:
        tiling = self.tiling
        self.work, self.registers, self.band = tiling.work, tiling.registers, tiling.work.main.band
        self.elastic = elastic_axis(tiling) if tiling.threaded else None
        cut = filter(self.is_tiled, tiling.parallel + tiling.serial)
        self.tiles = {a: Index(f"{a.name}.tile", a.stop, index(tiling.sizes[a])) for a in cut}
        self.ranges = {axis: Subrange.whole(axis) for axis in self.work.main.generic.axes}
        self.ranges |= {axis: Subrange(tile, tile.length) for axis, tile in self.tiles.items()}
        if axis := self.elastic:
            self.tiles[axis], self.ranges[axis] = elastic_tasks(tiling, axis, self.hardware)
        for axis in tiling.serial:
            if axis in self.tiles and self.is_interleaved(axis):
                whole, name = Subrange.whole(axis), self.tiles[axis].name
                self.tiles[axis], self.ranges[axis] = whole.interleaved(name, tiling.sizes[axis])

    def is_interleaved(self, axis: Index) -> bool:
        """Whether it is read as interleaved streams. A packed copy needs consecutive rows."""
        is_packed = any(axis in operand.axes for operand in self.tiling.packing)
        is_row = axis is not self.registers.vector and not is_packed and not self.work.region
        return is_row and needs_interleaving(axis, self.work, self.hardware)

    def is_tiled(self, axis: Index) -> bool:
        """A dynamic axis whose typical extent is one tile is still tiled for threads or packing."""
        size = self.tiling.sizes[axis]
        if size < self.work.extents[axis]:
            return True
        grows = axis.stop.interval[1] > 2 * size and size % self.registers.step(axis) == 0
        is_packed = Packing.EACH_TILE in self.tiling.packing.values()
        matters = is_packed or (self.tiling.threaded and not self.elastic)
        return grows and matters and axis in self.work.parallel

    def build(
        self, names: dict[Operand, str], ahead: dict[Operand, Load], private: frozenset[Buffer]
    ) -> Body:
        """`names` are for the operands to pack in each tile, and `ahead` has the prepacked ones."""
        own = {o: pack(name, o, self.tiling, self.ranges) for o, name in names.items()}
        packed = {**ahead, **{operand: element for operand, (element, _) in own.items()}}
        copies = tuple(statement for _, statements in own.values() for statement in statements)
        allocs, (before, main, after) = self.shrink(self.segments(packed), private)
        is_idle = is_idle_outside(self.work, private)
        blocks = self.in_blocks(copies, main, is_idle_outside=is_idle or len(main) == 1)
        body = *allocs, *self.on_task(before), *blocks, *self.on_task(after)
        body = when(self.work.demand.meets(self.ranges), body) if is_idle else body
        tasks = tuple(self.tiles[axis] for axis in self.tiling.parallel if axis in self.tiles)
        return (Parallel(tasks, body),) if self.tiling.threaded and tasks else loops(tasks, body)

    def in_blocks(self, copies: Body, main: Group, *, is_idle_outside: bool) -> Body:
        """The loop over the blocks of the tiled serial axis, if there is one.

        A long sum is added up in levels, as one chain through all its blocks would lose accuracy.
        `is_idle_outside` says that `main` has no effect outside the region of the work.
        """
        serial, vector, copies = self.tiling.serial, self.registers.vector, self.plan(copies)
        blocks = [self.tiles[axis] for axis in serial if axis in self.tiles]
        is_needed = self.work.region.meets(self.ranges) if is_idle_outside else TRUE
        tiles = partial(self.register_tiles, is_idle_outside=is_idle_outside)
        if not (blocks and reduction_indices(main[0])):
            return loops(blocks, when(is_needed, (*copies, *tiles(main))))
        (block,), (member,) = blocks, main
        allocs: Body = ()
        terms = math.prod(span_of(self.ranges[axis].length)[1] for axis in serial)
        chain = ceil_div(terms, self.registers.step(vector) if vector in serial else 1)
        is_long = chain * span_of(block.count)[1] > MAX_CHAIN
        can_restart = chain >= _MIN_RESTARTED_TERMS and vector not in serial
        if is_long and can_restart and (restarted := from_zero(member, self.fresh())):
            (allocs, main), chain = restarted, MAX_CHAIN // _MAX_RESTARTED_BLOCKS
        loop = For(block, when(is_needed, (*copies, *allocs, *tiles(main))))
        return blocked(loop, self.fresh(), chain=chain)

    def segments(self, packed: Mapping[Operand, Load]) -> list[Group]:
        """The members before, in and after the register tiles. They read the packed copies.

        The main part is split off if its reduction is blocked, or runs along the lanes.
        """
        members = [part.generic for part in self.work.parts]
        at = self.work.parts.index(self.work.main)
        starts = {axis: self.ranges[axis].start for axis in self.tiles}
        prefetcher = Prefetcher(self.tiling, starts, self.hardware)
        elements: dict[Node, Node] = {operand.value: element for operand, element in packed.items()}
        body = in_loops(prefetcher, rewrite(members[at].body, elements.get))
        early = (*prefetcher.operands(packed), *for_each_step(prefetcher))
        members[at] = members[at].but(body=(*early, *body))
        if any(axis in self.tiles or axis is self.registers.vector for axis in self.work.serial):
            return [tuple(members[:at]), (members[at],), tuple(members[at + 1 :])]
        if not members[0].serial:
            early = (*prefetcher.results(), *for_each_tile(prefetcher))
            members[0] = members[0].but(body=(*early, *members[0].body))
        return [(), tuple(members), ()]

    def shrink(self, segments: list[Group], private: frozenset[Buffer]) -> tuple[Body, list[Group]]:
        """Array contraction: shrink private buffers to a task, or to registers where possible."""
        axes = sorted(self.tiling.parallel, key=lambda axis: axis is self.registers.vector)
        shape = tuple(maximum(self.ranges[axis].length, 0) for axis in axes)
        position = tuple(axis - self.ranges[axis].start for axis in axes)
        outside = names_in([segments[0], segments[2]])
        smaller = {
            buffer: buffer.but(shape=shape, level=None if buffer in outside else REGISTERS)
            for buffer in sorted(private, key=lambda buffer: buffer.name)
        }
        moves = {old: (lambda _, new=new: Load(new, position)) for old, new in smaller.items()}
        return tuple(map(Alloc, smaller.values())), [redirect(each, moves) for each in segments]

    def on_task(self, members: Group) -> Body:
        ranges = {axis: self.ranges[axis] for axis in self.work.parallel}
        return self.plan(simplified(tuple(restricted(member, ranges) for member in join(members))))

    def register_tiles(self, members: Group, *, is_idle_outside: bool) -> Body:
        """Panels, streams and regions are affine only within a register tile, so need its loops."""
        registers, ranges, steps = self.registers, dict(self.ranges), []
        in_panels = any(has_panels(o, self.work, registers) for o in self.tiling.packing)
        has_edges = self.work.region or any(map(has_diagonal_guard, members))
        for axis in self.tiling.parallel:
            size = registers.step(axis)
            step = Index(f"{axis.name}.step", ranges[axis].length, index(size))
            if runs_once(step):
                continue
            if in_panels or has_edges:
                ranges[axis] = Subrange(ranges[axis].start + step, step.length)
                steps.append(step)
            elif size > 1 and self.is_interleaved(axis):
                step, ranges[axis] = ranges[axis].interleaved(step.name, size)
                steps.append(step)

        def tile(members: Group) -> Body:
            scheduled = (self.scheduled(member) for member in members)
            parts = [part for member in scheduled for part in pieces(member, self.band, ranges)]
            if len(members) == 1:  # Its lanes may run along the axis that the parts cut.
                return tuple(part.but(joined=False) for part in parts)
            return join(parts)

        if (is_needed := self.work.region.meets(ranges)) is TRUE:
            return loops(steps, tile(members))
        main = self.work.parts.index(self.work.main)
        others = () if is_idle_outside else (*members[:main], *members[main + 1 :])
        return loops(steps, (If(is_needed, tile(members), tile(others)),))

    def scheduled(self, member: Generic) -> Generic:
        """Serial axes go innermost, except those that move the target, as in a scatter."""
        parallel, serial = self.tiling.parallel, self.tiling.serial
        if set(member.serial) != set(serial) or Kind.ORDERED in member.kinds:
            serial = member.serial
        order = parallel + serial if accumulates_in_place(member) else serial + parallel
        ordered = member.along(order)
        return ordered.but(schedule=self.registers.schedule(ordered))
