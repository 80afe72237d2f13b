"""Computes half of a symmetric reduction: a Gram, covariance or distance matrix."""

from __future__ import annotations

from functools import cache, partial
from itertools import combinations

from kachel.ir.expr import Apply, Cond, Expr, Index, apply, maximum
from kachel.ir.kernel import (
    DOTS,
    Generic,
    Group,
    Load,
    Store,
    accesses,
    join,
    put,
    redirect,
    written,
)
from kachel.ir.nodes import Node, names_in, substitute
from kachel.ir.program import Body, Buffer, If
from kachel.lowering.analysis.contractions import fill_of
from kachel.lowering.analysis.iteration_counts import trips

_SAME_SIGNS = tuple(op for op, (left, right) in DOTS.items() if left is right)
"""The dot products whose two words have parts of one type."""
_COMMUTATIVE = {"add", "mul", "fma", "min", "max", "and", "or", "xor", "eq", "ne", *_SAME_SIGNS}
"""In their first two operands."""
_MIN_TERMS = 4
_MAX_DEPTH = 40

Private = frozenset[Buffer]


def halved(group: Group, private: Private, name: str) -> tuple[Group, Private] | None:
    """The group with its reduction used on one triangle, and what follows it mirrored from there.

    It may need another private buffer, which is then called `name`.

    Before:  s = sum(x[k, i] * x[k, j] for k in K);  y[i, j] = f(s, i, j)
    After:   s = the same;  if j <= i: (y[i, j] = f(s, i, j);  if j < i: y[j, i] = f(s, j, i))
    """
    count = max((at for at, member in enumerate(group, 1) if member.serial), default=0)
    pairs = [(i, j) for i, j in combinations(group[0].parallel, 2) if i.stop is j.stop]
    if not (count and pairs) or trips(group[count - 1].serial) < _MIN_TERMS:
        return None
    start = next(at for at in range(count) if not _may_wait(group[at], group[at + 1 : count]))
    sums, rest = join(group[start:count]), (*group[:start], *group[count:])
    fill = fill_of(sums[0])
    if fill and fill.buffer not in private and _elements_of(fill.buffer, sums) == [fill.target]:
        axes = sums[0].axes
        own = Load(Buffer(name, fill.buffer.type, tuple(maximum(a.stop, 0) for a in axes)), axes)
        rest = (sums[0].but(body=(put(fill.target, own),)), *rest)
        sums, private = redirect(sums, {fill.buffer: lambda _: own}), private | {own.buffer}
    results = written(sums)
    if not (rest and results <= private and results.isdisjoint(written(rest))):
        return None
    body = tuple(statement for member in rest for statement in member.body)
    for i, j in pairs:
        swap = partial(_swapped, i=i, j=j, private=private)
        if all(_is_same(member.body, swap(member.body)) for member in sums):
            mirrored = If(apply("lt", j, i), swap(body))
            both = If(apply("le", j, i), (*body, mirrored))
            return join((*sums, rest[0].but(body=(both,)))), private
    return None


def _may_wait(member: Generic, later: Group) -> bool:
    """Whether a pointwise member has nothing to do with some later ones."""
    is_apart = written([member]).isdisjoint(names_in(later)) and written(later).isdisjoint(
        member.names
    )
    return is_apart and not member.serial


def _elements_of(buffer: Buffer, members: Group) -> list[Load]:
    return [element for element in accesses(members) if element.buffer is buffer]


def _swapped(body: Body, i: Index, j: Index, private: Private) -> Body:
    """A private buffer stands for a scalar of the point, so it keeps its subscripts."""
    swap = {i: j, j: i}
    back = {b: (lambda at, b=b: Load(b, substitute(at, swap))) for b in private}
    return redirect(substitute(body, swap), back)


def _is_same(left: Body, right: Body) -> bool:
    """Whether two bodies are equal by identities that hold exactly in floating point."""

    @cache
    def same(a: Node, b: Node) -> bool:
        match a, b:
            case _ if a is b:
                return True
            case Store(), Store():
                return a.target is b.target and same(a.value, b.value)
            case (If(), If()) | (Cond(), Cond()):
                return all(map(same, a.children, b.children))
            case Apply(op, args, type), Apply() if (op, type) == (b.op, b.type):
                orders = [b.args, *[(*b.args[1::-1], *b.args[2:])] * (op in _COMMUTATIVE)]
                has_sign = type.is_float or type.limits[0] < 0
                signed = {"abs": int(has_sign), "mul": 2, "fma": 2}.get(op, 0)  # Signs cancel.
                return any(
                    all(map(same, args[signed:], others[signed:]))
                    and any(all(map(f, args[:signed], others[:signed])) for f in (same, opposite))
                    for others in orders
                )
        return False

    def opposite(a: Expr, b: Expr) -> bool:
        match a, b:
            case Apply("sub", (p, q)), Apply("sub", (r, s)):
                return same(p, s) and same(q, r)
            case Apply("mul" | "div" as op, (p, q)), Apply(_, (r, s)) if b.op == op:
                return (opposite(p, r) and same(q, s)) or (same(p, r) and opposite(q, s))
        return False

    is_shallow = all(statement.depth <= _MAX_DEPTH for statement in left)
    return is_shallow and all(map(same, left, right))
