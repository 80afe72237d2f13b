"""Turns the filters of a statement into the bounds and the steps of its ranges."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from kachel.ir import bounds
from kachel.ir import expr as e
from kachel.ir.affine import affine
from kachel.ir.kernel import indices_of, map_bodies
from kachel.ir.nodes import Node, contains, find, names_in, rewrite, substitute
from kachel.ir.program import Assign, Body, For, If, NonZero, Parallel, Read, Reduce, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.dependences import parallel_axes
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.emit.reductions import has_loops


class _Loops(Node):
    """Loops whose whole body is under one test."""

    axes: tuple[e.Index, ...]
    condition: e.Expr
    body: Body


Filtered = TypeVar("Filtered", Assign, Reduce, _Loops)

_MAX_DEPTH = 16
_LONG_AXIS = 32
"""The range of a shorter axis is kept the same for all values of the others."""


def filters_to_ranges(
    body: Body, fresh: Callable[[str], str], threads: tuple[e.Index, ...] = ()
) -> Body:
    """The points keep their order, wherever it matters. `threads` are the `parallel` variables.

    Before:  y[i, j] = f(i, j) for i in M, j in N if i > 0 and (i + j) % 2 == 0
    After:   y[i, j] = f(i, j) for i in range(1, M), j in range(i % 2, N, 2)
    """

    def statement(node: Statement) -> Statement:
        if not isinstance(node, Assign):
            inner = (*threads, *node.indices) if isinstance(node, Parallel) else threads
            node = map_bodies(node, partial(filters_to_ranges, fresh=fresh, threads=inner))
            return _loop_with_ranges(node, threads) if isinstance(node, For | Parallel) else node
        if loop := _by_phases(node, fresh):
            return statement(loop)
        while node.axes and (narrower := _narrowed(node)):
            node = narrower
        return node.but(value=rewrite(node.value, partial(_with_ranges, outer=node.axes)))

    return tuple(map(statement, body))


def _loop_with_ranges(loop: For | Parallel, threads: tuple[e.Index, ...]) -> Statement:
    """A sequential loop keeps one range for all `threads`, which may share it in their lanes."""
    axes = indices_of(loop)
    match loop.body:
        case (If(test, then, ()),) if all(axis.step is e.ONE for axis in axes):
            first = nest = _Loops(axes, test, then)
        case _:
            return loop
    while narrower := _narrowed(nest, threads if isinstance(loop, For) else ()):
        nest = narrower
    if nest is first:
        return loop
    body = nest.body if nest.condition is e.TRUE else (If(nest.condition, nest.body),)
    *outer, last = nest.axes
    if isinstance(loop, For):
        return loop.but(index=last, body=body)
    if last.names.isdisjoint(outer):
        return loop.but(indices=nest.axes, body=body)
    return loop.but(indices=tuple(outer), body=(loop.but(indices=(last,), body=body),))


def _with_ranges(node: Node, outer: tuple[e.Index, ...]) -> Node | None:
    """A reduction whose filters become ranges, if those are the same at all `outer` points."""
    if not isinstance(node, Reduce):
        return node if node.is_name or not contains(node, Reduce) else None
    while not node.op.startswith("arg") and (narrower := _narrowed(node, outer)):
        node = narrower
    return node


def _by_phases(statement: Assign, fresh: Callable[[str], str]) -> For | None:
    """Polyphase decomposition: in each phase of the result, a filter picks the same taps.

    Before:  y[m] = sum(x[(m - s) // 2] * w[s] for s in S if (m - s) % 2 == 0)
    After:   for p in 2: y[p + 2 * m] = sum(x[m - q] * w[p + 2 * q] for q in (S - p + 1) // 2)
    """
    nodes: list[Assign | Reduce] = [statement, *find(statement.value, Reduce)]
    filtered = [x for x in nodes if x.condition is not e.TRUE]
    ranges = names_in([axis.stop for axis in statement.axes])
    if not filtered or not ranges.isdisjoint(statement.axes) or _can_fail(statement.axes):
        return None
    free = parallel_axes(statement)
    for node in (each for each in filtered if each.condition.depth <= _MAX_DEPTH):
        for test in tests_in(node.condition):
            axes = [axis for axis in statement.axes if axis in free and axis in test.names]
            taps = [axis for axis in node.axes if axis not in free and axis in test.names]
            if len(axes) != 1 or len(taps) != 1 or not (part := _solutions(test, taps[0])):
                continue
            (axis,), step = axes, part[1]
            phase = e.Index(fresh("phase"), e.index(step))
            own = e.Index(axis.name, e.ceil_div(axis.stop - phase, step))
            is_steady = own not in substitute(test, {axis: phase + own * step}).names
            if 1 < step < trips([axis]) and is_steady:
                return For(phase, (_along(statement, axis, own, phase + own * step),))
    return None


def _can_fail(axes: tuple[e.Index, ...]) -> bool:
    return contains([axis.stop for axis in axes], Read, NonZero)


def _along(node: Filtered, axis: e.Index, own: e.Index, value: e.Expr) -> Filtered:
    """With a new variable, `own`, in place of an axis, which gets a value in terms of it."""
    moved = substitute(node, {axis: value})
    return moved.but(axes=tuple(own if each is value else each for each in moved.axes))


def tests_in(condition: e.Expr) -> Iterator[e.Expr]:
    """The parts of a conjunction, in the order in which they are tested."""
    match condition:
        case e.Cond(first, second, e.FALSE) | e.Apply("and", (first, second)):
            yield from (*tests_in(first), *tests_in(second))
        case e.Apply("lt" | "le" as op, (e.Apply("max", lows, Type.INDEX), high)):
            yield from (e.apply(op, low, high) for low in lows)  # As in `abs(i - j) <= width`.
        case _:
            yield condition


def _narrowed(statement: Filtered, outer: tuple[e.Index, ...] = ()) -> Filtered | None:
    if statement.condition is e.TRUE or statement.condition.depth > _MAX_DEPTH:
        return None
    tests = list(tests_in(statement.condition))
    for test in tests:
        if contains(test, Read, NonZero) or has_loops(test):
            break  # It can fail, even at the points that later tests would leave out.
        used = [axis for axis in statement.axes if axis in test.names]
        if not used or not (part := _solutions(test, used[-1])):
            continue
        axis, (start, step, count) = used[-1], part
        is_ragged = not (
            count.names.isdisjoint(statement.axes) and names_in([start, count]).isdisjoint(outer)
        )
        if is_ragged and not _may_be_ragged(statement, axis, outer):
            continue
        condition: e.Expr = e.TRUE
        for other in (other for other in reversed(tests) if other is not test):
            condition = e.cond(other, condition, e.FALSE)
        own = e.Index(axis.name, count)
        return _along(statement.but(condition=condition), axis, own, start + own * step)
    return None


def _may_be_ragged(
    statement: Assign | Reduce | _Loops, axis: e.Index, outer: tuple[e.Index, ...]
) -> bool:
    """Long rows of a target can differ in length. The tiles of a sum are better off with a mask."""
    if (
        isinstance(statement, Reduce)
        or outer
        or axis is not statement.axes[-1]
        or trips([axis]) < _LONG_AXIS
    ):
        return False
    if isinstance(statement, _Loops):
        return not contains(statement.body, Reduce, For, Parallel)
    is_row = any(axis in subscript.names for subscript in statement.target.subscripts[-1:])
    is_sum = has_loops(statement.value) or len(parallel_axes(statement)) < len(statement.axes)
    return is_row and not is_sum


def _solutions(test: e.Expr, axis: e.Index) -> tuple[e.Expr, int, e.Expr] | None:
    """The values of an axis that pass a test: the first, the step and how many."""
    parts = [part for part in find([test, axis.stop], e.Expr) if part.type is not Type.BOOL]
    if not all(p.type is Type.INDEX and max(map(abs, p.interval)) < 2**60 for p in parts):
        return None
    match test:
        case e.Apply("xor", (e.Apply("lt" | "le" as op, (low, high)), e.TRUE)):
            return _solutions(e.Apply("le" if op == "lt" else "lt", (high, low), Type.BOOL), axis)
        case e.Apply("lt" | "le" as op, (low, high)):
            slack = affine(high - low - (op == "lt"), [axis])
            if (step := slack.step(axis)) and step > 0:
                start = e.maximum(-(slack.base // step), 0)
                return start, 1, axis.stop - start
            if step:
                return e.ZERO, 1, e.minimum(slack.base // -step + 1, axis.stop)
        case e.Apply("ne", (left, e.Const(0 | 1 as rest))) if _divisor(left) == 2:
            return _solutions(e.Apply("eq", (left, e.index(1 - int(rest))), Type.BOOL), axis)
        case e.Apply("eq", (left, right)):
            return _congruent(left, right, axis) or _congruent(right, left, axis)
    return None


def _divisor(value: e.Expr) -> int | None:
    return e.known(value.args[1]) if isinstance(value, e.Apply) and value.op == "mod" else None


def _congruent(value: e.Expr, rest: e.Expr, axis: e.Index) -> tuple[e.Expr, int, e.Expr] | None:
    """The solutions of `(axis + base) % step == rest`."""
    if not (isinstance(value, e.Apply) and (step := _divisor(value)) and step > 0):
        return None
    form = affine(value.args[0], [axis])
    is_possible = bounds.at_most(e.ZERO, rest) and bounds.at_most(rest, e.index(step), 1)
    if (sign := form.step(axis)) not in (1, -1) or axis in rest.names or not is_possible:
        return None
    start = (rest - form.base) * (sign or 1) % step
    return start, step, e.ceil_div(axis.stop - start, step)
