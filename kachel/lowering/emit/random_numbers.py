"""`random` in 32-bit lanes. `ir/scalars.py` defines the generator."""

from __future__ import annotations

from collections.abc import Iterable

from kachel.ir.expr import Expr, apply, cast, const
from kachel.ir.scalars import RANDOM_MIX, RANDOM_START
from kachel.ir.types import Type


def uniform(arguments: Iterable[tuple[Expr, Expr]]) -> Expr:
    """The random number for some integers, each given as its low and its high word."""
    left: Expr = const(RANDOM_START[0], Type.U32)
    right: Expr = const(RANDOM_START[1], Type.U32)
    for low, high in arguments:
        left = apply("add", left, cast(low, Type.U32))
        right = apply("xor", apply("add", right, cast(high, Type.U32)), _mixed(left))
        left = apply("xor", left, _mixed(right))
    top = cast(apply("shr", left, const(8, Type.U32)), Type.F32)
    return apply("mul", top, const(2.0**-24, Type.F32))


def _mixed(word: Expr) -> Expr:
    for shift, factor in RANDOM_MIX:
        word = apply("xor", word, apply("shr", word, const(shift, Type.U32)))
        word = apply("mul", word, const(factor, Type.U32)) if factor > 1 else word
    return word
