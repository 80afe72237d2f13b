"""Build the loop nest for the tiling of one group."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

from kachel.hardware import Hardware
from kachel.ir.expr import Expr, Index, ceil_div, index, maximum, minimum, span_of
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
from kachel.lowering.analysis.band import Band
from kachel.lowering.analysis.footprints import Subrange, covered
from kachel.lowering.analysis.operands import Operand
from kachel.lowering.cpu.cost.cache_tile import Tiling
from kachel.lowering.cpu.cost.interleaved_streams import needs_interleaving
from kachel.lowering.cpu.cost.loop_order import has_panels
from kachel.lowering.cpu.cost.packing_model import Packing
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
        cut = filter(self.is_tiled, tiling.parallel + tiling.serial)
        self.tiles = {a: Index(f"{a.name}.tile", a.stop, index(tiling.sizes[a])) for a in cut}
        self.ranges = {axis: Subrange.whole(axis) for axis in self.work.main.generic.axes}
        self.ranges |= {axis: Subrange(tile, tile.length) for axis, tile in self.tiles.items()}
        for axis in tiling.serial:
            if axis in self.tiles and self.is_interleaved(axis):
                whole, name = Subrange.whole(axis), self.tiles[axis].name
                self.tiles[axis], self.ranges[axis] = whole.interleaved(name, tiling.sizes[axis])

    def is_interleaved(self, axis: Index) -> bool:
        """Whether it is read as interleaved streams. A packed copy needs consecutive rows."""
        is_packed = any(axis in operand.axes for operand in self.tiling.packing)
        is_row = axis is not self.registers.vector and not is_packed and not self.band
        return is_row and needs_interleaving(axis, self.work, self.hardware)

    def is_tiled(self, axis: Index) -> bool:
        """A dynamic axis whose typical extent is one tile is still tiled for threads or packing."""
        size = self.tiling.sizes[axis]
        if size < self.work.extents[axis]:
            return True
        grows = axis.stop.interval[1] > 2 * size and size % self.registers.step(axis) == 0
        matters = self.tiling.threaded or Packing.EACH_TILE in self.tiling.packing.values()
        return grows and matters and axis in self.work.parallel

    def build(
        self, names: dict[Operand, str], ahead: dict[Operand, Load], private: frozenset[Buffer]
    ) -> Body:
        """`names` are for the operands to pack in each tile, and `ahead` has the prepacked ones."""
        own = {o: pack(name, o, self.tiling, self.ranges) for o, name in names.items()}
        packed = {**ahead, **{operand: element for operand, (element, _) in own.items()}}
        copies = tuple(statement for _, statements in own.values() for statement in statements)
        allocs, (before, main, after) = self.shrink(self.segments(packed), private)
        body = *allocs, *self.on_task(before), *self.in_blocks(copies, main), *self.on_task(after)
        tasks = tuple(self.tiles[axis] for axis in self.tiling.parallel if axis in self.tiles)
        return (Parallel(tasks, body),) if self.tiling.threaded and tasks else loops(tasks, body)

    def in_blocks(self, copies: Body, main: Group) -> Body:
        """The loop over the blocks of the tiled serial axis, if there is one.

        A long sum is added up in levels, as one chain through all its blocks would lose accuracy.
        """
        serial, vector, copies = self.tiling.serial, self.registers.vector, self.plan(copies)
        blocks = [self.tiles[axis] for axis in serial if axis in self.tiles]
        if not (blocks and reduction_indices(main[0])):
            return loops(blocks, (*copies, *self.register_tiles(main)))
        (block,), (member,) = blocks, main
        allocs: Body = ()
        terms = math.prod(span_of(self.ranges[axis].length)[1] for axis in serial)
        chain = ceil_div(terms, self.registers.step(vector) if vector in serial else 1)
        is_long = chain * span_of(block.count)[1] > MAX_CHAIN
        can_restart = chain >= _MIN_RESTARTED_TERMS and vector not in serial
        if is_long and can_restart and (restarted := from_zero(member, self.fresh())):
            (allocs, main), chain = restarted, MAX_CHAIN // _MAX_RESTARTED_BLOCKS
        loop = For(block, (*copies, *allocs, *self.register_tiles(main)))
        return blocked(loop, self.fresh(), chain=chain)

    def segments(self, packed: Mapping[Operand, Load]) -> list[Group]:
        """The members before, in and after the register tiles. They read the packed copies.

        The main part is split off if its reduction is blocked, or runs along the lanes.
        """
        members = [part.generic for part in self.work.parts]
        at = self.work.parts.index(self.work.main)
        prefetcher = Prefetcher(self.tiling, self.tiles, self.hardware)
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

    def register_tiles(self, members: Group) -> Body:
        """Panels, streams and bands are affine only within a register tile, so need its loops."""
        registers, ranges, steps = self.registers, dict(self.ranges), []
        in_panels = any(has_panels(o, self.work, registers) for o in self.tiling.packing)
        for axis in self.tiling.parallel:
            size = registers.step(axis)
            step = Index(f"{axis.name}.step", ranges[axis].length, index(size))
            if runs_once(step):
                continue
            if in_panels or self.band:
                ranges[axis] = Subrange(ranges[axis].start + step, step.length)
                steps.append(step)
            elif size > 1 and self.is_interleaved(axis):
                step, ranges[axis] = ranges[axis].interleaved(step.name, size)
                steps.append(step)
        parts = [part for member in members for part in self.parts(self.scheduled(member), ranges)]
        if len(members) == 1:  # Its lanes may run along the axis that the parts cut.
            return loops(steps, tuple(part.but(joined=False) for part in parts))
        return loops(steps, join(parts))

    def parts(self, member: Generic, ranges: Mapping[Index, Subrange]) -> Iterator[Generic]:
        """A band is tested only where its edges cross a register tile, and skipped beyond them."""
        band, guard = self.band, next(iter(member.body[-1:]), None)
        if not (band and isinstance(guard, If) and guard.test is band.guard.test):
            yield restricted(member, ranges)
            return
        inside = member.but(body=(*member.body[:-1], *guard.then))
        cuts = pairwise(_cuts(band, ranges))
        for part, (start, stop) in zip((member, inside, member), cuts, strict=True):
            if start is not stop:
                yield restricted(part, {**ranges, band.axis: Subrange(start, stop - start)})

    def scheduled(self, member: Generic) -> Generic:
        """Serial axes go innermost, except those that move the target, as in a scatter."""
        parallel, serial = self.tiling.parallel, self.tiling.serial
        if set(member.serial) != set(serial) or Kind.ORDERED in member.kinds:
            serial = member.serial
        order = parallel + serial if accumulates_in_place(member) else serial + parallel
        ordered = member.along(order)
        return ordered.but(schedule=self.registers.schedule(ordered))


def _cuts(band: Band, ranges: Mapping[Index, Subrange]) -> list[Expr]:
    """Split a band's axis for a box: into a leading edge, an interior and a trailing edge."""
    whole = ranges[band.axis]
    first = inner_first = whole.start
    last = inner_last = end = whole.start + whole.length
    for slack in band.slacks:
        others = covered({a: step for a, step in slack.steps.items() if a is not band.axis}, ranges)
        least = slack.base + others.start
        most = least + others.length - 1
        if slack.steps[band.axis] > 0:
            first, inner_first = maximum(first, -most), maximum(inner_first, -least)
        else:
            last, inner_last = minimum(last, most + 1), minimum(inner_last, least + 1)
    first = minimum(first, end)
    last = maximum(last, first)
    inner_first = minimum(inner_first, last)
    return [first, inner_first, maximum(inner_last, inner_first), last]
