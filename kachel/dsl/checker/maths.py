"""The built-in functions of real scalars."""

from __future__ import annotations

import math

from kachel.dsl.checker import arithmetic
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import Entity, Items, Scalar, weak
from kachel.errors import Where
from kachel.ir import expr as e
from kachel.ir import scalars

ARGUMENT_COUNTS = {
    **dict.fromkeys([*scalars.FUNCTIONS, "abs", "isnan", "isinf", "isfinite", "unlikely"], (1, 1)),
    **dict.fromkeys(["pow", "divmod"], (2, 2)),
    "fma": (3, 3),
}
"""The least and the most that each function takes."""


def call(context: Context, word: str, operands: list[Scalar], where: Where) -> Entity:
    kind = arithmetic.numeric(arithmetic.common(operands, where))
    first, last = operands[0], operands[-1]
    match word:
        case "pow":
            return arithmetic.operator("**", first, last, context.fresh, where)
        case "divmod":
            return Items([arithmetic.binary(op, first, last, where) for op in ("floordiv", "mod")])
        case "fma" if not kind.type.is_float:
            product = arithmetic.operate("mul", kind, *operands[:2])
            return arithmetic.operate("add", kind, product, last)
        case "fma" | "abs":
            return arithmetic.operate(word, kind, *operands)
        case "unlikely":
            return Scalar(e.apply(scalars.UNLIKELY, arithmetic.truth(first)))
        case "isnan":
            return Scalar(arithmetic.compare("!=", first, first, where))
        case "isinf" | "isfinite":
            size = arithmetic.operate("abs", arithmetic.real(kind), first)
            sign = "==" if word == "isinf" else "<"
            return Scalar(arithmetic.compare(sign, size, weak(math.inf), where))
    return arithmetic.operate(word, arithmetic.real(kind), first)
