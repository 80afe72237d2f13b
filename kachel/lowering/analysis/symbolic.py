"""Symbolic execution of the planner's arithmetic, by operator overloading.

Footprints and costs are computed by plain Python on integers. Given a `Symbolic` in the place of a
size, the same code builds the expression that it computes, which can then be written out as C. Such
code uses `least`, `most` and `select` where it would branch on a size.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache, partialmethod
from typing import Any, TypeVar

from kachel.ir import bounds, scalars
from kachel.ir.expr import (
    FALSE,
    TRUE,
    Apply,
    Const,
    Expr,
    Param,
    Sum,
    apply,
    cast,
    cond,
    const,
    known,
    map_operands,
    span_of,
    value_of,
)
from kachel.ir.intervals import Interval
from kachel.ir.kernel import Check
from kachel.ir.nodes import find
from kachel.ir.types import Type

N = TypeVar("N", int, float)

SATURATED = 2**53
"""A sum or a product of integers stops growing here, where an `f64` is still exact."""

_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "div": 1, "floordiv": 1}


class Symbolic:
    """An integer, a float or a truth value that is only known at run time."""

    def __init__(self, value: Expr, real: Expr | None = None) -> None:
        self.value = value
        self.real = real or cast(value, Type.F64)
        """As a float. That of a saturated integer is the result before it saturated."""

    def _binary(self, op: str, other: Any, *, is_reversed: bool = False) -> Any:
        return _compute(op, other, self) if is_reversed else _compute(op, self, other)

    __add__ = __radd__ = partialmethod(_binary, "add")
    __mul__ = __rmul__ = partialmethod(_binary, "mul")
    __sub__ = partialmethod(_binary, "sub")
    __rsub__ = partialmethod(_binary, "sub", is_reversed=True)
    __truediv__ = partialmethod(_binary, "div")
    __rtruediv__ = partialmethod(_binary, "div", is_reversed=True)
    __floordiv__ = partialmethod(_binary, "floordiv")
    __rfloordiv__ = partialmethod(_binary, "floordiv", is_reversed=True)
    __lt__, __gt__ = partialmethod(_binary, "lt"), partialmethod(_binary, "lt", is_reversed=True)
    __le__, __ge__ = partialmethod(_binary, "le"), partialmethod(_binary, "le", is_reversed=True)
    __and__ = __rand__ = partialmethod(_binary, "and")
    __or__ = __ror__ = partialmethod(_binary, "or")

    def __bool__(self) -> bool:
        raise TypeError("a branch on a run-time value; use select")


def symbolic(value: Expr, real: Expr | None = None) -> Any:
    """A plain number where the value is known, so that the arithmetic on it is folded."""
    if value.type is Type.INDEX and (ends := span_of(value))[0] == ends[1]:
        return ends[0]
    return value.value if isinstance(value, Const) else Symbolic(value, real)


def expression(number: Any) -> Expr:
    if isinstance(number, Symbolic):
        return number.value
    if isinstance(number, bool):
        return TRUE if number else FALSE
    if isinstance(number, float):
        return const(number, Type.F64)
    return const(max(-(2**63), min(number, 2**63 - 1)), Type.INDEX)


def _real(number: Any) -> Expr:
    return number.real if isinstance(number, Symbolic) else const(float(number), Type.F64)


def _compute(op: str, left: Any, right: Any) -> Any:
    a, b = expression(left), expression(right)
    if isinstance(b, Const) and op == "mul" and not b.value:
        return right
    if isinstance(b, Const) and b.value == _IDENTITIES.get(op):
        return symbolic(left.real) if b.type is Type.F64 else left
    if op == "div" or Type.F64 in (a.type, b.type):
        return symbolic(apply(op, _real(left), _real(right)))
    if op not in ("add", "sub", "mul", "floordiv"):
        return symbolic(apply(op, a, b))
    # A product is not multiplied out, as that would only lengthen the code.
    is_linear = op in ("add", "sub") or known(b) is not None
    if bounds.is_exact(value := Apply(op, (a, b), Type.INDEX)) or op == "floordiv":
        return symbolic(
            simpler if is_linear and bounds.is_exact(simpler := apply(op, a, b)) else value
        )
    if value.interval[0] >= SATURATED or value.interval[1] <= -SATURATED:
        return max(value.interval, key=abs)
    real = apply(op, _real(left), _real(right))
    low, high = (expression(max(-SATURATED, min(end, SATURATED))) for end in value.interval)
    return symbolic(apply("max", apply("min", cast(real, Type.INDEX), high), low), real)


def computed(op: str, operands: list[int]) -> Any:
    """An operation of the IR on indices. None if it is left to run time."""
    if not any(isinstance(operand, Symbolic) for operand in operands):
        return scalars.compute(op, list(operands), Type.INDEX)
    return math.prod(operands) if op == "mul" else symbolic(apply(op, *map(expression, operands)))


def limits(number: int) -> Interval:
    """The least and the greatest value that an integer can have."""
    return span_of(number.value) if isinstance(number, Symbolic) else (number, number)


def least(a: N, b: N) -> N:
    is_plain = not (isinstance(a, Symbolic) or isinstance(b, Symbolic))
    return min(a, b) if is_plain else _compute("min", a, b)


def most(a: N, b: N) -> N:
    is_plain = not (isinstance(a, Symbolic) or isinstance(b, Symbolic))
    return max(a, b) if is_plain else _compute("max", a, b)


def select(test: bool, then: N, otherwise: N) -> N:
    if not isinstance(test, Symbolic):
        return then if test else otherwise
    a, b = expression(then), expression(otherwise)
    a, b = (a, b) if a.type is b.type else (_real(then), _real(otherwise))
    return symbolic(cond(test.value, a, b))


def gcd(a: int, b: int) -> int:
    if isinstance(a, Symbolic) or isinstance(b, Symbolic):
        return most(symbolic(Apply("gcd", (expression(a), expression(b)), Type.INDEX)), 0)
    return math.gcd(a, b)


def largest_divisor(number: int, limit: int) -> int:
    """Of those up to `limit`, which is positive."""
    if isinstance(number, Symbolic) or isinstance(limit, Symbolic):
        call = Apply("largest_divisor", (expression(number), expression(limit)), Type.INDEX)
        return most(least(symbolic(call), limit), 1)
    return next(n for n in range(min(limit, number), 0, -1) if not number % n) if number else limit


def is_decided(value: Expr, sizes: Mapping[Param, int]) -> bool:
    """Whether `evaluate` can give it."""
    if not (value.type is Type.INDEX and value.names and value.names <= sizes.keys()):
        return False
    operations = (scalars.can_compute(x.op, x.args[0].type) for x in find(value, Apply))
    return all(operations) and not find(value, Check)


def evaluate(value: Expr, sizes: Mapping[Param, int]) -> int:
    """The value of an expression of sizes alone."""
    if not any(isinstance(sizes[param], Symbolic) for param in find(value, Param)):
        return int(value_of(value, sizes))

    @cache
    def visit(part: Expr) -> Any:
        match part:
            case Param():
                return sizes[part]
            case Sum(terms, offset):
                return sum(visit(term) * factor for term, factor in terms) + offset
            case Apply("mul", args, Type.INDEX):
                return math.prod(map(visit, args))
        return symbolic(map_operands(part, lambda each: cast(expression(visit(each)), each.type)))

    result: int = visit(value)
    return result
