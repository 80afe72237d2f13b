"""The in-place check: no point of a statement may read an element that another point writes."""

from __future__ import annotations

from collections.abc import Sequence

from kachel.errors import CompileError, Where
from kachel.ir import expr as e
from kachel.ir.dependences import (
    Access,
    Dependences,
    Facts,
    accesses_in,
    changed_in,
    defined_in,
)
from kachel.ir.nodes import Node, find, rewrite
from kachel.ir.program import Assign, Body, For, Parallel, Read


class Together(Parallel):
    """A tuple assignment with index variables, until it is checked and becomes a loop nest."""


def overlap(writes: Sequence[Assign]) -> bool:
    """Whether the assignments of one tuple could be refused for reading what they write."""
    points = tuple(write.but(axes=()) for write in writes)
    return _stale_read(writes[0].axes, points, ()) is not None


def checked_assign(statement: Assign, facts: Facts) -> Assign:
    target = statement.target
    others = (*statement.axes, *target.subscripts, statement.value, statement.condition)
    if not any(target.buffer in part.names for part in others):
        return statement
    point = (statement.but(axes=()),)
    _refuse_stale_reads(statement.axes, point, facts, statement.where)
    # Later stages know the element by the very nodes of its subscripts.
    element = Access(target, True, ()).subscripts
    own: dict[Node, Node] = {
        read: read.but(subscripts=target.subscripts)
        for read in find(statement, Read)
        if read.buffer is target.buffer and Access(read, False, ()).subscripts == element
    }
    return rewrite(statement, own.get)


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
    if found := _stale_read(axes, point, facts):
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


def _stale_read(axes: Sequence[e.Index], point: Body, facts: Facts) -> tuple[Read, e.Index] | None:
    """A read of what another point writes, and an axis between the two.

    An update's read of its own element does not count, as updates apply in input order.
    """
    accesses = accesses_in(point, changed_in(point) - defined_in(point), facts) if axes else []
    points = Dependences(axes, point)
    for read in (access for access in accesses if not access.is_write):
        for write in (a for a in accesses if a.is_write and a.buffer is read.buffer):
            if read.subscripts != write.subscripts and (crossed := points.crossed_by(write, read)):
                assert isinstance(read.element, Read)
                return read.element, crossed[0]
    return None


def checked(statement: Assign, target: Read | None = None) -> Assign:
    point = statement.but(axes=())
    other = point.but(target=target or statement.target)
    _refuse_stale_reads(statement.axes, (other,), (), statement.where)
    return checked_assign(statement, ())
