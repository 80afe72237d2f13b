"""The order in which the loops of a group nest, outermost first."""

from __future__ import annotations

import math

from kachel.dsl.expr import Index
from kachel.lowering.register_tile import RegisterTile
from kachel.lowering.work import Work

_LONG_SUM = 128
"""From this many terms on, the order in which results are stored no longer matters."""


def parallel_order(work: Work, registers: RegisterTile) -> tuple[Index, ...]:
    """Loops follow the result of a reduction through memory, and otherwise the largest tensor.

    A long sum keeps to one panel of its vector operand for as long as it can.
    """
    operands = [operand for part in work.parts for operand in part.operands if operand.accesses]
    operands.sort(
        key=lambda o: (
            not o.axes.issuperset(work.parallel),
            not (o.is_target and work.accumulates),
            o.accesses[0].buffer.role == "local",
            not o.is_target,
        )
    )
    sources = [operand for operand in work.main.operands if not operand.is_target]
    is_long = work.accumulates and math.prod(work.extents[a] for a in work.serial) >= _LONG_SUM

    def key(axis: Index) -> tuple[object, ...]:
        is_batch = all(axis in operand.axes for operand in sources)
        rank = (not is_batch, axis is not registers.vector) if is_long else ()
        return rank, [-abs(o.accesses[0].step(axis) or math.inf) for o in operands]

    return tuple(sorted(work.parallel, key=key))


def serial_order(work: Work, registers: RegisterTile) -> tuple[Index, ...]:
    """Reduction axes follow the memory order of the operand that keeps its layout."""
    if not work.regroups or not work.accumulates:
        return work.serial
    operands = [o for o in work.main.operands if o.accesses and not o.is_target]
    operands.sort(key=lambda o: (not o.has_window, registers.vector in o.axes))

    windows = [c for o in operands for c in o.coordinates or () if registers.vector in c]

    def key(axis: Index) -> tuple[object, ...]:
        strides = [abs(o.accesses[0].step(axis) or math.inf) for o in operands if axis in o.axes]
        slides = axis is registers.vector or any(axis in window for window in windows)
        return registers.step(axis) > 1, slides, [-stride for stride in strides]

    return tuple(sorted(work.serial, key=key))
