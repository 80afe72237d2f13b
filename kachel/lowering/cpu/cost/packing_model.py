"""The ways to bring an operand to a task, and what each costs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

from kachel.hardware import Hardware
from kachel.lowering.analysis.caches import budget, home_level
from kachel.lowering.analysis.operands import Access, Extents, Operand, span
from kachel.lowering.analysis.profile import GroupProfile
from kachel.lowering.cpu.cost.interleaved_streams import has_strands, is_streamed, slowing
from kachel.lowering.cpu.cost.loop_order import layout, parallel_order, serial_order
from kachel.lowering.cpu.cost.machine import (
    FORK_CYCLES,
    PAGE,
    STREAMS,
    cut_cycles,
    fetch_cycles,
    is_crowded,
    rate_for,
)
from kachel.lowering.cpu.cost.register_tile import RegisterTile


class Packing(StrEnum):
    EACH_TILE = "for each tile"
    AHEAD = "ahead"


class OperandCost(NamedTuple):
    packing: Packing | None
    fetch: float
    """Cycles that arithmetic can hide."""
    delay: float
    """Cycles that it cannot."""
    resident: float
    """Bytes that must stay near."""
    ahead: float = 0
    """Cycles spent once, before all tasks."""


class Task(NamedTuple):
    box: Extents
    blocks: int
    """The number of such boxes along the serial axes."""
    compute: float
    cores: int


class PackingModel:
    """`ahead` has the operands that may be packed before all loops, each with the share of that
    work which falls on one run of the group."""

    def __init__(
        self,
        work: GroupProfile,
        registers: RegisterTile,
        ahead: Mapping[Operand, float],
        hardware: Hardware,
    ) -> None:
        self.work, self.registers, self.ahead, self.hardware = work, registers, ahead, hardware
        self.parallel, self.serial = parallel_order(work, registers), serial_order(work, registers)
        accesses = {a.buffer: a for operand in work.operands for a in operand.accesses}.values()
        self.rate = rate_for(sum(access.size for access in accesses), hardware)
        self.traffic = sum(access.bytes(work.extents) for access in accesses) / self.rate
        self.reused = {o for o in work.main.operands if registers.reuses(o, work)}
        self.unusable = {o for o in self.reused if registers.must_pack(o, work)}
        is_spread = any(
            axis is not registers.vector and has_strands(axis, work, hardware)
            for axis in self.serial[:1]
        )
        self.in_strands = {
            o for o in work.main.operands if is_spread and is_streamed(o, work, hardware)
        }
        order = self.parallel + self.serial
        self.innermost = {o: layout(o, order, registers)[-1] for o in (*self.reused, *ahead)}

    def ways(self, operand: Operand, task: Task) -> Iterator[OperandCost]:
        times = 1 if operand.axes.isdisjoint(self.serial) else task.blocks
        kept = self.reused_part(operand, task.box)
        fetch = times * sum([fetch_cycles(a.runs(task.box), self.rate) for a in operand.accesses])
        width = operand.value.type.bytes
        packed = operand.count(task.box) * width
        if operand not in self.unusable:
            resident = sum([access.bytes(kept) for access in operand.accesses]) if kept else 0
            if operand.is_target:
                delay = fetch * self.store_stalls(operand.access)
                if task.cores > 1 and self.work.is_stencil:
                    delay += cut_cycles(operand.access.runs(task.box))
                yield OperandCost(None, 2 * fetch, delay, resident)
            elif operand.has_window and operand not in self.reused:  # A stencil streams.
                yield OperandCost(None, fetch, 0, resident)
            elif task.blocks > 1 and operand in self.in_strands:
                yield OperandCost(None, self.strand_cycles(operand.access, task), 0, resident)
            else:
                factor, lost = self.in_place(operand.access, task.box, is_reused=bool(kept))
                yield OperandCost(None, factor * fetch, lost * task.compute, resident)
        if operand in self.reused:
            # A window is used briefly, so its source and the results crowd the cache with it.
            resident = packed * (3 if operand.has_window else 1)
            delay = self.copy_cycles(operand, task.box) * times + 0.5 * fetch
            yield OperandCost(Packing.EACH_TILE, fetch, delay, resident)
        if operand in self.ahead:
            whole = self.work.extents
            copy = self.copy_cycles(operand, whole) + 3 * operand.access.bytes(whole) / self.rate
            ahead = self.ahead[operand] * (copy / task.cores + FORK_CYCLES * (task.cores > 1))
            resident = operand.count(kept) * width if kept else 0
            yield OperandCost(Packing.AHEAD, packed * times / self.rate, 0, resident, ahead)

    def strand_cycles(self, access: Access, task: Task) -> float:
        """Each row of a block is a stream, which the next block continues."""
        down = self.serial[0]
        streams = access.runs({**task.box, down: 1})[0] * task.box[down]
        strand = access.runs({**task.box, down: task.blocks})
        return task.box[down] * fetch_cycles(strand, self.rate) * slowing(streams)

    def reused_part(self, operand: Operand, box: Extents) -> Extents | None:
        """The part of a box whose share of an operand is needed again, and so should stay near."""
        kept = dict(box)
        for axis in self.parallel:
            step = self.registers.step(axis)
            if box[axis] > step and axis not in operand.axes:
                return kept
            kept[axis] = min(step, box[axis])
        return None

    def store_stalls(self, access: Access) -> float:
        """In fetches. Transposed results fill a line bit by bit, and nothing prefetches it."""
        if not self.work.accumulates or access.step(self.registers.vector) in (0, 1):
            return 0
        tile = {axis: self.registers.step(axis) for axis in self.parallel}
        return 4 if is_crowded(access, tile) else 0.5

    def in_place(self, access: Access, box: Extents, *, is_reused: bool) -> tuple[float, float]:
        """For an operand read where it lies: a factor on its fetch, and the share of time lost.

        What counts is the rows that one register tile walks over.
        """
        # Gathered rows are prefetched, however many a sum runs over.
        if not self.work.accumulates or access.step(self.serial[-1]) is None:
            return 1, 0
        registers, nearest = self.registers, self.hardware.levels[0]
        walked = {**box, **{axis: min(box[axis], registers.step(axis)) for axis in self.parallel}}
        rows, length = access.runs(walked)
        if is_crowded(access, walked if rows <= STREAMS else registers.counts):
            return 2, 0.25 * is_reused
        if rows <= STREAMS:
            return 1, 0.03 * (is_reused and access.step(registers.vector) != 0)
        piecemeal = fetch_cycles((access.bytes(box) // length, length), self.rate)
        factor = max(1, piecemeal / fetch_cycles(access.runs(box), self.rate))
        if not is_reused:
            return 1.3 * factor, 0
        # Rows a power of two apart take up more of a cache than their own bytes.
        spacing = math.gcd((access.step(self.serial[-1]) or 1) * access.buffer.type.bytes, PAGE)
        if rows * max(length + nearest.alignment, spacing) <= nearest.capacity:
            return factor, max(0.03, self.line_stalls(access, box))
        return factor, 0.15 if rows * spacing < budget(home_level(self.hardware)) else 0.35

    def line_stalls(self, access: Access, box: Extents) -> float:
        """The share of time lost if each step takes its scalars from a new line of a large box."""
        nearest, unit = self.hardware.levels[0], self.hardware.vector
        jump = access.stride(self.serial[-1]) * access.buffer.type.bytes
        is_near = access.bytes(box) <= budget(nearest)
        if is_near or jump < nearest.alignment or access.step(self.registers.vector):
            return 0
        step = math.prod(self.registers.counts.values()) / unit.fma_units
        return min(0.35, 0.75 * nearest.alignment / home_level(self.hardware).rate / step)

    def copy_cycles(self, operand: Operand, box: Extents) -> float:
        access, innermost = operand.access, self.innermost[operand]
        lanes = self.hardware.vector.bytes // self.work.element_bytes or 1
        width = min(lanes, access.runs(box)[1] // access.buffer.type.bytes)
        transposes = min(map(access.stride, innermost)) > 2
        if transposes:
            width = min(width, span(innermost, box))
        return operand.count(box) / width * (3 + 5 * transposes + operand.arithmetic * 1.5)
