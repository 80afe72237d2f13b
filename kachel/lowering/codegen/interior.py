"""Loop versioning: the interior of an axis gets a body with no boundary test, clamp or wrap."""

from __future__ import annotations

from kachel.ir import bounds
from kachel.ir.affine import affine
from kachel.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Apply,
    Cond,
    Expr,
    Index,
    all_of,
    apply,
    conjuncts,
    known,
    linear,
    negate,
    terms_of,
    within,
)
from kachel.ir.kernel import Load
from kachel.ir.nodes import Node, find, substitute, transform
from kachel.ir.program import Body, Buffer, For, If
from kachel.ir.types import Type
from kachel.lowering.analysis.iteration_counts import typical

_MIN_TRIPS = 4
_MAX_TESTS = 6
_MIN_MARGIN = 12


def with_interior(loop: For, lane: Index) -> Body:
    """In a vector loop, assume what holds in its middle third, under one test for all lanes.

    Before:  for j: y[j + lane] = x[max(j + lane - 1, 0)]
    After:   for j: (y[j + lane] = x[j + lane - 1]) if j >= 1 else (as before)
    """
    if typical(loop.index.count) < _MIN_TRIPS:
        return (loop,)
    facts = _Assumptions(loop, lane)
    inside = transform(loop.body, facts.simplified)
    if not 0 < sum(loop.index in x.names for x in (*facts.offsets, *facts.holes)) <= _MAX_TESTS:
        return (loop,)
    tests = [apply("le", ZERO, base + offset) for base, offset in facts.offsets.items()]
    tests += (
        negate(within(ZERO, base + low, base + high + 1))
        for base, (low, high) in facts.holes.items()
    )
    test = all_of(tests)
    return _peeled(loop, test, inside) or (loop.but(body=(If(test, inside, loop.body),)),)


def _peeled(loop: For, test: Expr, inside: Body) -> Body | None:
    """If only the first and the last iteration can fail the test, their masks are constants."""
    index, count = loop.index, known(loop.index.stop)
    if not count or index.step is not ONE or test.names != {index}:
        return None

    def edge(at: int) -> Body:
        is_inside = substitute(test, {index: ZERO + at}) is TRUE
        return () if is_inside else (If(TRUE, substitute(loop.body, {index: ZERO + at})),)

    first, last = edge(0), edge(count - 1)
    own = Index(index.name, index.stop - len(first) - len(last))
    moved = {index: own + len(first)}
    if substitute(test, moved) is not TRUE:
        return None
    return *first, loop.but(index=own, body=substitute(inside, moved)), *last


class _Assumptions:
    def __init__(self, loop: For, lane: Index) -> None:
        self.index, self.lane = loop.index, lane
        # By name, since a variable whose range is simplified becomes another node.
        self.inner = {lane.name, *(inner.index.name for inner in find(loop.body, For))}
        self.is_innermost = len(self.inner) == 1
        guarded = (part for part in find(loop.body, Cond) if find(part.then, Load))
        self.guards = {test for part in guarded for test in conjuncts(part.test)}
        stop = loop.index.stop
        self.middle = [{loop.index: stop // 3}, {loop.index: (stop * 2 - 1) // 3}]
        self.offsets: dict[Expr, int] = {}
        """The assumptions: each key plus its value is at least 0."""
        self.holes: dict[Expr, tuple[int, int]] = {}
        """More: no key plus a number between its two is 0."""

    def simplified(self, node: Node) -> Node | None:
        if not isinstance(node, Apply) or node.args[0].type is not Type.INDEX:
            return None
        if len(node.args) != 2 or any(isinstance(name, Buffer) for name in node.names):
            return None
        (left, right), op = node.args, node.op
        if not {self.index, self.lane} <= node.names and not self.is_row_test(node):
            return None
        if op in ("lt", "le"):
            holds = self.assume((left, right, op == "lt"))
            return TRUE if holds else FALSE if self.assume((right, left, op == "le")) else None
        if op in ("eq", "ne") and (
            self.skips_diagonal(left, right)
            or self.assume((left, right, True))
            or self.assume((right, left, True))
        ):
            return TRUE if op == "ne" else FALSE
        if op in ("min", "max"):
            for low, high in (left, right), (right, left):
                if self.assume((low, high, False)):
                    return low if op == "min" else high
        if op == "and" and (mask := known(right) or 0) > 0 and mask & (mask + 1) == 0:
            op, right = "mod", right + 1
        if op == "mod":
            periods = typical(substitute(left, self.middle[0])) // max(1, typical(right))
            start = right * periods
            if self.assume((start, left, False), (left, start + right, True)):
                return left - start
        return None

    def skips_diagonal(self, left: Expr, right: Expr) -> bool:
        """Assume that the lanes miss an outer variable, as all vectors but one do in `j != i`."""
        gap = affine(left - right, [self.lane])
        step, (terms, offset) = gap.step(self.lane), terms_of(gap.base)
        others = [term for term, _ in terms if term is not self.index]
        is_outer = all(isinstance(x, Index) and x.name not in self.inner for x in others)
        if step not in (1, -1) or not (others and is_outer and bounds.is_exact(left - right)):
            return False
        base = linear(terms)
        ends = offset, offset + step * self.lane.interval[1], *self.holes.get(base, ())
        self.holes[base] = min(ends), max(ends)
        return True

    def is_row_test(self, node: Apply) -> bool:
        """Whether it compares outer variables, and changes only far from their middle."""
        is_outer = self.is_innermost and node.names.isdisjoint({self.index, self.lane})
        is_test = is_outer and node.op in ("lt", "le") and node in self.guards
        return is_test and abs(typical(node.args[1] - node.args[0])) >= _MIN_MARGIN

    def assume(self, *claims: tuple[Expr, Expr, bool]) -> bool:
        """Assume each `low <= high`, or `<` if it is strict, provided all hold in the middle."""
        slacks = []
        for low, high, is_strict in claims:
            gap = high - low - is_strict
            moving = [n for n in gap.names if isinstance(n, Index) and n.name in self.inner]
            ends = bounds.extremes(gap, moving)
            if not ends or not all(map(bounds.is_exact, (low, high, gap, *ends))):
                return False
            slacks.append(ends[0])
        if any(typical(substitute(slack, at)) < 0 for slack in slacks for at in self.middle):
            return False
        for terms, offset in map(terms_of, slacks):
            base = linear(terms)
            self.offsets[base] = min(offset, self.offsets.get(base, offset))
        return True
