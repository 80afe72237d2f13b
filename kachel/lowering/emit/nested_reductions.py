"""One form for the spellings of a reduction, and bounded buffers for those inside another."""

from __future__ import annotations

import math
from collections.abc import Callable

from kachel.errors import Where
from kachel.ir.expr import (
    FALSE,
    TRUE,
    Cond,
    Expr,
    Index,
    cast,
    ceil_div,
    cond,
    const,
    identity_of,
    index,
    maximum,
    negate,
)
from kachel.ir.nodes import find, rewrite, substitute
from kachel.ir.program import Assign, Body, Buffer, Declare, For, Read, Reduce, nonzero_entries
from kachel.lowering.emit.hoisting import hoisted, points
from kachel.lowering.emit.reductions import accumulator_type, unrolled

_MAX_INNER_RESULTS = 1 << 26
"""A reduction inside another gets a buffer up to this size, which later shrinks to a few rows."""
_MAX_UNSHRUNK = 1 << 22
"""Likewise, if the outer one has a single result, and so no rows."""

Hoisted = list[tuple[Reduce, Reduce]]


def normalised(node: Reduce) -> Reduce:
    """With nested reductions of one kind flattened, and a choice of the identity as a filter.

    Before:  sum(sum(x[g, k] if k <= i else 0 for k in K) for g in G)
    After:   sum(x[g, k] for g in G, k in K if k <= i)
    """
    if node.op.startswith("arg"):
        return node.but(value=rewrite(node.value, unrolled))
    match node.value:
        case Reduce(node.op, axes, value, condition) as inner if _may_flatten(node, inner):
            both = cond(node.condition, condition, FALSE)
            return normalised(Reduce(node.op, node.axes + axes, value, both))
        case Cond(test, then, otherwise) if _is_shared(test, node):
            for kept, value, other in (test, then, otherwise), (negate(test), otherwise, then):
                # Only a bare product skips the zeros of a table.
                if other is identity_of(node.op, node.type) and not nonzero_entries(value):
                    both = cond(node.condition, kept, FALSE)
                    return normalised(node.but(value=value, condition=both))
    return node.but(value=rewrite(node.value, unrolled))


def _may_flatten(outer: Reduce, inner: Reduce) -> bool:
    """Not if the inner range moves, or one inner result serves several terms."""
    is_box = not any(map(_moves, inner.axes))
    is_fresh = inner.names.issuperset(outer.axes) and set(inner.axes).isdisjoint(outer.axes)
    return is_box and is_fresh and not nonzero_entries(inner.value) and not unrolled(inner)


def _moves(axis: Index) -> bool:
    return any(isinstance(name, Index | Buffer) for name in axis.stop.names)


def _is_shared(test: Expr, node: Reduce) -> bool:
    """Whether a test is of indices alone, or the same for all results. Others stay selections."""
    variables = {
        name for read in find(test, Read) for name in read.names if isinstance(name, Index)
    }
    has_others = any(isinstance(name, Index) and name not in node.axes for name in node.names)
    return not variables or (has_others and variables.issubset(node.axes))


def inner_reductions(node: Reduce, axes: tuple[Index, ...]) -> Hoisted:
    """Those to hoist out of a reduction's terms and filter. See `hoisted`."""
    every = (*axes, *node.axes)
    if not all(axis.stop.names.isdisjoint(every) for axis in every):
        return []
    term = cond(node.condition, node.value, const(0, node.value.type))
    whole_axis = points(node.axes) if node.op.startswith("arg") else 1  # It is never cut.
    return list(hoisted(term, every, (), None)) if whole_axis <= _limit(axes) else []


def _limit(axes: tuple[Index, ...]) -> int:
    return _MAX_INNER_RESULTS if axes else _MAX_UNSHRUNK


def in_blocks(
    node: Reduce, axes: tuple[Index, ...], inner: Hoisted, fresh: Callable[[str], str], where: Where
) -> tuple[Body, Expr] | None:
    """Strip mining, if the inner results would not fit their buffer: statements, and the result.

    Before:  min(sum(...) for k in K), for each n in N
    After:   for ns in tiles(N), ks in tiles(K): least[n] min= min(sum(...) for k in ks) for n in ns
    """
    is_arg = node.op.startswith("arg")
    sizes = {axis: max(1, points([axis])) for axis in (*axes, *node.axes)}
    for used in ([axis for axis in sizes if axis in part.names] for part, _ in inner):
        while math.prod(sizes[axis] for axis in used) > _limit(axes):
            longest = max((a for a in used if a in axes or not is_arg), key=sizes.__getitem__)
            sizes[longest] = ceil_div(sizes[longest], 2)
    cut = [axis for axis, size in sizes.items() if size < points([axis])]
    if not cut:
        return None
    blocks = {axis: Index(fresh(axis.label), axis.stop, index(sizes[axis])) for axis in cut}
    within = {axis: Index(fresh(axis.label), block.length) for axis, block in blocks.items()}
    moves = {axis: block + within[axis] for axis, block in blocks.items()}
    value, condition, start = substitute((node.value, node.condition, node.start), moves)
    part = Reduce(node.op, tuple(within.get(a, a) for a in node.axes), value, condition, start)

    type = accumulator_type(node.type)
    result = Buffer(fresh("blocked"), type, tuple(maximum(axis.stop, 0) for axis in axes))
    target = Read(result, substitute(axes, moves), where=where)
    op = None if blocks.keys().isdisjoint(node.axes) else node.op
    own = tuple(within.get(axis, axis) for axis in axes)
    body: Body = (Assign(own, target, op, cast(part, type), TRUE, where),)
    for axis in reversed(cut):
        body = (For(blocks[axis], body, is_reduction=axis in node.axes),)
    declare = Declare(result, identity_of(node.op, type), where)
    return (declare, *body), cast(Read(result, axes), node.type)
