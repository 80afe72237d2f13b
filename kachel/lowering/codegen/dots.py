"""Calls of dot product instructions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from kachel.dialect.text import commas
from kachel.hardware import Isa
from kachel.ir.expr import Apply, Expr
from kachel.ir.kernel import DOTS, I16_DOT, NIBBLE_DOT
from kachel.ir.types import Type
from kachel.lowering.analysis.dots import NIBBLE_CHAIN, dot_instruction
from kachel.lowering.codegen.builder import Builder, Value, shaped
from kachel.lowering.codegen.transpose import concatenated


def chain_of(node: Apply) -> list[Expr]:
    """The pairs of words whose products are added before they are widened, then the total."""
    *operands, total = node.args
    while node.op == NIBBLE_DOT and len(operands) < 2 * NIBBLE_CHAIN:
        if not (isinstance(total, Apply) and total.op == node.op):
            break
        *words, total = total.args
        operands = words + operands
    return [*operands, total]


def dots(builder: Builder, isa: Isa, op: str, operands: Sequence[Value]) -> Value | None:
    """In pieces of the widest instruction that the lanes fill, if there is one."""
    lanes = max(operand.lanes for operand in operands)
    vectors = [builder.spread(each, lanes) for each in operands]
    for width in (lanes >> shift for shift in range(lanes.bit_length())):
        if lanes % width == 0 and dot_instruction(op, width, isa):
            cuts = (range(start, start + width) for start in range(0, lanes, width))
            pieces = ([builder.shuffle(v, v, cut) for v in vectors] for cut in cuts)
            return concatenated(builder, [_dot(builder, isa, op, each) for each in pieces])
    return None


def _dot(builder: Builder, isa: Isa, op: str, operands: list[Value]) -> Value:
    *words, total = operands
    instruction, part = dot_instruction(op, total.lanes, isa), DOTS[op][1].signed
    assert instruction
    count = 4 // part.bytes * total.lanes
    vector = shaped(str(part), count)

    def call(pair: list[Value], type: Type, lanes: int, *first: Value) -> Value:
        casts = (f"vector.bitcast {word} : {word.mlir} to {vector}" for word in pair)
        parts = [builder.emit(text, w.type, w) for text, w in zip(casts, pair, strict=True)]
        types = commas([*(each.mlir for each in first), vector, vector])
        callee = f'"llvm.{instruction.intrinsic}"({commas([*first, *parts])})'
        text = f"llvm.call_intrinsic {callee} : ({types}) -> {shaped(str(type), lanes)}"
        return builder.emit(text, type, *first, *parts, lanes=lanes)

    if instruction.accumulates:
        return call(words, total.type, total.lanes, total)
    wide = Type(f"i{16 * part.bytes}")
    products = [call(words[at : at + 2], wide, count // 2) for at in range(0, len(words), 2)]
    pairs = reduce(partial(builder.op, "arith.addi"), products)
    if wide is total.type:
        return builder.op("arith.addi", total, pairs)
    ones = builder.constant(0x10001, Type.I32, total.lanes)
    return _dot(builder, isa, I16_DOT, [builder.bitcast(pairs, Type.I32), ones, total])
