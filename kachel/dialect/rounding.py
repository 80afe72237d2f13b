"""Repeated updates of a narrow type round once, because they go to a wide copy."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from kachel.dialect.access import determined, hull
from kachel.dialect.elements import subscript_bounds
from kachel.dialect.reductions import accumulator_type
from kachel.dsl.errors import Where
from kachel.dsl.expr import TRUE, Expr, Index, cast, const, maximum, minimum
from kachel.dsl.nodes import Node, find, rewrite
from kachel.dsl.program import (
    Assign,
    Body,
    Buffer,
    Declare,
    For,
    Parallel,
    Read,
    Statement,
)
from kachel.dsl.types import Type


def round_once(statement: Statement, fresh: Callable[[str], str], where: Where) -> Body | None:
    """The same work with one of its targets widened, or None if none needs to be.

    Before:  y[ids[p]] += v[p]
    After:   wide: f32[N] = y;  wide[ids[p]] += v[p];  y = wide
    """
    match statement:
        case Assign(axes, target, str(), value) if value.type is not target.type:
            if len(determined(target.subscripts, axes)) < len(axes):
                return _widen(statement, target.buffer, accumulator_type(value.type), fresh, where)
        case Parallel():
            for buffer, _ in statement.accumulated:
                updates = [a for a in find(statement, Assign) if a.target.buffer is buffer]
                types = [buffer.type, *(update.value.type for update in updates)]
                type = accumulator_type(max(types, key=lambda type: type.bytes))
                if any(other is not type for other in types):
                    return _widen(statement, buffer, type, fresh, where)
    return None


def _widen(
    statement: Statement, buffer: Buffer, type: Type, fresh: Callable[[str], str], where: Where
) -> Body:
    starts, shape = _touched(statement, buffer)
    wide = Buffer(fresh(buffer.label), type, shape, starts=starts)

    def redirect(node: Node) -> Node | None:
        if isinstance(node, Assign) and node.target.buffer is buffer:
            target, condition = node.target.but(buffer=wide), rewrite(node.condition, redirect)
            value = cast(rewrite(node.value, redirect), type)
            return node.but(target=target, value=value, condition=condition)
        if isinstance(node, Read) and node.buffer is buffer:
            own = any(node.subscripts == a.target.subscripts for a in find(statement, Assign))
            return cast(node.but(buffer=wide, default=None), node.type) if own else node
        return wide if node is buffer else None

    axes = tuple(Index(fresh(f"d{axis}"), extent) for axis, extent in enumerate(shape))
    at = tuple(start + axis for start, axis in zip(starts, axes, strict=True))
    narrow, copy = Read(buffer, at), Read(wide, at)
    return (
        Declare(wide, const(0, type), where),
        Assign(axes, copy, None, cast(narrow, type), TRUE, where),
        rewrite(statement, redirect),
        Assign(axes, narrow, None, cast(copy, buffer.type), TRUE, where),
    )


def _touched(statement: Statement, buffer: Buffer) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
    """The starts and extents of a box around the updates. Another thread may own the rest."""
    assigns = find(statement, Assign)
    moving = [axis for assign in assigns for axis in assign.axes]
    moving += [loop.index for loop in find(statement, For)]
    moving += [index for loop in find(statement, Parallel) for index in loop.indices]
    data = {read.buffer for read in find(statement, Read) if read.subscripts}
    data |= {declare.buffer for declare in find(statement, Declare)}
    targets = [list(subscript_bounds(a.target)) for a in assigns if a.target.buffer is buffer]
    starts, shape = [], []
    for bounds in zip(*targets, strict=True):
        lows, highs = zip(
            *(hull(subscript, moving, data) for subscript, _, _ in bounds), strict=True
        )
        _, start, stop = bounds[0]
        starts.append(maximum(reduce(minimum, lows), start))
        shape.append(maximum(minimum(reduce(maximum, highs) + 1, stop) - starts[-1], 0))
    return tuple(starts), tuple(shape)
