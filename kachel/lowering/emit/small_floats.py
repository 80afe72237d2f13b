"""Conversions of floats under 32 bits in integer arithmetic, where no instruction does them."""

from __future__ import annotations

from typing import NamedTuple

from kachel.ir.expr import Apply, Expr, apply, cast, cond, const
from kachel.ir.types import Type

BYTE_FLOATS = (Type.F8E4M3, Type.F8E5M2)


class _Format(NamedTuple):
    mantissa: int
    """The number of its stored bits."""
    bias: int
    overflow: int
    """The bits of infinity or, if there is none, of NaN. They follow the greatest value's."""
    nan: int


_FORMATS = {
    Type.F8E4M3: _Format(3, 7, 0x7F, 0x7F),
    Type.F8E5M2: _Format(2, 15, 0x7C, 0x7E),
    Type.F16: _Format(10, 15, 0x7C00, 0x7E00),
}


def widened(bits: Expr, source: Type) -> Expr:
    """The value of an 8-bit float, by way of an `f16` with the same sign, exponent and mantissa."""
    signed = cast(bits, Type.I32)
    if source is Type.F8E5M2:
        return _from_half(_on_words("shl", signed, 8))
    # An f16 has one more exponent bit. Only the magnitude of NaN, 0x7f, carries into that.
    magnitude = _on_words("and", signed, 0x7F)
    carry = _on_words("and", _on_words("add", magnitude, 1), 0x80)
    half = _on_words("shl", _on_words("or", _on_words("and", signed, ~0x80), carry), 7)
    rebias = 2 ** (_FORMATS[Type.F16].bias - _FORMATS[source].bias)
    return apply("mul", _from_half(half), const(rebias, Type.F32))


def rounded(value: Expr, to: Type) -> Expr:
    """The bits of the float of a type that is nearest to a number, with ties to even."""
    mantissa, bias, overflow, nan = _FORMATS[to]
    is_single = value.type.wide is Type.F32
    single = cast(value, Type.F32) if is_single else rounded_to_odd(cast(value, Type.F64))
    magnitude, dropped = apply("abs", single), 23 - mantissa
    bits = _bits(magnitude)
    # Adding a float whose ulp is the least denormal leaves the rounded denormal in the low bits.
    magic = const(2.0 ** (1 - bias + dropped), Type.F32)
    denormal = _on_words("sub", _bits(apply("add", magnitude, magic)), _bits(magic))
    odd = _on_words("and", _on_words("shr", bits, dropped), 1)
    offset = (bias - 127 << 23) + (1 << dropped - 1) - 1
    normal = _on_words("shr", _on_words("add", _on_words("add", bits, offset), odd), dropped)
    is_denormal = apply("lt", magnitude, const(2.0 ** (1 - bias), Type.F32))
    size = cond(is_denormal, denormal, _on_words("min", normal, overflow))
    if nan != overflow:
        size = cond(apply("ne", single, single), const(nan, Type.I32), size)
    width = 8 * to.bytes
    sign = _on_words("and", _on_words("shr", _bits(single), 32 - width), -1 << width - 1)
    return cast(_on_words("or", size, sign), Type(f"i{width}"))


def rounded_to_odd(value: Expr) -> Expr:
    """An `f32` that rounds to a narrower type as the `f64` itself would."""
    nearest = Apply("cast", (value,), Type.F32)
    back = Apply("cast", (nearest,), Type.F64)
    too_large = apply("lt", apply("abs", value), apply("abs", back))
    truncated = apply("sub", _bits(nearest), cast(too_large, Type.I32))
    odd = apply("or", truncated, cast(apply("ne", back, value), Type.I32))
    return apply("bitcast", odd, type=Type.F32)


def _from_half(bits: Expr) -> Expr:
    return cast(apply("bitcast", cast(bits, Type.I16), type=Type.F16), Type.F32)


def _bits(value: Expr) -> Expr:
    return apply("bitcast", value, type=Type.I32)


def _on_words(op: str, left: Expr, right: Expr | int) -> Expr:
    return apply(op, left, right if isinstance(right, Expr) else const(right, Type.I32))
