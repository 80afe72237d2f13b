"""Value range analysis: proofs about integer expressions, from the ranges of their variables."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import cache, lru_cache

from kachel.ir import expr as e
from kachel.ir.expr import span_of
from kachel.ir.intervals import contains
from kachel.ir.types import Type

_MAX_PROOF_STEPS = 64
_Ends = tuple[e.Expr, e.Expr]


def is_exact(value: e.Expr) -> bool:
    """Whether an integer expression is sure not to wrap."""
    return contains(value.type.limits, value.interval)


def at_most(low: e.Expr, high: e.Expr, gap: int = 0) -> bool:
    """Whether `low + gap <= high` is proved, taking it that neither side wraps."""
    if low.interval[1] + gap <= high.interval[0]:
        return True
    if low.interval[0] + gap > high.interval[1]:
        return False
    if not (low.names and high.names) and len(low.names | high.names) < 2:
        return False  # Intervals lose nothing unless names depend on each other, as a tile's do.
    if max(map(abs, (*low.interval, *high.interval))) >= 2**62 and not _has_small_parts(low, high):
        return False
    return _is_proved_nonnegative(high - low - gap)


@lru_cache(maxsize=4096)
def _is_proved_nonnegative(value: e.Expr) -> bool:
    """The copies of an unrolled body ask the same questions many times."""
    return _is_nonnegative(value, iter(range(_MAX_PROOF_STEPS)))


def _has_small_parts(*values: e.Expr) -> bool:
    """Whether sums and small multiples of these can be formed with no coefficient wrapping."""
    return all(
        abs(number) < 2**31
        for terms, offset in map(e.terms_of, values)
        for number in (offset, *(factor for _, factor in terms))
    )


def _is_nonnegative(value: e.Expr, steps: Iterator[int]) -> bool:
    """Replace the deepest term by a bound on it, again and again, until the interval decides."""
    if value.interval[0] >= 0:
        return True
    terms = [item for item in e.terms_of(value)[0] if not isinstance(item[0], e.Param)]
    if not terms or value.interval[1] < 0 or next(steps, None) is None:
        return False
    term, factor = max(terms, key=lambda item: item[0].depth)
    rest = value - term * factor

    def holds_with(bound: e.Expr) -> bool:
        return _has_small_parts(value, bound) and _is_nonnegative(rest + bound * factor, steps)

    match term:
        case e.Index() if factor < 0 and is_exact(term.stop) and holds_with(term.stop - 1):
            return True
        case e.Apply("min" | "max", args) if all(map(is_exact, args)):
            if (any if (term.op == "min") == (factor < 0) else all)(map(holds_with, args)):
                return True
        case e.Apply("mod", (_, divisor)) if factor < 0 and span_of(divisor)[0] > 0:
            if holds_with(divisor - 1):
                return True
        case e.Apply("floordiv", (top, e.Const(int(by)))) if 0 < by < 2**31 and is_exact(top):
            least = top * factor if factor < 0 else (top - (by - 1)) * factor
            if _has_small_parts(value, top) and _is_nonnegative(rest * by + least + by - 1, steps):
                return True
        case e.Apply("mul"):
            *others, last = sorted(e.factors_of(term), key=lambda part: part.depth)
            scale = e.product(others)
            is_subtracted = factor < 0 and span_of(scale)[0] >= 0 and is_exact(term)
            stop = last.stop if isinstance(last, e.Index) else None
            if is_subtracted and stop and is_exact(stop) and holds_with((stop - 1) * scale):
                return True
    bound = span_of(term)[factor < 0]
    return abs(bound * factor) < 2**61 and _is_nonnegative(rest + bound * factor, steps)


def extremes(value: e.Expr, axes: Collection[e.Index], trusting: bool = False) -> _Ends | None:
    """Expressions for the least and greatest value over `axes`, none of which may be empty.

    They are reached if each axis occurs once. None if the value depends on the axes through data.
    They hold if neither they nor the value wrap. Unless `trusting`, an inner wrap gives None.
    """

    @cache
    def of_part(part: e.Expr) -> _Ends | None:
        ends = _extremes(part, axes, trusting, of_part)
        is_safe = (
            trusting or part.names.isdisjoint(axes) or all(map(is_exact, (part, *(ends or ()))))
        )
        return ends if is_safe else None

    return _extremes(value, axes, trusting, of_part)


def _extremes(
    value: e.Expr,
    axes: Collection[e.Index],
    trusting: bool,
    of_part: Callable[[e.Expr], _Ends | None],
) -> _Ends | None:
    if value.names.isdisjoint(axes):
        return value, value
    match value:
        case e.Index() if value in axes:
            stop = of_part(value.stop)
            return stop and (e.ZERO, stop[1] - 1)
        case e.Sum():
            parts = [(ends, f) for term, f in value.terms if (ends := of_part(term))]
            if len(parts) == len(value.terms):
                low = e.linear([(ends[factor < 0], factor) for ends, factor in parts], value.offset)
                return low, e.linear([(ends[f > 0], f) for ends, f in parts], value.offset)
        case e.Apply("mod", (_, divisor)) if divisor.names.isdisjoint(axes):
            return (e.ZERO, divisor - 1) if span_of(divisor)[0] > 0 else None
        case e.Apply("mul" | "floordiv" | "min" | "max" as op, (left, right), Type.INDEX):
            lefts, rights = of_part(left), of_part(right)
            if lefts and rights and (op != "floordiv" or rights[0] is rights[1]):
                low = high = e.apply(op, lefts[0], rights[0])
                for corner in (e.apply(op, a, b) for a in lefts for b in rights):
                    if not (trusting or is_exact(corner)):
                        return None
                    low, high = e.minimum(low, corner), e.maximum(high, corner)
                return low, high
    return None
