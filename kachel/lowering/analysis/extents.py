"""Upper bounds on extents for given tile sizes, quick enough for a search."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache, reduce
from itertools import islice

from kachel.ir import bounds
from kachel.ir.expr import Apply, Const, Expr, Index, Param, Sum, interval, known, span_of, terms_of
from kachel.ir.intervals import Interval, contains
from kachel.ir.types import Type
from kachel.lowering.analysis.iteration_counts import Sizes
from kachel.lowering.analysis.symbolic import evaluate, is_decided, least, limits, most

WHOLE = 2**40
"""A size that leaves any axis in one piece."""

_MAX_CEILINGS = 8


def upper_bound(value: Expr, sizes: Sizes) -> int:
    """An upper bound on an extent in every iteration, by interval arithmetic with these sizes."""
    spans: dict[Expr, Interval] = {}

    def unwrapped(part: Expr) -> Interval:
        """`interval`, spelled out for the operations whose ends may be `Symbolic`."""
        match part:
            case Param() if part in sizes:
                return sizes[part], sizes[part]
            case Sum():
                return interval(part, span)
            case Index():
                step = known(part.step) or 1
                return 0, most(0, span(part.stop)[1] - 1) // step * step
            case Apply("min" | "max" as op, (left, right)):
                low, high = map(least if op == "min" else most, span(left), span(right))
                return low, high
            case Apply("floordiv", (top, Const(int(by)))) if by > 0:
                return span(top)[0] // by, span(top)[1] // by
            case Apply("mul", (left, right)) if min(hull(left)[0], hull(right)[0]) >= 0:
                return span(left)[0] * span(right)[0], span(left)[1] * span(right)[1]
        if is_decided(part, sizes):
            return (exact := evaluate(part, sizes)), exact
        return interval(part, hull)

    def span(part: Expr) -> Interval:
        if not part.names or part.type is not Type.INDEX:
            return span_of(part)
        if part not in spans:
            low, high = unwrapped(part)
            if isinstance(part, Sum) and max(-limits(low)[0], limits(high)[1]) < 2**62:
                high = reduce(least, [unwrapped(each)[1] for each in _ceilings(part)], high)
            is_exact = contains(Type.INDEX.limits, (limits(low)[0], limits(high)[1]))
            spans[part] = (low, high) if is_exact else Type.INDEX.limits
        return spans[part]

    def hull(part: Expr) -> Interval:
        low, high = span(part)
        return limits(low)[0], limits(high)[1]

    return most(0, span(value)[1])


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
