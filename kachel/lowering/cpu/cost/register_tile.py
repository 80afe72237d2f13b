"""A register tile, and how long a group takes with it when its data are near."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from kachel.hardware import Hardware
from kachel.ir.expr import Index, ceil_div
from kachel.ir.kernel import Generic, Schedule
from kachel.ir.program import Role
from kachel.lowering.analysis.operands import LONGEST_SHUFFLED_STEP, Access, Extents, Operand, span
from kachel.lowering.analysis.profile import GroupProfile, StatementProfile
from kachel.lowering.cpu.cost.interleaved_streams import is_streamed, slowing
from kachel.lowering.cpu.cost.machine import crowding, is_crowded, is_tangled

_ADDRESS_REGISTERS = 8
_SPILL_LATENCY = 8
"""A sum that is kept in memory waits so long for its last value."""


@dataclass(frozen=True)
class RegisterTile:
    vector: Index | None
    lanes: int
    counts: dict[Index, int]
    """The unrolling of each axis: in vectors along the vector axis."""
    in_step: bool = False
    """Whether the vectors are written as one, so that each operation is done on all in turn."""

    def step(self, axis: Index) -> int:
        return self.counts.get(axis, 1) * (self.lanes if axis is self.vector else 1)

    @property
    def width(self) -> int:
        return self.step(self.vector) if self.vector else 1

    def schedule(self, generic: Generic) -> Schedule:
        steps = tuple(map(self.step, generic.axes))
        if self.vector not in generic.axes:
            return Schedule(steps)
        lanes = self.width if self.in_step else self.lanes
        return Schedule(steps, generic.axes.index(self.vector), lanes)

    def reuses(self, operand: Operand, work: GroupProfile) -> bool:
        """Whether an operand's values are loaded again and again, so that a copy may pay."""
        others = [axis for axis in work.main.generic.axes if axis not in operand.axes]
        if not others and operand.access.stride(self.vector) <= 2:
            return False  # A stencil: registers and the nearest cache catch its reuse.
        if operand.axes.isdisjoint(work.serial):  # It stays in registers while they run.
            others = [axis for axis in others if axis in work.parallel]
        is_repeated = operand.has_window or any(work.extents[a] > self.step(a) for a in others)
        # A copy computes in vectors what the tile would compute one scalar at a time.
        is_scalar_work = operand.arithmetic > 0 and self.vector not in (None, *operand.axes)
        return bool(operand.coordinates) and (is_repeated or is_scalar_work)

    def must_pack(self, operand: Operand, work: GroupProfile) -> bool:
        """Whether a reused operand takes more than a plain load where it lies."""
        is_scattered = any(access.step(self.vector) not in (0, 1) for access in operand.accesses)
        is_gathered = any(operand.access.step(axis) is None for axis in work.serial)
        is_awkward = operand.arithmetic > 0 or is_scattered or is_gathered
        return is_awkward and self.reuses(operand, work)


def cycles(work: GroupProfile, tile: RegisterTile, extents: Extents, hardware: Hardware) -> float:
    """One core's time for a box, if reused operands have been packed."""
    total = 0.0
    others = math.prod([extents[axis] for axis in work.parallel if tile.step(axis) == 1])
    for part in work.parts:
        if tile.vector in work.serial and part is not work.main:  # It gets a tile of its own.
            points = math.prod([extents[axis] for axis in work.parallel])
            total += (part.arithmetic + 1) * points / tile.lanes
            continue
        serial = part.generic.serial
        steps = math.prod([ceil_div(extents[axis], tile.step(axis)) for axis in serial])
        taps = {axis: tile.counts[axis] for axis in serial if axis in tile.counts}
        for times, counts in _pieces(work, tile, extents):
            body = _Body(work, part, tile, {**counts, **taps}, hardware)
            total += others * times * (steps * body.step_cycles() + body.cycles_once())
    return total


def _pieces(
    work: GroupProfile, tile: RegisterTile, extents: Extents
) -> Iterator[tuple[int, dict[Index, int]]]:
    """The whole and the partial tiles that cover a box: how many of each, and their counts."""
    axes = [axis for axis in work.parallel if tile.step(axis) > 1]
    choices = []
    for axis in axes:
        whole, rest = divmod(extents[axis], tile.step(axis))
        partial = ceil_div(rest, tile.lanes) if axis is tile.vector else rest
        both = [(whole, tile.counts.get(axis, 1)), (1, partial)]
        choices.append([(times, count) for times, count in both if times and count])
    for choice in product(*choices):
        counts = {axis: count for axis, (_, count) in zip(axes, choice, strict=True)}
        yield math.prod([times for times, _ in choice]), counts


class _Body:
    """One part, unrolled by `counts`."""

    def __init__(
        self,
        work: GroupProfile,
        part: StatementProfile,
        tile: RegisterTile,
        counts: Extents,
        hardware: Hardware,
    ) -> None:
        self.work, self.part, self.tile, self.counts = work, part, tile, counts
        self.hardware, self.serial = hardware, part.generic.serial
        self.copies = math.prod(counts.values())
        taps = [n for axis, n in counts.items() if axis in self.serial and axis is not tile.vector]
        self.results = self.copies // math.prod(taps)
        # What the serial axes do not change is loaded or stored outside their loops.
        self.outside = [
            o
            for o in part.operands
            if self.serial and o.axes.isdisjoint(self.serial) and o.weight == 1
        ]
        self.inside = {o: self.registers(o) for o in part.operands if o not in self.outside}

    def step_cycles(self) -> float:
        """One step along the serial axes: the tightest limit, and a little of the others.

        Loads and arithmetic get in each other's way when both are near their limits.
        """
        work, unit, levels = self.work, self.hardware.vector, self.hardware.levels
        arithmetic = self.part.arithmetic * self.copies * (work.density if self.serial else 1)
        spills, repeats = self.spills(), self.copies / self.results
        loads, streamed = 4.0 * spills * repeats, 0.0
        rows = [(axis, n) for axis, n in self.counts.items() if axis is not self.tile.vector]
        fresh = math.prod([self.part.fresh_share(*row) for row in rows if not work.unrolled])
        for operand, values in self.inside.items():
            count = values * (1 if operand.is_target else fresh)
            if not self.is_packed(operand):
                arithmetic += count * operand.arithmetic
            loads += count * self.loads_for(operand)
            loads += 2 * max(0, self.gathered_rows(operand) - _ADDRESS_REGISTERS)
            if self.tile.vector in operand.axes:
                streamed += count * unit.bytes * self.streaming(operand)
        loading, streaming = loads / unit.loads, 1.5 * streamed / levels[:2][-1].rate
        waits = (self.serial or self.part.repeats > 1) and not work.unrolled
        wait = unit.fma_latency + _SPILL_LATENCY * (spills > 0 and repeats == 1)
        latency = wait * self.part.repeats * repeats if waits else 0
        computing = arithmetic / unit.fma_units
        crowded = 0.25 * max(0, min(loading, 1.1 * computing) - 0.75 * computing)
        tightest = max(computing, loading, streaming, latency)
        return tightest + crowded + 0.06 * (loading + streaming) + 0.3

    def cycles_once(self) -> float:
        """Before and after the serial loops. Each gathered row takes a check there."""
        loads = sum([self.registers(o) * self.loads_for(o) for o in self.outside])
        total = loads / self.hardware.vector.loads
        total += sum([6 * rows for o in self.inside if (rows := self.gathered_rows(o)) > 1])
        if self.serial and self.work.accumulates and not self.work.unrolled:
            total += 8
        if self.tile.vector in self.serial:  # The lanes are combined.
            total += self.results * (1 + 8 / self.counts[self.tile.vector])
        return total

    def spills(self) -> int:
        if not (self.serial and self.work.accumulates):
            return 0
        if self.copies > self.results:  # Each row of a window waits for its next use.
            needed = 2 * self.results + 2
        else:  # All operands but the largest stay while that one passes through.
            shared = sorted(count for count in self.inside.values() if count < self.copies)
            needed = self.results + sum(shared[:-1]) + 1 + (self.part.arithmetic > 1)
        return max(0, needed - self.hardware.vector.registers)

    def streaming(self, operand: Operand) -> float:
        """A factor on the bytes that an operand takes from beyond the nearest cache."""
        is_once = self.serial and operand.axes.issuperset(self.part.generic.axes)
        if operand.has_window:
            strided = (a for c in operand.coordinates for a, step in c.items() if abs(step) > 1)
            rows = {axis: self.counts.get(axis, 1) for axis in strided}
            return 1 if is_once and is_tangled(operand.access, rows, self.hardware) else 1 / 3
        if not is_once:
            return 1
        if self.tile.vector in self.serial and is_streamed(operand, self.work, self.hardware):
            return slowing(self.copies // self.counts[self.tile.vector])
        return 1.3 if is_crowded(operand.access, self.counts) else 1

    def is_packed(self, operand: Operand) -> bool:
        return self.part is self.work.main and self.tile.reuses(operand, self.work)

    def stays_put(self, operand: Operand) -> bool:
        """Whether serial loops may read an operand where it lies."""
        return bool(self.serial) and not self.tile.must_pack(operand, self.work)

    def gathered_rows(self, operand: Operand) -> int:
        rows = [n for a, n in self.counts.items() if operand.access.step(a) is None]
        return math.prod(rows) if rows and self.stays_put(operand) else 0

    def registers(self, operand: Operand) -> int:
        """How many different values an operand takes in one step."""
        if not operand.has_window:
            return operand.count(self.counts) * operand.weight
        total = 1
        for coordinate in operand.coordinates:
            every = math.prod([self.counts.get(axis, 1) for axis in coordinate])
            overlaps = self.tile.vector not in coordinate
            total *= min(every, span(coordinate, self.counts)) if overlaps else every
        return total

    def loads_for(self, operand: Operand) -> float:
        """The cost of one such value, in plain loads."""
        vector = self.tile.vector
        if self.is_packed(operand):
            window = next((c for c in operand.coordinates if vector in c and len(c) > 1), None)
            cost = self.loads_at(window[vector], operand.access) if window and vector else 1
        elif operand.is_target:
            cost = self.stores_at(operand.access)
            if operand.value in self.part.read:
                cost += self.loads_at(operand.access.step(vector), operand.access)
        else:
            moving = [a for a in operand.accesses if not a.steps.keys().isdisjoint(self.serial)]
            cost = sum([self.loads_at(a.step(vector), a) for a in moving or operand.accesses])
        if operand.weight > 1 and vector:  # A loop in the body walks along each lane's row.
            is_masked = self.part.is_ragged and operand.access.step(vector) is None
            return cost * (3 if is_masked else crowding(operand.access, {vector: self.tile.width}))
        is_walked = operand in self.inside and self.stays_put(operand)
        return cost * crowding(operand.access, self.counts) if is_walked else cost

    def loads_at(self, step: int | None, access: Access) -> float:
        if step == 0:
            return 1
        if step == 1:  # An argument's vectors straddle cache lines.
            return 1 if access.buffer.role is Role.LOCAL else 1.7
        is_shuffled = step and abs(step) <= LONGEST_SHUFFLED_STEP
        return 2.5 * (abs(step) if step and is_shuffled else self.tile.lanes)

    def stores_at(self, access: Access) -> float:
        vector, lanes = self.tile.vector, self.tile.lanes
        step = access.step(vector)
        if step in (0, 1) or not vector:
            takes_turns = vector and step == 0 and self.part.repeats > 1
            return 2 * lanes if takes_turns else 1.5 * self.loads_at(step, access)
        targets = [o.access for o in self.part.operands if o.is_target]
        if step == sum(other.buffer is access.buffer for other in targets):  # They interleave.
            return 1.5 * step
        columns = [min(n, lanes) for axis, n in self.counts.items() if access.step(axis) == 1]
        width = max(columns, default=1)
        if step is None or width == 1:
            return 4 * lanes
        padded = 1 << (width - 1).bit_length()
        is_evicted = width < lanes and is_crowded(access, {vector: self.tile.width})
        return (padded * math.log2(padded) + (24 if is_evicted else 4) * lanes) / width
