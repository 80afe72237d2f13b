"""Loop coalescing for axes of run-time length, such as the batch and the length of sequences."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from kachel.ir import bounds
from kachel.ir.expr import ONE, ZERO, Expr, Index
from kachel.ir.kernel import Generic, Kernel, Load, Store, strides_of
from kachel.ir.nodes import Node, find, names_in, substitute, transform
from kachel.ir.program import Buffer
from kachel.lowering.analysis.contractions import contraction_of


def coalesce_rows(kernel: Kernel) -> Kernel:
    """The rows of a product are then tiled as one axis, which has one remainder and not two.

    Before:  y[b, s, n] += x[b, s, k] * w[k, n]   for b in B, s in S
    After:   y[t, n] += x[t, k] * w[k, n]         for t in B * S
    """
    if not (extents := next(_row_extents(kernel), None)):
        return kernel
    outer, inner = extents
    buffers = (name for name in names_in(kernel.body) if isinstance(name, Buffer))
    places = {
        b.name: at for b in buffers if b not in kernel.bound for at in _dense_pairs(b, extents)
    }

    def joined(parts: tuple[Expr, ...], at: int, both: Expr) -> tuple[Expr, ...]:
        return (*parts[:at], both, *parts[at + 2 :]) if parts else ()

    def rule(node: Node) -> Node | None:
        if isinstance(node, Buffer) and (at := places.get(node.name)) is not None:
            strides = joined(node.strides, at, strides_of(node)[at + 1])
            return node.but(shape=joined(node.shape, at, outer * inner), strides=strides)
        if isinstance(node, Load | Store) and (at := places.get(node.buffer.name)) is not None:
            both = node.indices[at] * inner + node.indices[at + 1]
            return node.but(indices=joined(node.indices, at, both))
        return _coalesced(node, extents) if isinstance(node, Generic) else None

    arguments, body = transform((kernel.arguments, kernel.body), rule)
    return replace(kernel, arguments=arguments, body=body)


def _row_extents(kernel: Kernel) -> Iterator[tuple[Expr, Expr]]:
    products = filter(None, map(contraction_of, find(kernel.body, Generic)))
    for found in (found for found in products if not found.batch):
        for outer, inner in (*pairwise(found.rows), *pairwise(found.columns)):
            ends = outer.stop, inner.stop
            is_plain = all(end in kernel.params or not end.names for end in ends)
            is_plain &= all(bounds.at_most(ONE, end) for end in ends) and bool(inner.stop.names)
            arrays = (x.buffer for x in find(found.generic, Load) if inner in x.names)
            are_dense = all(_dense_pairs(array, ends) for array in arrays)
            if is_plain and are_dense and bounds.is_exact(outer.stop * inner.stop):
                yield ends


def _dense_pairs(buffer: Buffer, extents: tuple[Expr, Expr]) -> list[int]:
    """Where it has two such axes, with no gap between the rows of the second."""
    strides, shapes = strides_of(buffer), enumerate(pairwise(buffer.shape))
    return [
        at for at, pair in shapes if pair == extents and strides[at] is strides[at + 1] * pair[1]
    ]


def _coalesced(generic: Generic, extents: tuple[Expr, Expr]) -> Generic | None:
    """If it uses two such axes only through their flat index."""
    for outer, inner in pairwise(generic.parallel):
        if (outer.stop, inner.stop) != extents:
            continue
        both = Index(f"{outer.label}_{inner.name}", outer.stop * inner.stop)
        body = substitute(generic.body, {outer: ZERO, inner: both})
        if substitute(body, {both: outer * inner.stop + inner}) == generic.body:
            kept = generic.along(tuple(axis for axis in generic.axes if axis is not outer))
            return kept.but(axes=tuple(both if a is inner else a for a in kept.axes), body=body)
    return None
