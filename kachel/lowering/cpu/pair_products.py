"""Uses dot product instructions for contractions of `bf16`, of short integers and of bytes."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count

from kachel.dialect.operations import native
from kachel.hardware import Hardware
from kachel.ir.affine import affine
from kachel.ir.expr import Expr, Index, apply, ceil_div, cond, const, maximum, span_of
from kachel.ir.intervals import contains
from kachel.ir.kernel import (
    BF16_DOT,
    BYTE_DOT,
    DOTS,
    I16_DOT,
    Alloc,
    Check,
    Generic,
    Kernel,
    Kind,
    Load,
    map_bodies,
    pointwise,
    put,
    written,
)
from kachel.ir.nodes import find, names_in, substitute
from kachel.ir.program import Body, Buffer, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.contractions import Contraction, contraction_of, fill_of
from kachel.lowering.analysis.dots import PARTS, dot_instruction, half_word, low_bytes, word_of
from kachel.lowering.analysis.iteration_counts import trips, typical

_MIN_REUSE = 8
"""Packing a word pays if this many results use it."""
_MIN_BYTES = 8
"""The terms from which words of four beat words of two."""
_BIAS = 128


def pair_products(kernel: Kernel, hardware: Hardware) -> Kernel:
    """The words are operands like any other, so the tiler packs them where that pays.

    Before:  sum[m, n] = fma(f32(x[m, k]), f32(w[k, n]), sum[m, n]) for k in K
    After:   sum[m, n] = dot(pair(x[m, 2k], x[m, 2k + 1]), pair(w[2k, n], w[2k + 1, n]), sum[m, n])
    """
    ops = [op for op in DOTS if dot_instruction(op, hardware.vector.bytes // 4, hardware.isa)]
    names = (f"excess.d{number}" for number in count())

    def block(body: Body) -> Body:
        result: list[Statement] = []
        for statement in body:
            found = contraction_of(statement) if isinstance(statement, Generic) else None
            if not (found and (axis := _axis_of(found))):
                result.append(map_bodies(statement, block))
            elif BYTE_DOT in ops and (parts := _in_fours(found, axis, names)):
                # The fill stays next to its sum, to fuse with it.
                has_fill = (
                    result and fill_of(result[-1]) and found.target.buffer in written(result[-1:])
                )
                at = len(result) - bool(has_fill)
                result[at:] = *parts[0], *result[at:], *parts[1]
            else:
                result.append(_in_pairs(found, axis, ops))
        return tuple(result)

    return kernel.with_body(block(kernel.body))


def _axis_of(found: Contraction) -> Index | None:
    """The axis along which the factors go into words, if that pays."""
    generic = found.generic
    if found.target.type not in DOTS.values():
        return None
    if min(trips(found.rows), trips(found.columns)) < _MIN_REUSE:
        return None
    axes = generic.axes_of(Kind.REDUCTION)
    usable = [axis for axis in axes if typical(axis.stop) >= 2 and _is_in_no_window(axis, generic)]
    return max(usable, key=lambda axis: typical(axis.stop), default=None)


def _is_in_no_window(axis: Index, generic: Generic) -> bool:
    """A packed copy of a window would have to hold both the even and the odd pairs."""
    subscripts = [at for element in find(generic.body, Load) for at in element.indices]
    return all(len(affine(s, generic.axes).steps) <= 1 for s in subscripts if axis in s.names)


def _in_pairs(found: Contraction, axis: Index, ops: list[str]) -> Generic:
    op = BF16_DOT if found.target.type.is_float else I16_DOT
    left, right = half_word(found.left), half_word(found.right)
    return (
        _with_dot(op, found, axis, left, right) if op in ops and left and right else found.generic
    )


def _in_fours(found: Contraction, axis: Index, names: Iterator[str]) -> tuple[Body, Body] | None:
    """What goes before the sum's fill, and after it.

    The instruction takes one unsigned factor and one signed one. Of two that are alike, the left
    is moved by 128, and what that adds to the sum is then taken off again.
    """
    generic, target, left, right = found.generic, found.target, found.left, found.right
    if target.type is not Type.I32 or typical(axis.stop) < _MIN_BYTES or generic.joined:
        return None

    def fits(factor: Expr, type: Type) -> bool:
        return contains(type.limits, span_of(factor))

    for unsigned, signed in (left, right), (right, left):
        if fits(unsigned, Type.U8) and fits(signed, Type.I8):
            return (), (_with_dot(BYTE_DOT, found, axis, unsigned, low_bytes(signed, 1)),)
    are_signed = fits(left, Type.I8) and fits(right, Type.I8)
    if not (are_signed or (fits(left, Type.U8) and fits(right, Type.U8))):
        return None
    # The right factor is summed even if there are no rows, so it must be safe to read then.
    subscripts = names_in([element.indices for element in find(right, Load)])
    if find(right, Check) or not subscripts.isdisjoint(names_in([a.stop for a in found.rows])):
        return None
    moved = apply("xor", low_bytes(left, 1), const(_BIAS, Type.I32))
    factors = (moved, low_bytes(right, 1)) if are_signed else (right, moved)
    axes = tuple(each for each in generic.parallel if each in right.names)
    total = Load(Buffer(next(names), Type.I32, tuple(maximum(a.stop, 0) for a in axes)), axes)
    before = (
        Alloc(total.buffer),
        pointwise(axes, put(total, const(0, Type.I32)), generic.line),
        generic.along((*axes, *generic.serial)).but(body=(put(total, apply("add", total, right)),)),
    )
    excess = apply("mul", total, const(_BIAS if are_signed else -_BIAS, Type.I32))
    correction = pointwise(
        generic.parallel, put(target, apply("sub", target, excess)), generic.line
    )
    return before, (_with_dot(BYTE_DOT, found, axis, *factors), correction)


def _with_dot(op: str, found: Contraction, axis: Index, left: Expr, right: Expr) -> Generic:
    """`left` and `right` are the bits of the factors."""
    generic, size = found.generic, 4 // PARTS[op].bytes
    step = Index(axis.name, ceil_div(axis.stop, size))

    def word(bits: Expr) -> Expr:
        first, *later = (step * size + n for n in range(size))
        parts = (
            cond(apply("lt", at, axis.stop), substitute(bits, {axis: at}), const(0, Type.I32))
            for at in later
        )
        return word_of([substitute(bits, {axis: first}), *parts])

    value = native(op, word(left), word(right), found.target, type=found.target.type)
    axes = tuple(step if other is axis else other for other in generic.axes)
    return generic.but(axes=axes, body=(put(found.target, value),))
