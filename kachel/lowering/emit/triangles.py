"""Turns a triangular or banded iteration space into a masked box, so that its sums are tiled."""

from __future__ import annotations

from kachel.ir.affine import affine
from kachel.ir.bounds import extremes, is_exact
from kachel.ir.expr import FALSE, ZERO, Expr, Index, cond, within
from kachel.ir.nodes import find, substitute
from kachel.ir.program import Assign, Read, Reduce
from kachel.lowering.analysis.dependences import determined
from kachel.lowering.emit.hoisting import hoisted


def over_box(statement: Assign) -> Assign:
    """The statement as it is, unless a box lets a reduction be hoisted out of it.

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
    return boxed if next(sums, None) else statement


def _with_fixed_range(statement: Assign, axis: Index, outer: tuple[Index, ...]) -> Assign | None:
    """With `axis` running over the union of its ranges, in the same order."""
    start = _start_of(axis, statement.value)
    starts, stops = extremes(start, outer), extremes(start + axis.stop, outer)
    if not (starts and stops):
        return None
    whole = axis.but(stop=stops[1] - starts[0])
    own = whole + starts[0] - start
    if not all(map(is_exact, (start, axis.stop, *starts, *stops, whole.stop, own))):
        return None
    moved = substitute(statement, {axis: own})
    axes = tuple(whole if other is own else other for other in moved.axes)
    mask = within(own, ZERO, axis.stop)
    return moved.but(axes=axes, condition=cond(mask, moved.condition, FALSE))


def _start_of(axis: Index, value: Expr) -> Expr:
    """Variables count from 0, so the `j` of `range(i, M)` appears in subscripts as `i + axis`."""
    reads = find(find(value, Reduce), Read)
    inner = [index for reduction in find(value, Reduce) for index in reduction.axes]
    forms = (affine(subscript, [axis]) for read in reads for subscript in read.subscripts)
    starts = (form.base for form in forms if form.step(axis) == 1 and not find(form.base, Read))
    return next((start for start in starts if start.names.isdisjoint(inner)), ZERO)
