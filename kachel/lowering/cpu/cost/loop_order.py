"""The order of a group's loops, and of the axes of a packed copy. Both are outermost first."""

from __future__ import annotations

import math
from collections.abc import Sequence

from kachel.ir.expr import Index
from kachel.ir.program import Role
from kachel.lowering.analysis.operands import Coordinate, Operand
from kachel.lowering.analysis.profile import GroupProfile
from kachel.lowering.cpu.cost.parameters import COSTS
from kachel.lowering.cpu.cost.register_tile import RegisterTile


def parallel_order(work: GroupProfile, registers: RegisterTile) -> tuple[Index, ...]:
    """Loops follow the memory order of a reduction's result, or else that of an argument.

    A long sum has its vector axis further out, so that one panel is reused for as long as it can.
    """

    def priority(operand: Operand) -> tuple[bool, ...]:
        return (
            not operand.axes.issuperset(work.parallel),
            not (operand.is_target and work.accumulates),
            operand.access.buffer.role is Role.LOCAL,
            not operand.is_target,
        )

    operands = sorted(work.operands, key=priority)
    sources = [operand for operand in work.main.operands if not operand.is_target]
    is_long = work.accumulates and math.prod(work.extents[a] for a in work.serial) >= COSTS.long_sum

    def key(axis: Index) -> tuple[object, ...]:
        is_batch = all(axis in operand.axes for operand in sources)
        rank = (not is_batch, axis is not registers.vector) if is_long else ()
        return rank, [-operand.access.stride(axis) for operand in operands]

    return tuple(sorted(work.parallel, key=key))


def serial_order(work: GroupProfile, registers: RegisterTile) -> tuple[Index, ...]:
    """Reduction axes follow the memory order of the operand that keeps its layout."""
    if not work.regroups or not work.accumulates:
        return work.serial
    operands = [operand for operand in work.main.operands if not operand.is_target]
    operands.sort(key=lambda operand: (not operand.has_window, registers.vector in operand.axes))
    windows = [c for operand in operands for c in operand.coordinates if registers.vector in c]

    def key(axis: Index) -> tuple[object, ...]:
        slides = axis is registers.vector or any(axis in window for window in windows)
        strides = [-operand.access.stride(axis) for operand in operands if axis in operand.axes]
        return registers.step(axis) > 1, slides, strides

    return tuple(sorted(work.serial, key=key))


def layout(operand: Operand, loops: Sequence[Index], registers: RegisterTile) -> list[Coordinate]:
    """The axes of a packed copy: in loop order with the lanes last.

    A copy with sliding windows keeps its source's order, as the loops pass over it many times.
    """

    def key(coordinate: Coordinate) -> tuple[bool, float]:
        if operand.has_window:
            return registers.vector in coordinate, -min(map(operand.access.stride, coordinate))
        return registers.vector in coordinate, max(map(loops.index, coordinate))

    return sorted(operand.coordinates, key=key)


def has_panels(operand: Operand, work: GroupProfile, registers: RegisterTile) -> bool:
    """Whether its copy is cut along the lanes into panels, each as wide as the register tile."""
    vector = registers.vector
    return vector in operand.axes and vector in work.parallel and not operand.has_window
