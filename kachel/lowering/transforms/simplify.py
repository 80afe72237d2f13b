"""Remove loops that run once or never, and branches that are decided."""

from __future__ import annotations

from collections.abc import Iterator

from kachel.ir import bounds
from kachel.ir.expr import ZERO, Const, Index, span_of
from kachel.ir.kernel import Generic, Kernel, indices_of, map_bodies
from kachel.ir.nodes import substitute
from kachel.ir.program import Body, For, If, Parallel, Statement
from kachel.lowering.analysis.liveness import without_dead_buffers


def simplify(kernel: Kernel) -> Kernel:
    """Before: for g in 1: y[g, o] = x[g, o].  After: y[0, o] = x[0, o]."""
    return kernel.with_body(simplified(kernel.body))


def simplified(body: Body) -> Body:
    return without_dead_buffers(tuple(new for statement in body for new in _statement(statement)))


def runs_once(index: Index) -> bool:
    return bounds.at_most(ZERO, index.stop, 1) and bounds.at_most(index.stop, index.step)


def _statement(statement: Statement) -> Iterator[Statement]:
    indices = indices_of(statement)
    if any(span_of(index.stop)[1] <= 0 for index in indices):
        return
    single = {index: ZERO for index in indices if runs_once(index)}
    kept = tuple(index for index in indices if index not in single)
    match statement:
        case If(Const(taken), then, otherwise):
            yield from simplified(then if taken else otherwise)
        case For(running=None) | Parallel() | Generic() if not kept:
            yield from simplified(substitute(statement.body, single))
        case Parallel():
            yield statement.but(indices=kept, body=simplified(substitute(statement.body, single)))
        case Generic():
            yield statement.along(kept).but(body=simplified(substitute(statement.body, single)))
        case _:
            yield map_bodies(statement, simplified)
