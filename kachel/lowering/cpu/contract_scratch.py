"""Array contraction: a buffer of which each iteration uses its own slice moves into the loop."""

from __future__ import annotations

from collections.abc import Iterator

from kachel.ir.expr import ONE, Expr
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    Load,
    accesses,
    indices_of,
    map_bodies,
    pointwise,
    redirect,
)
from kachel.ir.nodes import T, names_in
from kachel.ir.program import Body, Buffer, For, Parallel, Statement
from kachel.lowering.analysis.liveness import movable_buffers
from kachel.lowering.transforms.dead_fills import whole_fill


def contract_scratch(kernel: Kernel) -> Kernel:
    """Before:  t: f32[B, N] = 0;  parallel b in B: (t[b, i] = f(b, i);  y[b] = g(t[b, :]))
    After:   parallel b in B: (t: f32[N] = 0;  t[i] = f(b, i);  y[b] = g(t[:]))
    """

    def block(body: Body) -> Iterator[Statement]:
        if any(isinstance(statement, For | Parallel) for statement in body):
            for buffer in movable_buffers(body):
                body = _contracted(buffer, body) or body
        return (s if isinstance(s, Generic) else map_bodies(s, block) for s in body)

    return kernel.with_body(block(kernel.body))


def _contracted(buffer: Buffer, body: Body) -> Body | None:
    match [statement for statement in body if buffer in statement.names]:
        case [Alloc() as alloc, Generic() as start, For() | Parallel() as loop]:
            fill, axes = whole_fill(start), indices_of(loop)
        case _:
            return None
    if not fill or fill.buffer is not buffer or buffer in names_in(axes):
        return None
    columns = list(zip(*(e.indices for e in accesses(loop) if e.buffer is buffer), strict=True))
    own = {n: column[0] for n, column in enumerate(columns) if set(column) <= {column[0]} & {*axes}}
    if set(own.values()) != set(axes) or any(axis.step is not ONE for axis in axes):
        return None

    def kept(parts: tuple[T, ...]) -> tuple[T, ...]:
        return tuple(part for n, part in enumerate(parts) if n not in own)

    def element(indices: tuple[Expr, ...]) -> Load:
        return Load(small, kept(indices))

    small = Buffer(buffer.name, buffer.type, kept(buffer.shape))
    rest = [axis for axis in start.axes if axis in kept(fill.indices)]
    inside = redirect((pointwise(rest, fill, start.line), *loop.body), {buffer: element})
    new = loop.but(body=(Alloc(small), *inside))
    return tuple(new if s is loop else s for s in body if s not in (alloc, start))
