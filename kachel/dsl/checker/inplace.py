"""The in-place check: no point of a statement may read an element that another point writes."""

from __future__ import annotations

from collections.abc import Sequence

from kachel.errors import CompileError, Where
from kachel.ir import expr as e
from kachel.ir.dependences import (
    Dependences,
    Facts,
    accesses_in,
    changed_in,
    defined_in,
    stale_read,
    with_own_element,
)
from kachel.ir.nodes import find
from kachel.ir.program import Assign, Body, For, Parallel


class Together(Parallel):
    """A tuple assignment with index variables, until it is checked and becomes a loop nest."""


def overlap(writes: Sequence[Assign]) -> bool:
    """Whether the assignments of one tuple could be refused for reading what they write."""
    points = tuple(write.but(axes=()) for write in writes)
    return stale_read(writes[0].axes, points, ()) is not None


def checked_assign(statement: Assign, facts: Facts) -> Assign:
    target = statement.target
    others = (*statement.axes, *target.subscripts, statement.value, statement.condition)
    if not any(target.buffer in part.names for part in others):
        return statement
    point = (statement.but(axes=()),)
    _refuse_stale_reads(statement.axes, point, facts, statement.where)
    return with_own_element(statement)


def checked_tuple(statement: Together, facts: Facts) -> Body:
    """The loops of a tuple assignment. They are parallel if no element is written twice."""
    axes, body = statement.indices, statement.body
    _refuse_stale_reads(axes, body, facts, find(body, Assign)[-1].where)
    points = Dependences(axes, body)
    writes = (
        a for a in accesses_in(body, changed_in(body) - defined_in(body), facts) if a.is_write
    )
    is_parallel = not points.first_conflict(list(writes))
    for axis in reversed(axes):
        match body:
            case (Parallel(inner) as loop,) if all(axis not in i.names for i in inner):
                body = (loop.but(indices=(axis, *inner)),)
            case _:
                body = (Parallel((axis,), body) if is_parallel else For(axis, body),)
    return body


def _refuse_stale_reads(axes: Sequence[e.Index], point: Body, facts: Facts, where: Where) -> None:
    inner = {*axes, *defined_in(point)}
    targets = changed_in(point) - inner
    ranges = [name.stop for name in inner if isinstance(name, e.Index)]
    for buffer in sorted(targets, key=lambda buffer: buffer.name) if axes else ():
        if any(buffer in stop.names for stop in ranges):
            message = f"a range of this statement reads '{buffer.label}', which it writes"
            note = "put the bound in a scalar first, or read it from a copy"
            raise CompileError.at(where, message, note)
    if found := stale_read(axes, point, facts):
        read, axis = found
        label = read.buffer.label
        message = (
            f"this reads an element of '{label}' that another point of the statement may write"
        )
        notes = (
            f"for the new values, put the statement in a loop: for {axis.label} in ...:",
            f"for the old values, read a copy: old = {label}",
        )
        raise CompileError.at(read.where or where, message, *notes)
