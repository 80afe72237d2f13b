"""Reverse mode on one expression: from the adjoint of its value to those of its reads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import reduce

from kachel.dsl.gradient import rules
from kachel.dsl.gradient.activity import operands, reached_from
from kachel.dsl.gradient.rules import Share
from kachel.dsl.gradient.terms import Guard, holds, opposite, or_zero, plus, tests_of
from kachel.ir import expr as e
from kachel.ir.expr import Apply, Cond, Expr
from kachel.ir.program import Buffer, Read


def pull_back(value: Expr, grad: Expr, active: Collection[Buffer]) -> Iterator[tuple[Read, Share]]:
    """Each active element that a value reads, with its share of `grad`. The value has no loops.

    A share keeps the tests of the branches above it, so what is not taken is never evaluated.
    """
    order = reached_from(value)
    varied: set[Expr] = set()
    for node in reversed(order):
        if (isinstance(node, Read) and node.buffer in active) or varied.intersection(
            operands(node)
        ):
            varied.add(node)
    shares = defaultdict[Expr, list[Share]](list, {value: [((), grad)]})
    for node in (node for node in order if node in varied and shares[node]):
        guard, total = _sum_of(shares[node])
        match node:
            case Read(buffer, default=default):
                if buffer in active:
                    inside = tests_of(node.is_inside) if default else ()
                    yield node, ((*guard, *inside), e.cast(total, buffer.type.wide))
                if default:
                    shares[default].append(((*guard, opposite(node.is_inside)), total))
            case Cond(test, then, otherwise):
                shares[then].append(((*guard, test), total))
                shares[otherwise].append(((*guard, opposite(test)), total))
            case Apply():
                for place, operand in enumerate(node.args):
                    if operand in varied and (found := rules.share(node, place, total)):
                        shares[operand].append(((*guard, *found[0]), found[1]))


def _sum_of(shares: Sequence[Share]) -> Share:
    """The shares of one value's uses. The guard holds wherever any of theirs does."""
    totals: dict[Guard, Expr] = {}
    for guard, value in shares:
        own = tuple(test for test in dict.fromkeys(guard) if test is not e.TRUE)
        totals[own] = plus(totals[own], value) if own in totals else value
    first, *others = totals
    length = len(first)
    while any(other[:length] != first[:length] for other in others):
        length -= 1
    common, rests = first[:length], {guard[length:]: value for guard, value in totals.items()}
    match list(rests.items()):
        case [((test,), then), ((other,), otherwise)] if other is opposite(test):
            return common, e.cond(test, then, otherwise)
    total = reduce(plus, (or_zero(*pair) for pair in rests.items()))
    if () in rests:
        return common, total
    return (*common, reduce(lambda a, b: e.cond(a, e.TRUE, b), map(holds, rests))), total
