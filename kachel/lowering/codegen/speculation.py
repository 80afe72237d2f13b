"""Value speculation: 64-bit lanes are divided and converted in 32 bits if all turn out small."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from kachel.dialect.text import commas
from kachel.hardware import Isa
from kachel.ir.expr import Apply, known
from kachel.ir.types import Type
from kachel.lowering.codegen.builder import Builder, Value
from kachel.lowering.codegen.maths import lacks_wide_conversions

DIVISIONS = frozenset({"arith.divui", "arith.remui", "arith.divsi", "arith.remsi"})
_SMALL = 2**30


def is_slow_in_64_bits(name: str, node: Apply, isa: Isa) -> bool:
    """Whether LLVM would do it one lane at a time."""
    if name in DIVISIONS and node.type.bytes == 8:
        divisor = known(node.args[1])
        return divisor is None or (0 < divisor < _SMALL and divisor.bit_count() > 1)
    integer = {"arith.fptosi": node.type, "arith.sitofp": node.args[0].type}.get(name)
    return integer is not None and lacks_wide_conversions(integer, isa)


def in_32_bits_if_small(
    builder: Builder, name: str, node: Apply, operands: list[Value], exact: Callable[[], Value]
) -> Value:
    def is_large(value: Value) -> Value:
        limit = builder.constant(_SMALL, value.type)
        if value.type.is_float:
            return builder.op("arith.cmpf uge,", builder.op("math.absf", value), limit)
        shifted = value if name.endswith("ui") else builder.op("arith.addi", value, limit)
        return builder.op("arith.cmpi uge,", shifted, builder.constant(2 * _SMALL - 1, value.type))

    def resized(value: Value, type: Type) -> Value:
        if value.type.is_float or type.is_float:
            return value
        if Type.INDEX in (value.type, type):
            return builder.convert(value, type)
        return builder.op("arith.trunci" if type is Type.I32 else "arith.extsi", value, type=type)

    def quick() -> Value:
        words = [resized(operand, Type.I32) for operand in operands]
        if name in DIVISIONS and known(node.args[1]) is None:
            return resized(_divided(builder, name, *words), node.type)
        narrow = node.type if node.type.is_float else Type.I32
        return resized(builder.op(name, *words, type=narrow), node.type)

    large = reduce(partial(builder.op, "arith.ori"), map(is_large, operands))
    test = builder.frozen(builder.any(large))
    return builder.either(f"{name} {commas(operands)} {node.type} {node.op}", test, exact, quick)


def _divided(builder: Builder, name: str, top: Value, bottom: Value) -> Value:
    """The `f64` quotient of two words never rounds to the next whole number."""
    floats = (builder.op("arith.sitofp", word, type=Type.F64) for word in (top, bottom))
    quotient = builder.op("arith.fptosi", builder.op("arith.divf", *floats), type=Type.I32)
    if "div" in name:
        return quotient
    return builder.op("arith.subi", top, builder.op("arith.muli", quotient, bottom))
