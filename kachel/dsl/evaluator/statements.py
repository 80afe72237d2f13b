"""Run statements in every active lane of a scope."""

from __future__ import annotations

from contextlib import ExitStack

import numpy as np

from kachel.dsl.evaluator.chunks import chunks, count_values
from kachel.dsl.evaluator.memory import accumulating, declare, in_rounds, load, write
from kachel.dsl.evaluator.scope import LaneScope
from kachel.dsl.printing import values_of, write_line
from kachel.errors import Fault
from kachel.ir.expr import Index, terms_of
from kachel.ir.nodes import names_in
from kachel.ir.program import Assign, Body, Declare, For, If, Parallel, Print, Read, Require, Swap
from kachel.ir.types import Type

_MAX_STATEMENT_LANES = 2**16
_MAX_LOOP_LANES = 2**13
"""Fewer than a statement's, to leave room for the axes of the statements in the loop."""
_MAX_ROUND_LANES = 2**9
"""If they all write one element, each takes a round in which all are computed."""


def run_body(scope: LaneScope, body: Body) -> LaneScope:
    """Run a block, and give the scope at its end."""
    for statement in body:
        scope = scope.afresh()
        match statement:
            case Assign():
                _assign(scope, statement)
            case Declare():
                scope = declare(scope, statement)
            case Require():
                fault = Fault(ValueError, statement.where, statement.message)
                scope.fail_where(np.asarray(~scope.value(statement.test)), fault)
            case Print():
                write_line(statement, map(scope.value, values_of(statement)))
            case Swap():
                run_body(scope, statement.body)
            case If():
                test = scope.value(statement.test)
                _run_if_active(scope.where(test), statement.then)
                _run_if_active(scope.where(np.asarray(~test)), statement.otherwise)
            case For():
                _loop(scope, statement)
            case Parallel():
                _parallel(scope, statement)
    return scope.afresh()


def _run_if_active(scope: LaneScope, body: Body) -> bool:
    is_active = bool(scope.active().any())
    if is_active:
        run_body(scope, body)
    return is_active


def _loop(scope: LaneScope, loop: For) -> None:
    counts, most = count_values(scope, loop.index)
    step = scope.value(loop.index.step)
    for number in range(most):
        inner = scope.over(loop.index, number * step).where(np.asarray(number < counts))
        if loop.running:
            inner = inner.where(scope.align(load(scope, Read(loop.running, ()))))
        if not _run_if_active(inner, loop.body):
            return


def _parallel(scope: LaneScope, loop: Parallel) -> None:
    with ExitStack() as stack:
        for buffer, _ in loop.accumulated:
            type = (
                Type.I64 if buffer.type.is_integer and buffer.type is not Type.U64 else buffer.type
            )
            stack.enter_context(accumulating(scope, buffer, Type.F64 if type.is_float else type))
        for chunk in chunks(scope, loop.indices, loop, _MAX_LOOP_LANES):
            run_body(chunk, loop.body)


def _assign(scope: LaneScope, statement: Assign) -> None:
    target, op = statement.target, statement.op
    repeating = _repeating_axes(statement)
    may_collide = bool(repeating) or scope.stores[target.buffer].is_accumulating
    reads_itself = target.buffer in statement.value.names | statement.condition.names
    # A filter that reads the target decides which subscripts may be evaluated at all.
    is_filter_stale = target.buffer in statement.condition.names | names_in(target.subscripts)
    has_rounds = bool(repeating) and reads_itself and not is_filter_stale
    with ExitStack() as stack:
        if op and repeating:
            stack.enter_context(accumulating(scope, target.buffer, statement.value.type))
        for whole in chunks(
            scope,
            statement.axes,
            statement,
            _MAX_ROUND_LANES if has_rounds else _MAX_STATEMENT_LANES,
            in_order=bool(repeating),
            one_by_one=repeating if is_filter_stale else (),
        ):
            chunk = whole.varying([target.buffer]) if reads_itself else whole
            chunk = chunk.where(chunk.value(statement.condition))
            for lanes in in_rounds(chunk, target) if has_rounds else [chunk]:
                write(lanes, target, op, lanes.value(statement.value), may_collide)


def _repeating_axes(statement: Assign) -> list[Index]:
    """The axes along which two points may write the same element."""
    repeating = list(statement.axes)
    for subscript in statement.target.subscripts if repeating else ():
        terms, _ = terms_of(subscript)
        moving = [(t, f) for t, f in terms if not t.names.isdisjoint(statement.axes)]
        if len(moving) == 1 and abs(moving[0][1]) < 2**31:
            repeating = [axis for axis in repeating if axis is not moving[0][0]]
    return repeating
