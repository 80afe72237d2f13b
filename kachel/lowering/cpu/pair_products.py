"""Uses two-way dot product instructions for contractions of `bf16` or of short integers."""

from __future__ import annotations

from kachel.dialect.operations import native
from kachel.hardware import Hardware
from kachel.ir.affine import affine
from kachel.ir.expr import Expr, Index, apply, ceil_div, cond, const
from kachel.ir.kernel import DOTS, Generic, Kernel, Kind, Load, Store
from kachel.ir.nodes import Node, find, substitute, transform
from kachel.ir.types import Type
from kachel.lowering.analysis.contractions import contraction_of
from kachel.lowering.analysis.dots import dot_instruction, half_word, word_of
from kachel.lowering.analysis.iteration_counts import trips, typical

_MIN_REUSE = 8
"""Packing a pair pays if this many results use it."""


def pair_products(kernel: Kernel, hardware: Hardware) -> Kernel:
    """The pairs are operands like any other, so the tiler packs them where that pays.

    Before:  sum[m, n] = fma(f32(x[m, k]), f32(w[k, n]), sum[m, n]) for k in K
    After:   sum[m, n] = dot(pair(x[m, 2k], x[m, 2k + 1]), pair(w[2k, n], w[2k + 1, n]), sum[m, n])
    """
    lanes = hardware.vector.bytes // 4
    types = [type for type in DOTS if dot_instruction(type, lanes, hardware.isa)]
    return kernel.with_body(transform(kernel.body, lambda node: _paired(node, types)))


def _paired(node: Node, types: list[Type]) -> Generic | None:
    if not (isinstance(node, Generic) and (found := contraction_of(node))):
        return None
    own = found.target
    if own.type not in types or min(trips(found.rows), trips(found.columns)) < _MIN_REUSE:
        return None
    factors = [bits for factor in (found.left, found.right) if (bits := half_word(factor))]
    axes = node.axes_of(Kind.REDUCTION)
    usable = [axis for axis in axes if typical(axis.stop) >= 2 and _is_in_no_window(axis, node)]
    if len(factors) < 2 or not usable:
        return None
    axis = max(usable, key=lambda axis: typical(axis.stop))
    half = Index(axis.name, ceil_div(axis.stop, 2))

    def pair(bits: Expr) -> Expr:
        low, high = (substitute(bits, {axis: half * 2 + odd}) for odd in (0, 1))
        high = cond(apply("lt", half * 2 + 1, axis.stop), high, const(0, Type.I32))
        return word_of(low, high)

    value = native(DOTS[own.type], *map(pair, factors), own, type=own.type)
    axes = tuple(half if other is axis else other for other in node.axes)
    return node.but(axes=axes, body=(Store(own.buffer, own.indices, value),))


def _is_in_no_window(axis: Index, generic: Generic) -> bool:
    """A packed copy of a window would have to hold both the even and the odd pairs."""
    subscripts = [at for element in find(generic.body, Load) for at in element.indices]
    return all(len(affine(s, generic.axes).steps) <= 1 for s in subscripts if axis in s.names)
