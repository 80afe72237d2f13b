"""Move axes out of a scatter and into loops around it, so that the rest runs along its rows."""

from __future__ import annotations

from collections.abc import Iterator

from kachel.ir.affine import affine
from kachel.ir.expr import Index
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    Kind,
    Store,
    accesses,
    accumulates_in_place,
    address,
    groups,
    loops,
    map_bodies,
)
from kachel.ir.nodes import find, names_in
from kachel.ir.program import Body, Parallel, Statement
from kachel.lowering.analysis.iteration_counts import trips

_LONG_AXIS = 16
_MIN_BATCH = 4


def peel_outer_axes(kernel: Kernel) -> Kernel:
    """Before:  y[hop * f + n] += x[f, n] for f, n in order;  z[b, ids[b, p]] += 1 for b, p
    After:   for f: (y[hop * f + n] += x[f, n] for all n);  parallel b: (z[b, ...] += 1 for p)
    """

    def block(body: Body) -> Iterator[Statement]:
        for item in groups(body):
            if not isinstance(item, tuple):
                yield map_bodies(item, block)
            elif len(item) == 1 and not accumulates_in_place(item[0]):
                yield from _peeled(item[0])
            else:
                yield from item

    return kernel.with_body(block(kernel.body))


def _peeled(generic: Generic) -> Body:
    stores = find(generic, Store)
    stores = [store for store in stores if Alloc(store.buffer) not in find(generic, Alloc)]
    if len(stores) != 1 or set(generic.kinds) - {Kind.PARALLEL} != {Kind.ORDERED}:
        return (generic,)
    (store,), (*outer, last) = stores, generic.serial

    def is_contiguous(axis: Index) -> bool:
        step = affine(address(store), [axis]).step(axis)
        return step == 1 and trips([axis]) >= _LONG_AXIS

    if any(map(is_contiguous, generic.parallel)):
        return (generic,)
    first = [at.names.isdisjoint(generic.serial) for at in store.indices].index(False)
    batch = tuple(axis for axis in generic.parallel if axis in names_in(store.indices[:first]))
    batch = batch if trips(batch) >= _MIN_BATCH else ()
    inner = generic.along(tuple(axis for axis in generic.axes if axis not in batch))
    body: Body = (inner,)
    is_alone = sum(element.buffer is store.buffer for element in accesses(generic)) == 1
    if outer and is_alone and is_contiguous(last):
        axes = (*inner.parallel, last)
        body = loops(outer, (inner.but(axes=axes, kinds=(Kind.PARALLEL,) * len(axes)),))
    return (Parallel(batch, body, line=generic.line),) if batch else body
