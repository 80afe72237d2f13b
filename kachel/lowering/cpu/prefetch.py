"""Software prefetching, for regular accesses that the hardware prefetcher would serve late.

A prefetch cannot fault, so these run past the ends of rows and arrays without a test.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from kachel.hardware import Hardware
from kachel.ir.affine import affine
from kachel.ir.expr import ONE, ZERO, Expr, Index, ceil_div, index, terms_of
from kachel.ir.kernel import (
    Alloc,
    Check,
    Generic,
    Load,
    Prefetch,
    Store,
    address,
    always_evaluated,
    loaded,
    strides_of,
    written,
)
from kachel.ir.nodes import Node, contains, find, substitute
from kachel.ir.program import Body, Buffer, For, Parallel
from kachel.lowering.analysis.caches import budget, home_level
from kachel.lowering.analysis.iteration_counts import size_of
from kachel.lowering.analysis.operands import Access, Operand
from kachel.lowering.cpu.cost.cache_tile import Tiling
from kachel.lowering.cpu.cost.interleaved_streams import is_read_in_order
from kachel.lowering.cpu.cost.loop_order import has_panels
from kachel.lowering.cpu.cost.machine import exceeds_caches, set_pressure
from kachel.lowering.cpu.cost.packing_model import Packing
from kachel.lowering.cpu.cost.parameters import COSTS

_MAX_PER_STEP = 64


@dataclass(frozen=True)
class Prefetcher:
    tiling: Tiling
    tiles: Mapping[Index, Expr]
    """The start of the current tile, for each tiled axis, outermost first."""
    hardware: Hardware

    def operands(self, packed: Mapping[Operand, Load]) -> Iterator[Prefetch]:
        """For the main part's body. `packed` has the loads that replace packed operands."""
        work = self.tiling.work
        for operand in work.main.operands:
            if operand.is_target or work.main.repeats > 1 or not self.pays(operand.access):
                continue
            accesses = self.regular(operand.accesses)
            if self.tiling.packing.get(operand) is Packing.EACH_TILE:
                yield from (prefetch for access in accesses for prefetch in self.next_tile(access))
                continue
            if element := packed.get(operand):
                if has_panels(operand, work, self.tiling.registers):
                    yield _beyond(element, index(2 * COSTS.prefetch_bytes // element.type.bytes))
                    continue
                accesses = [Access.of(element, work.main.generic.axes, {})]
            for access in accesses:
                if is_read_in_order(access, work) and ONE in strides_of(access.buffer):
                    yield _further(access.element)
                elif moves := self.iteration_ahead(access):
                    yield Prefetch(access.buffer, substitute(access.element.indices, moves))

    def streams(self, elements: Iterable[Load], loop: Index) -> Iterator[Prefetch]:
        """For a loop in the body of a sum, which walks through a panel."""
        work, seen = self.tiling.work, set()
        for element in (each for each in elements if loop in each.names):
            access = Access.of(element, work.main.generic.axes, {})
            terms, offset = terms_of(address(element))
            line = element.buffer, terms, offset // self.per_line(access)
            is_safe = not contains(element.indices, Load, Check) and ONE in strides_of(
                element.buffer
            )
            if (
                is_safe
                and line not in seen
                and is_read_in_order(access, work)
                and self.misses(access)
            ):
                seen.add(line)
                yield _further(element)

    def results(self) -> Iterator[Prefetch]:
        """For the start of a register tile: where its results will go once its sum is done."""
        work, vector = self.tiling.work, self.tiling.registers.vector
        if not work.accumulates or work.unrolled or not self.are_cheap:
            return
        parts = (part for part in work.parts if not part.generic.serial)
        targets = (o.access for part in parts for o in part.operands if o.is_target)
        for access in self.regular(targets):
            if access.step(vector) == 1:
                yield Prefetch(access.buffer, access.element.indices)

    @property
    def are_cheap(self) -> bool:
        """With less than a line to a vector, a loop has no slots to spare for prefetches."""
        return self.hardware.vector.bytes >= self.hardware.levels[0].alignment

    def pays(self, access: Access) -> bool:
        """Costly prefetches pay only where fetching and arithmetic take about equally long."""
        if self.are_cheap:
            return self.misses(access)
        work, hardware = self.tiling.work, self.hardware
        if is_read_in_order(access, work):  # One stream does not fill the bus by itself.
            return self.misses(access)
        points = math.prod(work.extents[axis] for axis in work.main.generic.axes)
        compute = points / self.tiling.registers.lanes / hardware.vector.fma_units
        fetch = access.bytes(work.extents) / hardware.memory_rate
        is_balanced = COSTS.min_fetch_ratio * compute <= fetch <= COSTS.max_fetch_ratio * compute
        return is_balanced and exceeds_caches(access, hardware)

    def misses(self, access: Access) -> bool:
        return access.size > budget(home_level(self.hardware))

    def regular(self, accesses: Iterable[Access]) -> list[Access]:
        """Those that miss the core's caches, and whose subscripts can be computed speculatively."""
        return [
            access
            for access in filter(self.misses, accesses)
            if access.element.names.isdisjoint(self.inner_names)
            and not any(find(access.element.indices, kind) for kind in (Load, Check))
        ]

    @cached_property
    def inner_names(self) -> set[Node]:
        return defined_in(tuple(s for part in self.tiling.work.parts for s in part.generic.body))

    def per_line(self, access: Access) -> int:
        return max(1, self.hardware.levels[0].alignment // access.buffer.type.bytes)

    def iteration_ahead(self, access: Access) -> dict[Index, Expr] | None:
        """The iteration that is the prefetch distance ahead, in terms of the current one."""
        work, sizes, registers = self.tiling.work, self.tiling.sizes, self.tiling.registers
        vector, width, lead = registers.vector, access.buffer.type.bytes, COSTS.prefetch_bytes
        if work.accumulates and access.step(vector) == 0:
            return self.next_rows(access)
        if not vector or access.step(vector) not in (1, 2):
            return None
        if work.accumulates and vector in work.parallel:
            for row in (axis for axis in work.parallel if axis is not vector):
                if registers.step(row) > 1 and access.stride(row) * width < lead:
                    return {row: row + 2 * registers.step(row)}
            along = self.tiling.serial[-1]
            if (stride := access.stride(along) * width) <= lead // 4:
                return {along: along + int(lead // stride)}
            rows, _ = access.runs({axis: sizes[axis] for axis in work.serial})
            return {vector: vector + max(registers.width, lead // width // rows)}
        # Short runs end before the hardware prefetcher has found them, so fetch a later run.
        count, length = access.runs(sizes)
        are_short = count > COSTS.prefetcher_streams and length < COSTS.long_run_bytes
        for axis, step in access.steps.items() if are_short else ():
            if step and abs(step) * width > length and sizes[axis] > registers.step(axis):
                return {axis: axis + max(registers.step(axis), ceil_div(lead, length))}
        return {vector: vector + lead // width}

    def next_rows(self, access: Access) -> dict[Index, Expr] | None:
        """While a register tile walks along its rows, fetch the next tile's, one line a step."""
        registers, along = self.tiling.registers, self.tiling.serial[-1]
        rows = [a for a in self.tiling.parallel if registers.step(a) > 1 and access.step(a)]
        if (pace := access.step(along)) not in (1, 2) or len(rows) != 1:
            return None
        (row,), per_line = rows, max(1, self.per_line(access) // pace)
        count = registers.step(row)
        if set_pressure(access, {row: 2 * count}) > 1:  # They would evict the rows in use.
            return None
        turn = along % min(per_line, 1 << (count - 1).bit_length())
        return {row: (row // count + 1) * count + turn, along: along // per_line * per_line}

    def next_tile(self, access: Access) -> Iterator[Prefetch]:
        """Fetch what the next tile will pack, spread in batches of lines over this one's steps."""
        sizes, per_line = self.tiling.sizes, self.per_line(access)
        moving = [axis for axis in self.tiles if access.step(axis)]
        (_, length), *blocks = access.blocks(sizes)
        is_dense = ONE in strides_of(access.buffer) and None not in access.steps.values()
        if not moving or not is_dense or length < per_line:
            return
        step, steps = self.progress(self.tiling.parallel + self.tiling.serial)
        lines, runs = length // per_line + 1, math.prod(count for _, count in blocks)
        batch = min(lines, ceil_div(lines * runs, steps), _MAX_PER_STEP)
        batches = ceil_div(lines, batch)
        number = step // (1 << max(1, steps // (batches * runs)).bit_length() - 1)
        offset: Expr = ZERO
        for stride, count in [[batch * per_line, batches], *blocks]:
            offset, number = offset + number % count * stride, number // count
        corner: dict[Index, Expr] = {axis: self.tiles.get(axis, ZERO) for axis in sizes}
        corner[moving[-1]] += sizes[moving[-1]]
        first = Load(access.buffer, substitute(access.element.indices, corner))
        for line in range(batch):
            yield _beyond(first, offset + line * per_line)

    def progress(self, axes: Iterable[Index]) -> tuple[Expr, int]:
        """The number of the current step along some axes, and how many steps a tile takes."""
        step: Expr = ZERO
        steps = 1
        for axis in axes:
            size = self.tiling.registers.step(axis)
            if (count := ceil_div(self.tiling.sizes[axis], size)) > 1:
                step = step * count + (axis - self.tiles.get(axis, ZERO)) // size
                steps *= count
        return step, steps


def with_next_tile(loop: Parallel, hardware: Hardware) -> Parallel:
    """Software pipelining for the steps of a tile, of which only the first waits for memory.

    The last step that reads an array again fetches the next tile's part of it meanwhile. That
    replaces the steps' own prefetches of the array.
    """
    tile, body = loop.indices[-1], list(loop.body)
    steps = {at: each for at, each in enumerate(body) if isinstance(each, Generic)}
    large = {
        buffer
        for buffer in loaded(loop.body) - written(loop.body)
        if size_of(buffer) > COSTS.min_pipelined_budgets * budget(hardware.levels[-1])
    }
    ahead: dict[Buffer, tuple[int, Prefetch]] = {}
    for at, step in steps.items():
        work = [each for each in step.body if not isinstance(each, Prefetch)]
        if len(work) != 1 or not isinstance(store := work[0], Store):
            continue
        again = large & loaded([steps[other] for other in steps if other < at])
        for element in reversed(list(always_evaluated(store.value))):
            if not (isinstance(element, Load) and element.buffer in again):
                continue
            moves = [affine(subscript, [tile]).steps.get(tile, 0) for subscript in element.indices]
            is_streamed = element.names.issuperset(step.axes) and not find(element.indices, Load)
            if any(moves) and is_streamed and not find(element, Check):
                later = (i + tile.step * n for i, n in zip(element.indices, moves, strict=True))
                ahead[element.buffer] = at, Prefetch(element.buffer, tuple(later))
    for at, step in steps.items():
        kept = (s for s in step.body if not (isinstance(s, Prefetch) and s.buffer in ahead))
        body[at] = step.but(body=(*(fetch for own, fetch in ahead.values() if own == at), *kept))
    return loop.but(body=tuple(body))


def defined_in(body: Body) -> set[Node]:
    """The loop variables and buffers that are not in scope for a prefetch at the top of a body."""
    return {*(loop.index for loop in find(body, For)), *(a.buffer for a in find(body, Alloc))}


def _beyond(element: Load, distance: Expr) -> Prefetch:
    """A prefetch of the address `distance` elements after this one."""
    last = max(axis for axis, stride in enumerate(strides_of(element.buffer)) if stride is ONE)
    indices = (at + distance if axis == last else at for axis, at in enumerate(element.indices))
    return Prefetch(element.buffer, tuple(indices))


def _further(element: Load) -> Prefetch:
    return _beyond(element, index(COSTS.prefetch_bytes // element.type.bytes))
