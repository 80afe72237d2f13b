"""Let the host stand in for a chip with scratchpads. It adds no buffer and changes no tile."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from kachel.hardware import Hardware
from kachel.ir.affine import affine
from kachel.ir.expr import ZERO, Expr, Index, index, span_of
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
from kachel.ir.program import Body, For, Statement
from kachel.lowering.transforms.simplify import simplified

_LANES = 16


def emulate_on_host(kernel: Kernel, hardware: Hardware) -> Kernel:
    """Use the copies of each buffer in turn, and run statements along the host's lanes.

    Before:  for ps: (picked: f32[176, C] * 2;  picked[p, c] = ...)
    After:   for ps: (picked: f32[2, 176, C];  picked[ps // 176 % 2, p, c] = ...)
    """

    def block(body: Body, turn: Expr) -> Iterator[Statement]:
        doubled = {
            s.buffer: s.buffer.but(shape=(index(s.buffer.copies), *s.buffer.shape), copies=1)
            for s in body
            if isinstance(s, Alloc)
            and s.buffer.copies > 1
            and s.buffer.level in hardware.scratchpads
        }
        moves = {
            old: lambda at, new=new: Load(new, (turn % new.shape[0], *at))
            for old, new in doubled.items()
        }
        for statement in body:
            if isinstance(statement, Alloc) and statement.buffer in doubled:
                yield Alloc(doubled[statement.buffer])
                continue
            inner = turn + _number(statement.index) if isinstance(statement, For) else turn
            new = map_bodies(redirect(statement, moves), partial(block, turn=inner))
            yield _scheduled(new) if isinstance(new, Generic) else new

    return kernel.with_body(block(simplified(kernel.body), ZERO))


def _number(loop: Index) -> Expr:
    return loop // loop.step if span_of(loop)[1] < 2**48 else ZERO


def _scheduled(generic: Generic) -> Generic:
    """Lanes go along a parallel axis, so no sum depends on their number."""
    targets = [address(store) for store in find(generic.body, Store) if store.indices]
    along = [a for a in generic.parallel if {affine(at, [a]).step(a) for at in targets} == {1}]
    if not along or any(alloc.buffer.shape for alloc in find(generic.body, Alloc)):
        return generic
    vector = along[-1]
    parallel = (*(axis for axis in generic.parallel if axis is not vector), vector)
    axes = parallel + generic.serial if accumulates_in_place(generic) else generic.serial + parallel
    lanes = max(2, min(_LANES, 1 << (vector.stop.interval[1] - 1).bit_length()))
    steps = tuple(lanes if axis is vector else 1 for axis in axes)
    return generic.along(axes).but(schedule=Schedule(steps, axes.index(vector), lanes))
