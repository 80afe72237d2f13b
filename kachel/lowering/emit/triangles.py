"""Turns a triangular or banded iteration space into a masked box, so that its sums are tiled."""

from __future__ import annotations

from kachel.ir.expr import FALSE, Index, cond
from kachel.ir.nodes import substitute
from kachel.ir.program import Assign
from kachel.lowering.analysis.contractions import reused_factors
from kachel.lowering.analysis.dependences import determined
from kachel.lowering.emit.hoisting import (
    MIN_REUSE,
    cannot_fail,
    fixed_ranges,
    hoisted,
    is_dense,
    points,
)


def over_box(statement: Assign) -> Assign:
    """The statement as it is, unless a box lets its reduction be tiled.

    Before:  y[i, j] = sum(...) for i in M, j in range(i, M)
    After:   y[i, j] = sum(...) for i in M, j in M if i <= j
    """
    boxed = statement
    for position in range(len(statement.axes)):
        axis, outer = boxed.axes[position], boxed.axes[:position]
        if not axis.stop.names.isdisjoint(outer):
            if not (wider := _with_fixed_range(boxed, axis, outer)):
                return statement
            boxed = wider
    if boxed is statement:
        return statement
    parallel = determined(boxed.target.subscripts, boxed.axes)
    serial = tuple(axis for axis in boxed.axes if axis not in parallel)
    sums = hoisted(boxed.value, boxed.axes, serial, boxed.target.buffer, boxed.condition)
    return boxed if next(sums, None) or _is_product(boxed, serial) else statement


def _with_fixed_range(statement: Assign, axis: Index, outer: tuple[Index, ...]) -> Assign | None:
    choices = []
    for whole, own, mask in fixed_ranges(axis, outer, (statement.value, statement.target)):
        moved = substitute(statement, {axis: own})
        axes = tuple(whole if other is own else other for other in moved.axes)
        choices.append(moved.but(axes=axes, condition=cond(mask, moved.condition, FALSE)))
    return min(choices, key=lambda choice: not cannot_fail(choice), default=None)


def _is_product(update: Assign, serial: tuple[Index, ...]) -> bool:
    """Whether a statement is itself a contraction, such as `y[i, j] += a[i, k] * b[k, j]`."""
    parallel = [axis for axis in update.axes if axis not in serial]
    is_plain = update.op and update.target.names.isdisjoint(serial) and cannot_fail(update)
    has_reuse = reused_factors(update.value, parallel, serial, MIN_REUSE, points) > 1
    return bool(is_plain) and has_reuse and is_dense(update.condition)
