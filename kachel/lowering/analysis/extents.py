"""Upper bounds on extents for given tile sizes, quick enough for a search."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice

from kachel.ir import bounds
from kachel.ir.expr import Apply, Expr, Param, Sum, interval, span_of, terms_of
from kachel.ir.intervals import Interval, wrapped
from kachel.ir.types import Type
from kachel.lowering.analysis.iteration_counts import Sizes

WHOLE = 2**40
"""A size that leaves any axis in one piece."""

_MAX_CEILINGS = 8


def upper_bound(value: Expr, sizes: Sizes) -> int:
    """An upper bound on an extent in every iteration, by interval arithmetic with these sizes."""
    spans: dict[Expr, Interval] = {}

    def unwrapped(part: Expr) -> Interval:
        if isinstance(part, Param) and part in sizes:
            return sizes[part], sizes[part]
        return interval(part, span)

    def span(part: Expr) -> Interval:
        if not part.names or part.type is not Type.INDEX:
            return span_of(part)
        if part not in spans:
            low, high = unwrapped(part)
            if isinstance(part, Sum) and max(-low, high) < 2**62:
                high = min([high, *[unwrapped(each)[1] for each in _ceilings(part)]])
            spans[part] = wrapped((low, high), Type.INDEX)
        return spans[part]

    return max(0, span(value)[1])


class Memoised:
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


@lru_cache(maxsize=256)
def _ceilings(value: Sum) -> tuple[Expr, ...]:
    """Symbolic upper bounds in which a loop variable cancels, which intervals alone would miss.

    `min(start + 5, H) - max(start - 1, 0)`, a halo clipped to its input, is at most 6.
    """

    def expand(part: Expr) -> Iterator[Expr]:
        for term, factor in terms_of(part)[0]:
            if isinstance(term, Apply) and term.op == ("min" if factor > 0 else "max"):
                for operand in filter(bounds.is_exact, term.args):
                    yield from expand(part + (operand - term) * factor)
                return
        yield part

    moving = [f for term, f in value.terms if not all(isinstance(n, Param) for n in term.names)]
    has_two_ends = {factor > 0 for factor in moving} == {True, False}
    is_small = all(abs(number) < 2**20 for number in (value.offset, *dict(value.terms).values()))
    found = islice(expand(value), _MAX_CEILINGS) if has_two_ends and is_small else ()
    return tuple(each for each in found if each is not value)
