"""Choose which axis of a buffer is contiguous, by how its busiest statements walk it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from kachel.hardware import Hardware
from kachel.ir.expr import ONE, Expr, Index
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    Load,
    Store,
    accesses,
    pointwise,
    put,
    strides_of,
    walk,
    written,
)
from kachel.ir.nodes import Node, find, substitute, transform
from kachel.ir.program import Body, Buffer, For, Parallel, Statement
from kachel.lowering.analysis.effort import is_tiled
from kachel.lowering.analysis.iteration_counts import loop_indices, size_of, trips, typical
from kachel.lowering.analysis.operands import arrays_in

_LONG_AXIS = 8
_SHORT_SUM = 64
_MIN_GAIN = 4
_MIN_PASSES = 8
"""Over an argument, to pay for a copy of it."""

_Walks = Counter[frozenset[int]]
"""How many accesses to a buffer could have their lanes along each set of its dimensions.

The empty set counts those that are as fast in either order.
"""


def reorder_storage(kernel: Kernel, hardware: Hardware) -> Kernel:
    """An argument that a sequential loop takes a column at a time gets a transposed copy.

    Before:  u: f64[M, N];  for p, q: dot = sum(u[i, p] * u[i, q] for i in M)
    After:   u: f64[N, M];  for p, q: dot = sum(u[p, i] * u[q, i] for i in M)
    """
    least = hardware.chooser.threshold("min_reordered_axis", _LONG_AXIS)
    passes = hardware.chooser.threshold("min_reordered_passes", _MIN_PASSES)
    free = [
        statement.buffer
        for statement, around in walk(kernel.body)
        if isinstance(statement, Alloc) and len(statement.buffer.shape) > 1
        if not (statement.buffer.level or any(map(is_tiled, around)))
    ]
    swept = _swept_arguments(kernel)
    walks = _walks(kernel.body, least) if free or swept else {}
    body, last = kernel.body, {}
    for buffer in (each for each in (*free, *swept) if each in walks):
        if (dimension := _best_dimension(buffer, walks[buffer], least)) is None:
            continue
        if buffer not in swept:
            last[buffer.name] = dimension
        elif walks[buffer].total() * buffer.type.bytes >= passes * size_of(buffer):
            copy = Buffer(f"{buffer.name}.transposed", buffer.type, buffer.shape)
            body, last[copy.name] = _through(copy, buffer, body), dimension
    return kernel.with_body(_reordered(body, last)) if last else kernel


def _swept_arguments(kernel: Kernel) -> list[Buffer]:
    """Those of which an outermost sequential loop picks slices, and that nothing tiles."""
    found = set[Buffer]()
    for loop in (each for each in kernel.body if isinstance(each, For)):
        counters = {inner.index for inner in find(loop, For)}
        found.update(e.buffer for e in accesses(loop) if not e.names.isdisjoint(counters))
    for statement, _ in walk(kernel.body) if found else ():
        shared = statement.accumulated if isinstance(statement, Parallel) else ()
        found -= statement.names if is_tiled(statement) else {buffer for buffer, _ in shared}
    ranges = [axis.stop for statement, _ in walk(kernel.body) for axis in loop_indices([statement])]
    found -= {element.buffer for element in find(ranges, Load)}
    return [each for each in kernel.arguments if each in found and len(each.shape) > 1]


def _best_dimension(buffer: Buffer, walks: _Walks, least: int) -> int | None:
    """None if it is the one that is contiguous already."""
    strides = strides_of(buffer)
    own = max((n for n, stride in enumerate(strides) if stride is ONE), default=len(strides) - 1)

    def gain(other: int) -> float:
        # Either would do for the last kind, but the statement's other matrix keeps its order.
        weights = {(True, False): 1, (False, True): -_MIN_GAIN, (True, True): -0.5}
        return sum(weights.get((other in each, own in each), 0) * n for each, n in walks.items())

    best = max((n for n in range(len(strides)) if n != own), key=gain)
    return best if gain(best) > 0 and typical(buffer.shape[own]) >= least else None


def _walks(body: Body, least: int) -> dict[Buffer, _Walks]:
    found = defaultdict[Buffer, _Walks](Counter)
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
        moves = {each: frozenset(_dimensions(each, axes)) for each in accesses(statement)}
        matrices = {each.buffer for each, dimensions in moves.items() if len(dimensions) > 1}
        for element, dimensions in (item for item in moves.items() if item[1]):
            is_free = len(dimensions) == len(element.indices) == 2 and len(matrices) == 1
            found[element.buffer][frozenset() if is_free else dimensions] += trips(
                loop_indices(around)
            )
    return found


def _dimensions(element: Load, axes: list[Index]) -> Iterator[int]:
    """Those along which an access moves with some axes, other than by gathering."""
    for dimension, subscript in enumerate(element.indices):
        is_gathered = any(not each.names.isdisjoint(axes) for each in find(subscript, Load))
        if not (subscript.names.isdisjoint(axes) or is_gathered):
            yield dimension


def _through(copy: Buffer, argument: Buffer, body: Body) -> Body:
    """On a copy of an argument. Loading one that is filled first is a dead store."""

    def copied(to: Buffer, source: Buffer) -> Statement:
        axes = tuple(Index(f"d{n}.to.{to.name}", extent) for n, extent in enumerate(to.shape))
        return pointwise(axes, put(Load(to, axes), Load(source, axes)))

    is_written = argument in written(body)
    after = [copied(argument, copy)] * is_written
    return Alloc(copy), copied(copy, argument), *substitute(body, {argument: copy}), *after


def _reordered(body: Body, last: dict[str, int]) -> Body:
    def rolled(parts: tuple[Expr, ...], at: int) -> tuple[Expr, ...]:
        return *parts[:at], *parts[at + 1 :], parts[at]

    def rule(node: Node) -> Node | None:
        if isinstance(node, Buffer) and node.name in last:
            return node.but(shape=rolled(node.shape, last[node.name]))
        if isinstance(node, Load | Store) and node.buffer.name in last:
            return node.but(indices=rolled(node.indices, last[node.buffer.name]))
        return None

    return transform(body, rule)
