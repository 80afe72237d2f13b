"""Outer-loop vectorisation of `parallel` loops whose bodies work on scalars."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product

from kachel.ir.affine import affine
from kachel.ir.expr import ONE, Index, index
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    Kind,
    accesses,
    address,
    as_loops,
    bodies,
    indices_of,
    map_bodies,
    walk,
)
from kachel.ir.nodes import find, names_in, substitute
from kachel.ir.program import Body, For, Parallel, Statement
from kachel.lowering.analysis.iteration_counts import trips, typical

_LONG_REDUCTION = 16
_MAX_UNROLLED = 4


def vectorise_scalar_loops(
    kernel: Kernel, takes_lanes: Callable[[For], bool] = lambda _: False
) -> Kernel:
    """Turn such a loop into one generic, which later runs along the lanes.

    Before:  parallel m in M: (t = x[m];  while t < 9: t += 1;  y[m] = t)
    After:   generic m in M: (the same)

    It stays as it is if it holds a plain loop that `takes_lanes` for itself.
    """

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, Parallel) and _is_scalar(statement, takes_lanes):
                kind = Kind.REDUCTION if statement.accumulated else Kind.PARALLEL
                kinds = (kind,) * len(statement.indices)
                inner = tuple(_as_scalars(statement.body))
                yield Generic(statement.indices, kinds, inner, statement.line)
            else:
                yield map_bodies(statement, block)

    return kernel.with_body(block(kernel.body))


def _is_scalar(loop: Parallel, takes_lanes: Callable[[For], bool]) -> bool:
    def is_scalar(statement: Statement) -> bool:
        match statement:
            case Alloc(buffer):
                return not buffer.shape
            case Parallel(indices):
                return all(i.step is ONE for i in indices) and not _suits_lanes(statement, loop)
            case Generic():
                return not _suits_lanes(statement, loop)
            case For():
                return not takes_lanes(statement)
        return True

    is_tiled = any(axis.step is not ONE for axis in loop.indices)
    return not is_tiled and all(is_scalar(statement) for statement, _ in walk(loop.body))


def _suits_lanes(inner: Generic | Parallel, outer: Parallel) -> bool:
    """Whether the lanes had better go along an axis of the inner statement."""
    offsets = [address(element) for element in accesses(inner.body)]
    if isinstance(inner, Generic) and not inner.parallel:  # A reduction of long contiguous rows.
        return any(
            typical(axis.stop) >= _LONG_REDUCTION and affine(offset, [axis]).step(axis) == 1
            for axis in inner.axes_of(Kind.REDUCTION)
            for offset in offsets
            if outer.indices[-1] in offset.names
        )

    def scattered(axis: Index) -> int:
        return sum(affine(offset, [axis]).step(axis) not in (-1, 0, 1) for offset in offsets)

    axes = inner.parallel if isinstance(inner, Generic) else inner.indices
    rivals = [scattered(axis) for axis in outer.indices if trips([axis]) >= _LONG_REDUCTION]
    has_sums = isinstance(inner, Generic) and inner.serial
    if has_sums or not rivals:
        return True
    return not _is_short(axes) and min(map(scattered, axes)) <= min(rivals)


def _is_short(axes: tuple[Index, ...]) -> bool:
    return not names_in([axis.stop for axis in axes]) and trips(axes) <= _MAX_UNROLLED


def _as_scalars(body: Body) -> Iterator[Statement]:
    """A short parallel axis is unrolled, so that the stores along it can be interleaved."""
    for statement in body:
        axes = indices_of(statement)
        is_free = isinstance(statement, Generic) and not statement.serial
        if is_free and _is_short(axes) and not find(statement, Alloc) + find(statement, For):
            for point in product(*(map(index, range(trips([axis]))) for axis in axes)):
                yield from substitute(bodies(statement)[0], dict(zip(axes, point, strict=True)))
        else:
            yield from as_loops((statement,))
