"""Runs an Ascend plan on the host CPU, with the same buffers and tiles."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

from kachel.hardware import Hardware
from kachel.ir.affine import affine
from kachel.ir.expr import ZERO, Expr, ceil_div, index, span_of
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    Load,
    Schedule,
    Store,
    accumulates_in_place,
    address,
    map_bodies,
    redirect,
)
from kachel.ir.nodes import find
from kachel.ir.program import Body, Buffer, For, Statement
from kachel.lowering.ascend.patterns import holds
from kachel.lowering.transforms.simplify import simplified

_HOST_LANES = 16


def emulate_on_host(
    kernel: Kernel, hardware: Hardware, blocks: Mapping[str, tuple[int, int]]
) -> Kernel:
    """Lay buffers out as the chip does, and vectorise for the host.

    Multi-buffering becomes a rotating subscript, and each axis in `blocks` is stored in blocks. The
    blocks are counted here, so a plan that left no room for their padding would be overrun.

    Before:  for ps: (picked: f32[176, C] * 2;  picked[p, c] = ...);  x: f16[32, W];  x[c, j] = ...
    After:   for ps: (picked: f32[2, 176, C];  picked[ps // 176 % 2, p, c] = ...)
             x: f16[2, W, 16];  x[c // 16, j, c % 16] = ...
    """

    def element(old: Buffer, iteration: Expr, at: tuple[Expr, ...]) -> Load:
        shape = old.shape
        if old.name in blocks:
            n, size = blocks[old.name]
            shape = ceil_div(shape[n], size), *shape[:n], *shape[n + 1 :], index(size)
            at = at[n] // size, *at[:n], *at[n + 1 :], at[n] % size
        if old.copies > 1:
            shape, at = (index(old.copies), *shape), (iteration % old.copies, *at)
        return Load(old.but(shape=shape, copies=1), at)

    def block(body: Body, iteration: Expr) -> Iterator[Statement]:
        declared = (s.buffer for s in body if isinstance(s, Alloc) and holds(s.buffer, hardware))
        moves = {
            b: partial(element, b, iteration) for b in declared if b.copies > 1 or b.name in blocks
        }
        for statement in body:
            if isinstance(statement, Alloc) and (old := statement.buffer) in moves:
                yield Alloc(moves[old]((ZERO,) * len(old.shape)).buffer)
                continue
            inner = iteration + _trip_number(statement)
            new = map_bodies(redirect(statement, moves), partial(block, iteration=inner))
            yield _vectorised(new) if isinstance(new, Generic) else new

    return kernel.with_body(block(simplified(kernel.body), ZERO))


def _trip_number(loop: Statement) -> Expr:
    index = loop.index if isinstance(loop, For) else None
    return index // index.step if index and span_of(index)[1] < 2**48 else ZERO


def _vectorised(generic: Generic) -> Generic:
    """Only a parallel axis is vectorised, so no sum's rounding depends on the host."""
    targets = [address(store) for store in find(generic.body, Store) if store.indices]
    along = [a for a in generic.parallel if {affine(at, [a]).step(a) for at in targets} == {1}]
    if not along or any(alloc.buffer.shape for alloc in find(generic.body, Alloc)):
        return generic
    vector = along[-1]
    parallel = (*(axis for axis in generic.parallel if axis is not vector), vector)
    axes = parallel + generic.serial if accumulates_in_place(generic) else generic.serial + parallel
    lanes = max(2, min(_HOST_LANES, 1 << (vector.stop.interval[1] - 1).bit_length()))
    steps = tuple(lanes if axis is vector else 1 for axis in axes)
    return generic.along(axes).but(schedule=Schedule(steps, axes.index(vector), lanes))
