"""A prover of polynomial inequalities, such as `a * i + b < a * n`, by substituting bounds.

`bounds.at_most` proves only what holds in wrapping arithmetic, and a product of sizes might wrap.
Here integers are unbounded, which suits the race check: a subscript that wraps is out of range.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kachel.errors import Source, Where
from kachel.ir import bounds
from kachel.ir import expr as e
from kachel.ir.algebra import split_linear
from kachel.ir.expr import span_of
from kachel.ir.nodes import Node, rewrite
from kachel.ir.program import NonZero, Read
from kachel.ir.types import Type

_MAX_STEPS = 400
_MAX_COEFFICIENT = 2**31
_NOWHERE = Where(Source("", ""), 1, 1)


def strip_locations(value: e.Expr) -> e.Expr:
    """An expression without source locations, so that two uses of `ids[p]` are one node."""

    def strip(node: Node) -> Node | None:
        if isinstance(node, Read | NonZero) and node.where != _NOWHERE:
            return rewrite(node.but(where=_NOWHERE), strip)
        return node if node.is_name else None

    return rewrite(value, strip)


def atoms(value: e.Expr) -> list[e.Expr]:
    return [atom for term, _ in e.terms_of(value)[0] for atom in e.factors_of(term)]


def facts_from(test: e.Expr) -> list[e.Expr]:
    """Expressions that are not negative if a test holds."""
    match test:
        case e.Cond(first, second, e.FALSE) | e.Apply("and", (first, second)):
            return [*{*facts_from(first), *facts_from(second)}]
        case e.Apply("lt" | "le" as op, (low, high)) if low.type is Type.INDEX:
            return [strip_locations(high - low) - (op == "lt")]
    return []


def is_nonnegative(goal: e.Expr, live: Sequence[e.Expr], facts: Sequence[e.Expr]) -> bool:
    """Whether `goal >= 0` is proved wherever the variables in `live` have values."""
    known = list(facts)
    pending = list(live)
    seen: set[e.Expr] = set()
    while pending:
        for atom in set(atoms(pending.pop())) - seen:
            seen.add(atom)
            if isinstance(atom, e.Index):  # It has a value, so its range is not empty.
                known.append(strip_locations(atom.stop) - 1)
                pending.append(atom.stop)
    return _prove(goal, known, iter(range(_MAX_STEPS)))


def _prove(goal: e.Expr, facts: list[e.Expr], steps: Iterator[int]) -> bool:
    """Replace the deepest atom by a bound on it, until a number is left."""
    terms, offset = e.terms_of(goal)
    if not terms:
        return offset >= 0
    if next(steps, None) is None or any(abs(factor) > _MAX_COEFFICIENT for _, factor in terms):
        return False
    if goal.interval[0] >= 0 or any((e.known(goal - fact) or 0) > 0 for fact in facts):
        return True
    if goal in facts or (bounds.is_exact(goal) and bounds.at_most(e.ZERO, goal)):
        return True
    atom = max(atoms(goal), key=lambda atom: (atom.depth, atom.digest))
    scale, rest = split_linear(goal, atom)
    for sign in (1, -1):
        if scale is not None and _prove(scale * sign, facts, steps):
            limits = _limits(atom, sign, facts, steps)
            return any(_prove(scale * limit + rest, facts, steps) for limit in limits)
    return False


def _limits(atom: e.Expr, sign: int, facts: list[e.Expr], steps: Iterator[int]) -> Iterator[e.Expr]:
    """Lower bounds of an atom if `sign` is 1, and upper bounds if it is -1."""
    match atom:
        case e.Index() if sign < 0:
            yield strip_locations(atom.stop) - 1
        case e.Apply("min" | "max" as op, args) if (op == "max") == (sign > 0):
            yield from args
        case e.Apply("mod", (_, divisor)):
            divisor = divisor.value if isinstance(divisor, NonZero) else divisor
            if _prove(divisor, facts, steps):
                yield e.ZERO if sign > 0 else divisor - 1
    for fact in facts:
        if e.terms_of(fact)[0] == ((atom, sign),):
            yield atom - fact * sign
    if abs(limit := span_of(atom)[sign < 0]) < _MAX_COEFFICIENT:
        yield e.index(limit)
