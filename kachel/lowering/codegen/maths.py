"""Expansions of the operations that LLVM would compile slowly, wrongly or to a library call."""

from __future__ import annotations

import math
from collections.abc import Container
from functools import cache
from pathlib import Path

from kachel.dialect.operations import native
from kachel.dsl.module import Module, load_module
from kachel.hardware import Isa
from kachel.ir import intervals
from kachel.ir.expr import (
    Apply,
    Const,
    Expr,
    Param,
    apply,
    cast,
    cond,
    const,
    span_of,
    zero_extended,
)
from kachel.ir.nodes import Node, substitute, transform
from kachel.ir.scalars import APPROXIMATE, UNLIKELY
from kachel.ir.types import Type
from kachel.lowering.emit.narrowing import narrow_integers
from kachel.lowering.emit.small_floats import rounded, rounded_to_odd
from kachel.lowering.emit.storage import translated

IN_PRELUDE = APPROXIMATE - {"pow"}
FENCE = "kachel.fence"
"""The identity, which LLVM does not look through."""
_COMMON = frozenset({"exp", "log", "sin", "cos", "tanh", "erf", "pow"})
"""They have a `def` for each type in `prelude.tile`. The others have one in `elementary.tile`."""
_MAX_POWER = {Type.F32: 64, Type.F64: 4}
"""Up to here, the roundings of a product in `f64` stay within the promised error."""
_BIAS = const(1.5 * 2**52, Type.F64)
"""The magic number for converting integers: its ulp is 1, so its low bits hold what is added."""


def expanded(node: Apply, isa: Isa, inlined_in_f64: Container[str]) -> Expr | None:
    op, value = node.op, node.args[0]
    if op == UNLIKELY:
        return value
    if op == "cast" and isa.arch == "x86_64" and "f16c" not in isa.features:
        if (value.type, node.type) == (Type.F16, Type.F32):
            return _call("prelude", "widen_f16", cast(_bits(value, Type.I16), Type.I32))
        if (value.type, node.type) == (Type.F32, Type.F16):
            return _bits(rounded(value, Type.F16), Type.F16)
    is_to_float = op == "cast" and node.type.is_float
    if is_to_float and lacks_wide_conversions(value.type, isa) and _fits_mantissa(value):
        return cast(_as_f64(value), node.type)
    if op == "cast":
        return _converted(value, node.type)
    if not node.type.is_float:
        return None
    if op == "pow" and (power := _whole_power(value, node.args[1])):
        return power
    if op in APPROXIMATE and isa.arch == "x86_64" and "fma" not in isa.features:
        # Most expansions need fused multiply-adds, so the C library takes their place. But MLIR
        # would make `exp(x) - 1` and `log(1 + x)` of these two, whose `f64` forms need none.
        if op not in ("expm1", "log1p"):
            return None
        if node.type is Type.F32:
            return cast(apply(op, cast(value, Type.F64)), Type.F32)
    if op in {Type.F32: APPROXIMATE, Type.F64: inlined_in_f64}.get(node.type, ()):
        file, name = (
            ("prelude", f"{op}_{node.type}") if op in _COMMON else ("elementary", f"{op}_of")
        )
        return _call(file, name, *node.args)
    if op in ("min", "max"):
        return _extreme(op, value, node.args[1], is_fenced=isa.arch == "x86_64")
    return None


@cache
def _module(file: str) -> Module:
    return load_module(Path(__file__).with_name(f"{file}.tile"))


@cache
def _function(file: str, name: str, *arguments: Param) -> Expr:
    def from_library(node: Node) -> Node | None:
        if isinstance(node, Apply) and node.op in ("sin", "cos", "tan"):
            return native(f"math.{node.op}", *node.args)
        return None

    inlined = _module(file).function(name, *arguments)
    return transform(translated(narrow_integers(inlined)), from_library)


def _call(file: str, name: str, *values: Expr) -> Expr:
    arguments = {Param(f"argument{n}", value.type): value for n, value in enumerate(values)}
    return substitute(_function(file, name, *arguments), arguments)


def _whole_power(base: Expr, exponent: Expr) -> Expr | None:
    """By repeated squaring in `f64`, for a small natural exponent such as a loop variable."""
    if isinstance(exponent, Const) and exponent.value in range(_MAX_POWER[base.type] + 1):
        exponent = const(exponent.value, Type.I32)
    while isinstance(exponent, Apply) and exponent.op == "cast" and exponent.type.is_float:
        exponent = exponent.args[0]
    low, high = (-1, 0) if exponent.type.is_float else span_of(exponent)
    if low < 0 or high > _MAX_POWER[base.type] or not exponent.type.is_integer:
        return None
    square = cast(base, Type.F64) if high > _MAX_POWER[Type.F64] else base
    result: Expr = const(1, square.type)
    exponent = cast(exponent, Type.I32)
    for bit in range(high.bit_length()):
        is_set = apply("ne", apply("and", exponent, _word(1 << bit)), _word(0))
        result, square = (
            cond(is_set, apply("mul", result, square), result),
            apply("mul", square, square),
        )
    return cast(result, base.type)


def _extreme(op: str, left: Expr, right: Expr, is_fenced: bool) -> Expr:
    """A tie or a NaN makes a comparison false and picks `right`, so only `left` needs a test."""
    if isinstance(right, Const) and right.value == 0:  # The sign of a zero shows who won a tie.
        return cond(apply("le", *((right, left) if op == "min" else (left, right))), right, left)
    if isinstance(right, Const):
        left, right = right, left
    best = cond(apply("lt", *((left, right) if op == "min" else (right, left))), left, right)
    if isinstance(left, Const) and not math.isnan(left.value):
        return best
    # LLVM would merge a second choice with the first, and then not use the CPU's own max or min.
    return cond(apply("ne", left, left), left, native(FENCE, best) if is_fenced else best)


def _converted(value: Expr, to: Type) -> Expr | None:
    source = value.type
    if source.is_float and to.is_float and Type.F32 not in (source, to):
        single = rounded_to_odd(value) if source is Type.F64 else Apply("cast", (value,), Type.F32)
        return Apply("cast", (single,), to)
    if (source, to) == (Type.BF16, Type.F32):
        bits = native("arith.extui", _bits(value, Type.I16), type=Type.I32)
        return _bits(native("arith.shli", bits, _word(16)), Type.F32)
    if (source, to) == (Type.F32, Type.BF16):  # The instruction for this flushes denormals.
        bits = _bits(value, Type.I32)
        odd = apply("and", native("arith.shrui", bits, _word(16)), _word(1))
        nearest = apply("add", apply("add", bits, _word(0x7FFF)), odd)
        word = cond(apply("ne", value, value), apply("or", bits, _word(1 << 22)), nearest)
        return _bits(cast(native("arith.shrui", word, _word(16)), Type.I16), Type.BF16)
    return None


def lacks_wide_conversions(type: Type, isa: Isa) -> bool:
    """x86 before AVX-512 converts between 64-bit integers and floats one lane at a time."""
    return type is Type.I64 and isa.arch == "x86_64" and "avx512dq" not in isa.features


def _fits_mantissa(value: Expr) -> bool:
    return intervals.contains((1 - 2**51, 2**51 - 1), span_of(value))


def _as_f64(value: Expr) -> Expr:
    return apply("sub", _bits(apply("add", value, _bits(_BIAS, Type.I64)), Type.F64), _BIAS)


def divided_as_floats(name: str, top: Expr, bottom: Expr) -> Expr | None:
    """A truncating integer division or remainder, for vectors, which have no such instruction.

    The `f64` quotient of integers under 2**51 never rounds to or past the next whole number.
    LLVM itself turns a 32-bit division by a constant into a multiplication.
    """
    is_cheap = isinstance(bottom, Const) and (
        top.type is Type.I32 or int(bottom.value).bit_count() == 1
    )
    if top.type is Type.INDEX or is_cheap:
        return None
    operands = [top, bottom]
    if name.endswith("ui") and any(span_of(operand)[0] < 0 for operand in operands):
        if top.type is Type.I64:
            return None
        operands = [zero_extended(operand, Type.I64) for operand in operands]
    if not all(map(_fits_mantissa, operands)):
        return None
    ratio = apply("trunc", apply("div", *(cast(operand, Type.F64) for operand in operands)))
    whole = apply("sub", _bits(apply("add", ratio, _BIAS), Type.I64), _bits(_BIAS, Type.I64))
    quotient = cast(whole, top.type)
    return quotient if "div" in name else apply("sub", top, apply("mul", quotient, bottom))


def _word(value: int) -> Expr:
    return const(value, Type.I32)


def _bits(value: Expr, type: Type) -> Expr:
    return Apply("bitcast", (value,), type)
