"""Make statements of `parallel` loops over scalars."""

from __future__ import annotations

from collections.abc import Iterator

from kachel.ir.affine import affine
from kachel.ir.expr import ONE, Index
from kachel.ir.kernel import Alloc, Generic, Kernel, Kind, Load, address, as_loops, map_bodies, walk
from kachel.ir.nodes import find
from kachel.ir.program import Body, Parallel, Statement
from kachel.lowering.analysis.iteration_counts import typical

_LONG_REDUCTION = 16


def vectorise_scalar_loops(kernel: Kernel) -> Kernel:
    """Make one statement of a `parallel` loop over scalars, so that it runs along the lanes."""

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, Parallel) and _is_scalar(statement):
                kind = Kind.REDUCTION if statement.accumulated else Kind.PARALLEL
                kinds = (kind,) * len(statement.indices)
                yield Generic(
                    statement.indices, kinds, tuple(as_loops(statement.body)), statement.line
                )
            else:
                yield map_bodies(statement, block)

    return kernel.with_body(block(kernel.body))


def _is_scalar(loop: Parallel) -> bool:
    def is_scalar(statement: Statement) -> bool:
        match statement:
            case Alloc(buffer):
                return not buffer.shape
            case Parallel():
                return False
            case Generic():
                return not statement.parallel and not _streams(statement, loop.indices)
        return True

    return all(index.step is ONE for index in loop.indices) and all(
        is_scalar(statement) for statement, _ in walk(loop.body)
    )


def _streams(reduction: Generic, outer: tuple[Index, ...]) -> bool:
    """Whether a reduction reads long rows, and other rows in each iteration of the loop."""
    offsets = [address(element) for element in find(reduction.body, Load)]
    moving = [offset for offset in offsets if outer[-1] in offset.names]
    return any(
        typical(axis.stop) >= _LONG_REDUCTION and affine(offset, [axis]).step(axis) == 1
        for axis in reduction.axes_of(Kind.REDUCTION)
        for offset in moving
    )
