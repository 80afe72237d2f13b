"""Fuse adjacent statements that write interleaved elements of one array."""

from __future__ import annotations

import math
from itertools import product

from kachel.ir import bounds
from kachel.ir.expr import Expr, terms_of
from kachel.ir.kernel import Alloc, Generic, Kernel, Store, loaded, map_bodies, written
from kachel.ir.nodes import find, names_in, substitute
from kachel.ir.program import Body, Statement

_MAX_STORES = 8
_MAX_DISTANCE = 16


def merge_interleaved(kernel: Kernel) -> Kernel:
    """They then share their loads, and their strided stores become whole vectors.

    Before:  y[2 * i] = a[i] + b[i];  y[2 * j + 1] = a[j] - b[j]
    After:   for i: (y[2 * i] = a[i] + b[i];  y[2 * i + 1] = a[i] - b[i])
    """
    return kernel.with_body(_block(kernel.body))


def _block(body: Body) -> list[Statement]:
    result: list[Statement] = []
    for statement in body:
        for at in reversed(range(len(result))[-_MAX_DISTANCE:] if _is_plain(statement) else ()):
            if (both := _merged(result[at], statement)) and _can_pass(result[at], result[at + 1 :]):
                result[at:] = [*result[at + 1 :], both]
                break
        else:
            result.append(statement if _is_plain(statement) else map_bodies(statement, _block))
    return result


def _can_pass(statement: Statement, others: list[Statement]) -> bool:
    """Whether a statement can move down past others, such as the sum for the next channel."""
    are_simple = all(isinstance(other, Alloc | Generic) for other in others)
    is_unused = written([statement]).isdisjoint(names_in(others))
    return are_simple and is_unused and written(others).isdisjoint(statement.names)


def _merged(first: Statement, second: Statement) -> Generic | None:
    if not (isinstance(first, Generic) and isinstance(second, Generic)):
        return None
    if not (_is_plain(first) and _is_plain(second) and len(first.body) < _MAX_STORES):
        return None
    targets = written([first, second])
    if len(targets) > 1 or not targets.isdisjoint(loaded([first, second])):
        return None
    if [axis.stop for axis in first.axes] != [axis.stop for axis in second.axes]:
        return None
    body = substitute(second.body, dict(zip(second.axes, first.axes, strict=True)))
    pairs = product(find(first.body, Store), find(body, Store))
    are_apart = all(any(map(_never_equal, one.indices, other.indices)) for one, other in pairs)
    return first.but(body=(*first.body, *body)) if are_apart else None


def _is_plain(statement: Statement) -> bool:
    """Whether it only stores, in any order."""
    if not isinstance(statement, Generic) or statement.serial:
        return False
    return all(isinstance(inner, Store) for inner in statement.body)


def _never_equal(one: Expr, other: Expr) -> bool:
    """The GCD test: whether two subscripts differ, whichever two iterations they come from."""
    (terms, offset), (other_terms, other_offset) = terms_of(one), terms_of(other)
    period, gap = math.gcd(*(factor for _, factor in (*terms, *other_terms))), offset - other_offset
    return bounds.is_exact(one) and bounds.is_exact(other) and bool(gap % period if period else gap)
