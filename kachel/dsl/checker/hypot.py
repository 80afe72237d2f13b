"""The length of a vector of two floats, and its square."""

from __future__ import annotations

import math

from kachel.ir import expr as e
from kachel.ir.types import Type


def hypot(x: e.Expr, y: e.Expr) -> e.Expr:
    """Very large and very small sides are scaled by a power of two, so that their squares fit."""
    edge, shift = (2.0**50, 2.0**90) if x.type is Type.F32 else (2.0**450, 2.0**700)
    sides = [e.apply("abs", side) for side in (x, y)]
    size, infinity = e.apply("add", *sides), e.const(math.inf, x.type)
    is_small = e.apply("lt", size, e.const(1 / edge, x.type))
    is_large = e.apply("lt", e.const(edge, x.type), size)

    def scaled(value: e.Expr, if_small: float) -> e.Expr:
        small, large, other = (e.const(factor, x.type) for factor in (if_small, 1 / if_small, 1))
        return e.apply("mul", value, e.cond(is_small, small, e.cond(is_large, large, other)))

    squares = [e.apply("mul", scaled(side, shift), scaled(side, shift)) for side in sides]
    length = scaled(e.apply("sqrt", e.apply("add", *squares)), 1 / shift)
    is_infinite = e.apply("or", *(e.apply("eq", side, infinity) for side in sides))
    return e.cond(is_infinite, infinity, length)  # Even beside a NaN.


def square(value: e.Expr) -> e.Expr:
    """That of a `hypot`, such as the power of a complex signal, needs no root and no scaling."""
    match value:
        case e.Cond(e.Apply("or", (e.Apply("eq", one), e.Apply("eq", other)))):
            sides = [side for side in (*one, *other) if isinstance(side, e.Apply)]
            if len(sides) == 2 and all(x.op == "abs" and x.type is value.type for x in sides):
                x, y = (side.args[0] for side in sides)
                if value in (hypot(x, y), hypot(y, x)):
                    total = e.apply("add", e.apply("mul", x, x), e.apply("mul", y, y))
                    return e.cond(value.test, value.then, total)
    return e.apply("mul", value, value)
