"""Reductions: a sum of products through `einsum`, and any other a chunk at a time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from kachel.dsl.evaluator.arithmetic import COMBINE, Array, contract, convert
from kachel.dsl.evaluator.chunks import chunks, longest
from kachel.dsl.evaluator.scope import LaneScope
from kachel.ir import expr as e
from kachel.ir.expr import Apply, Expr
from kachel.ir.program import Reduce, nonzero_entries
from kachel.ir.types import Type

_MAX_LANES = 2**18
_MIN_EINSUM_TERMS = 2**12
_MAX_FACTORS = 8
_MAX_F64_CHAIN = 1024


def reduce(scope: LaneScope, node: Reduce) -> Array:
    if node.op.startswith("arg"):
        return _find_best(scope, node)
    factors = few_factors(node.value) if node.op == "add" else [node.value]
    if len(factors) > 1:
        extents = [longest(scope, node.axes, axis) for axis in node.axes]
        if math.prod([*scope.shape, *extents]) >= _MIN_EINSUM_TERMS:
            total = _sum_products(scope, node, factors)
            if total is not None:
                return convert(total, node.type)
    return convert(_combine(scope, node, factors), node.type)


def few_factors(term: Expr) -> list[Expr]:
    """Expressions whose product is `term`. Unlike those of `factors_of`, some may be products."""
    factors: list[Expr] = []
    waiting = [term]
    while waiting:
        part = waiting.pop()
        has_room = len(factors) + len(waiting) + 2 <= _MAX_FACTORS
        if isinstance(part, Apply) and part.op == "mul" and has_room:
            waiting += part.args[::-1]
        else:
            factors.append(part)
    return factors


def conditions_of(node: Reduce) -> list[Expr]:
    """What a term must pass, in turn. A sum skips a product with a zero of a constant table."""
    return [node.condition, *(nonzero_entries(node.value) if node.op == "add" else ())]


def _terms(
    scope: LaneScope, node: Reduce, factors: Sequence[Expr], *, apart: bool = False
) -> Iterator[tuple[LaneScope, list[Array], list[Array]]]:
    """Each chunk, its factors, and the masks of the terms that count.

    With `apart`, the factors will not be broadcast together, so a chunk can be far larger.
    """
    conditions = conditions_of(node)
    parts = [*factors, *conditions, *node.axes] if apart else []
    for whole in chunks(scope, node.axes, node, _MAX_LANES, parts=parts):
        chunk = whole
        for condition in conditions:
            chunk = chunk.where(chunk.value(condition))
        masks = [chunk.align(mask) for mask in chunk.masks[len(scope.masks) :]]
        if all(mask.any() for mask in masks):
            yield chunk, list(map(chunk.value, factors)), masks


def _combine(scope: LaneScope, node: Reduce, factors: Sequence[Expr]) -> Array:
    dtype = (Type.F64 if node.type.is_float else node.type).dtype
    identity = np.array(e.identity_of(node.op, node.type).value, dtype)
    total = _Pairwise(COMBINE[node.op], identity)
    for chunk, values, masks in _terms(scope, node, factors):
        terms = functools.reduce(np.multiply, values[1:], values[0].astype(dtype, copy=False))
        for mask in masks:
            terms = np.where(mask, terms, identity)
        terms = np.broadcast_to(terms, chunk.shape)
        if _needs_blocks(node, chunk.shape[len(scope.shape) :]):
            # NumPy sums pairwise only along a contiguous last axis.
            terms = np.ascontiguousarray(terms).reshape(*scope.shape, -1)
        total.add(total.combine.reduce(terms, tuple(range(len(scope.shape), terms.ndim)), dtype))
    return total.result()


class _Pairwise:
    """Pairwise summation of parts that arrive one by one, so each is rounded log n times."""

    def __init__(self, combine: np.ufunc, identity: Array) -> None:
        self.combine, self._stack, self._count = combine, [identity], 0

    def add(self, part: Array) -> None:
        self._count += 1
        for _ in range((self._count & -self._count).bit_length() - 1):  # As a binary carry does.
            part = self.combine(self._stack.pop(), part)
        self._stack.append(part)

    def result(self) -> Array:
        return np.asarray(functools.reduce(self.combine, self._stack))


def _needs_blocks(node: Reduce, inner: Sequence[int]) -> bool:
    """A sum is computed in f64, which leaves an f64 one no precision to spare for a long chain."""
    return node.op == "add" and node.type is Type.F64 and math.prod(inner) > _MAX_F64_CHAIN


def _blocks(operands: list[Array], inner: Sequence[int]) -> Iterator[list[Array]]:
    """The operands cut along their last axes, of the sizes `inner`, into boxes of few terms."""
    cuts: list[list[slice]] = []
    room = _MAX_F64_CHAIN
    for size in reversed(inner):
        cuts.insert(0, [slice(start, start + room) for start in range(0, size, room)])
        room = max(1, room // size)
    for box in itertools.product(*cuts):
        yield [_cut(operand, box) for operand in operands]


def _cut(operand: Array, box: Sequence[slice]) -> Array:
    if not operand.ndim:
        return operand
    cuts = [slice(None)] * (operand.ndim - len(box)) + list(box)
    pairs = zip(cuts, operand.shape, strict=True)
    return operand[tuple(cut if size > 1 else slice(None) for cut, size in pairs)]


def _sum_products(scope: LaneScope, node: Reduce, factors: Sequence[Expr]) -> Array | None:
    """None if a factor is not finite: multiplying by masks, and factoring, would then be wrong."""
    dtype = np.float64 if node.type.is_float else np.int64
    total = _Pairwise(np.add, np.zeros((), dtype))
    for chunk, values, masks in _terms(scope, node, factors, apart=True):
        inner = chunk.shape[len(scope.shape) :]
        operands = [value.astype(np.float64) for value in (*values, *masks)]
        bound = math.prod([*inner, *(np.abs(operand).max() for operand in operands)])
        if not math.isfinite(bound):
            return None
        if not node.type.is_float and bound >= 2**53:
            operands = [value.astype(np.int64) for value in (*values, *masks)]
        sizes = [
            max(operand.shape[axis] if operand.ndim else 1 for operand in operands)
            for axis in range(len(scope.shape), len(chunk.shape))
        ]
        repeats = math.prod(inner) // math.prod(sizes)
        for block in _blocks(operands, sizes) if _needs_blocks(node, sizes) else [operands]:
            part = contract(block, scope.shape + (1,) * len(inner))
            total.add(scope.align(part).astype(dtype, copy=False) * repeats)
    return total.result()


def _find_best(scope: LaneScope, node: Reduce) -> Array:
    op = node.op.removeprefix("arg")
    pick = COMBINE[op]
    worst = np.array(e.identity_of(op, node.value.type).value, node.value.type.dtype)
    best, found = worst, np.array(-1)
    for chunk, (terms,), masks in _terms(scope, node, [node.value]):
        mask = functools.reduce(np.logical_and, masks, np.array(True))
        values, counts, places = (
            np.broadcast_to(array, chunk.shape).reshape(*scope.shape, -1)
            for array in (terms, mask, chunk.value(node.axes[0]))
        )
        top = pick.reduce(np.where(counts, values, worst), -1)
        is_top = counts & ((values == top[..., None]) | (values != values))
        first = np.take_along_axis(places, is_top.argmax(-1)[..., None], -1)[..., 0]
        is_better = (pick(best, top) != best) & (best == best)
        found = np.where(is_top.any(-1) & (is_better | (found < 0)), first, found)
        best = pick(best, top)
    return np.where(found < 0, -1, found + scope.value(node.start or e.ZERO))
