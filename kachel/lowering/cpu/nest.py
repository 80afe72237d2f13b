"""The loops that carry out the tiling of one group."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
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
from kachel.lowering.analysis.band import Band, band_of
from kachel.lowering.analysis.footprints import Range, covered
from kachel.lowering.analysis.operands import Operand
from kachel.lowering.cpu.cost.cache_tile import Tiling
from kachel.lowering.cpu.cost.interleaved_streams import has_strands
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
"""From this length, a block's sum starts at zero and is then added to those before it."""
_MAX_RESTARTED_BLOCKS = 128
"""So many such additions in a row fit in the roundings that `MAX_CHAIN` leaves spare."""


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

    def __init__(
        self,
        tiling: Tiling,
        hardware: Hardware,
        plan: Callable[[Body], Body],
        fresh: Callable[[], str],
    ) -> None:
        self.tiling, self.work, self.registers = tiling, tiling.work, tiling.registers
        self.hardware, self.plan, self.fresh = hardware, plan, fresh
        self.band = band_of(self.work.main.generic)
        cut = filter(self.is_cut, tiling.parallel + tiling.serial)
        self.tiles = {a: Index(f"{a.name}.tile", a.stop, index(tiling.sizes[a])) for a in cut}
        self.ranges = {axis: Range.whole(axis) for axis in self.work.main.generic.axes}
        self.ranges |= {axis: Range(tile, tile.length) for axis, tile in self.tiles.items()}
        for axis in tiling.serial:
            if axis in self.tiles and self.has_strands(axis):
                strands = Range.whole(axis).strands(f"{axis.name}.tile", tiling.sizes[axis])
                self.tiles[axis], self.ranges[axis] = strands

    def has_strands(self, axis: Index) -> bool:
        """A packed copy holds consecutive rows, so its axes have none."""
        is_packed = any(axis in operand.axes for operand in self.tiling.packing)
        is_row = axis is not self.registers.vector and not is_packed and not self.band
        return is_row and has_strands(axis, self.work, self.hardware)

    def is_cut(self, axis: Index) -> bool:
        """A dynamic axis is cut even if its typical extent is one tile, where size matters."""
        size = self.tiling.sizes[axis]
        if size < self.work.extents[axis]:
            return True
        grows = axis.stop.interval[1] > 2 * size and size % self.registers.step(axis) == 0
        matters = self.tiling.threaded or Packing.EACH_TILE in self.tiling.packing.values()
        return grows and matters and axis in self.work.parallel

    def build(
        self,
        names: Mapping[Operand, str],
        ahead: Mapping[Operand, Load],
        private: frozenset[Buffer],
    ) -> Body:
        """`names` are for the copies to make here, and `ahead` has those that are made already."""
        own = {o: pack(name, o, self.tiling, self.ranges) for o, name in names.items()}
        packed = {**ahead, **{operand: element for operand, (element, _) in own.items()}}
        copies = tuple(statement for _, statements in own.values() for statement in statements)
        allocs, (before, main, after) = self.shrink(self.segments(packed), private)
        body = (
            *allocs,
            *self.plan(self.on_task(before)),
            *self.in_blocks(self.plan(copies), main),
            *self.plan(self.on_task(after)),
        )
        tasks = tuple(self.tiles[axis] for axis in self.tiling.parallel if axis in self.tiles)
        return (Parallel(tasks, body),) if self.tiling.threaded and tasks else loops(tasks, body)

    def in_blocks(self, copies: Body, main: Group) -> Body:
        """The loop over the blocks of the serial axis that is cut, if there is one.

        A long sum must not become one chain of additions that runs through all its blocks.
        """
        serial, vector = self.tiling.serial, self.registers.vector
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

        The main part is split off if its sums do not last from start to end in their lanes.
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
        """Cut private buffers down to a task, or to registers if only register tiles use them."""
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
        return simplified(tuple(restricted(member, ranges) for member in join(members)))

    def register_tiles(self, members: Group) -> Body:
        """Panels, strands and bands are only affine within a register tile, so need its loops."""
        registers, ranges, steps = self.registers, dict(self.ranges), []
        in_panels = any(has_panels(o, self.work, registers) for o in self.tiling.packing)
        for axis in self.tiling.parallel:
            size = registers.step(axis)
            step = Index(f"{axis.name}.step", ranges[axis].length, index(size))
            if runs_once(step):
                continue
            if in_panels or self.band:
                ranges[axis] = Range(ranges[axis].start + step, step.length)
                steps.append(step)
            elif size > 1 and self.has_strands(axis):
                step, ranges[axis] = ranges[axis].strands(step.name, size)
                steps.append(step)
        parts = [part for member in members for part in self.parts(self.scheduled(member), ranges)]
        if len(members) == 1:  # Its lanes may run along the axis that the parts cut.
            return loops(steps, tuple(part.but(joined=False) for part in parts))
        return loops(steps, join(parts))

    def parts(self, member: Generic, ranges: Mapping[Index, Range]) -> Iterator[Generic]:
        """A band is tested only where its edges cross a register tile, and skipped beyond them."""
        band, guard = self.band, next(iter(member.body[-1:]), None)
        if not (band and isinstance(guard, If) and guard.test is band.guard.test):
            yield restricted(member, ranges)
            return
        inside = member.but(body=(*member.body[:-1], *guard.then))
        cuts = pairwise(_cuts(band, ranges))
        for part, (start, stop) in zip((member, inside, member), cuts, strict=True):
            if start is not stop:
                yield restricted(part, {**ranges, band.axis: Range(start, stop - start)})

    def scheduled(self, member: Generic) -> Generic:
        """Serial axes go innermost, except those that move the target, as in a scatter."""
        parallel, serial = self.tiling.parallel, self.tiling.serial
        if set(member.serial) != set(serial) or Kind.ORDERED in member.kinds:
            serial = member.serial
        order = parallel + serial if accumulates_in_place(member) else serial + parallel
        ordered = member.along(order)
        return ordered.but(schedule=self.registers.schedule(ordered))


def _cuts(band: Band, ranges: Mapping[Index, Range]) -> list[Expr]:
    """Where along its axis a band starts for any point of a box and for all, and where it stops."""
    whole = ranges[band.axis]
    first = sure_first = whole.start
    last = sure_last = end = whole.start + whole.length
    for slack in band.slacks:
        others = covered({a: step for a, step in slack.steps.items() if a is not band.axis}, ranges)
        least = slack.base + others.start
        most = least + others.length - 1
        if slack.steps[band.axis] > 0:
            first, sure_first = maximum(first, -most), maximum(sure_first, -least)
        else:
            last, sure_last = minimum(last, most + 1), minimum(sure_last, least + 1)
    first = minimum(first, end)
    last = maximum(last, first)
    sure_first = minimum(sure_first, last)
    return [first, sure_first, maximum(sure_last, sure_first), last]
