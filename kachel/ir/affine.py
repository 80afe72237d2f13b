"""How subscripts move with loop variables: the one analysis behind every pass."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from kachel.ir.expr import Expr, Index, linear, terms_of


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
