"""Bounds inference: the largest range of a variable that keeps every read without `??` in range.

Each read gives two constraints for each subscript, written as expressions that must not be
negative. Other variables are eliminated by their extremes, and each constraint is solved for the
one that is left. A variable that shares all its subscripts with others waits for their ranges.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import lru_cache, reduce

from kachel.dsl import syntax
from kachel.dsl.checker import ranges
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import Entity, Range
from kachel.errors import CompileError, Where
from kachel.ir import bounds
from kachel.ir import expr as e
from kachel.ir.algebra import split_linear
from kachel.ir.dependences import defined_in
from kachel.ir.nodes import Node, substitute
from kachel.ir.program import If, NonZero, Read, Reduce
from kachel.ir.types import Type

_Guards = frozenset[tuple[e.Expr, bool]]
"""Comparisons of indices, each with the value that it has."""


def infer(
    context: Context,
    unknown: Mapping[e.Param, syntax.Name],
    space: ranges.IterationSpace,
    value: Entity,
) -> dict[e.Param, Range]:
    """The range of each placeholder in a statement's value."""
    if not unknown:
        return {}
    where = next(iter(unknown.values())).where
    guards = _guards(space.condition, True, frozenset(unknown))
    roots = [(x, guards) for x in value.expressions]
    roots += [(x, frozenset()) for x in (space.condition, *space.axes)]
    reads = _guarded_reads(context, roots, frozenset(unknown), where)
    goals = list(dict.fromkeys(goal for read in reads for goal in _goals(*read)))
    inner = {*space.axes, *defined_in([root for root, _ in roots])}
    found: dict[e.Param, Range] = {}
    while waiting := [param for param in unknown if param not in found]:
        axes = {param: e.Index(param.name, whole.count) for param, whole in found.items()}
        values = {param: found[param].at(axis) for param, axis in axes.items()}
        others = {*substitute(tuple(inner), values), *axes.values()}
        least = [_least(goal, others) for goal in substitute(tuple(goals), values)]
        for param in waiting:
            own = [x for x in least if x and x.names.intersection(waiting) == {param}]
            if whole := _solve(context, param, own, unknown[param].where):
                found[param] = whole
        if found.keys().isdisjoint(waiting):
            name = unknown[waiting[0]]
            message = f"the range of '{name.word}' is not known: no read limits it"
            raise CompileError.at(
                name.where, message, f"add a clause such as 'for {name.word} in N'"
            )
    return found


@lru_cache(maxsize=1024)
def _guards(test: e.Expr, holds: bool, unknown: frozenset[e.Param]) -> _Guards:
    """What is known about the placeholders where a test has this value."""
    match test, holds:
        case (e.Cond(a, b, e.FALSE) | e.Apply("and", (a, b)), True) | (
            (e.Cond(a, e.TRUE, b) | e.Apply("or", (a, b))),
            False,
        ):
            return _guards(a, holds, unknown) | _guards(b, holds, unknown)
        case e.Apply("xor", (a, e.TRUE)), _:
            return _guards(a, not holds, unknown)
        case e.Apply("lt" | "le" | "eq" | "ne", (a, _)), _ if a.type is Type.INDEX:
            return frozenset([(test, holds)] * (not test.names.isdisjoint(unknown)))
    return frozenset()


def _guarded_reads(
    context: Context, roots: list[tuple[e.Expr, _Guards]], unknown: frozenset[e.Param], where: Where
) -> Iterator[tuple[Read, _Guards]]:
    pending: list[tuple[Node, _Guards]] = [*roots]
    seen = set()
    for node, guards in pending:
        if (node, guards) in seen or node.names.isdisjoint(unknown):
            continue
        seen.add((node, guards))
        context.count_terms(bool(guards), where)
        match node:
            case e.Cond(test, then, otherwise) | If(test, then, otherwise):
                pending.append((test, guards))
                for arm, holds in (then, True), (otherwise, False):
                    inside = guards | _guards(test, holds, unknown)
                    pending += [(x, inside) for x in (arm if isinstance(arm, tuple) else [arm])]
            case Reduce(_, axes, term, condition):
                pending += [(part, guards) for part in (*axes, condition)]
                pending.append((term, guards | _guards(condition, True, unknown)))
            case Read(_, subscripts, e.Expr()):  # Its default may never be needed.
                pending += [(part, guards) for part in subscripts]
            case Read(_, subscripts):
                yield node, guards
                pending += [(part, guards) for part in subscripts]
            case _:
                pending += [(child, guards) for child in node.children]


def _goals(read: Read, guards: _Guards) -> Iterator[e.Expr]:
    """What must not be negative for a read to be in range, and is not ensured by its guards."""
    facts, nonzero = [], []
    for test, holds in sorted(guards, key=lambda guard: guard[0].digest):
        assert isinstance(test, e.Apply)
        gap = test.args[1] - test.args[0]
        if test.op in ("lt", "le"):
            facts.append(gap - (test.op == "lt") if holds else -gap - (test.op == "le"))
        elif holds == (test.op == "eq"):
            facts += [gap, -gap]
        else:
            nonzero += [gap, -gap]
    for bound in read.all_bounds:
        for goal in bound.subscript - bound.start, bound.stop - 1 - bound.subscript:
            if not any(bounds.at_most(e.ZERO, goal - fact) for fact in facts):
                yield goal + 1 if goal + 1 in nonzero else goal


def _least(goal: e.Expr, inner: set[Node]) -> e.Expr | None:
    """The least value over the statement's other variables. None if that is unknown."""
    axes = [name for name in inner if isinstance(name, e.Index)]
    ends = bounds.extremes(goal, axes, trusting=True)
    return ends[0] if ends and ends[0].names.isdisjoint(inner) else None


def _solve(context: Context, param: e.Param, goals: list[e.Expr], where: Where) -> Range | None:
    """None if nothing limits the variable from above. With no limit below, it starts at 0."""
    limits = [limit for goal in goals for limit in _limits(context, param, goal, where)]
    starts = _tightest([value for is_start, value in limits if is_start], 1) or [e.ZERO]
    lasts = _tightest([value for is_start, value in limits if not is_start], -1)
    if not lasts:
        return None
    start = reduce(e.maximum, starts)
    return Range(start, reduce(e.minimum, [_unclamped(last + 1 - start) for last in lasts]))


def _tightest(values: list[e.Expr], sign: int) -> list[e.Expr]:
    """One of each set of values that differ by constants: the greatest, or with -1 the least."""
    ordered = sorted(values, key=lambda value: sign * e.terms_of(value)[1])
    return list({e.terms_of(value)[0]: value for value in ordered}.values())


def _unclamped(count: e.Expr) -> e.Expr:
    """`max(n, 0) - 2` counts as many as `n - 2`. This keeps a long chain of stages shallow."""
    match e.terms_of(count):
        case ((e.Apply("max", (inner, e.ZERO)), 1),), offset if offset <= 0:
            return inner + offset
    return count


def _limits(
    context: Context, param: e.Param, goal: e.Expr, where: Where
) -> Iterator[tuple[bool, e.Expr]]:
    """Solve `goal >= 0`: for the least value of the variable, with True, or else the greatest."""
    moving = {x for term, _ in e.terms_of(goal)[0] for x in e.factors_of(term) if param in x.names}
    if len(moving) != 1:
        return
    scale, rest = split_linear(goal, atom := moving.pop())
    signs = {factor > 0 for factor in _coefficients(scale or e.ZERO)}
    if scale is None or len(signs) != 1:
        return
    is_low = signs.pop()
    size = _positive(context, scale if is_low else -scale, where)
    limit = e.ceil_div(-rest, size) if is_low else rest // size
    match atom:
        case e.Param():
            yield is_low, limit
        case e.Apply("floordiv" | "shr" as op, (top, by)) if param not in by.names:
            by = by.value if isinstance(by, NonZero) else by
            by = _positive(context, e.apply("shl", e.ONE, by) if op == "shr" else by, where)
            inner = top - limit * by if is_low else (limit + 1) * by - 1 - top
            yield from _limits(context, param, inner, where)
        case e.Apply("min" | "max" as op, args):
            slacks = [arg - limit if is_low else limit - arg for arg in args]
            # A clamp keeps the read in range by itself, whatever its other operand is.
            is_clamp = is_low == (op == "max") and any(
                param not in x.names and _may_hold(x) for x in slacks
            )
            for slack in () if is_clamp else slacks:
                yield from _limits(context, param, slack, where)


def _may_hold(slack: e.Expr) -> bool:
    """Whether a clamp's bound is in range, at least for a tensor that is not empty."""
    return not bounds.at_most(slack, e.ZERO, 1)


def _coefficients(value: e.Expr) -> list[int]:
    terms, offset = e.terms_of(value)
    return [factor for _, factor in terms] or [offset] * bool(offset)


def _positive(context: Context, value: e.Expr, where: Where) -> e.Expr:
    """A stride or a divisor. One that is 0 counts as 1: it is usually the size of an empty axis."""
    message = "a range can be worked out only from a stride that is not negative"
    context.require_shape(e.apply("le", e.ZERO, value), message, where)
    return e.maximum(value, 1)
