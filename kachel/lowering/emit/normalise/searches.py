"""Turns a loop that keeps the best value so far, and where it was, into an `argmin` or `argmax`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from kachel.ir import expr as e
from kachel.ir import intervals
from kachel.ir.dependences import (
    Access,
    Dependences,
    Facts,
    accesses_in,
    changed_in,
    defined_in,
    with_facts,
)
from kachel.ir.kernel import map_bodies
from kachel.ir.nodes import contains, find, substitute
from kachel.ir.presburger import strip_locations
from kachel.ir.program import (
    Assign,
    Body,
    Buffer,
    Declare,
    For,
    If,
    Parallel,
    Read,
    Reduce,
    Statement,
)
from kachel.ir.scalars import UNLIKELY
from kachel.ir.types import Type
from kachel.lowering.analysis.effort import effort
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.emit.normalise.loops import may_reorder
from kachel.lowering.emit.normalise.ranges import tests_in
from kachel.lowering.emit.normalise.scalars import forwarded, renamed
from kachel.lowering.emit.reductions import has_loops

_MIN_TRIPS = 32
_MIN_STORED_EFFORT = 12


def loops_to_searches(body: Body, fresh: Callable[[str], str], facts: Facts = ()) -> Body:
    """Only the last iteration that improves on the best leaves a trace, so only that one runs.

    The loops inside a `parallel` one stay, as its iterations can take the lanes.

    Before:  for k in K: if ok[k] and d[k] < best: best, at = d[k], k
    After:   k = argmin(d[k] for k in K if ok[k]);  if k >= 0 and d[k] < best: best, at = d[k], k
    """
    result: list[Statement] = []
    for statement, known in with_facts(body, facts):
        loop, search = statement, None
        if isinstance(statement, Assign) and len(statement.axes) == 1:
            loop = For(statement.axes[0], (statement.but(axes=()),))
        if isinstance(loop, For) and loop.index.step is e.ONE and not loop.running:
            is_long = trips([loop.index]) >= _MIN_TRIPS and may_reorder(loop)
            search = _as_search(loop, known, fresh) if is_long else None
        inside = partial(loops_to_searches, fresh=fresh, facts=known)
        is_leaf = isinstance(statement, Parallel)
        result += search or [statement if is_leaf else map_bodies(statement, inside)]
    return tuple(result)


def _as_search(loop: For, facts: Facts, fresh: Callable[[str], str]) -> Body | None:
    index, outer = loop.index, changed_in(loop.body) - defined_in(loop.body)
    writes = [each for each in find(loop.body, Assign) if each.target.buffer in outer]
    is_fixed = all(index not in write.target.names for write in writes)
    if not (is_fixed and 0 < len(writes) == len(outer)) or contains(loop.body, For):
        return None
    alone = [_alone(loop.body, each, writes) for each in writes]
    assigns = [_with_test(each) for each in alone if each]
    if len(assigns) < len(writes) or len({each.condition for each in assigns}) > 1:
        return None
    found = next(filter(None, map(_comparison, assigns)), None)
    if not found or not _is_independent(loop, assigns, found, facts):
        return None
    best, test, op, guard = found
    value = test.args[op == "argmax"]
    reads = (read for read in find([value, guard], Read) if index in read.names)
    if has_loops(guard) or any(index in x.names for r in reads for x in find(r.subscripts, Read)):
        return None  # A gather costs more than the branch that it would save.

    own = index.but(name=fresh(index.label))
    at = own if test.op == "lt" else index.stop - 1 - own  # Of equal values, the last one stays.
    term, guard = substitute((_rank(value), guard), {index: at})
    stages: Body = ()
    if (
        effort(term) >= _MIN_STORED_EFFORT
        and term.type is not Type.INDEX
        and not contains(own.stop, Read)
    ):
        # The search reads each value twice.
        saved, each = (
            Buffer(fresh("values"), term.type, (e.maximum(own.stop, 0),)),
            own.but(name=fresh(own.label)),
        )
        store = Assign((own,), Read(saved, (own,)), None, term, guard, best.where)
        stages = Declare(saved, e.const(0, saved.type), best.where), substitute(store, {own: each})
        term = store.target
    is_number = e.apply("eq", term, term) if term.type.is_float else e.TRUE
    place, where = Read(Buffer(fresh(index.label), Type.INDEX, ()), ()), best.where
    search = Declare(
        place.buffer, Reduce(op, (own,), term, e.cond(guard, is_number, e.FALSE)), where
    )
    chosen = substitute(at, {own: place})
    last = substitute(loop.body, {index: chosen})
    stored = best.target.type
    if not value.type.is_float and not intervals.contains(stored.limits, e.span_of(value)):
        # A best value that wraps when it is stored changes what later ones are compared with.
        result = substitute(value, {index: chosen})
        wraps = e.apply("ne", e.cast(e.cast(result, stored), value.type), result)
        last = (If(e.apply(UNLIKELY, wraps), renamed((loop,), fresh), last),)
    return *stages, search, If(e.apply("le", e.ZERO, place), last)


def _rank(value: e.Expr) -> e.Expr:
    """Integers that are in the same order, and perhaps narrower."""
    match value:
        case e.Apply("add" | "sub" | "cast", (inner, e.Const()) | (inner,)):
            is_exact = inner.type.is_integer and value.interval == e.span_of(value)
            return (
                _rank(inner)
                if is_exact and value.type.is_integer and inner.type.bytes >= 4
                else value
            )
    return value


def _alone(body: Body, write: Assign, writes: list[Assign]) -> Assign | None:
    """One of a body's assignments, with the tests around it and the values of its scalars."""

    def kept(block: Body) -> Iterator[Statement]:
        return (map_bodies(each, kept) for each in block if each is write or each not in writes)

    match forwarded(tuple(kept(body))):
        case (Assign((), target, op) as only,) if target.is_inside is e.TRUE:
            return only if not op or not only.value.type.is_float else None
    return None


def _with_test(write: Assign) -> Assign:
    """`t = max(t, v)` on integers as `t = v if v > t`."""
    value = _uncast(write.value)
    if write.op or not isinstance(value, e.Apply) or value.op not in ("min", "max"):
        return write
    for own, other in () if value.type.is_float else (value.args, value.args[::-1]):
        if _is_target(own, write):
            test = e.apply("lt", *((own, other) if value.op == "max" else (other, own)))
            condition = e.cond(write.condition, test, e.FALSE)
            return write.but(value=e.cast(other, write.target.type), condition=condition)
    return write


def _comparison(write: Assign) -> tuple[Assign, e.Apply, str, e.Expr] | None:
    """If a last test compares its value with its target: that, the search, and the other tests."""
    *others, test = tests_in(write.condition)
    if write.op or not isinstance(test, e.Apply) or test.op not in ("lt", "le"):
        return None
    guard: e.Expr = e.TRUE
    for other in reversed(others):
        guard = e.cond(other, guard, e.FALSE)
    for op, (own, value) in ("argmax", test.args), ("argmin", test.args[::-1]):
        is_exact = value.type is write.target.type or not value.type.is_float
        is_stored = strip_locations(e.cast(value, write.target.type)) is strip_locations(
            write.value
        )
        if is_exact and is_stored and _is_target(own, write):
            return write, test, op, guard
    return None


def _uncast(value: e.Expr) -> e.Expr:
    is_cast = isinstance(value, e.Apply) and value.op == "cast"
    return value.args[0] if isinstance(value, e.Apply) and is_cast else value


def _is_target(value: e.Expr, write: Assign) -> bool:
    target = write.target
    is_wide = value.type is target.type
    if not (value.type.is_float or target.type.is_float):
        is_wide = intervals.contains(value.type.limits, target.type.limits)
    return is_wide and strip_locations(value) is strip_locations(e.cast(target, value.type))


def _is_independent(
    loop: For, assigns: list[Assign], found: tuple[Assign, e.Apply, str, e.Expr], facts: Facts
) -> bool:
    """Whether the targets stay put, and only the comparison sees what an iteration stored."""
    _, test, op, guard = found
    targets = [each.target for each in assigns]
    varying = {loop.index, *(target.buffer for target in targets)}
    if any(each.op for each in assigns) or any(
        x.names & varying for t in targets for x in t.subscripts
    ):
        return False
    values = (guard, test.args[op == "argmax"], *(each.value for each in assigns))
    reads = accesses_in(
        tuple(If(value, ()) for value in values), [t.buffer for t in targets], facts
    )
    iterations = Dependences([loop.index], loop.body)
    pairs = (
        (Access(t, True, facts), read) for t in targets for read in reads if read.buffer is t.buffer
    )
    return not any(iterations.crossed_by(*pair) for pair in pairs)
