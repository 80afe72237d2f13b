"""One form for the spellings of a product with narrow weights.

Before:  sum(x[k] * s[n, k // 32] * f32(w[n, k // 2] >> 4 * (k % 2) & 15) for k in 32 * G)
After:   groups g in G;  depth j in 16, b in 2;  scale s[n, g];
         product (x[32 * g + 2 * j + b], f32(w[n, 16 * g + j] >> 4 * b & 15))
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from kachel.ir import expr as e
from kachel.ir.affine import affine
from kachel.ir.expr import Apply, Expr, Index
from kachel.ir.nodes import Node, find, names_in, rewrite, substitute
from kachel.ir.presburger import strip_locations
from kachel.ir.program import Read, Reduce, Role, nonzero_entries
from kachel.ir.types import Type
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.emit.hoisting import cannot_fail
from kachel.lowering.emit.reductions import has_loops

Axes = tuple[Index, ...]
Terms = list[list[Expr]]
"""A sum of products, each as its factors."""

_MAX_FIELDS = 8


@dataclass(frozen=True)
class WeightedSum:
    """Over `groups`, the sum of the `scales` times that of the `products` over `depth`."""

    type: Type
    groups: Axes
    depth: Axes
    scales: tuple[Expr, ...]
    products: tuple[tuple[Expr, Expr], ...]
    """An activation and a weight each. They can be integers in a sum of floats."""
    element: Read
    """The narrow element from which the weights are computed."""

    @property
    def is_plain(self) -> bool:
        """Whether it is one sum of one product of whole elements."""
        return not self.scales and len(self.products) == 1 and not self.fields

    @property
    def fields(self) -> Axes:
        """The axes that pick bits from an element."""
        return tuple(axis for axis in self.depth if axis not in self.element.names)

    def unrolled(self, axes: Axes) -> WeightedSum:
        products = tuple(
            each for place in points_of(axes) for each in substitute(self.products, place)
        )
        return replace(self, depth=tuple(a for a in self.depth if a not in axes), products=products)


def points_of(axes: Axes) -> list[dict[Index, Expr]]:
    counts = (range(e.known(axis.stop) or 0) for axis in axes)
    return [dict(zip(axes, map(e.index, at), strict=True)) for at in itertools.product(*counts)]


def plus(terms: Iterable[Expr]) -> Expr:
    return reduce(partial(e.apply, "add"), terms)


def times(factors: Iterable[Expr]) -> Expr:
    return reduce(partial(e.apply, "mul"), factors)


def weighted_sum(total: Reduce, output: Index, fresh: Callable[[str], str]) -> WeightedSum | None:
    """`output` is the axis that has weights of its own, and shares the activations."""
    is_box = all(not axis.stop.names for inner in find(total, Reduce) for axis in inner.axes)
    if total.op != "add" or total.type not in (Type.F32, Type.I32) or not is_box:
        return None
    if not any(_is_narrow(read) and output in read.names for read in find(total, Read)):
        return None
    if not cannot_fail(total) or not (flat := _expanded(_with_shared_reads(total))):
        return None
    axes, terms = _delinearised(*flat, fresh)
    reads = [read for read in find(terms, Read) if output in read.names and _is_narrow(read)]
    element = max(reads, key=lambda read: trips(a for a in axes if a in read.names), default=None)
    if not element or any(has_loops(factor) for term in terms for factor in term):
        return None
    along = [axis for axis in axes if axis in element.names]
    if not along or any(axis.stop.interval[0] < 1 for axis in axes):
        return None
    shared = (f for f in terms[0] if all(term.count(f) == 1 for term in terms))
    scales = [f for f in shared if f.type.is_float and along[-1] not in f.names]
    weights: dict[Expr, list[Expr]] = {}
    for term in terms:
        rest = [factor for factor in term if factor not in scales]
        activation = [factor for factor in rest if output not in factor.names and factor.names]
        weight = [factor for factor in rest if factor not in activation]
        if not (activation and weight) or len({factor.type for factor in rest}) > 1:
            return None
        weights.setdefault(times(activation), []).append(times(weight))
    # Weak integers are multiplied out, as subscripts are. This puts `x * (q - 8)` together again.
    products = [(x, plus(parts)) for x, parts in weights.items()]
    if not all(element in find(weight, Read) for _, weight in products):
        return None
    groups = tuple(axis for axis in axes if axis in names_in(scales))
    if products[0][0].type is not total.type:  # The conversion to a float stays where it is.
        groups = tuple(axis for axis in axes if axis.name.split(".split")[0] in _float_axes(total))
    depth = tuple(axis for axis in axes if axis not in groups)
    found = WeightedSum(total.type, groups, depth, tuple(scales), tuple(products), element)
    is_regrouped = scales or len(terms) > 1 or len(terms[0]) > 2
    is_quantised = element.type.is_integer or element.type.bytes == 1
    is_shared = any(affine(at, [output]).irregular for at in element.subscripts)
    has_fields = element.type.bytes < 4 or found.fields or is_shared
    if (is_regrouped and not is_quantised) or not has_fields or along[-1] in groups:
        return None
    return found if trips(found.fields) * len(products) <= 2 * _MAX_FIELDS else None


def _float_axes(total: Reduce) -> set[str]:
    return {axis.name for each in find(total, Reduce) if each.type.is_float for axis in each.axes}


def _is_narrow(read: Read) -> bool:
    """Words count, as they may hold several weights."""
    type = read.type
    is_small = type.bytes <= 2 or (type.is_integer and type.bytes == 4)
    return is_small and type is not Type.BOOL and read.buffer.role is not Role.TABLE


def _with_shared_reads(total: Reduce) -> Expr:
    """Reads that cannot fail need no place in the source, and equal ones become one node."""

    def rule(node: Node) -> Node | None:
        return strip_locations(node) if isinstance(node, Read) else None

    return rewrite(total, rule)


def _expanded(value: Expr) -> tuple[Axes, Terms] | None:
    """By the distributive law: the axes of all nested sums, and the terms at each point."""
    match value:
        case Reduce("add", axes, term, e.TRUE) if not nonzero_entries(term):
            inner = _expanded(term)
            return inner and (axes + inner[0], inner[1])
        case Reduce():
            return None
        case Apply("cast", (inner,), Type.F32) if inner.type is Type.I32 and has_loops(inner):
            return _expanded(inner)
        case Apply("mul", (left, right)):
            lefts, rights = _expanded(left), _expanded(right)
            if not (lefts and rights) or (lefts[0] and rights[0]):
                return None
            terms = [one + other for one in lefts[1] for other in rights[1]]
            return (lefts[0] + rights[0], terms) if len(terms) <= 2 * _MAX_FIELDS else None
        case Apply("add", (left, right)) if _is_product(left) and _is_product(right):
            lefts, rights = _expanded(left), _expanded(right)
            if not (lefts and rights) or [a.stop for a in lefts[0]] != [a.stop for a in rights[0]]:
                return None
            renaming = dict(zip(rights[0], lefts[0], strict=True))
            return lefts[0], lefts[1] + [[*substitute(tuple(t), renaming)] for t in rights[1]]
    return (), [[value]]


def _is_product(value: Expr) -> bool:
    """Whether it multiplies elements, unlike the parts of `scale * q + minimum`."""
    match value:
        case Apply("add", operands):
            return all(map(_is_product, operands))
        case Apply("mul", operands):
            return value.type.is_integer or all(find(operand, Read) for operand in operands)
    return isinstance(value, Reduce)


def _delinearised(axes: Axes, terms: Terms, fresh: Callable[[str], str]) -> tuple[Axes, Terms]:
    """Each axis that is divided by a constant becomes its quotient and its remainder."""
    divisions = (x for x in find(terms, Apply) if x.op in ("floordiv", "mod"))
    periods = {x: e.known(x.args[1]) or 0 for x in divisions if x.type is Type.INDEX}
    for part, period in sorted(periods.items(), key=lambda item: -item[1]):
        for axis in (axis for axis in axes if affine(part.args[0], axes).step(axis) == 1):
            if 1 < period < (extent := e.known(axis.stop) or 0) and extent % period == 0:
                outer, inner = split(axis, period, fresh)
                at, moved = axes.index(axis), {axis: outer * period + inner}
                terms = [[*substitute(tuple(term), moved)] for term in terms]
                return _delinearised((*axes[:at], outer, inner, *axes[at + 1 :]), terms, fresh)
    return axes, terms


def split(axis: Index, period: int, fresh: Callable[[str], str]) -> tuple[Index, Index]:
    name = f"{axis.name}.split"
    return Index(fresh(name), axis.stop // period), Index(fresh(name), e.index(period))


def summed(axes: Sequence[Index], term: Expr) -> Expr:
    """Without the axes of one point."""
    once = {axis: e.ZERO for axis in axes if axis.stop is e.ONE}
    rest, term = tuple(axis for axis in axes if axis not in once), substitute(term, once)
    return Reduce("add", rest, term) if rest else term
