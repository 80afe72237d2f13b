"""Cut the points of some axes into chunks of bounded size."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from kachel.dsl.evaluator.arithmetic import Array
from kachel.dsl.evaluator.scope import LaneScope
from kachel.ir.expr import Index
from kachel.ir.nodes import Node

_MAX_LIVE_ELEMENTS = 2**24


def chunks(
    scope: LaneScope,
    axes: Sequence[Index],
    work: Node,
    max_lanes: int,
    *,
    parts: Sequence[Node] = (),
    in_order: bool = False,
    one_by_one: Collection[Index] = (),
) -> Iterator[LaneScope]:
    """Scopes in which to do `work`, that together hold each point of `axes` once.

    None has over `max_lanes` lanes, if that can be helped. With `parts`, the limit holds for each
    of those alone. With `in_order`, the lanes of one chunk after another are the points in order.
    """
    if not axes:
        return iter([scope])
    max_lanes = min(max_lanes, _MAX_LIVE_ELEMENTS // scope.run.estimates.lane_elements(work))
    sizes = {axis: 1 if axis in one_by_one else longest(scope, axes, axis) for axis in axes}
    footprints = [(scope.shape_of(part), [a for a in axes if a in part.names]) for part in parts]
    for outer, inner in footprints or [(scope.shape, list(axes))]:
        while math.prod(outer) * math.prod(sizes[axis] for axis in inner) > max_lanes:
            long = [axis for axis in inner if sizes[axis] > 1]
            if not long:
                break
            cut = long[0] if in_order else max(long, key=sizes.__getitem__)
            sizes[cut] = (sizes[cut] + 1) // 2
    return _walk(scope, list(sizes.items()))


def longest(scope: LaneScope, axes: Sequence[Index], axis: Index) -> int:
    """The most values that one of `axes` takes, though its range depend on the others; or 1."""
    earlier = [other for other in axes if other in axis.stop.names]
    outer = chunks(scope.only_for(axis) if earlier else scope, earlier, axis, 2**16)
    return max([1, *(count_values(chunk, axis)[1] for chunk in outer)])


def count_values(scope: LaneScope, axis: Index) -> tuple[Array, int]:
    """How many values an axis takes in each lane, and the most in a lane that matters."""
    counts = np.asarray(-(-np.maximum(scope.value(axis.stop), 0) // scope.value(axis.step)))
    if scope.masks and not scope.stores.keys().isdisjoint(axis.names):
        return counts, scope.largest(counts)
    return counts, int(counts.max())


def _walk(scope: LaneScope, sizes: list[tuple[Index, int]]) -> Iterator[LaneScope]:
    if not sizes:
        yield scope
        return
    (axis, size), *inner = sizes
    counts, most = count_values(scope, axis)
    for start in range(0, most, size):
        numbers = np.arange(start, min(start + size, most))
        chunk = scope.over(axis, numbers * scope.value(axis.step))
        if counts.ndim:
            chunk = chunk.where(np.asarray(chunk.value(axis) < chunk.value(axis.stop)))
        yield from _walk(chunk, inner)
