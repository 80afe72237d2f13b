"""Interval arithmetic on floats, which bounds the integers that they are cast to.

Rounding is monotonic, so an operation on the ends of its operands gives the ends of its result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

from kachel.ir import intervals, scalars
from kachel.ir.expr import Apply, Cond, Const, Expr
from kachel.ir.intervals import Interval
from kachel.ir.kernel import Load
from kachel.ir.program import Buffer, Read
from kachel.ir.types import Type

_MONOTONIC = frozenset({"add", "sub", "mul", "div", "neg", "floor", "ceil", "round", "sqrt"})
"""In each operand, wherever they are defined."""
_MARGIN = 1 + 2**-20
"""Above the rounding of any conversion from an integer to `f32`."""


class FloatRange(NamedTuple):
    low: float = -math.inf
    high: float = math.inf
    may_be_nan: bool = True

    def union(self, other: FloatRange) -> FloatRange:
        either = self.may_be_nan or other.may_be_nan
        return FloatRange(min(self.low, other.low), max(self.high, other.high), either)

    def truncated(self, type: Type) -> Interval:
        """After a cast to an integer type, which saturates and turns NaN into 0."""
        low, high = (int(scalars.convert(end, type)) for end in (self.low, self.high))
        return intervals.union((low, high), (0, 0)) if self.may_be_nan else (low, high)


class FloatRanges:
    def __init__(
        self, integers: Callable[[Expr], Interval], stored: Mapping[Buffer, Sequence[Expr]]
    ) -> None:
        """`stored` has every value that is assigned to some scalars."""
        self.integers, self.stored = integers, stored
        self.known: dict[Expr, FloatRange] = {}

    def __call__(self, value: Expr) -> FloatRange:
        if value not in self.known:
            self.known[value] = FloatRange()  # This is what a scalar sees of itself.
            if value.type in (Type.F32, Type.F64):
                self.known[value] = self.compute(value)
        return self.known[value]

    def compute(self, value: Expr) -> FloatRange:
        match value:
            case Const(number) if not math.isnan(number):
                return FloatRange(number, number, False)
            case Load(buffer) | Read(buffer, _, None):
                values = buffer.values or self.stored.get(buffer)
                return reduce(FloatRange.union, map(self, values)) if values else FloatRange()
            case Cond(Apply("lt", pair), then, Const() as bound) if {then, bound} == set(pair):
                # A minimum or a maximum that takes its constant in place of NaN.
                op, limit = "min" if then is pair[0] else "max", self(bound)
                return _applied(
                    op, [self(then)._replace(may_be_nan=False), limit], value.type
                ).union(limit)
            case Cond(_, then, otherwise):
                return self(then).union(self(otherwise))
            case Apply("cast", (operand,), type):
                return self.converted(operand, type)
            case Apply("sub", (whole, Apply("floor", (same,)))) if whole is same:
                low, high, may_be_nan = self(whole)
                return FloatRange(0.0, 1.0, may_be_nan or math.isinf(low) or math.isinf(high))
            case Apply(op, args, type):
                return _applied(op, [self(arg) for arg in args], type)
        return FloatRange()

    def converted(self, value: Expr, to: Type) -> FloatRange:
        if value.type.is_float:
            low, high, may_be_nan = self(value)
            return FloatRange(scalars.convert(low, to), scalars.convert(high, to), may_be_nan)
        ends = self.integers(value)
        if max(map(abs, ends)) > 2**53:  # Python would round these twice.
            return FloatRange(min(ends[0], 0) * _MARGIN, max(ends[1], 0) * _MARGIN, False)
        return FloatRange(scalars.convert(ends[0], to), scalars.convert(ends[1], to), False)


def _applied(op: str, operands: list[FloatRange], type: Type) -> FloatRange:
    may_be_nan = any(operand.may_be_nan for operand in operands)
    lows, highs, _ = zip(*operands, strict=True)
    if op in ("min", "max"):
        pick = min if op == "min" else max
        return FloatRange(pick(lows), pick(highs), may_be_nan)
    if op == "abs":
        return FloatRange(max(0.0, lows[0], -highs[0]), max(-lows[0], highs[0]), may_be_nan)
    is_finite = all(map(math.isfinite, lows + highs))
    if op not in _MONOTONIC or not is_finite or (op == "div" and lows[1] <= 0 <= highs[1]):
        return FloatRange()
    if op == "sqrt" and lows[0] < 0:
        return FloatRange(0.0, _applied(op, [FloatRange(0.0, max(0.0, highs[0]))], type).high)
    corners = product(*zip(map(float, lows), map(float, highs), strict=True))
    ends = [scalars.compute(op, list(corner), type) or 0.0 for corner in corners]
    return FloatRange(min(ends), max(ends), may_be_nan)
