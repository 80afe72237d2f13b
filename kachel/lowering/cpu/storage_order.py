"""Choose which axis of a local buffer is contiguous, by how its busiest statements walk it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from kachel.hardware import Hardware
from kachel.ir.expr import Expr
from kachel.ir.kernel import Alloc, Generic, Kernel, Load, Store, accesses, walk
from kachel.ir.nodes import Node, find, transform
from kachel.ir.program import Body, Buffer, Parallel
from kachel.lowering.analysis.effort import is_tiled
from kachel.lowering.analysis.iteration_counts import loop_indices, trips, typical
from kachel.lowering.analysis.operands import arrays_in

_LONG_AXIS = 8
_SHORT_SUM = 64
_MIN_GAIN = 4


def reorder_storage(kernel: Kernel, hardware: Hardware) -> Kernel:
    """Before:  u: f64[M, N];  for p, q: dot = sum(u[i, p] * u[i, q] for i in M)
    After:   u: f64[N, M];  for p, q: dot = sum(u[p, i] * u[q, i] for i in M)
    """
    least = hardware.chooser.threshold("min_reordered_axis", _LONG_AXIS)
    free = [
        statement.buffer
        for statement, around in walk(kernel.body)
        if isinstance(statement, Alloc) and len(statement.buffer.shape) > 1
        if not (statement.buffer.level or any(map(is_tiled, around)))
    ]
    votes = Counter[tuple[Buffer, int]]()
    for buffer, dimension, count in _walks(kernel.body, least) if free else ():
        votes[buffer, dimension] += count
    last = {}
    for buffer in (each for each in free if typical(each.shape[-1]) >= least):
        *others, own = (votes[buffer, n] for n in range(len(buffer.shape)))
        if max(others) > _MIN_GAIN * own:
            last[buffer] = others.index(max(others))
    return kernel.with_body(_reordered(kernel.body, last)) if last else kernel


def _walks(body: Body, least: int) -> Iterator[tuple[Buffer, int, int]]:
    """Each dimension along which the lanes of a statement could run, and how many points do."""
    for statement, around in walk(body):
        if not (isinstance(statement, Store) and around):
            continue
        boxes = [outer for outer in around if isinstance(outer, Generic)]
        flat = [s for s in around if isinstance(s, Parallel) and not find(s, Generic)]
        axes = [a for a in loop_indices([*boxes, *flat, around[-1]]) if typical(a.stop) >= least]
        if len(arrays_in(statement)) <= 2 and any(
            trips(box.parallel) > _SHORT_SUM for box in boxes
        ):
            # The lanes cross the short sums of one array.
            sums = [axis for box in boxes for axis in box.serial if trips([axis]) <= _SHORT_SUM]
            axes = [axis for axis in axes if axis not in sums]
        for element in accesses(statement):
            for dimension, subscript in enumerate(element.indices):
                if not subscript.names.isdisjoint(axes):
                    yield element.buffer, dimension, trips(loop_indices(around))


def _reordered(body: Body, last: dict[Buffer, int]) -> Body:
    moved = {buffer.name: dimension for buffer, dimension in last.items()}

    def rolled(parts: tuple[Expr, ...], at: int) -> tuple[Expr, ...]:
        return *parts[:at], *parts[at + 1 :], parts[at]

    def rule(node: Node) -> Node | None:
        if isinstance(node, Buffer) and node.name in moved:
            return node.but(shape=rolled(node.shape, moved[node.name]))
        if isinstance(node, Load | Store) and node.buffer.name in moved:
            return node.but(indices=rolled(node.indices, moved[node.buffer.name]))
        return None

    return transform(body, rule)
