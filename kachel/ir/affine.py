"""How subscripts move with loop variables: the one analysis behind every pass."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from kachel.ir import bounds
from kachel.ir.expr import Apply, Expr, Index, index, linear, span_of, terms_of


@dataclass(frozen=True)
class Affine:
    """`base`, plus a constant multiple of some axes, plus terms that use the axes in other ways."""

    base: Expr
    steps: dict[Index, int]
    irregular: tuple[tuple[Expr, int], ...]

    def step(self, axis: Index) -> int | None:
        """How far the value moves for one step along an axis, or None if that varies."""
        if any(axis in term.names for term, _ in self.irregular):
            return None
        return self.steps.get(axis, 0)


def affine(value: Expr, axes: Collection[Index]) -> Affine:
    terms, offset = terms_of(value)
    steps = {term: f for term, f in terms if isinstance(term, Index) and term in axes}
    rest = [(term, factor) for term, factor in terms if term not in steps]
    irregular = tuple(item for item in rest if not item[0].names.isdisjoint(axes))
    return Affine(
        linear([item for item in rest if item not in irregular], offset), steps, irregular
    )


def determined(subscripts: Iterable[Expr], axes: Collection[Index]) -> set[Index]:
    """The axes whose values can be told from the subscripts, so that no two values collide."""
    told: set[Expr] = set()
    pending = list(subscripts)
    while True:
        free = [axis for axis in axes if axis not in told]
        before = len(told), len(pending)
        for subscript in pending:
            terms = [
                (term, abs(factor))
                for term, factor in terms_of(subscript)[0]
                if term not in told and not term.names.isdisjoint(free)
            ]
            if _are_digits(terms):
                told.update(term for term, _ in terms)
        for term in list(told):
            if isinstance(term, Apply) and term.op == "mod":
                whole, divisor = term.args
                is_fixed = divisor.names.isdisjoint(free)
                if is_fixed and whole not in pending and whole // divisor in told:
                    pending.append(whole)
        if before == (len(told), len(pending)):
            return {axis for axis in axes if axis in told}


def _are_digits(terms: list[tuple[Expr, int]]) -> bool:
    """Whether each term's weight is more than all the lighter terms can add up to."""
    reach = 0
    for term, weight in sorted(terms, key=lambda item: item[1]):
        low, high = span_of(term)
        if weight <= reach:
            return False
        reach += weight * (high - low)
    return reach < 2**64


def hull(
    value: Expr, moving: Collection[Index], unknown: Collection[object] = ()
) -> tuple[Expr, Expr]:
    """Bounds on a value while the `moving` variables take all their values.

    A term that depends on them through data, or on any `unknown` name, counts for its whole range.
    """
    terms, offset = terms_of(value)
    ends = []
    for term, _ in terms:
        exact = bounds.extremes(term, moving) if term.names.isdisjoint(unknown) else None
        ends.append(exact or tuple(map(index, span_of(term))))
    low = linear([(end[f < 0], f) for end, (_, f) in zip(ends, terms, strict=True)], offset)
    high = linear([(end[f > 0], f) for end, (_, f) in zip(ends, terms, strict=True)], offset)
    if not (bounds.is_exact(value) and bounds.is_exact(low) and bounds.is_exact(high)):
        return index(-(2**62)), index(2**62)
    return low, high
