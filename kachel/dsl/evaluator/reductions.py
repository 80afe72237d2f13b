"""Reductions: a sum of products through `einsum`, and any other a chunk at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from kachel.dsl import expr as e
from kachel.dsl.evaluator.arithmetic import COMBINE, Array, contract, convert
from kachel.dsl.evaluator.chunks import chunks, longest
from kachel.dsl.evaluator.scope import Scope
from kachel.dsl.expr import Apply, Expr
from kachel.dsl.program import Reduce, nonzero_entries
from kachel.dsl.types import Type

_MOST_LANES = 2**18
_FEWEST_EINSUM_TERMS = 2**12
_MOST_FACTORS = 8


def reduce(scope: Scope, node: Reduce) -> Array:
    if node.op.startswith("arg"):
        return _find_best(scope, node)
    factors = few_factors(node.value) if node.op == "add" else [node.value]
    if len(factors) > 1:
        extents = [longest(scope, node.axes, axis) for axis in node.axes]
        if math.prod([*scope.shape, *extents]) >= _FEWEST_EINSUM_TERMS:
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
        has_room = len(factors) + len(waiting) + 2 <= _MOST_FACTORS
        if isinstance(part, Apply) and part.op == "mul" and has_room:
            waiting += part.args[::-1]
        else:
            factors.append(part)
    return factors


def conditions_of(node: Reduce) -> list[Expr]:
    """What a term must pass, in turn. A sum skips a product with a zero of a constant table."""
    return [node.condition, *(nonzero_entries(node.value) if node.op == "add" else ())]


def _terms(
    scope: Scope, node: Reduce, factors: Sequence[Expr], *, apart: bool = False
) -> Iterator[tuple[Scope, list[Array], list[Array]]]:
    """Each chunk, its factors, and the masks of the terms that count.

    With `apart`, the factors will not be broadcast together, so a chunk can be far larger.
    """
    conditions = conditions_of(node)
    parts = [*factors, *conditions, *node.axes] if apart else []
    for whole in chunks(scope, node.axes, node, _MOST_LANES, parts=parts):
        chunk = whole
        for condition in conditions:
            chunk = chunk.where(chunk.value(condition))
        masks = [chunk.align(mask) for mask in chunk.masks[len(scope.masks) :]]
        if all(mask.any() for mask in masks):
            yield chunk, list(map(chunk.value, factors)), masks


def _combine(scope: Scope, node: Reduce, factors: Sequence[Expr]) -> Array:
    dtype = (Type.F64 if node.type.is_float else node.type).dtype
    identity = np.array(e.identity_of(node.op, node.type).value, dtype)
    combine, total = COMBINE[node.op], identity
    for chunk, values, masks in _terms(scope, node, factors):
        terms = functools.reduce(np.multiply, values[1:], values[0].astype(dtype, copy=False))
        for mask in masks:
            terms = np.where(mask, terms, identity)
        inner = tuple(range(len(scope.shape), len(chunk.shape)))
        total = combine(total, combine.reduce(np.broadcast_to(terms, chunk.shape), inner, dtype))
    return np.asarray(total)


def _sum_products(scope: Scope, node: Reduce, factors: Sequence[Expr]) -> Array | None:
    """None if a factor is not finite: multiplying by masks, and factoring, would then be wrong."""
    dtype = np.float64 if node.type.is_float else np.int64
    total: Array = np.zeros((), dtype)
    for chunk, values, masks in _terms(scope, node, factors, apart=True):
        inner = chunk.shape[len(scope.shape) :]
        operands = [value.astype(np.float64) for value in (*values, *masks)]
        bound = math.prod([*inner, *(np.abs(operand).max() for operand in operands)])
        if not math.isfinite(bound):
            return None
        if not node.type.is_float and bound >= 2**53:
            operands = [value.astype(np.int64) for value in (*values, *masks)]
        repeats = math.prod(
            size
            for axis, size in enumerate(inner, len(scope.shape))
            if all(operand.ndim == 0 or operand.shape[axis] == 1 for operand in operands)
        )
        part = contract(operands, scope.shape + (1,) * len(inner))
        total = total + scope.align(part).astype(dtype, copy=False) * repeats
    return np.asarray(total)


def _find_best(scope: Scope, node: Reduce) -> Array:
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
