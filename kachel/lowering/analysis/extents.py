"""Extents as functions of the tile sizes, quick enough for a search."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice

from kachel.ir import bounds
from kachel.ir.expr import Apply, Cond, Expr, Index, Param, Sum, span_of, terms_of
from kachel.ir.types import Type
from kachel.lowering.analysis.iteration_counts import Sizes

WHOLE = 2**40
"""A size that leaves any axis in one piece."""

_MAX_CEILINGS = 8


def most(value: Expr, sizes: Sizes) -> int:
    """A bound on an extent in every iteration, if these parameters have these values."""
    return max(0, _Spans(sizes)(value)[1])


class Remembered:
    """A measure of extents, computed once for each value of the tile sizes that they use."""

    def __init__(self, measure: Callable[[Expr, Sizes], int]) -> None:
        self.measure = measure
        self.known: dict[Expr, tuple[list[Param], dict[tuple[int, ...], int]]] = {}

    def __call__(self, value: Expr, sizes: Sizes) -> int:
        if value not in self.known:
            self.known[value] = [param for param in sizes if param in value.names], {}
        params, results = self.known[value]
        key = tuple([sizes[param] for param in params])
        if key not in results:
            results[key] = self.measure(value, sizes)
        return results[key]


class _Spans:
    """Like `bounds.span_of`, with no new nodes."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.known: dict[Expr, tuple[int, int]] = {}

    def __call__(self, value: Expr) -> tuple[int, int]:
        if not value.names or value.type is not Type.INDEX:
            return span_of(value)
        if value not in self.known:
            (low, high), (least, greatest) = self.unwrapped(value), Type.INDEX.limits
            is_exact = least <= low and high <= greatest
            self.known[value] = (low, high) if is_exact else (least, greatest)
        return self.known[value]

    def unwrapped(self, value: Expr) -> tuple[int, int]:
        match value:
            case Param() if value in self.sizes:
                return self.sizes[value], self.sizes[value]
            case Index():
                return 0, max(0, self(value.stop)[1] - 1)
            case Apply("min" | "max" as op, (left, right)):
                low, high = map(min if op == "min" else max, self(left), self(right))
                return low, high
            case Sum():
                low, high = self.sum(value)
                if max(-low, high) < 2**62:
                    high = min([high, *[self.sum(each)[1] for each in _ceilings(value)]])
                return low, high
            case Cond(_, then, otherwise):
                ends = [*self(then), *self(otherwise)]
                return min(ends), max(ends)
            case Apply("mul" | "floordiv" as op, (left, right)):
                lefts, rights = self(left), self(right)
                if op == "mul" or rights[0] > 0:
                    corners = [a * b if op == "mul" else a // b for a in lefts for b in rights]
                    return min(corners), max(corners)
        return span_of(value)

    def sum(self, value: Expr) -> tuple[int, int]:
        terms, low = terms_of(value)
        high = low
        for term, factor in terms:
            ends = self(term)
            low, high = low + factor * ends[factor < 0], high + factor * ends[factor > 0]
        return low, high


@lru_cache(maxsize=256)
def _ceilings(value: Sum) -> tuple[Expr, ...]:
    """Upper bounds in which a position cancels.

    `min(start + 5, H) - max(start - 1, 0)`, a halo clipped to its input, is at most 6.
    """

    def expand(part: Expr) -> Iterator[Expr]:
        for term, factor in terms_of(part)[0]:
            if isinstance(term, Apply) and term.op == ("min" if factor > 0 else "max"):
                for operand in filter(bounds.is_exact, term.args):
                    yield from expand(part + (operand - term) * factor)
                return
        yield part

    has_two_ends = {factor > 0 for term, factor in value.terms if _moves(term)} == {True, False}
    is_small = all(abs(number) < 2**20 for number in (value.offset, *dict(value.terms).values()))
    is_clipped = any(isinstance(term, Apply) for term, _ in value.terms)
    if has_two_ends and is_small and is_clipped:
        return tuple(islice(expand(value), _MAX_CEILINGS))
    return ()


def _moves(term: Expr) -> bool:
    return not all(isinstance(name, Param) for name in term.names)
