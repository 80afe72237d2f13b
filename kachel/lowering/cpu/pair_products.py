"""Uses dot product instructions for contractions of `bf16`, of short integers and of bytes."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count, product

from kachel.dialect.operations import native
from kachel.hardware import Hardware
from kachel.ir.affine import affine
from kachel.ir.expr import Expr, Index, apply, ceil_div, cond, const, maximum, span_of
from kachel.ir.intervals import contains
from kachel.ir.kernel import (
    BF16_DOT,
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
from kachel.lowering.analysis.dots import BYTE_DOTS, available_dots, half_word, low_bytes, word_of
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
    ops = available_dots(hardware)
    names = (f"excess.d{number}" for number in count())

    def block(body: Body) -> Body:
        result: list[Statement] = []
        for statement in body:
            found = contraction_of(statement) if isinstance(statement, Generic) else None
            if not (found and (axis := _axis_of(found))):
                result.append(map_bodies(statement, block))
            elif parts := _in_fours(found, axis, ops, names):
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
    if found.target.type not in (Type.F32, Type.I32):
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


def _in_fours(
    found: Contraction, axis: Index, ops: list[str], names: Iterator[str]
) -> tuple[Body, Body] | None:
    """What goes before the sum's fill, and after it.

    If no instruction takes the signs of both factors, one factor is moved by 128, and what that
    adds to the sum is then taken off again.
    """
    generic, target = found.generic, found.target
    if target.type is not Type.I32 or typical(axis.stop) < _MIN_BYTES or generic.joined:
        return None
    sides = found.left, found.right
    ways = [(op, order) for op in BYTE_DOTS if op in ops for order in (sides, sides[::-1])]

    def fits(factor: Expr, type: Type) -> bool:
        return contains(type.limits, span_of(factor))

    for op, order in ways:
        if all(map(fits, order, DOTS[op])):
            return (), (_with_dot(op, found, axis, *(low_bytes(each, 1) for each in order)),)
    for (moved, kept), (op, order) in product((sides, sides[::-1]), ways):
        types = dict(zip(order, DOTS[op], strict=True))
        bias = _BIAS if types[moved].is_unsigned else -_BIAS
        if not (fits(kept, types[kept]) and fits(moved, Type.I8 if bias > 0 else Type.U8)):
            continue
        # The other factor is summed even if there are no rows, so it must be safe to read then.
        others = names_in([each.stop for each in generic.parallel if each not in kept.names])
        if find(kept, Check) or not names_in([x.indices for x in find(kept, Load)]).isdisjoint(
            others
        ):
            continue
        flipped = apply("xor", low_bytes(moved, 1), const(_BIAS, Type.I32))
        factors = (flipped if each is moved else low_bytes(each, 1) for each in order)
        axes = tuple(each for each in generic.parallel if each in kept.names)
        total = Load(Buffer(next(names), Type.I32, tuple(maximum(a.stop, 0) for a in axes)), axes)
        summing = generic.along((*axes, *generic.serial))
        before = (
            Alloc(total.buffer),
            pointwise(axes, put(total, const(0, Type.I32)), generic.line),
            summing.but(body=(put(total, apply("add", total, kept)),)),
        )
        corrected = apply("sub", target, apply("mul", total, const(bias, Type.I32)))
        correction = pointwise(generic.parallel, put(target, corrected), generic.line)
        return before, (_with_dot(op, found, axis, *factors), correction)
    return None


def _with_dot(op: str, found: Contraction, axis: Index, left: Expr, right: Expr) -> Generic:
    """`left` and `right` are the bits of the factors."""
    generic, size = found.generic, 4 // DOTS[op][0].bytes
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
