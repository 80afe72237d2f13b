"""Cut a statement that chooses its source by position into one statement for each source."""

from __future__ import annotations

from collections.abc import Iterator

from kachel.ir.affine import affine
from kachel.ir.expr import ZERO, Cond, Expr, Index, maximum, minimum
from kachel.ir.kernel import Generic, Kernel, Load, Store, groups, map_bodies
from kachel.ir.nodes import find
from kachel.ir.program import Body, Statement
from kachel.lowering.analysis.band import slacks_of
from kachel.lowering.analysis.footprints import Range
from kachel.lowering.analysis.iteration_counts import typical
from kachel.lowering.transforms.simplify import simplified
from kachel.lowering.transforms.subranges import restricted

_POINTS_WORTH_CUTTING = 32
"""Along the axis that is cut."""


def split_conditionals(kernel: Kernel) -> Kernel:
    """The pieces need no masks, and their subscripts are mostly proved to be in range.

    Before:  y[j] = a[j] if j < A else b[j - A]
    After:   y[j] = a[j] for j in A;  y[A + j] = b[j] for j in B
    """
    return kernel.with_body(_block(kernel.body))


def _block(body: Body) -> Iterator[Statement]:
    for item in groups(body):
        if isinstance(item, Statement):
            yield map_bodies(item, _block)
        elif len(item) == 1 and (pieces := _pieces(item[0])):
            yield from _block(simplified(pieces))
        else:
            yield from item


def _pieces(generic: Generic) -> Body:
    match generic.body:
        case (Store(value=Cond(test, then, otherwise)) as store,) if not generic.serial:
            if not (find(then, Load) and find(otherwise, Load)):
                return ()
        case _:
            return ()
    slack, *others = slacks_of(test)
    if others or not slack or (form := affine(slack, generic.axes)).irregular:
        return ()
    if list(form.steps.values()) not in ([1], [-1]):
        return ()
    ((axis, step),) = form.steps.items()
    if typical(axis.stop) < _POINTS_WORTH_CUTTING:
        return ()
    low, high = (otherwise, then) if step > 0 else (then, otherwise)
    ranges = _halves(axis, -form.base if step > 0 else form.base + 1)
    return tuple(
        restricted(generic.but(body=(store.but(value=value),)), {axis: part})
        for value, part in zip((low, high), ranges, strict=True)
    )


def _halves(axis: Index, at: Expr) -> tuple[Range, Range]:
    cut = maximum(minimum(at, axis.stop), 0)
    return Range(ZERO, cut), Range(cut, axis.stop - cut)
