"""The built-in functions of real scalars."""

from __future__ import annotations

import math
from collections.abc import Callable

from kachel.dsl import limits
from kachel.dsl.checker import arithmetic
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.hypot import hypot
from kachel.dsl.checker.values import DATA, Entity, Items, Scalar, weak
from kachel.errors import CompileError, Where
from kachel.ir import expr as e
from kachel.ir import scalars
from kachel.ir.types import Type


def call(context: Context, word: str, operands: list[Scalar], where: Where) -> Entity:
    if word == "random" or word in scalars.BIT_COUNTS:
        return _on_bits(word, operands, where)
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
        case "clamp":
            raised = arithmetic.operate("max", kind, *operands[:2])
            return arithmetic.operate("min", kind, raised, last)
        case "sign":
            return Scalar(_sign(arithmetic.convert(first.expr, kind.type)), kind.strength)
        case "unlikely":
            return Scalar(e.apply(scalars.UNLIKELY, arithmetic.truth(first)))
        case "isnan":
            return Scalar(arithmetic.compare("!=", first, first, where))
        case "isinf" | "isfinite":
            size = arithmetic.operate("abs", arithmetic.real(kind), first)
            sign = "==" if word == "isinf" else "<"
            return Scalar(arithmetic.compare(sign, size, weak(math.inf), where))
    kind = arithmetic.real(kind)
    values = [arithmetic.convert(operand.expr, kind.type) for operand in operands]
    result = COMPOSITE[word](*values) if word in COMPOSITE else e.apply(word, *values)
    return Scalar(result, kind.strength)


def _on_bits(word: str, operands: list[Scalar], where: Where) -> Scalar:
    for operand in operands:
        if operand.kind.type.is_float:
            message = f"{word} takes integers, not {operand.declared}: convert it with i64(...)"
            raise CompileError.at(where, message)
    if word == "random":
        arguments = [e.cast(operand.expr, Type.I64) for operand in operands]
        return Scalar(e.apply(word, *arguments, type=Type.F32))
    # The bits are those of the type that the operand was read or cast as.
    size = operands[0].origin.bytes
    bits = e.cast(e.cast(operands[0].expr, Type(f"u{8 * size}")), DATA.type)
    count = e.apply(word, bits)
    if word == "clz" and size < 8:
        count = e.apply("sub", count, e.const(64 - 8 * size, DATA.type))
    return Scalar(count, DATA.strength)


def _sign(x: e.Expr) -> e.Expr:
    zero, one, minus_one = (e.const(number, x.type) for number in (0, 1, -1))
    if x.type.is_float:
        rest = e.cond(e.apply("lt", x, zero), minus_one, e.apply("abs", x))
        return e.cond(e.apply("lt", zero, x), one, rest)
    return e.apply("min", x if x.type.is_unsigned else e.apply("max", x, minus_one), one)


def _rsqrt(x: e.Expr) -> e.Expr:
    return e.apply("div", e.const(1, x.type), e.apply("sqrt", x))


def _decay(x: e.Expr) -> e.Expr:
    """`exp(-|x|)`, which cannot overflow."""
    return e.apply("exp", e.apply("neg", e.apply("abs", x)))


def _sigmoid(x: e.Expr) -> e.Expr:
    one = e.const(1, x.type)
    top = e.cond(e.apply("lt", x, e.const(0, x.type)), _decay(x), one)
    return e.apply("div", top, e.apply("add", one, _decay(x)))


def _softplus(x: e.Expr) -> e.Expr:
    return e.apply("add", e.apply("max", x, e.const(0, x.type)), e.apply("log1p", _decay(x)))


COMPOSITE: dict[str, Callable[..., e.Expr]] = {
    "rsqrt": _rsqrt,
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "hypot": hypot,
}
"""The functions of floats that are made of others."""

ARGUMENT_COUNTS = {
    **dict.fromkeys([*scalars.FUNCTIONS, *COMPOSITE, *scalars.BIT_COUNTS], (1, 1)),
    **dict.fromkeys(["abs", "sign", "isnan", "isinf", "isfinite", "unlikely"], (1, 1)),
    **dict.fromkeys(["pow", "divmod", "atan2", "hypot", "copysign"], (2, 2)),
    **dict.fromkeys(["fma", "clamp"], (3, 3)),
    "random": (1, 2 * limits.RANK),
}
"""The least and the most that each function takes."""
