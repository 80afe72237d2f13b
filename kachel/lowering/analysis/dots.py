"""Dot product instructions, and the 32-bit words that hold two or four of their factors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from kachel.dialect.operations import native
from kachel.hardware import Isa
from kachel.ir.expr import Apply, Cond, Const, Expr, apply, cast, cond, const, span_of, terms_of
from kachel.ir.intervals import contains
from kachel.ir.kernel import BF16_DOT, BYTE_DOT, I16_DOT, Load, address
from kachel.ir.nodes import find
from kachel.ir.types import Type

PARTS = {BF16_DOT: Type.BF16, I16_DOT: Type.I16, BYTE_DOT: Type.I8}
"""What the words hold. The bytes of the first word are unsigned."""
_INSTRUCTIONS = (
    *((BF16_DOT, n, "avx512bf16", f"avx512bf16.dpbf16ps.{32 * n}") for n in (4, 8, 16)),
    (BYTE_DOT, 16, "avx512vnni", "avx512.vpdpbusd.512"),
    *((BYTE_DOT, n, "avxvnni", f"avx512.vpdpbusd.{32 * n}") for n in (4, 8)),
    (I16_DOT, 4, "sse2", "sse2.pmadd.wd"),
    (I16_DOT, 8, "avx2", "avx2.pmadd.wd"),
    (I16_DOT, 16, "avx512bw", "avx512.pmaddw.d.512"),
)
"""The operation, its lanes, the feature that is needed, and LLVM's intrinsic."""


def dot_instruction(op: str, lanes: int, isa: Isa) -> str | None:
    usable = (row for row in _INSTRUCTIONS if row[:2] == (op, lanes) and row[2] in isa.features)
    return next((f"llvm.x86.{name}" for *_, name in usable), None)


def without_dot(node: Apply) -> Expr:
    """Expand a dot product into multiply-adds, for vectors too short for the instruction."""
    *words, total = node.args
    bits = 8 * PARTS[node.op].bytes
    for shift in range(0, 32, bits):
        tops = [native("arith.shli", word, const(shift, Type.I32)) for word in words]
        if total.type.is_float:
            highs = (native("arith.andi", top, const(-1 << 16, Type.I32)) for top in tops)
            total = apply("fma", *(Apply("bitcast", (high,), Type.F32) for high in highs), total)
        else:
            ops = "arith.shrui" if node.op == BYTE_DOT else "arith.shrsi", "arith.shrsi"
            down = const(32 - bits, Type.I32)
            factors = (native(op, top, down) for op, top in zip(ops, tops, strict=True))
            total = apply("add", total, apply("mul", *factors))
    return total


def as_word(value: Expr) -> Load | None:
    """The first of some elements that are adjacent in memory, so that one load reads their word."""
    elements = sorted(find(value, Load), key=lambda element: terms_of(address(element))[1])
    if not elements or len(elements) * (first := elements[0]).type.bytes != 4:
        return None
    are_adjacent = all(
        element.buffer is first.buffer and address(element) is address(first) + n
        for n, element in enumerate(elements)
    )
    if not are_adjacent or first.type not in PARTS.values():
        return None
    is_plain = value is word_of([_bits(element) for element in elements])
    return first if is_plain else None


def word_of(parts: Sequence[Expr]) -> Expr:
    """The parts have their bits at the low end of an `i32`, and zeros above."""
    places = (const(32 // len(parts) * n, Type.I32) for n in range(1, len(parts)))
    later = (native("arith.shli", *pair) for pair in zip(parts[1:], places, strict=True))
    return reduce(lambda word, part: apply("or", word, part), later, parts[0])


def _bits(element: Expr) -> Expr:
    whole = Apply("bitcast", (element,), Type.I16) if element.type.is_float else element
    return low_bytes(cast(whole, Type.I32), element.type.bytes)


def low_bytes(value: Expr, count: int) -> Expr:
    mask = 256**count - 1
    is_plain = contains((0, mask), span_of(value))
    return value if is_plain else apply("and", value, const(mask, Type.I32))


def half_word(factor: Expr) -> Expr | None:
    """A factor that is a widened `bf16` or fits an `i16`, as its bits in the low half of a word."""
    if factor.type is Type.I32:
        return low_bytes(factor, 2) if contains(Type.I16.limits, span_of(factor)) else None
    match factor:
        case Apply("cast", (narrow,)) if narrow.type is Type.BF16:
            return _bits(narrow)
        case Cond(test, then, Const(0.0)) if bits := half_word(then):
            return cond(test, bits, const(0, Type.I32))
    return None
