"""Data copying: a parallel iteration takes a copy of each row that its loops read many times."""

from __future__ import annotations

from collections import Counter

from kachel.ir.dependences import defined_in
from kachel.ir.expr import Expr, Index
from kachel.ir.kernel import Alloc, Load, Store, is_in_range, pointwise, walk, written
from kachel.ir.nodes import Node, find, transform
from kachel.ir.program import Buffer, Parallel, Statement
from kachel.lowering.analysis.iteration_counts import loop_indices, trips
from kachel.lowering.analysis.operands import Access, arrays_in

_MIN_READS = 4
"""Of each element."""

Row = tuple[Buffer, tuple[Expr | None, ...]]
"""An array, and its subscripts that stay the same throughout an iteration."""


def with_private_rows(loop: Parallel, lane: Index, longest_step: int) -> Parallel:
    """The copies of neighbouring iterations can then be interleaved, so that no lane gathers.

    Before:  parallel b in B: for i in M, j in N: d[i, j] = f(x[b, j])
    After:   parallel b in B: (row[j] = x[b, j];  for i in M, j in N: d[i, j] = f(row[j]))
    """
    varying = defined_in(loop.body) | written(loop.body)

    def row_of(element: Load) -> Row:
        fixed = (at if at.names.isdisjoint(varying) else None for at in element.indices)
        return element.buffer, tuple(fixed)

    reads = Counter[Row]()
    for store, around in walk(loop.body):
        for element in arrays_in(store) if isinstance(store, Store) else ():
            step = Access.of(element, (lane,), {}).step(lane) or 0
            if element.buffer not in varying and abs(step) > longest_step:
                reads[row_of(element)] += trips(loop_indices(around))
    copies, first = dict[Row, Buffer](), list[Statement]()
    for number, (row, count) in enumerate(reads.items()):
        (buffer, fixed), name = row, f"{row[0].label}_row.{lane.name}.{number}"
        every = [Index(f"d{n}.{name}", extent) for n, extent in enumerate(buffer.shape)]
        axes = tuple(axis for axis, at in zip(every, fixed, strict=True) if at is None)
        source = Load(buffer, tuple(at or axis for axis, at in zip(every, fixed, strict=True)))
        is_safe = is_in_range(source) and not find(source.indices, Load)
        if axes and lane in source.names and is_safe and count >= _MIN_READS * trips(axes):
            copies[row] = copy = Buffer(name, buffer.type, tuple(axis.stop for axis in axes))
            first += Alloc(copy), pointwise(axes, Store(copy, axes, source), loop.line)

    def moved(node: Node) -> Node | None:
        if not (isinstance(node, Load) and (row := row_of(node)) in copies):
            return None
        own = (at for at, fixed in zip(node.indices, row[1], strict=True) if fixed is None)
        return Load(copies[row], tuple(own))

    return loop.but(body=(*first, *transform(loop.body, moved))) if copies else loop
