"""Convex parts of a box, such as triangles and bands: which tiles meet them, and how many."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from kachel.ir.affine import Affine, affine
from kachel.ir.expr import (
    TRUE,
    ZERO,
    Apply,
    Cond,
    Const,
    Expr,
    Index,
    all_of,
    apply,
    span_of,
    terms_of,
)
from kachel.ir.kernel import Check, Load, is_in_range
from kachel.ir.nodes import find
from kachel.ir.program import Role
from kachel.ir.types import Type
from kachel.lowering.analysis.footprints import Ranges, covered
from kachel.lowering.analysis.iteration_counts import typical

_MAX_SLACKS = 8
_SAMPLES = 32
_IRRATIONALS = 0.618034, 0.414214, 0.732051, 0.302776
"""Their multiples, modulo 1, spread samples evenly over a box."""


@dataclass(frozen=True)
class Region:
    """The points where no slack is negative. With no slack, that is the whole box."""

    slacks: tuple[Affine, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.slacks)

    def __and__(self, other: Region) -> Region:
        return Region(self.slacks + tuple(s for s in other.slacks if s not in self.slacks))

    def meets(self, ranges: Ranges) -> Expr:
        """A test that fails only if a box lies outside."""
        return all_of(apply("le", ZERO, extremes_of(slack, ranges)[1]) for slack in self.slacks)

    def contains(self, ranges: Ranges) -> Expr:
        return all_of(apply("le", ZERO, extremes_of(slack, ranges)[0]) for slack in self.slacks)

    def share(self, extents: Mapping[Index, int], tile: Mapping[Index, int]) -> float:
        """The fraction of a box that is in tiles which meet the region. It is never 0.

        It is exact along one axis, so that a narrow band is not missed, and sampled on the others.
        """
        if not self.slacks:
            return 1
        along, *others = dict.fromkeys(axis for slack in self.slacks for axis in slack.steps)
        length, total = extents[along], 1.0
        bases = [
            typical(slack.base) + sum(abs(n) * (tile[a] - 1) / 2 for a, n in slack.steps.items())
            for slack in self.slacks
        ]
        for sample in range(_SAMPLES):
            point = {
                axis: (sample + 0.5) * _IRRATIONALS[n % len(_IRRATIONALS)] % 1 * (extents[axis] - 1)
                for n, axis in enumerate(others)
            }
            low, high = 0.0, length - 1.0
            for slack, base in zip(self.slacks, bases, strict=True):
                rest = base + sum(slack.steps.get(axis, 0) * at for axis, at in point.items())
                if (step := slack.steps.get(along, 0)) > 0:
                    low = max(low, -rest / step)
                elif step or rest < 0:
                    high = min(high, -rest / step if step else -1)
            total += max(0, high - low + 1)
        return min(1, total / (_SAMPLES * length))


def extremes_of(slack: Affine, ranges: Ranges) -> tuple[Expr, Expr]:
    """Its least and its greatest value in a box that is not empty."""
    values = covered(slack.steps, ranges)
    return slack.base + values.start, slack.base + values.stop - 1


def region_of(test: Expr, axes: Collection[Index]) -> Region | None:
    """Where a test holds, if it is a conjunction of inequalities that are affine in `axes`."""
    forms = [slack and affine(slack, axes) for slack in slacks_of(test)]
    slacks = tuple(form for form in forms if form and form.steps and not form.irregular)
    return Region(slacks) if len(slacks) == len(forms) <= _MAX_SLACKS else None


def slacks_of(test: Expr) -> Iterator[Expr | None]:
    """A conjunction as the left sides of inequalities `x >= 0`. None for any other conjunct."""
    match test:
        case Apply("and", (left, right)) | Cond(left, right, Const(False)):
            yield from (*slacks_of(left), *slacks_of(right))
        case Apply("xor", (Apply("lt" | "le" as op, (low, high)), other)) if other is TRUE:
            is_index = low.type is Type.INDEX
            yield from _slacks(high, low, is_strict=op == "le") if is_index else [None]
        case Apply("lt" | "le" as op, (low, high)) if low.type is Type.INDEX:
            yield from _slacks(low, high, is_strict=op == "lt")
        case _:
            yield None


def _slacks(low: Expr, high: Expr, *, is_strict: bool) -> list[Expr | None]:
    """`abs(d) <= w` is two inequalities, and so are `max(a, b) <= k` and `k < min(a, b)`."""
    parts = find((low, high), Expr)
    # An input's element, such as the length of a sequence, can be read ahead of the loops.
    varying = (x for x in parts if isinstance(x, Load) and not _is_fixed(x))
    if any(varying) or any(isinstance(x, Check) for x in parts) or not _are_small((low, high)):
        return [None]
    slacks = [high - low - is_strict]
    while len(slacks) <= _MAX_SLACKS and (slack := next(filter(_cases, slacks), None)):
        slacks.remove(slack)
        slacks += _cases(slack)
    return [*slacks]


def _cases(slack: Expr) -> list[Expr]:
    """Two values of which a slack is the lesser, if it has a term that makes it so."""
    for term, factor in terms_of(slack)[0]:
        if isinstance(term, Apply) and term.op in (("min",) if factor > 0 else ("max", "abs")):
            cases = (term.args[0], -term.args[0]) if term.op == "abs" else term.args
            if _are_small(cases):
                return [slack + (case - term) * factor for case in cases]
    return []


def _is_fixed(element: Load) -> bool:
    return element.buffer.role is Role.INPUT and is_in_range(element)


def _are_small(values: Iterable[Expr]) -> bool:
    """Whether they and their terms are far from wrapping."""
    parts = (part for value in values for part in (value, *dict(terms_of(value)[0])))
    return all(abs(end) < 2**60 for part in parts for end in span_of(part))
