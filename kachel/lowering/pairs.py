"""Sum products of `bf16` or short integers two at a time, where an instruction does that."""

from __future__ import annotations

from kachel.dialect.access import affine
from kachel.dialect.kernel import Generic, Kernel, Kind, Load, Store, address
from kachel.dialect.operations import DOTS, native
from kachel.dsl import bounds
from kachel.dsl.expr import Apply, Cond, Const, Expr, Index, apply, cast, ceil_div, cond, const
from kachel.dsl.nodes import Node, find, substitute, transform
from kachel.dsl.types import Type
from kachel.hardware import Hardware, Isa
from kachel.lowering.estimate import trips, typical

_LEAST_REUSE = 8
_INSTRUCTIONS = {
    **{(Type.F32, n): ("avx512bf16", f"avx512bf16.dpbf16ps.{32 * n}") for n in (4, 8, 16)},
    (Type.I32, 4): ("sse2", "sse2.pmadd.wd"),
    (Type.I32, 8): ("avx2", "avx2.pmadd.wd"),
    (Type.I32, 16): ("avx512bw", "avx512.pmaddw.d.512"),
}
"""By the type of the sum and its lanes: the feature that is needed, and LLVM's intrinsic."""


def pair_products(kernel: Kernel, hardware: Hardware) -> Kernel:
    """The pairs are operands like any other, so the tiler packs them where that pays.

    Before:  sum[m, n] = fma(f32(x[m, k]), f32(w[k, n]), sum[m, n]) for k in K
    After:   sum[m, n] = dot(pair(x[m, 2k], x[m, 2k + 1]), pair(w[2k, n], w[2k + 1, n]), sum[m, n])
    """
    lanes = hardware.vector.bytes // 4
    types = [type for type in DOTS if dot_instruction(type, lanes, hardware.isa)]
    return kernel.with_body(transform(kernel.body, lambda node: _paired(node, types)))


def dot_instruction(type: Type, lanes: int, isa: Isa) -> str | None:
    feature, name = _INSTRUCTIONS.get((type, lanes), (None, None))
    return f"llvm.x86.{name}" if feature in isa.features else None


def without_dot(node: Apply) -> Expr:
    """For vectors too short for the instruction."""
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
    """The first element of a pair that lies side by side in memory, and needs no guard."""
    match find(value, Load):
        case [low, high] if low.type is Type.BF16 and low.buffer is high.buffer:
            halves = [_bits(cast(element, Type.F32)) for element in (low, high)]
            if address(high) is address(low) + 1 and value is _pair(*filter(None, halves)):
                return low
    return None


def _pair(low: Expr, high: Expr) -> Expr:
    return apply("or", low, native("arith.shli", high, const(16, Type.I32)))


def _paired(node: Node, types: list[Type]) -> Generic | None:
    if not isinstance(node, Generic):
        return None
    match node.body:
        case (Store(value=Apply("fma", (left, right, own))) as store,):
            pass
        case (Store(value=Apply("add", (own, Apply("mul", (left, right))), Type.I32)) as store,):
            pass
        case _:
            return None
    factors = [bits for factor in (left, right) if own.type in types and (bits := _bits(factor))]
    axes = node.axes_of(Kind.REDUCTION)
    if len(factors) < 2 or own is not store.target or not axes or not own.names.isdisjoint(axes):
        return None
    others = [[a for a in node.parallel if a not in factor.names] for factor in factors]
    if any(trips(others_of_one) < _LEAST_REUSE for others_of_one in others):
        return None
    usable = [axis for axis in axes if typical(axis.stop) >= 2 and _stands_alone(axis, node)]
    if not usable:
        return None
    axis = max(usable, key=lambda axis: typical(axis.stop))
    half = Index(axis.name, ceil_div(axis.stop, 2))

    def pair(bits: Expr) -> Expr:
        low, high = (substitute(bits, {axis: half * 2 + odd}) for odd in (0, 1))
        high = cond(apply("lt", half * 2 + 1, axis.stop), high, const(0, Type.I32))
        return _pair(low, high)

    value = native(DOTS[own.type], *map(pair, factors), own, type=own.type)
    axes = tuple(half if other is axis else other for other in node.axes)
    return node.but(axes=axes, body=(store.but(value=value),))


def _bits(factor: Expr) -> Expr | None:
    """A factor that is a widened `bf16` or fits an `i16`, as its bits in the low half of a word."""
    if factor.type is Type.I32:
        low, high = bounds.span_of(factor)
        fits = low >= -(2**15) and high < 2**15
        return apply("and", factor, const(0xFFFF, Type.I32)) if fits else None
    match factor:
        case Apply("cast", (narrow,)) if narrow.type is Type.BF16:
            word = cast(Apply("bitcast", (narrow,), Type.I16), Type.I32)
            return apply("and", word, const(0xFFFF, Type.I32))
        case Cond(test, then, Const(0.0)) if bits := _bits(then):
            return cond(test, bits, const(0, Type.I32))
    return None


def _stands_alone(axis: Index, generic: Generic) -> bool:
    """Whether an axis is in no window, whose copy would have to hold both alignments of pairs."""
    subscripts = [
        subscript for element in find(generic.body, Load) for subscript in element.indices
    ]
    return all(len(affine(s, generic.axes).steps) <= 1 for s in subscripts if axis in s.names)
