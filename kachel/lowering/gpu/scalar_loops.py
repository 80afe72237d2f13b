"""Give a thread, and not a block, to each iteration of a `parallel` loop with little inside."""

from __future__ import annotations

from collections.abc import Iterator

from kachel.hardware import Gpu
from kachel.ir.expr import Index
from kachel.ir.kernel import (
    Alloc,
    Check,
    Generic,
    Kernel,
    Kind,
    Store,
    accesses,
    as_loops,
    map_bodies,
    update_of,
    walk,
    written,
)
from kachel.ir.nodes import find, substitute
from kachel.ir.program import Body, Buffer, If, Parallel, Statement
from kachel.lowering.analysis.dependences import determined
from kachel.lowering.analysis.iteration_counts import loop_indices, trips
from kachel.lowering.gpu.axes import at_each_point
from kachel.lowering.transforms.indexed_update import as_update


def thread_scalar_loops(kernel: Kernel, gpu: Gpu) -> Kernel:
    """If such a loop is over `tiles`, their size is left at the smallest allowed.

    Before:  parallel i in N: (t = f(x[i]);  y[i, d] = t * w[d] for d in 3)
    After:   generic i: (t = f(x[i]);  for d in 3: y[i, d] = t * w[d])
    """

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, Parallel) and _is_narrow(statement, gpu):
                yield _as_generic(statement) or map_bodies(statement, block)
            else:
                yield map_bodies(statement, block)

    return kernel.with_body(block(kernel.body))


def results_of(generic: Generic) -> frozenset[Buffer]:
    return written([generic]) - {alloc.buffer for alloc in find(generic, Alloc)}


def _is_narrow(loop: Parallel, gpu: Gpu) -> bool:
    """Whether nothing in it could keep a warp busy, or more threads than the loop itself can."""
    widths = (
        trips(loop_indices(s for s in (*around, statement) if isinstance(s, Generic | Parallel)))
        for statement, around in walk(loop.body)
    )
    has_arrays = any(alloc.buffer.shape for alloc in find(loop.body, Alloc))
    return not has_arrays and max(widths, default=1) <= min(gpu.warp - 1, trips(loop.indices))


def _as_generic(loop: Parallel) -> Generic | None:
    """None if it accumulates in a way that neither a reduction nor an indexed update does."""
    axes = tuple(Index(index.name, index.count) for index in loop.indices)
    starts = {index: axis * index.step for index, axis in zip(loop.indices, axes, strict=True)}
    body = substitute(tuple(as_loops(loop.body)), starts)
    generic = at_each_point(axes, *body, line=loop.line)
    if not loop.accumulated:
        return generic
    results = results_of(generic)
    stores = [(s, outer) for s, outer in walk(body) if isinstance(s, Store) and s.buffer in results]
    elements = [element for element in accesses(body) if element.buffer in results]
    if not len(stores) == len(elements) == len(results):
        return None
    inner = set(loop_indices(statement for statement, _ in walk(body)))
    told = [determined(store.indices, [*axes, *inner]) for store, _ in stores]
    free = set(axes).intersection(*told)
    moving = set(axes) - free
    is_reduction = all(
        moving <= own or _is_fixed_sum(store, around, moving | inner | written(body))
        for (store, around), own in zip(stores, told, strict=True)
    )
    serial = Kind.REDUCTION if is_reduction else Kind.ORDERED
    generic = generic.but(kinds=tuple(Kind.PARALLEL if axis in free else serial for axis in axes))
    return generic if is_reduction or as_update(generic, "") else None


def _is_fixed_sum(store: Store, around: Body, moving: set[Index | Buffer]) -> bool:
    """Whether it updates one fixed element, which exists even if no iteration reaches it."""
    tests = [*store.indices, *(outer.test for outer in around if isinstance(outer, If))]
    is_fixed = all(subscript.names.isdisjoint(moving) for subscript in store.indices)
    return is_fixed and bool(update_of(store)) and not (store.indices and find(tests, Check))
