"""Scalar and array expansion: a buffer gets more axes, and so a place in memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from kachel.ir.expr import ONE, ZERO, Expr, cast
from kachel.ir.kernel import Alloc, Load, Store, put, written
from kachel.ir.nodes import Node, find, rewrite
from kachel.ir.program import Body, Buffer, Parallel
from kachel.lowering.emit.reductions import accumulator_type


def enlarged(buffer: Buffer, extents: Iterable[Expr]) -> Buffer:
    return buffer.but(type=accumulator_type(buffer.type), shape=(*buffer.shape, *extents))


def with_axes(body: Body, larger: Mapping[Buffer, Buffer], subscripts: tuple[Expr, ...]) -> Body:
    """Send each access to the `larger` buffer, with more subscripts after its own."""

    def expand(node: Node) -> Node | None:
        if not (isinstance(node, Load | Store) and node.buffer in larger):
            return node if node.is_name and node.names.isdisjoint(larger) else None
        element = Load(larger[node.buffer], (*rewrite(node.indices, expand), *subscripts))
        if isinstance(node, Load):
            return cast(element, node.type)
        return put(element, rewrite(node.value, expand))

    return rewrite(body, expand)


def sharing_scalars(loop: Parallel) -> Body:
    """A scalar that one iteration sets passes through memory, as lanes and threads have copies."""
    private = {alloc.buffer for alloc in find(loop, Alloc)} | dict(loop.accumulated).keys()
    owned = sorted((b for b in written([loop]) - private if not b.shape), key=lambda b: b.name)
    suffix = loop.indices[0].name
    cells = {b: enlarged(Buffer(f"{b.name}.{suffix}", b.type, ()), [ONE]) for b in owned}
    return (
        *map(Alloc, cells.values()),
        *(put(Load(cell, (ZERO,)), Load(scalar)) for scalar, cell in cells.items()),
        *(with_axes((loop,), cells, (ZERO,)) if cells else (loop,)),
        *(put(Load(scalar), Load(cell, (ZERO,))) for scalar, cell in cells.items()),
    )
