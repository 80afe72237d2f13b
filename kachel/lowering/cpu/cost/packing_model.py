"""What an operand costs a task: in place, packed for each tile, or packed before all loops."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from kachel.hardware import Hardware
from kachel.lowering.analysis.caches import budget, home_level
from kachel.lowering.analysis.operands import Access, Extents, Operand, is_panel, span
from kachel.lowering.analysis.profile import GroupProfile
from kachel.lowering.cpu.cost import interleaved_streams as streams
from kachel.lowering.cpu.cost.loop_order import layout, parallel_order, serial_order
from kachel.lowering.cpu.cost.machine import PAGE, cut_cycles, fetch_cycles, rate_for, set_pressure
from kachel.lowering.cpu.cost.parameters import COSTS, threshold
from kachel.lowering.cpu.cost.register_tile import RegisterTile


class Packing(StrEnum):
    EACH_TILE = "for each tile"
    AHEAD = "ahead"


class OperandCost(NamedTuple):
    packing: Packing | None
    fetch: float
    """Cycles that arithmetic can hide."""
    stall: float
    """Cycles that it cannot."""
    resident: float
    """Bytes that must stay in the cache."""
    ahead: float = 0
    """Cycles spent once, before all tasks."""


class Task(NamedTuple):
    box: Extents
    blocks: int
    """The number of such boxes along the serial axes."""
    compute: float
    cores: int


@dataclass
class PackingModel:
    work: GroupProfile
    registers: RegisterTile
    ahead: Mapping[Operand, float]
    """The operands that may be prepacked, each with the fraction of that work charged to a run."""
    hardware: Hardware

    def __post_init__(self) -> None:
        work, registers, hardware = self.work, self.registers, self.hardware
        self.fork_cycles = threshold("fork_cycles", hardware)
        self.parallel, self.serial = parallel_order(work, registers), serial_order(work, registers)
        accesses = {a.buffer: a for operand in work.operands for a in operand.accesses}.values()
        self.rate = rate_for(sum(access.size for access in accesses), hardware)
        self.traffic = sum(access.bytes(work.extents) for access in accesses) / self.rate
        self.reused = {o for o in work.main.operands if registers.reuses(o, work)}
        self.always_packed = {o for o in self.reused if registers.must_pack(o, work)}
        self.interleaved = {
            operand
            for axis in self.serial[:1]
            if axis is not registers.vector and streams.needs_interleaving(axis, work, hardware)
            for operand in work.main.operands
            if streams.is_streamed(operand, work, hardware)
        }
        read = (access for operand in work.main.operands for access in operand.accesses)
        self.panels = {a for a in read if is_panel(a.buffer) or streams.is_read_in_order(a, work)}
        order = self.parallel + self.serial
        self.innermost = {o: layout(o, order, registers)[-1] for o in (*self.reused, *self.ahead)}

    def options(self, operand: Operand, task: Task) -> Iterator[OperandCost]:
        times = 1 if operand.axes.isdisjoint(self.serial) else task.blocks
        kept, width = self.reused_part(operand, task.box), operand.value.type.bytes
        fetch = times * sum([self.fetch(access, task.box) for access in operand.accesses])
        packed = operand.count(task.box) * width
        if operand not in self.always_packed:
            resident = sum([access.bytes(kept) for access in operand.accesses]) if kept else 0
            if operand.is_target:
                stall = fetch * self.store_stalls(operand.access)
                if task.cores > 1 and self.work.is_stencil:
                    stall += cut_cycles(operand.access.runs(task.box))
                yield OperandCost(None, COSTS.write_fetches * fetch, stall, resident)
            elif operand.has_window and operand not in self.reused:  # A stencil streams.
                yield OperandCost(None, fetch, 0, resident)
            elif task.blocks > 1 and operand in self.interleaved:
                yield OperandCost(None, self.stream_cycles(operand.access, task), 0, resident)
            else:
                factor, stall = self.in_place(operand.access, task.box, is_reused=bool(kept))
                yield OperandCost(None, factor * fetch, stall * task.compute, resident)
        if operand not in self.always_packed and operand.access in self.panels:
            return
        if operand in self.reused:
            resident = packed * (COSTS.window_residency if operand.has_window else 1)
            stall = self.copy_cycles(operand, task.box) * times + COSTS.exposed_copy_fetch * fetch
            yield OperandCost(Packing.EACH_TILE, fetch, stall, resident)
        if operand in self.ahead:
            traffic = COSTS.prepack_traffic * operand.access.bytes(self.work.extents)
            copy = self.copy_cycles(operand, self.work.extents) + traffic / self.rate
            ahead = self.ahead[operand] * (copy / task.cores + self.fork_cycles * (task.cores > 1))
            resident = operand.count(kept) * width if kept else 0
            yield OperandCost(Packing.AHEAD, packed * times / self.rate, 0, resident, ahead)

    def fetch(self, access: Access, box: Extents) -> float:
        runs = access.runs(box)
        return (
            math.prod(runs) / self.rate if access in self.panels else fetch_cycles(runs, self.rate)
        )

    def stream_cycles(self, access: Access, task: Task) -> float:
        """To fetch interleaved streams: each row of a block is one, which the next continues."""
        down = self.serial[0]
        slowdown = streams.stream_slowdown(access.runs({**task.box, down: 1})[0] * task.box[down])
        stream = access.runs({**task.box, down: task.blocks})
        return task.box[down] * fetch_cycles(stream, self.rate) * slowdown

    def reused_part(self, operand: Operand, box: Extents) -> Extents | None:
        """The part of a box that is run between two uses of an element. None if it has one use."""
        kept = dict(box)
        for axis in self.parallel:
            step = self.registers.step(axis)
            if box[axis] > step and axis not in operand.axes:
                return kept
            kept[axis] = min(step, box[axis])
        return None

    def store_stalls(self, access: Access) -> float:
        """In fetches. Transposed results fill a line piecemeal, and nothing prefetches it."""
        if not self.work.accumulates or access.step(self.registers.vector) in (0, 1):
            return 0
        conflicts = set_pressure(access, {a: self.registers.step(a) for a in self.parallel}) > 1
        return COSTS.transposed_conflict_fetches if conflicts else COSTS.transposed_fetches

    def in_place(self, access: Access, box: Extents, *, is_reused: bool) -> tuple[float, float]:
        """For an unpacked operand: a factor on its fetch, and the fraction of compute time lost.

        Both depend on the rows that one register tile walks over.
        """
        # Gathered rows are prefetched, however many a sum runs over.
        if not self.work.accumulates or (step := access.step(self.serial[-1])) is None:
            return 1, 0
        if access in self.panels:
            return 1, 0
        registers, l1, home = self.registers, self.hardware.levels[0], home_level(self.hardware)
        walked = {**box, **{axis: min(box[axis], registers.step(axis)) for axis in self.parallel}}
        rows, length = access.runs(walked)
        are_followed = rows <= COSTS.prefetcher_streams
        if set_pressure(access, walked if are_followed else registers.counts) > 1:
            return COSTS.conflict_fetches, COSTS.conflict_stall * is_reused
        if are_followed:
            return 1, COSTS.l1_stall * (is_reused and access.step(registers.vector) != 0)
        piecemeal = fetch_cycles((access.bytes(box) // length, length), self.rate)
        factor = max(1, piecemeal / fetch_cycles(access.runs(box), self.rate))
        if not is_reused:
            return COSTS.many_row_fetches * factor, 0
        # Rows a power of two apart use only some of the sets, so count for more than their bytes.
        spacing = math.gcd((step or 1) * access.buffer.type.bytes, PAGE)
        if rows * max(length + l1.alignment, spacing) > l1.capacity:
            return factor, COSTS.l2_stall if rows * spacing < budget(home) else COSTS.l3_stall
        jump = access.stride(self.serial[-1]) * access.buffer.type.bytes
        if access.bytes(box) <= budget(l1) or jump < l1.alignment or access.step(registers.vector):
            return factor, COSTS.l1_stall
        # Each step broadcasts its scalars from a line that is not in L1.
        compute = math.prod(registers.counts.values()) / self.hardware.vector.fma_units
        stall = COSTS.exposed_line_fill * l1.alignment / home.rate / compute
        return factor, max(COSTS.l1_stall, min(COSTS.l3_stall, stall))

    def copy_cycles(self, operand: Operand, box: Extents) -> float:
        access, innermost = operand.access, self.innermost[operand]
        lanes = self.hardware.vector.bytes // self.work.element_bytes or 1
        width, each = min(lanes, access.runs(box)[1] // access.buffer.type.bytes), COSTS.copy_cycles
        if min(map(access.stride, innermost)) > 2:
            width, each = min(width, span(innermost, box)), each + COSTS.transpose_cycles
        arithmetic = operand.arithmetic * COSTS.copy_arithmetic_cycles
        return operand.count(box) / max(1, width) * (each + arithmetic)
