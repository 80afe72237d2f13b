"""Loop interchange for recurrences: the axes along which they are independent go outermost."""

from __future__ import annotations

from collections.abc import Iterable

from kachel.ir import expr as e
from kachel.ir.dependences import Dependences, Facts, accesses_in, changed_in, defined_in
from kachel.ir.kernel import strides_of
from kachel.ir.nodes import Node, find, names_in, rewrite, substitute
from kachel.ir.program import Assign, Body, Buffer, Declare, For, Parallel, Read, Statement
from kachel.lowering.analysis.dependences import parallel_axes
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.emit.reductions import has_loops

_MIN_STEPS = 4
_MIN_BATCH = 8
"""Fewer problems than this are not a fair share for each core."""


def interchanged(loop: For, facts: Facts) -> Body | None:
    """If only some axes are free, as in a batch of stencils, the contiguous one stays inside.

    Before:  for t in T: y[b, t] = f(y[b, t - 1]) for b in B
    After:   parallel b in B: for t in T: y[b, t] = f(y[b, t - 1])
    """
    nests = [statement for statement in loop.body if _axes(statement)]
    if not nests or trips([loop.index]) < _MIN_STEPS or not all(map(_may_move, loop.body)):
        return None
    inner, body = defined_in(loop), loop.body
    free: list[e.Index] = []
    shared = {buffer for nest in nests for buffer in changed_in(nest) - defined_in(nest)}
    scalars = changed_in([each for each in body if each not in nests])
    if any(x.shape or x not in inner for x in scalars) or not all(x.shape for x in shared):
        return None
    for axis in _axes(nests[0]):
        is_fixed = axis.stop.names.isdisjoint(inner) and not find(axis.stop, Read)
        trial = is_fixed and _without(axis, body, len(nests))
        if trial and not _are_tied([*free, axis], (For(loop.index, trial),), facts):
            if any(map(_axes, trial)) and _is_contiguous(axis, trial):
                continue
            free.append(axis)
            body = trial
    if not free or (any(map(_axes, body)) and trips(free) < _MIN_BATCH):
        return None
    body = _contracted(body)
    if any(each.buffer.shape for each in find(body, Declare)):
        return None
    return (Parallel(tuple(free), (For(loop.index, body),)),)


def _axes(statement: Statement) -> tuple[e.Index, ...]:
    if isinstance(statement, Parallel):
        return statement.indices
    return statement.axes if isinstance(statement, Assign) else ()


def _may_move(statement: Statement) -> bool:
    """Sums are better served by register tiles across all their results."""
    if isinstance(statement, Parallel):
        is_plain = all(index.step is e.ONE for index in statement.indices)
        is_flat = not any(map(_axes, find(statement.body, Statement)))
        return is_plain and is_flat and not statement.accumulated and not find(statement, For)
    if isinstance(statement, Assign):
        is_sum = len(parallel_axes(statement)) < len(statement.axes)
        return not (is_sum or has_loops(statement.value) or has_loops(statement.condition))
    return isinstance(statement, Declare)


def _without(axis: e.Index, body: Body, count: int) -> Body | None:
    """With `axis` in the place of the first axis of its length in each of `count` statements."""
    result: list[Statement] = []
    for statement in body:
        if not (axes := _axes(statement)):
            result.append(statement)
            continue
        own = axis if axis in axes else next((a for a in axes if a.stop is axis.stop), None)
        if not own:
            return None
        rest, count = tuple(other for other in axes if other is not own), count - 1
        if isinstance(statement, Parallel):
            less = (statement.but(indices=rest),) if rest else statement.body
        else:
            less = (statement.but(axes=rest),)
        result += substitute(less, {own: axis})
    return None if count else tuple(result)


def _are_tied(axes: list[e.Index], body: Body, facts: Facts) -> bool:
    """Whether iterations meet. A scalar of the loop's own is private to each, but not an array."""
    own = {name for name in defined_in(body) if isinstance(name, Buffer) and not name.shape}
    accesses = accesses_in(body, changed_in(body) - own, facts)
    return Dependences(axes, body).first_conflict(accesses) is not None


def _is_contiguous(axis: e.Index, body: Body) -> bool:
    return any(
        axis in subscript.names and stride is e.ONE
        for write in find(body, Assign)
        for subscript, stride in zip(
            write.target.subscripts, strides_of(write.target.buffer), strict=True
        )
    )


def _contracted(body: Body) -> Body:
    """Array contraction: a buffer of which an iteration uses one element becomes a scalar."""
    scalars = {}
    for buffer in (each.buffer for each in body if isinstance(each, Declare) and each.buffer.shape):
        reads = [access.element for access in accesses_in(body, [buffer])]
        places = {read.subscripts for read in reads if isinstance(read, Read)}
        is_inside = all(isinstance(read, Read) and read.is_inside is e.TRUE for read in reads)
        is_fixed = names_in(list(places)).isdisjoint(defined_in(body))
        if len(places) == 1 and is_inside and is_fixed and not buffer.level:
            scalars[buffer] = Buffer(buffer.name, buffer.type, ())

    def contract(node: Node) -> Node | None:
        if isinstance(node, Read) and node.buffer in scalars:
            return e.cast(Read(scalars[node.buffer], ()), node.type)
        return scalars.get(node) if isinstance(node, Buffer) else None

    return rewrite(body, contract) if scalars else body


def fused(body: Iterable[Statement], facts: Facts) -> Body:
    """Loop fusion of neighbouring recurrences over one array, such as a sweep and its way back."""
    result: list[Statement] = []
    for statement in body:
        both = _both(result[-1], statement) if result else None
        known = both and tuple(x for x in facts if x.names.isdisjoint(changed_in(both)))
        if both and not _are_tied(list(both.indices), both.body, known or ()):
            result[-1] = both
        else:
            result.append(statement)
    return tuple(result)


def _both(first: Statement, second: Statement) -> Parallel | None:
    if not (isinstance(first, Parallel) and isinstance(second, Parallel)):
        return None
    for loop in first, second:
        if loop.accumulated or not all(isinstance(inner, For) for inner in loop.body):
            return None
    ranges = [[(index.stop, index.step) for index in x.indices] for x in (first, second)]
    if ranges[0] != ranges[1] or changed_in(first).isdisjoint(second.names):
        return None
    moves = dict(zip(second.indices, first.indices, strict=True))
    return first.but(body=(*first.body, *substitute(second.body, moves)))
