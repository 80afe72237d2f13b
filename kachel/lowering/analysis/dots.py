"""Two-way dot product instructions, and the 32-bit words that hold their pairs of factors."""

from __future__ import annotations

from kachel.dialect.operations import native
from kachel.hardware import Isa
from kachel.ir.expr import Apply, Cond, Const, Expr, apply, cast, cond, const, span_of
from kachel.ir.kernel import Load, address
from kachel.ir.nodes import find
from kachel.ir.types import Type

_INSTRUCTIONS = {
    **{(Type.F32, n): ("avx512bf16", f"avx512bf16.dpbf16ps.{32 * n}") for n in (4, 8, 16)},
    (Type.I32, 4): ("sse2", "sse2.pmadd.wd"),
    (Type.I32, 8): ("avx2", "avx2.pmadd.wd"),
    (Type.I32, 16): ("avx512bw", "avx512.pmaddw.d.512"),
}
"""By the type of the sum and its lanes: the feature that is needed, and LLVM's intrinsic."""


def dot_instruction(type: Type, lanes: int, isa: Isa) -> str | None:
    feature, name = _INSTRUCTIONS.get((type, lanes), (None, None))
    return f"llvm.x86.{name}" if feature in isa.features else None


def without_dot(node: Apply) -> Expr:
    """Expand a dot product into two multiply-adds, for vectors too short for the instruction."""
    *words, total = node.args
    sixteen = const(16, Type.I32)
    for half in ("arith.andi", const(-1 << 16, Type.I32)), ("arith.shli", sixteen):
        highs = [native(half[0], word, half[1]) for word in words]
        if total.type.is_float:
            total = apply("fma", *(Apply("bitcast", (high,), Type.F32) for high in highs), total)
        else:
            factors = (native("arith.shrsi", high, sixteen) for high in highs)
            total = apply("add", total, apply("mul", *factors))
    return total


def as_word(value: Expr) -> Load | None:
    """The first element of a pair that is adjacent in memory, so that one load reads its word."""
    match find(value, Load):
        case [low, high] if low.type is Type.BF16 and low.buffer is high.buffer:
            halves = [half_word(cast(element, Type.F32)) for element in (low, high)]
            if address(high) is address(low) + 1 and value is word_of(*filter(None, halves)):
                return low
    return None


def word_of(low: Expr, high: Expr) -> Expr:
    return apply("or", low, native("arith.shli", high, const(16, Type.I32)))


def half_word(factor: Expr) -> Expr | None:
    """A factor that is a widened `bf16` or fits an `i16`, as its bits in the low half of a word."""
    if factor.type is Type.I32:
        low, high = span_of(factor)
        fits = low >= -(2**15) and high < 2**15
        return apply("and", factor, const(0xFFFF, Type.I32)) if fits else None
    match factor:
        case Apply("cast", (narrow,)) if narrow.type is Type.BF16:
            word = cast(Apply("bitcast", (narrow,), Type.I16), Type.I32)
            return apply("and", word, const(0xFFFF, Type.I32))
        case Cond(test, then, Const(0.0)) if bits := half_word(then):
            return cond(test, bits, const(0, Type.I32))
    return None
