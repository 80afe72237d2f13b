"""Outer-loop vectorisation of `parallel` loops whose bodies work on scalars."""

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
    """Turn such a loop into one generic, which later runs along the lanes.

    Before:  parallel m in M: (t = x[m];  while t < 9: t += 1;  y[m] = t)
    After:   generic m in M: (the same)
    """

    def block(body: Body) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, Parallel) and _is_scalar(statement):
                kind = Kind.REDUCTION if statement.accumulated else Kind.PARALLEL
                kinds = (kind,) * len(statement.indices)
                inner = tuple(as_loops(statement.body))
                yield Generic(statement.indices, kinds, inner, statement.line)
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
                return not statement.parallel and not _reads_long_rows(statement, loop.indices)
        return True

    is_tiled = any(index.step is not ONE for index in loop.indices)
    return not is_tiled and all(is_scalar(statement) for statement, _ in walk(loop.body))


def _reads_long_rows(reduction: Generic, outer: tuple[Index, ...]) -> bool:
    """Whether each iteration reduces a long contiguous row. Then the lanes go along the row."""
    offsets = [address(element) for element in find(reduction.body, Load)]
    moving = [offset for offset in offsets if outer[-1] in offset.names]
    return any(
        typical(axis.stop) >= _LONG_REDUCTION and affine(offset, [axis]).step(axis) == 1
        for axis in reduction.axes_of(Kind.REDUCTION)
        for offset in moving
    )
