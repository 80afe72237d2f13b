"""The types that values have in memory, where MLIR lacks the language's own."""

from __future__ import annotations

from collections.abc import Callable

from kachel.ir.expr import Apply, Const, Expr, apply, cast, const
from kachel.ir.program import Buffer, Role
from kachel.ir.types import Type


def stored(buffer: Buffer) -> Buffer:
    """In its storage type: MLIR has no unsigned type, nor `i1` in memory. Tables are 64-bit."""
    if buffer.role is Role.TABLE:
        type = Type.F64 if buffer.type.is_float else Type.I64
        return buffer.but(type=type, values=tuple(cast(value, type) for value in buffer.values))
    if buffer.type is Type.INDEX and buffer.shape:
        return buffer.but(type=Type.I64)
    is_flag = buffer.type is Type.BOOL and buffer.role is Role.LOCAL and not buffer.shape
    if is_flag or buffer.type not in (Type.U8, Type.BOOL):
        return buffer
    return buffer.but(type=Type.I8)


def from_memory(element: Expr, type: Type) -> Expr:
    """A loaded element of a buffer that the source gave `type`."""
    return cast(element, Type.I8 if type is Type.U8 else type)


def translate(node: Expr, value: Callable[[Expr], Expr]) -> Expr | None:
    """A constant or an operation that involves such a type. `value` translates its operands."""
    match node:
        case Const(number, Type.U8):
            return const(number, Type.I8)
        case Apply("cast", (operand,), type):
            return convert(value(operand), operand.type, type)
        case Apply("bitcast", (operand,), Type.U8):
            return value(operand)
    return None


def convert(value: Expr, source: Type, to: Type) -> Expr:
    """A cast, where a `u8` is held in an `i8`."""
    if source is Type.U8:
        value = apply("and", cast(value, Type.I32), const(255, Type.I32))
    if to is not Type.U8:
        return cast(value, to)
    if source.is_float:
        positive = apply("max", cast(value, Type.I32), const(0, Type.I32))
        value = apply("min", positive, const(255, Type.I32))
    return cast(value, Type.I8)
