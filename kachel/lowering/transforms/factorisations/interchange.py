"""Loop interchange in a triangle: from a recurrence along each row to independent columns."""

from __future__ import annotations

from itertools import product

from kachel.ir.dependences import Access, accesses_in, changed_in, defined_in
from kachel.ir.expr import ONE, Expr, Index, apply, known
from kachel.ir.kernel import Check, Generic
from kachel.ir.nodes import find, substitute
from kachel.ir.program import Body, For
from kachel.lowering.transforms.factorisations.steps import distributed, may_meet
from kachel.lowering.transforms.simplify import simplified


def by_columns(loop: For, suffix: str) -> Body | None:
    """Another body for a loop over the rows of a triangle, in which it runs over the columns.

    Before:  for i in N: (for j in i: below(i, j));  diagonal(i)
    After:   for j in N: diagonal(j);  below(i, j) for i in range(j + 1, N), all at once
    """
    row, inner, diagonal = loop.index, next(iter(loop.body), None), loop.body[1:]
    if not isinstance(inner, For) or inner.running or inner.index.step is not ONE:
        return None
    if known(inner.index.stop - row) not in (0, 1) or find(loop, Check):
        return None
    if not any(generic.serial for generic in find(inner, Generic)):
        return None
    if inner.index.stop is not row:
        diagonal = (*simplified(substitute(inner.body, {inner.index: row})), *diagonal)

    def below(i: Expr, j: Expr) -> Body:
        return simplified(substitute(inner.body, {row: i, inner.index: j}))

    shared = changed_in(loop) - defined_in(loop)
    column, later = Index(f"column.{suffix}", row), Index(f"later.{suffix}", row.stop)
    before = Index(f"before.{suffix}", later)
    theirs = accesses_in(_renamed(below(later, before), suffix), shared)
    # The new order is another only for a later row at an earlier column, or at the same one.
    for body, is_reordered in (
        (below(row, column), apply("le", before, column)),
        (diagonal, apply("lt", before, row)),
    ):
        pairs = product(accesses_in(body, shared), theirs)
        if any(_conflict(*pair, apply("lt", row, later), is_reordered) for pair in pairs):
            return None
    rest = Index(f"{row.name}.{suffix}.below", row.stop - row - 1)
    columns = distributed(rest, below(row + 1 + rest, row), suffix)
    is_box = columns and all(
        rest not in a.stop.names for g in find(columns, Generic) for a in g.axes
    )
    return (*diagonal, *columns) if columns and is_box else None


def _renamed(body: Body, suffix: str) -> Body:
    """With variables of its own, as another iteration has."""
    own = (name for name in defined_in(body) if isinstance(name, Index))
    for old in sorted(own, key=lambda variable: -variable.depth):
        body = substitute(body, {old: old.but(name=f"{old.name}.{suffix}.other")})
    return body


def _conflict(one: Access, other: Access, *tests: Expr) -> bool:
    return (one.is_write or other.is_write) and may_meet(one, other, *tests)
