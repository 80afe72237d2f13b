"""Table lookups in registers: a gather from a few words is a permutation of their vectors."""

from __future__ import annotations

from collections.abc import Sequence

from kachel.hardware import Isa
from kachel.ir.expr import Const, cast
from kachel.ir.program import Buffer
from kachel.ir.types import Type
from kachel.lowering.codegen.builder import Builder, Value
from kachel.lowering.codegen.transpose import concatenated

MAX_VECTORS = 4
_PERMUTATIONS = {16: ("avx512f", "avx512.permvar.si.512"), 8: ("avx2", "avx2.permd")}
"""By the number of words: the feature that is needed, and LLVM's intrinsic."""


def permutation_width(lanes: int, isa: Isa) -> int:
    """The words of the widest permutation that so many lanes fill, or 0 if there is none."""
    widths = (n for n, (feature, _) in _PERMUTATIONS.items() if feature in isa.features)
    return next((width for width in widths if lanes % width == 0), 0)


def as_words(table: Buffer) -> list[Const] | None:
    """The entries of a constant table in 32 bits, if that changes none."""
    word = Type.F32 if table.type.is_float else Type.I32
    words = [x for x in (cast(value, word) for value in table.values) if isinstance(x, Const)]
    is_same = tuple(cast(each, table.type) for each in words) == table.values
    return words if is_same and table.type.bytes >= 4 else None


def looked_up(builder: Builder, vectors: Sequence[Value], offsets: Value) -> Value:
    """The words of some vectors at 32-bit offsets. A lane that is out of range gets any of them."""
    width, pieces = vectors[0].lanes, []
    intrinsic = f'llvm.call_intrinsic "llvm.x86.{_PERMUTATIONS[width][1]}"'
    for start in range(0, offsets.lanes, width):
        at, result = builder.shuffle(offsets, offsets, range(start, start + width)), None
        for number, words in enumerate(builder.bitcast(vector, Type.I32) for vector in vectors):
            text = f"{intrinsic}({words}, {at}) : ({at.mlir}, {at.mlir}) -> {at.mlir}"
            found = builder.emit(text, Type.I32, words, at, lanes=width)
            is_earlier = builder.op(
                "arith.cmpi slt,", at, builder.constant(number * width, Type.I32)
            )
            result = builder.select(is_earlier, result, found) if result else found
        pieces += [result] if result else []
    return builder.bitcast(concatenated(builder, pieces), vectors[0].type)
