"""Dot product instructions, and the 32-bit words that hold two or four of their factors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from kachel.dialect.operations import native
from kachel.hardware import Hardware, Isa
from kachel.ir.expr import Apply, Cond, Const, Expr, apply, cast, cond, const, span_of, terms_of
from kachel.ir.intervals import contains
from kachel.ir.kernel import (
    BF16_DOT,
    DOTS,
    I8_DOT,
    I16_DOT,
    NIBBLE_DOT,
    U8_DOT,
    U8_I8_DOT,
    Load,
    address,
)
from kachel.ir.nodes import find
from kachel.ir.types import Type


class Instruction(NamedTuple):
    op: str
    lanes: int
    feature: str
    intrinsic: str
    accumulates: bool = True
    """If not, it gives only the products, in parts twice as wide as the factors."""


_INSTRUCTIONS = (
    *(
        Instruction(BF16_DOT, n, "avx512bf16", f"x86.avx512bf16.dpbf16ps.{32 * n}")
        for n in (4, 8, 16)
    ),
    Instruction(U8_I8_DOT, 16, "avx512vnni", "x86.avx512.vpdpbusd.512"),
    *(Instruction(U8_I8_DOT, n, "avxvnni", f"x86.avx512.vpdpbusd.{32 * n}") for n in (4, 8)),
    *(Instruction(U8_I8_DOT, n, "avx512vnni", f"x86.avx512.vpdpbusd.{32 * n}") for n in (4, 8)),
    Instruction(I16_DOT, 4, "sse2", "x86.sse2.pmadd.wd", accumulates=False),
    Instruction(I16_DOT, 8, "avx2", "x86.avx2.pmadd.wd", accumulates=False),
    Instruction(I16_DOT, 16, "avx512bw", "x86.avx512.pmaddw.d.512", accumulates=False),
    Instruction(NIBBLE_DOT, 4, "ssse3", "x86.ssse3.pmadd.ub.sw.128", accumulates=False),
    Instruction(NIBBLE_DOT, 8, "avx2", "x86.avx2.pmadd.ub.sw", accumulates=False),
    Instruction(NIBBLE_DOT, 16, "avx512bw", "x86.avx512.pmaddubs.w.512", accumulates=False),
    Instruction(I8_DOT, 4, "dotprod", "aarch64.neon.sdot"),
    Instruction(U8_DOT, 4, "dotprod", "aarch64.neon.udot"),
    Instruction(U8_I8_DOT, 4, "i8mm", "aarch64.neon.usdot"),
    Instruction(BF16_DOT, 4, "bf16", "aarch64.neon.bfdot"),
)
BYTE_DOTS = U8_I8_DOT, I8_DOT, U8_DOT
"""Those that take any bytes."""
NIBBLE_CHAIN = (2**15 - 1) // (2 * 15 * 128)
"""So many of its results can be added in 16 bits."""


def dot_instruction(op: str, lanes: int, isa: Isa) -> Instruction | None:
    usable = (row for row in _INSTRUCTIONS if row.feature in isa.features)
    return next((row for row in usable if (row.op, row.lanes) == (op, lanes)), None)


def available_dots(hardware: Hardware) -> list[str]:
    return [op for op in DOTS if dot_instruction(op, hardware.vector.bytes // 4, hardware.isa)]


def without_dot(node: Apply) -> Expr:
    """Expand a dot product into multiply-adds, for vectors too short for the instruction."""
    *words, total = node.args
    parts = DOTS[node.op]
    bits = 8 * parts[0].bytes
    for shift in range(0, 32, bits):
        tops = [native("arith.shli", word, const(shift, Type.I32)) for word in words]
        if total.type.is_float:
            highs = (native("arith.andi", top, const(-1 << 16, Type.I32)) for top in tops)
            total = apply("fma", *(Apply("bitcast", (high,), Type.F32) for high in highs), total)
        else:
            ops = ("arith.shrui" if part.is_unsigned else "arith.shrsi" for part in parts)
            down = const(32 - bits, Type.I32)
            factors = (native(op, top, down) for op, top in zip(ops, tops, strict=True))
            total = apply("add", total, apply("mul", *factors))
    return total


def as_word(value: Expr) -> Load | None:
    """The first of some elements that are adjacent in memory, so that one load reads their word."""
    if not (isinstance(value, Apply) and value.op == "or" and value.type is Type.I32):
        return None
    elements = sorted(find(value, Load), key=lambda element: terms_of(address(element))[1])
    if not elements or len(elements) * (first := elements[0]).type.bytes != 4:
        return None
    are_adjacent = all(
        element.buffer is first.buffer and address(element) is address(first) + n
        for n, element in enumerate(elements)
    )
    if not are_adjacent or first.type not in (Type.BF16, Type.I16, Type.I8):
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
