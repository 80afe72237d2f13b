"""Phrases that the views share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from kachel.lowering.plan import LoopPlan, Plan


def pairs(sizes: Mapping[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in sizes.items())


def shape(extents: Iterable[int]) -> str:
    return " x ".join(f"{extent:,}" for extent in extents)


def duration(seconds: float) -> str:
    for unit, scale in (("ns", 1e9), ("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.2f} s"


def shares(loop: LoopPlan) -> str:
    cores = loop.cores
    text = f"{cores.used} of {loop.available} {loop.unit} cores"
    if cores.used == 1:
        return text
    each = "each" if sum(axis.count > 1 for axis in loop.axes.values()) < 2 else "at most"
    return f"{text}, {cores.main:,} iterations {each}, {cores.tail:,} on the last"


def grid(loop: LoopPlan) -> str:
    cut = ((name, axis) for name, axis in loop.axes.items() if axis.count > 1)
    return ", ".join(f"{name}: {a.extent:,} in {a.count} shares of {a.share:,}" for name, a in cut)


def predicted(plan: Plan) -> str:
    limit = f", limited by {plan.predicted.limit}" * bool(plan.predicted.limit)
    return f"{duration(plan.predicted.seconds)}{limit} (a prediction, not a measurement)"
