"""Register tiles, and a throughput model: the time of a group whose data are in the cache."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

from kachel.hardware import Hardware
from kachel.ir.expr import Expr, Index, ceil_div
from kachel.ir.kernel import Generic, Schedule, Store
from kachel.ir.nodes import find
from kachel.ir.program import Role
from kachel.lowering.analysis.channels import is_dense, spread_of
from kachel.lowering.analysis.operands import (
    LONGEST_SHUFFLED_STEP,
    Access,
    Extents,
    Operand,
    instructions,
    span,
)
from kachel.lowering.analysis.profile import GroupProfile, StatementProfile
from kachel.lowering.codegen.transpose import MAX_INTERLEAVED, masks_gaps
from kachel.lowering.cpu.cost.interleaved_streams import is_streamed, stream_slowdown
from kachel.lowering.cpu.cost.machine import defeats_prefetcher, set_pressure
from kachel.lowering.cpu.cost.parameters import COSTS

SHORT_SUM = 32
"""A sum of up to this many terms is a stencil's window, rather than a loop worth tiling."""


@dataclass(frozen=True)
class RegisterTile:
    vector: Index | None
    lanes: int
    counts: dict[Index, int]
    """The unroll factor of each axis. That of the vector axis counts vectors."""
    is_jammed: bool = False
    """Whether its vectors are emitted as one wide vector, which interleaves their instructions."""
    channel: Index | None = None
    """An unrolled axis that stays interleaved with the vector axis in the lanes."""

    def lane_step(self, access: Access) -> int | None:
        """How far an access moves from lane to lane."""
        if self.channel and self.vector and is_dense(access, self.vector, self.channel):
            return 1
        step = access.step(self.vector)
        return 1 if access.is_word and step == 4 // access.buffer.type.bytes else step

    def step(self, axis: Index) -> int:
        return self.counts.get(axis, 1) * (self.lanes if axis is self.vector else 1)

    @property
    def width(self) -> int:
        return self.step(self.vector) if self.vector else 1

    def schedule(self, generic: Generic) -> Schedule:
        steps = tuple(map(self.step, generic.axes))
        if self.vector not in generic.axes:
            return Schedule(steps)
        lanes = self.width if self.is_jammed else self.lanes
        return Schedule(steps, generic.axes.index(self.vector), lanes)

    def reuses(self, operand: Operand, work: GroupProfile) -> bool:
        """Whether an operand's values are loaded repeatedly, so that packing may pay."""
        others = [axis for axis in work.main.generic.axes if axis not in operand.axes]
        is_pixel = self.channel or operand.access.buffer.type.is_narrow_integer
        longest = LONGEST_SHUFFLED_STEP if is_pixel else 2
        if not others and abs(self.lane_step(operand.access) or math.inf) <= longest:
            return False  # A stencil: registers and L1 capture its reuse.
        if operand.axes.isdisjoint(work.serial):  # It stays in registers while they run.
            others = [axis for axis in others if axis in work.parallel]
        is_repeated = operand.has_window or any(work.extents[a] > self.step(a) for a in others)
        # A copy computes in vectors what the tile would compute one scalar at a time.
        is_scalar_work = operand.arithmetic > 0 and self.vector not in (None, *operand.axes)
        return bool(operand.coordinates) and (is_repeated or is_scalar_work)

    def must_pack(self, operand: Operand, work: GroupProfile) -> bool:
        """Whether a reused operand takes more than a plain load to read in place."""
        is_scattered = any(self.lane_step(access) not in (0, 1) for access in operand.accesses)
        is_gathered = any(operand.access.step(axis) is None for axis in work.serial)
        is_costly = operand.arithmetic > 0 or is_scattered or is_gathered
        return is_costly and self.reuses(operand, work)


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
        for times, counts in _covering(work, tile, extents):
            body = _LoopBody(work, part, tile, {**counts, **taps}, hardware)
            total += others * times * (steps * body.step_cycles() + body.cycles_once())
    return total


def live_totals(work: GroupProfile, part: StatementProfile) -> int:
    """The accumulators at each point of a part. Around a long sum, those of others can spill."""
    is_short = math.prod([work.extents[axis] for axis in part.generic.serial]) <= SHORT_SUM
    parts = [other for other in work.parts if other.generic.serial] if is_short else [part]
    return max(1, sum([_totals(other.generic) for other in parts]))


@lru_cache(maxsize=64)
def _totals(generic: Generic) -> int:
    return len({store.target for store in find(generic.body, Store) if store.indices})


@lru_cache(maxsize=16)
def _subscript_arithmetic(part: StatementProfile) -> int:
    """The instructions that find the elements of a part's gathers."""
    gathers = [a for o in part.operands for a in o.accesses if None in a.steps.values()]
    return sum(map(instructions, find([access.element.indices for access in gathers], Expr)))


def _covering(
    work: GroupProfile, tile: RegisterTile, extents: Extents
) -> Iterator[tuple[int, dict[Index, int]]]:
    """The register tiles that cover a box: how many of each shape, and its unroll factors."""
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


@dataclass
class _LoopBody:
    """The loop body of one statement, unrolled by `counts`."""

    work: GroupProfile
    part: StatementProfile
    tile: RegisterTile
    counts: Extents
    hardware: Hardware

    def __post_init__(self) -> None:
        part, tile, counts = self.part, self.tile, self.counts
        self.serial = part.generic.serial
        self.copies = math.prod(counts.values())
        taps = [n for axis, n in counts.items() if axis in self.serial and axis is not tile.vector]
        self.results = self.copies // math.prod(taps)
        # Loop-invariant operands are loaded or stored outside the serial loops.
        invariant = (o for o in part.operands if o.axes.isdisjoint(self.serial) and o.weight == 1)
        self.outside = list(invariant) if self.serial else []
        self.inside = {o: self.registers(o) for o in part.operands if o not in self.outside}

    def step_cycles(self) -> float:
        """One step along the serial axes: the bottleneck, plus contention from the others."""
        work, unit, levels = self.work, self.hardware.vector, self.hardware.levels
        arithmetic = self.part.arithmetic * self.copies * (work.density if self.serial else 1)
        if self.tile.vector is None:  # In vectors, the cost of a gather covers this.
            arithmetic += _subscript_arithmetic(self.part) * self.copies
        spills, repeats = self.spills(), self.copies / self.results
        loads, streamed = COSTS.spill_loads * spills * repeats, 0.0
        rows = [(axis, n) for axis, n in self.counts.items() if axis is not self.tile.vector]
        fresh = math.prod([self.part.fresh_share(*row) for row in rows if not work.unrolled])
        for operand, values in self.inside.items():
            count = values * (1 if operand.is_target else fresh)
            if not self.is_packed(operand):
                arithmetic += count * operand.arithmetic
            loads += count * self.loads_for(operand)
            spilled_rows = max(0, self.gathered_rows(operand) - COSTS.address_registers)
            loads += COSTS.address_spill_loads * spilled_rows
            if self.tile.vector in operand.axes:
                streamed += count * unit.bytes * self.streaming(operand)
        loading, streaming = loads / unit.loads, COSTS.l2_slowdown * streamed / levels[:2][-1].rate
        waits = (self.serial or self.part.repeats > 1) and not work.unrolled
        wait = unit.fma_latency * self.part.latency
        wait += COSTS.spill_latency * (spills > 0 and repeats == 1)
        latency = wait * self.part.repeats * repeats if waits else 0
        computing = arithmetic / unit.fma_units
        excess = min(loading, COSTS.contention_end * computing) - COSTS.contention_start * computing
        total = max(computing, loading, streaming, latency) + COSTS.contention * max(0, excess)
        return total + COSTS.load_overhead * (loading + streaming) + COSTS.step_cycles

    def cycles_once(self) -> float:
        """The prologue and epilogue of the serial loops."""
        loads = sum([self.registers(o) * self.loads_for(o) for o in self.outside])
        checks = sum([rows for o in self.inside if (rows := self.gathered_rows(o)) > 1])
        total = loads / self.hardware.vector.loads + COSTS.gather_check_cycles * checks
        if self.serial and self.work.accumulates and not self.work.unrolled:
            total += COSTS.reduction_cycles
        if self.tile.vector in self.serial:
            total += self.results * (1 + COSTS.horizontal_cycles / self.counts[self.tile.vector])
        return total

    def spills(self) -> int:
        if not (self.serial and self.work.accumulates):
            return 0
        totals = self.results * live_totals(self.work, self.part)
        if self.copies > self.results:  # Each row of a window stays live until its next use.
            needed = totals + self.results + 2
        else:  # All operands but the largest stay live, while that one is loaded value by value.
            counts = (count // operand.weight for operand, count in self.inside.items())
            shared = sorted(count for count in counts if count < self.copies)
            if len(shared) > 2 and self.part.has_dots:  # A chain takes them a pair at a time.
                shared = [max(shared[0], 2) * 2, shared[-1]]
            needed = totals + sum(shared[:-1]) + 1 + (self.part.arithmetic > 1)
        return max(0, needed - self.hardware.vector.registers)

    def streaming(self, operand: Operand) -> float:
        """A factor on the bytes that an operand reads from L2."""
        is_once = self.serial and operand.axes.issuperset(self.part.generic.axes)
        if operand.has_window:
            strided = (a for c in operand.coordinates for a, step in c.items() if abs(step) > 1)
            rows = {axis: self.counts.get(axis, 1) for axis in strided}
            misses = is_once and defeats_prefetcher(operand.access, rows, self.hardware)
            return 1 if misses else COSTS.window_traffic
        if not is_once:
            return 1
        if self.tile.vector in self.serial and is_streamed(operand, self.work, self.hardware):
            return stream_slowdown(self.copies // self.counts[self.tile.vector])
        return COSTS.conflict_traffic if set_pressure(operand.access, self.counts) > 1 else 1

    def is_packed(self, operand: Operand) -> bool:
        return self.part is self.work.main and self.tile.reuses(operand, self.work)

    def is_read_in_place(self, operand: Operand) -> bool:
        return bool(self.serial) and not self.tile.must_pack(operand, self.work)

    def gathered_rows(self, operand: Operand) -> int:
        rows = [n for a, n in self.counts.items() if operand.access.step(a) is None]
        return math.prod(rows) if rows and self.is_read_in_place(operand) else 0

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
                cost += self.loads_at(self.tile.lane_step(operand.access), operand.access)
        else:
            moving = [a for a in operand.accesses if not a.steps.keys().isdisjoint(self.serial)]
            cost = sum(
                [self.loads_at(self.tile.lane_step(a), a) for a in moving or operand.accesses]
            )
        if operand.weight > 1 and vector:  # A loop in the body walks along each lane's row.
            if self.part.is_ragged and operand.access.step(vector) is None:
                return cost * COSTS.masked_gather_factor
            return cost * set_pressure(operand.access, {vector: self.tile.width})
        is_walked = operand in self.inside and self.is_read_in_place(operand)
        return cost * set_pressure(operand.access, self.counts) if is_walked else cost

    def loads_at(self, step: int | None, access: Access) -> float:
        if step in (0, 1):
            return 1 if step == 0 or access.buffer.role is Role.LOCAL else COSTS.unaligned_loads
        pieces = abs(step) if step else spread_of(access, self.tile.vector)
        pieces = pieces if pieces and pieces <= LONGEST_SHUFFLED_STEP else self.tile.lanes
        return COSTS.shuffle_loads * pieces

    def stores_at(self, access: Access) -> float:
        vector, lanes = self.tile.vector, self.tile.lanes
        step = self.tile.lane_step(access)
        if step in (-1, 0, 1) or not vector:
            if vector and step == 0 and self.part.repeats > 1:
                return COSTS.serial_store_loads * lanes
            return COSTS.store_loads * self.loads_at(step, access)
        targets = [o.access for o in self.part.operands if o.is_target]
        columns = [min(n, lanes) for axis, n in self.counts.items() if access.step(axis) == 1]
        width = max(columns, default=1)
        neighbours = sum(other.buffer is access.buffer for other in targets)
        if step == neighbours or step == width * neighbours <= MAX_INTERLEAVED:  # They interleave.
            return COSTS.store_loads * step
        if step and masks_gaps(step, self.hardware.isa):
            return (COSTS.store_loads + COSTS.shuffle_loads) * step
        if step is None or width == 1:
            return COSTS.scatter_loads * lanes
        padded = 1 << (width - 1).bit_length()  # The tile is transposed by a shuffle network.
        is_evicted = width < lanes and set_pressure(access, {vector: self.tile.width}) > 1
        each_row = COSTS.conflict_scatter_loads if is_evicted else COSTS.scatter_loads
        return (padded * math.log2(padded) + each_row * lanes) / width
