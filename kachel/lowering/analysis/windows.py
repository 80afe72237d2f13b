"""Footprints that move with a tile: how far a subscript strays from a multiple of its axis."""

from __future__ import annotations

import math
from collections.abc import Iterable
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from kachel.ir import bounds
from kachel.ir.expr import ZERO, Apply, Cond, Const, Expr, Index, negate, span_of, terms_of
from kachel.ir.kernel import Check
from kachel.lowering.analysis.regions import slacks_of

_MAX_DEPTH = 24


class Drift(NamedTuple):
    """At every point, a subscript is from `slope * axis + low` to `slope * axis + high`."""

    slope: Fraction
    low: Fraction
    high: Fraction

    @property
    def is_exact(self) -> bool:
        """Whether the subscript is the axis plus a constant."""
        return self.slope == 1 and self.low == self.high


class Window(NamedTuple):
    """For the tile from `a` to `b`: the range from `scale * a + low` to `scale * b + high`.

    The ends of tiles must be multiples of the denominator of `scale`.
    """

    scale: Fraction = Fraction(1)
    low: int = 0
    high: int = 0

    @property
    def halo(self) -> int:
        """By how much the ranges of neighbouring tiles overlap."""
        return self.high - self.low

    @property
    def fresh(self) -> Window:
        """Without what the tile before has covered."""
        return self._replace(low=self.high)

    def shifted(self, offset: int) -> Window:
        return Window(self.scale, self.low + offset, self.high + offset)

    def through(self, drift: Drift) -> Window:
        """The values of a subscript while its axis covers this window."""
        low = math.ceil(drift.slope * self.low + drift.low)
        high = math.floor(drift.slope * (self.high - 1) + drift.high) + 1
        return Window(self.scale * drift.slope, low, max(low, high))


def covering(windows: Iterable[Window]) -> Window | None:
    """The smallest window that holds them all. None if they move at different speeds."""
    scales, lows, highs = zip(*windows, strict=True)
    return Window(scales[0], min(lows), max(highs)) if len(set(scales)) == 1 else None


@lru_cache(maxsize=4096)
def drift_of(subscript: Expr, axis: Index) -> Drift | None:
    """None unless it moves forwards. It may be clamped, mirrored, strided, divided or jittered."""
    subscript = unguarded(subscript)
    if axis not in subscript.names or subscript.depth > _MAX_DEPTH + axis.depth:
        return None
    slope = max(_slopes(subscript, axis))
    if slope <= 0 or max(slope.numerator, slope.denominator) >= 2**20:
        return None
    gap = subscript * slope.denominator - axis * slope.numerator
    low, high = -_greatest(-gap, axis, ()), _greatest(gap, axis, ())
    if max(-low, high) >= 2**40 or not bounds.is_exact(subscript):
        return None
    return Drift(slope, Fraction(low, slope.denominator), Fraction(high, slope.denominator))


def unguarded(subscript: Expr) -> Expr:
    """A data-dependent subscript without the guard that makes it 0 if it is out of range."""
    match subscript:
        case Cond(Check(), inner, otherwise) if otherwise is ZERO:
            return inner
    return subscript


def _pieces(term: Expr) -> tuple[Expr, ...]:
    """The values between which a piecewise term chooses."""
    match term:
        case Apply("min" | "max", args):
            return args
        case Apply("abs", (inner,)):
            return inner, -inner
        case Cond(_, then, otherwise):
            return then, otherwise
    return ()


def _slopes(value: Expr, axis: Index) -> set[Fraction]:
    """The slope of each piece of a value. A term that is not piecewise linear counts as level."""
    totals = {Fraction(0)}
    for term, factor in terms_of(value)[0]:
        match term:
            case Apply("floordiv", (top, Const(int(divisor)))) if divisor:
                own = {slope / divisor for slope in _slopes(top, axis)}
            case _:
                own = {slope for piece in _pieces(term) for slope in _slopes(piece, axis)}
        own = own or {Fraction(term is axis)}
        totals = {total + slope * factor for total in totals for slope in own}
    return totals


def _greatest(value: Expr, axis: Index, facts: tuple[Expr, ...]) -> int:
    """An upper bound, by splitting into the cases of each piecewise term. No fact is negative."""
    for term, factor in terms_of(value)[0]:
        if axis not in term.names or not all(map(bounds.is_exact, (term, *_pieces(term)))):
            continue
        rest = value - term * factor
        match term:
            case Cond(test, then, otherwise):
                arms = (then, test), (otherwise, negate(test))
                return max(_greatest(rest + v * factor, axis, facts + _facts(t)) for v, t in arms)
            case Apply("floordiv", (top, Const(int(by)))) if 0 < by < 2**20 and bounds.is_exact(
                top
            ):
                most = top * factor if factor > 0 else (top - (by - 1)) * factor
                return _greatest(rest * by + most, axis, facts) // by
            case Apply(op) if pieces := _pieces(term):
                pick = min if (op == "min") == (factor > 0) else max
                return pick(_greatest(rest + piece * factor, axis, facts) for piece in pieces)
    # Adding a fact cannot lower a value. Twice a mirror's test cancels the axis in its image.
    relaxed = [value, *(value + fact * times for fact in facts for times in (1, 2))]
    tops = (bounds.extremes(each, [axis]) or (each, each) for each in relaxed)
    return min(span_of(top)[1] for _, top in tops)


def _facts(test: Expr) -> tuple[Expr, ...]:
    """Values that are not negative where a test holds."""
    match test:
        case Apply("xor", (Apply("lt" | "le") as opposite, Const(True))):
            return tuple(-slack - 1 for slack in slacks_of(opposite) if slack)
    return tuple(filter(None, slacks_of(test)))
