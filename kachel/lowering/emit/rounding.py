"""Widens accumulators: repeated updates of a narrow type go to a wide copy, and round once."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from kachel.errors import Where
from kachel.ir.expr import (
    TRUE,
    Apply,
    Const,
    Expr,
    Index,
    apply,
    cast,
    const,
    maximum,
    minimum,
    span_of,
)
from kachel.ir.nodes import Node, find, names_in, rewrite
from kachel.ir.program import Assign, Body, Buffer, Declare, For, Parallel, Read, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.dependences import determined
from kachel.lowering.analysis.footprints import hull
from kachel.lowering.emit.elements import subscript_bounds
from kachel.lowering.emit.reductions import MAX_CHAIN, accumulator_type

_MAX_MEAN_UPDATES = 64
"""A scatter with fewer updates per element is bound by its target's traffic, so it stays f32."""


def round_once(
    statement: Statement, fresh: Callable[[str], str], where: Where, in_parallel: bool
) -> Body | None:
    """The same work with one of its targets widened, or None if none needs to be.

    Before:  y[ids[p]] += v[p]
    After:   wide: f32[N] = y;  wide[ids[p]] += v[p];  y = wide
    """
    if not (widening := needs_widening(statement)):
        return None
    buffer, type = widening
    starts, shape = _touched(statement, buffer)
    axes = tuple(Index(fresh(f"d{axis}"), extent) for axis, extent in enumerate(shape))
    narrow = Read(buffer, tuple(start + axis for start, axis in zip(starts, axes, strict=True)))
    before: list[Statement] = []

    def copy_of(element: Read) -> Read:
        copy = narrow.but(buffer=Buffer(fresh(buffer.label), type, shape, starts=starts))
        before.append(Declare(copy.buffer, const(0, type), where))
        before.append(Assign(axes, copy, None, cast(element, type), TRUE, where))
        return copy

    wide = copy_of(narrow)
    # Another thread may own part of the box, so only changed elements are written back.
    changed = apply("ne", _bits(wide), _bits(copy_of(wide))) if in_parallel else TRUE
    after = Assign(axes, narrow, None, cast(wide, buffer.type), changed, where)
    return (*before, _redirected(statement, buffer, wide.buffer), after)


def _bits(value: Expr) -> Expr:
    if not value.type.is_float:
        return value
    return apply("bitcast", value, type=Type.I32 if value.type is Type.F32 else Type.I64)


def _needs_wide_target(update: Assign) -> bool:
    """Whether a statement may update an element twice, and must not round it in between."""
    target, axes = update.target, update.axes
    is_narrow = update.op and update.value.type is not target.type
    if not is_narrow or len(determined(target.subscripts, axes)) == len(axes):
        return False
    # Without a scatter, the wide copy is what keeps a running total in plain registers.
    return not (find(target.subscripts, Read) and _is_exact_in_place(update))


def reads_target(update: Assign) -> bool:
    return update.target.buffer in names_in([update.value, update.condition])


def _is_exact_in_place(update: Assign) -> bool:
    """Whether narrowing after each update gives the same result as narrowing after the last."""
    narrow, value = update.target.type, update.value
    if reads_target(update):
        return False
    if update.op in ("min", "max"):
        return _fits(value, narrow)  # The result is one of the two operands.
    return not (narrow.is_float or value.type.is_float)  # Integers wrap.


def _fits(value: Expr, narrow: Type) -> bool:
    if isinstance(value, Apply) and value.op == "cast" and value.args[0].type is narrow:
        return True
    if isinstance(value, Const):
        return const(value.value, narrow).value == value.value
    if narrow.is_float or value.type.is_float:
        return False
    (low, high), (least, greatest) = span_of(value), narrow.limits
    return least <= low and high <= greatest


def needs_widening(statement: Statement) -> tuple[Buffer, Type] | None:
    """A target that the statement must update in a wider type, and that type."""
    match statement:
        case Assign() if _needs_wide_target(statement):
            return statement.target.buffer, accumulator_type(statement.value.type)
        case Parallel():
            for buffer, op in statement.accumulated:
                updates = [a for a in find(statement, Assign) if a.target.buffer is buffer]
                types = [buffer.type, *(update.value.type for update in updates)]
                if op == "add" and buffer.type.is_float and _is_long_scatter(statement, updates):
                    types.append(Type.F64)
                type = accumulator_type(max(types, key=lambda type: type.bytes))
                if any(other is not type for other in types):
                    return buffer, type
    return None


def _is_long_scatter(loop: Parallel, updates: list[Assign]) -> bool:
    """Whether a loop is a scatter-add with very many updates of each element.

    Such sums cannot be cut into blocks, so they need a wider type to stay accurate.
    """
    moving = {*loop.indices, *(declare.buffer for declare in find(loop, Declare))}
    variables = {*loop.indices, *(inner.index for inner in find(loop, For))}
    if not any(update.axes for update in updates):  # It becomes one generic, over these variables.
        moving.update(variables)
    variables.update(index for inner in find(loop, Parallel) for index in inner.indices)
    for update in updates:
        subscripts = update.target.subscripts
        repeating = variables.union(update.axes).difference(determined(subscripts, update.axes))
        count = math.prod(span_of(index.count)[1] for index in repeating)
        pairs = zip(subscripts, update.target.buffer.shape, strict=True)
        picked = [span_of(extent)[1] for at, extent in pairs if not at.names.isdisjoint(moving)]
        if picked and count > max(MAX_CHAIN, _MAX_MEAN_UPDATES * math.prod(picked)):
            return True
    return False


def _redirected(statement: Statement, buffer: Buffer, wide: Buffer) -> Statement:
    def redirect(node: Node) -> Node | None:
        if isinstance(node, Assign) and node.target.buffer is buffer:
            target, condition = node.target.but(buffer=wide), rewrite(node.condition, redirect)
            value = cast(rewrite(node.value, redirect), wide.type)
            return node.but(target=target, value=value, condition=condition)
        if isinstance(node, Read) and node.buffer is buffer:
            own = any(node.subscripts == a.target.subscripts for a in find(statement, Assign))
            return cast(node.but(buffer=wide, default=None), node.type) if own else node
        return wide if node is buffer else None

    return rewrite(statement, redirect)


def _touched(statement: Statement, buffer: Buffer) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
    """The starts and extents of a box around the updates."""
    assigns = find(statement, Assign)
    moving = [axis for assign in assigns for axis in assign.axes]
    moving += [loop.index for loop in find(statement, For)]
    moving += [index for loop in find(statement, Parallel) for index in loop.indices]
    data = {read.buffer for read in find(statement, Read) if read.subscripts}
    data |= {declare.buffer for declare in find(statement, Declare)}
    targets = [list(subscript_bounds(a.target)) for a in assigns if a.target.buffer is buffer]
    starts, shape = [], []
    for bounds in zip(*targets, strict=True):
        lows, highs = zip(*(hull(at, moving, data) for at, _, _ in bounds), strict=True)
        _, start, stop = bounds[0]
        first = maximum(minimum(reduce(minimum, lows), stop), start)
        last = maximum(minimum(reduce(maximum, highs), stop - 1), first - 1)
        starts.append(first)
        shape.append(last - first + 1)
    return tuple(starts), tuple(shape)
