"""The types that MLIR lacks, in terms of those that it has.

MLIR's integers are signless, so a kernel holds an unsigned value in the signed type of its size,
and names the operations that differ. It holds an 8-bit float as its bits, in an `i8`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from kachel.dialect.operations import native
from kachel.ir.expr import (
    Apply,
    Const,
    Expr,
    apply,
    cast,
    cond,
    const,
    map_operands,
    span_of,
    zero_extended,
)
from kachel.ir.program import Buffer, Role
from kachel.ir.scalars import UNSIGNED
from kachel.ir.types import Type
from kachel.lowering.emit import small_floats
from kachel.lowering.emit.narrowing import narrow_integers


def held_as(type: Type) -> Type:
    return Type.I8 if type in small_floats.BYTE_FLOATS else type.signed


def stored(buffer: Buffer) -> Buffer:
    """In its storage type. MLIR has no `i1` in memory, and tables are 64-bit."""
    if buffer.role is Role.TABLE:
        type = Type.F64 if buffer.type.is_float else Type.I64
        return buffer.but(type=type, values=tuple(cast(value, type) for value in buffer.values))
    if buffer.type is Type.INDEX and buffer.shape:
        return buffer.but(type=Type.I64)
    if buffer.role is not Role.LOCAL:
        shape, strides = (tuple(map(translated, each)) for each in (buffer.shape, buffer.strides))
        buffer = buffer.but(shape=shape, strides=strides)
    is_flag = buffer.role is Role.LOCAL and not buffer.shape
    if buffer.type is Type.BOOL and not is_flag:
        return buffer.but(type=Type.I8)
    return buffer.but(type=held_as(buffer.type))


def from_memory(element: Expr, type: Type) -> Expr:
    """A loaded element of a buffer that the source gave `type`."""
    return cast(element, held_as(type))


def operation(op: str, type: Type) -> str:
    """What a kernel calls an operation on values that the source gave `type`."""
    return UNSIGNED.get(op, op) if type.is_unsigned else op


def translate(node: Expr, value: Callable[[Expr], Expr]) -> Expr | None:
    """A constant or an operation that involves such a type. `value` translates its operands."""
    match node:
        case Const(number, type) if type in small_floats.BYTE_FLOATS:
            return const(int(type.dtype.type(number).view("i1")), Type.I8)
        case Const(number, type):
            return const(number, type.signed)
        case Apply("cast", (operand,), type):
            return convert(value(operand), operand.type, type)
        case Apply("bitcast", (operand,), type):
            bits, held = value(operand), held_as(type)
            return bits if bits.type is held else apply("bitcast", bits, type=held)
        case Apply("lt" | "le" as op, args) if args[0].type.is_unsigned:
            # Flipping the sign bits turns one order into the other. LLVM knows the idiom.
            sign = _sign_bit(args[0].type)
            return apply(op, *(apply("xor", value(arg), sign) for arg in args))
        case Apply("random"):  # In the shape of an argument, which narrowing leaves alone.
            return value(narrow_integers(node))
        case Apply("abs", (operand,), type) if type.is_unsigned:
            return value(operand)
        case Apply(op, args, type) if type.is_unsigned:
            return apply(operation(op, type), *map(value, args))
    return None


def translated(tree: Expr) -> Expr:
    """`translate` for a whole expression that reads no memory."""

    @cache
    def value(node: Expr) -> Expr:
        return translate(node, value) or map_operands(node, value)

    return value(tree)


def convert(value: Expr, source: Type, to: Type) -> Expr:
    """A cast between two of the source's types, of a value as the kernel holds it."""
    if source in small_floats.BYTE_FLOATS:
        value = small_floats.widened(value, source)
    elif source.is_unsigned and (source.bytes < 4 or source.bytes < to.bytes) and not to.is_float:
        value = zero_extended(value, Type.I32 if source.bytes < 4 else Type.I64)
    elif source.is_unsigned and to.is_float:
        value = _unsigned_as_float(value, Type.F32 if to is Type.F32 else Type.F64)
    if to in small_floats.BYTE_FLOATS:
        return small_floats.rounded(value, to)
    if to.is_unsigned and source.is_float:
        return _saturated(cast(value, value.type.wide), to)
    return cast(value, to.signed)


def _unsigned_as_float(value: Expr, to: Type) -> Expr:
    """A float, or an integer that is no longer negative."""
    if value.type.bytes < 4:
        return zero_extended(value, Type.I32)
    low, high = span_of(value)
    if low >= 0 and high < 2**51:  # More CPUs convert these as signed than as unsigned.
        return value
    return native("arith.uitofp", value, type=to)


def _saturated(value: Expr, to: Type) -> Expr:
    if to.bytes < 4:
        positive = apply("max", cast(value, Type.I32), const(0, Type.I32))
        return cast(apply("min", positive, const(to.limits[1], Type.I32)), to.signed)
    # The upper half of the range is moved down, to where a signed conversion reaches.
    half, zero = const(to.signed.limits[1] + 1, value.type), const(0, to.signed)
    is_high = apply("le", half, value)
    rest = cast(cond(is_high, apply("sub", value, half), value), to.signed)
    return apply("or", apply("max", rest, zero), cond(is_high, _sign_bit(to), zero))


def _sign_bit(type: Type) -> Expr:
    return const(type.signed.limits[0], type.signed)
