"""Phrases that the views share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from kachel.plan.records import LevelUse, LoopPlan, PlanRecord, StatementPlan


def pairs(sizes: Mapping[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in sizes.items())


def shape(extents: Iterable[int]) -> str:
    return " x ".join(f"{extent:,}" for extent in extents)


def duration(seconds: float) -> str:
    for unit, scale in (("ns", 1e9), ("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.2f} s"


def partition(loop: LoopPlan) -> str:
    cores = loop.cores
    text = f"{cores.used} of {loop.available} {loop.unit} cores"
    if cores.used == 1:
        return text
    each = "each" if sum(axis.count > 1 for axis in loop.axes.values()) < 2 else "at most"
    if cores.main == cores.tail:
        return f"{text}, {cores.main:,} iteration{'s' * (cores.main > 1)} each"
    return f"{text}, {cores.main:,} iterations {each}, {cores.tail:,} on the last"


def usage(level: LevelUse) -> str:
    return f"{level.used:,} of {level.usable:,} bytes"


def reserve(level: LevelUse) -> str:
    return f", besides {level.reserved:,} reserved" * bool(level.reserved)


def grid(loop: LoopPlan) -> str:
    cut = ((name, axis) for name, axis in loop.axes.items() if axis.count > 1)
    return ", ".join(f"{name}: {a.extent:,} in {a.count} shares of {a.share:,}" for name, a in cut)


def predicted(plan: PlanRecord) -> str:
    limit = f", limited by {plan.predicted.limit}" * bool(plan.predicted.limit)
    return f"{duration(plan.predicted.seconds)}{limit} (a prediction, not a measurement)"


def amount(value: float) -> str:
    """With a metric prefix, ready for its unit: `1.5 G`."""
    power = min(6, max(0, math.floor(math.log10(value * 1.0005) / 3))) if value > 0 else 0
    return f"{value / 1000**power:.3g} {' kMGTPE'[power].strip()}"


def statement(plan: StatementPlan) -> list[tuple[str, str]]:
    along = f"{pairs(plan.registers)}, {plan.lanes} lanes along {plan.vector}"
    return [
        (f"line {plan.line}" if plan.line else "added", pairs(plan.extents)),
        ("  tasks" if plan.threaded else "  tiles", pairs(plan.tile)),
        ("  scalar", plan.not_vectorised) if plan.not_vectorised else ("  registers", along),
        ("  packed", ", ".join(f"{name} {how}" for name, how in plan.packed.items())),
    ]
