"""Recognises reductions over a triangle or a band, which are then tiled like dense ones."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from kachel.hardware.chooser import Chooser
from kachel.ir.affine import Affine, affine
from kachel.ir.expr import TRUE, ZERO, Apply, Cond, Const, Expr, Index, span_of, within
from kachel.ir.kernel import Check, Generic, Kind, Load, Store, accesses, accumulates_in_place
from kachel.ir.nodes import find
from kachel.ir.program import If
from kachel.ir.types import Type
from kachel.lowering.analysis.iteration_counts import typical

_TERMS_WORTH_A_BAND = 32


@dataclass(frozen=True)
class Band:
    """A statement `if test: update`, whose test bounds a reduction axis by the other axes."""

    axis: Index
    guard: If
    slacks: tuple[Affine, ...]
    """The test holds where none of these is negative. Each has a step of 1 or -1 along `axis`."""


def band_of(generic: Generic, chooser: Chooser) -> Band | None:
    """Its reads must be in bounds outside the band too, as packing copies whole tiles."""
    match generic.body:
        case (If(test, (Store() as update,), ()) as guard,) if accumulates_in_place(generic):
            elements = accesses(update)
        case _:
            return None
    if find(guard, Check) or not all(map(_is_in_bounds, elements)):
        return None
    if all(element.names.issuperset(generic.parallel) for element in elements):
        return None  # With nothing to reuse, branches skip what is outside just as well.
    forms = [slack and affine(slack, generic.axes) for slack in slacks_of(test)]
    slacks = tuple(form for form in forms if form and not form.irregular)
    min_terms = chooser.threshold("terms_worth_a_band", _TERMS_WORTH_A_BAND)
    for axis in generic.axes_of(Kind.REDUCTION) if len(slacks) == len(forms) else ():
        is_bounded = all(slack.step(axis) in (1, -1) for slack in slacks)
        if is_bounded and typical(axis.stop) >= min_terms:
            return Band(axis, guard, slacks)
    return None


def _is_in_bounds(element: Load) -> bool:
    pairs = zip(element.indices, element.buffer.shape, strict=True)
    return all(within(subscript, ZERO, extent) is TRUE for subscript, extent in pairs)


def slacks_of(test: Expr) -> Iterator[Expr | None]:
    """A conjunction as the left sides of inequalities `x >= 0`. None for any other conjunct."""
    match test:
        case Apply("and", (left, right)) | Cond(left, right, Const(False)):
            yield from (*slacks_of(left), *slacks_of(right))
        case Apply("lt" | "le" as op, (low, high)) if low.type is Type.INDEX:
            is_moderate = max(map(abs, (*span_of(low), *span_of(high)))) < 2**60
            yield high - low - (op == "lt") if is_moderate and not find(test, Load) else None
        case _:
            yield None
