"""Let loops that may be very long end after a fault, on a target that has no polls."""

from __future__ import annotations

from collections.abc import Iterator

from kachel.ir.expr import TRUE, Index, known, span_of
from kachel.ir.kernel import Alloc, Check, Kernel, Store, indices_of, map_bodies
from kachel.ir.nodes import find, substitute
from kachel.ir.program import Body, Buffer, For, Parallel, Statement
from kachel.ir.types import Type

_STRETCH = 1 << 20


def poll_for_faults(kernel: Kernel) -> Kernel:
    """Code carries on after a fault, and the bad data may also be the bound of a loop.

    Only a loop that can end early looks for faults, so such a loop takes the other in stretches.

    Before:  for z in range(ptr[m], ptr[m + 1]): ...
    After:   for zs in tiles(range(ptr[m], ptr[m + 1]), size=2**20), until a fault: for z in zs: ...
    """
    return kernel.with_body(_block(kernel.body)) if find(kernel.body, Check) else kernel


def _block(body: Body) -> Iterator[Statement]:
    for statement in body:
        yield from _in_stretches(map_bodies(statement, _block))


def _in_stretches(loop: Statement, done: int = 0) -> Body:
    """`done` of its variables have been seen to."""
    if not (isinstance(loop, Parallel) or (isinstance(loop, For) and not loop.running)):
        return (loop,)
    index = next(filter(_may_be_long, indices_of(loop)[done:]), None)
    if index is None:
        return (loop,)
    stretch = Index(f"{index.name}.stretch", index.stop, index.step * _STRETCH)
    inner = Index(index.name, stretch.length, index.step)
    body = substitute(loop.body, {index: stretch + inner})
    if isinstance(loop, For):
        part: Statement = For(inner, body)
    else:
        part = loop.but(indices=tuple(inner if i is index else i for i in loop.indices), body=body)
    running = Buffer(f"{stretch.name}.running", Type.BOOL, ())
    rest = _in_stretches(part, indices_of(loop).index(index) + 1)
    return Alloc(running), Store(running, (), TRUE), For(stretch, rest, running)


def _may_be_long(index: Index) -> bool:
    step = known(index.step)
    return step is not None and span_of(index.stop)[1] > step * _STRETCH
