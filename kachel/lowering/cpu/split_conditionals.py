"""Index set splitting: one statement for each source that a conditional picks by position."""

from __future__ import annotations

from collections.abc import Iterator

from kachel.hardware import Hardware
from kachel.ir.affine import affine
from kachel.ir.expr import ZERO, Cond, maximum, minimum
from kachel.ir.kernel import Generic, Kernel, Load, Store, groups, map_bodies
from kachel.ir.nodes import find
from kachel.ir.program import Body, Statement
from kachel.lowering.analysis.footprints import Subrange
from kachel.lowering.analysis.iteration_counts import typical
from kachel.lowering.analysis.regions import slacks_of
from kachel.lowering.cpu.cost.parameters import threshold
from kachel.lowering.transforms.simplify import simplified
from kachel.lowering.transforms.subranges import restricted


def split_conditionals(kernel: Kernel, hardware: Hardware) -> Kernel:
    """The pieces need no masks, and their subscripts are mostly proved to be in range.

    Before:  y[j] = a[j] if j < A else b[j - A]
    After:   y[j] = a[j] for j in A;  y[A + j] = b[j] for j in B
    """

    def block(body: Body) -> Iterator[Statement]:
        for item in groups(body):
            if isinstance(item, Statement):
                yield map_bodies(item, block)
            elif len(item) == 1 and (pieces := _pieces(item[0], hardware)):
                yield from block(simplified(pieces))
            else:
                yield from item

    return kernel.with_body(block(kernel.body))


def _pieces(generic: Generic, hardware: Hardware) -> Body:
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
    if typical(axis.stop) < threshold("min_split_points", hardware):
        return ()
    low, high = (otherwise, then) if step > 0 else (then, otherwise)
    cut = maximum(minimum(-form.base if step > 0 else form.base + 1, axis.stop), 0)
    pieces = (low, Subrange(ZERO, cut)), (high, Subrange(cut, axis.stop - cut))
    return tuple(restricted(generic.but(body=(store.but(value=v),)), {axis: r}) for v, r in pieces)
