"""Ask early for the data that a CPU's own prefetcher would bring late.

A prefetch cannot fault, so these run past the ends of rows and arrays without a test.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kachel.dialect.kernel import Load, Prefetch, strides_of
from kachel.dsl.expr import ONE, ZERO, Expr, Index
from kachel.dsl.nodes import Node, find, substitute
from kachel.hardware import Hardware
from kachel.lowering.cache_tile import STREAMS, Packing, Tiling, budget, home_level
from kachel.lowering.packing import has_panels
from kachel.lowering.work import Access, Work, access_of

_PANEL_LEAD = 4096
"""In bytes. A panel is read at nearly the rate of the level that it comes from."""
_LEAD = 2048
_LONG_RUN = 4096
_MOST_PER_STEP = 64


@dataclass(frozen=True)
class Prefetcher:
    work: Work
    tiling: Tiling
    tiles: Mapping[Index, Index]
    """The start of the present tile, for each axis that is cut, outermost first."""
    hardware: Hardware

    def operands(self, packed: Mapping[Node, Load]) -> Iterator[Prefetch]:
        """For the main part's body. `packed` has the elements that stand for packed operands."""
        work, near = self.work, budget(home_level(self.hardware))
        for operand in work.main.operands if not work.main.has_loops else ():
            far = [access for access in operand.accesses if access.size > near]
            affine = [access for access in far if not find(access.element.indices, Load)]
            element = packed.get(operand.value)
            if not far or operand.is_target:
                continue
            if self.tiling.packing.get(operand) is Packing.EACH_TILE:
                yield from (prefetch for access in affine for prefetch in self.next_tile(access))
            elif element and has_panels(operand, work.parallel, self.tiling.registers):
                yield _beyond(element, ONE * (_PANEL_LEAD // element.type.bytes))
            else:
                for access in (
                    [access_of(element, work.main.generic.axes, {})] if element else affine
                ):
                    if moves := self.lead(access):
                        yield Prefetch(access.buffer, substitute(access.element.indices, moves))

    def results(self) -> Iterator[Prefetch]:
        """For the start of a register tile: where its results will go once its sum is done."""
        work, near = self.work, budget(home_level(self.hardware))
        for operand in (o for part in work.parts for o in part.operands if o.is_target):
            for access in operand.accesses if work.accumulates and not work.unrolled else ():
                is_plain = access.step(self.tiling.registers.vector) == 1 and not find(
                    access.element.indices, Load
                )
                if access.size > near and is_plain and access.element.names.isdisjoint(work.inner):
                    yield Prefetch(access.buffer, access.element.indices)

    def per_line(self, access: Access) -> int:
        return max(1, self.hardware.levels[0].alignment // access.buffer.type.bytes)

    def lead(self, access: Access) -> dict[Index, Expr] | None:
        """The axes of an element that will be needed soon, in terms of those of the present one."""
        work, sizes, registers = self.work, self.tiling.sizes, self.tiling.registers
        vector, width = registers.vector, access.buffer.type.bytes
        if work.accumulates and access.step(vector) == 0:
            return self.next_rows(access)
        if not vector or access.step(vector) not in (1, 2):
            return None
        if work.accumulates and vector in work.parallel:
            along = self.tiling.serial[-1]
            if 0 < (stride := abs(access.step(along) or 0) * width) <= _LEAD // 4:
                return {along: along + _LEAD // stride}
            rows, _ = access.runs({axis: sizes[axis] for axis in work.serial})
            return {vector: vector + max(registers.step(vector), _LEAD // width // rows)}
        # Short runs end before the prefetcher has found them, so ask for a later run.
        count, length = access.runs(sizes)
        for axis, step in access.steps.items() if count > STREAMS and length < _LONG_RUN else ():
            if step and abs(step) * width > length and sizes[axis] > registers.step(axis):
                return {axis: axis + max(registers.step(axis), -(-_LEAD // length))}
        return {vector: vector + _LEAD // width}

    def next_rows(self, access: Access) -> dict[Index, Expr] | None:
        """While a register tile walks along its rows, the next tile's, a line at each step."""
        registers, along, per_line = (
            self.tiling.registers,
            self.tiling.serial[-1],
            self.per_line(access),
        )
        unrolled = [a for a in self.work.parallel if registers.step(a) > 1 and access.step(a)]
        if access.step(along) != 1 or len(unrolled) != 1:
            return None
        row, step = unrolled[0], registers.step(unrolled[0])
        turn = along % min(per_line, 1 << (step - 1).bit_length())
        return {row: (row // step + 1) * step + turn, along: along // per_line * per_line}

    def next_tile(self, access: Access) -> Iterator[Prefetch]:
        """What the next tile will copy, spread evenly over the steps of this one."""
        sizes, per_line = self.tiling.sizes, self.per_line(access)
        moving = [axis for axis in self.tiles if access.step(axis)]
        (_, length), *blocks = access.blocks(sizes)
        strides = strides_of(access.buffer)
        if not moving or None in access.steps.values() or ONE not in strides or length < per_line:
            return
        step, steps = ZERO + 0, 1
        for axis in (*self.tiling.parallel, *self.tiling.serial):
            size = self.tiling.registers.step(axis)
            if (count := -(-sizes[axis] // size)) > 1:
                step, steps = (
                    step * count + (axis - self.tiles.get(axis, ZERO)) // size,
                    steps * count,
                )
        lines, runs = length // per_line + 1, math.prod(count for _, count in blocks)
        batch = min(lines, -(-lines * runs // steps), _MOST_PER_STEP)
        batches = -(-lines // batch)
        number = step // (1 << max(1, steps // (batches * runs)).bit_length() - 1)
        offset, number = (
            (number % batches * (batch * per_line), number // batches)
            if blocks
            else (number * (batch * per_line), ZERO)
        )
        for stride, count in blocks:
            offset, number = offset + number % count * stride, number // count
        starts = {axis: self.tiles.get(axis, ZERO) + 0 for axis in self.work.main.generic.axes}
        starts[moving[-1]] += sizes[moving[-1]]
        corner = Load(access.buffer, substitute(access.element.indices, starts))
        for line in range(batch):
            yield _beyond(corner, offset + line * per_line)


def _beyond(element: Load, distance: Expr) -> Prefetch:
    """So many elements further on in memory."""
    strides = strides_of(element.buffer)
    last = max(axis for axis, stride in enumerate(strides) if stride is ONE)
    indices = (at + distance if axis == last else at for axis, at in enumerate(element.indices))
    return Prefetch(element.buffer, tuple(indices))
