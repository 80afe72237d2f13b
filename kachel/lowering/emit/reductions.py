"""Lowers a reduction to an accumulator and its updates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

from kachel.errors import Where
from kachel.ir.affine import affine
from kachel.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Apply,
    Const,
    Expr,
    Index,
    all_of,
    apply,
    cast,
    cond,
    const,
    identity_of,
    index,
    known,
    maximum,
)
from kachel.ir.kernel import DOTS
from kachel.ir.nodes import Node, find, names_in, substitute
from kachel.ir.program import Assign, Block, Buffer, Declare, Read, Reduce, Role, nonzero_entries
from kachel.ir.types import Type

MAX_CHAIN = 1280
"""The most float additions in a row into one accumulator of a sum.

The promised 1e-4 is 1,677 roundings of `f32`. The rest are for merging lanes and cores.
"""
_LABELS = {"add": "sum", "mul": "prod", "and": "all", "or": "any"}
_MAX_UNROLLED, _MAX_WINDOW = 4, 16


def new_value(statement: Assign) -> Expr:
    """What a statement stores. An update that adds a product of floats becomes an FMA."""
    op, value = statement.op, statement.value
    return _updated(op, cast(statement.target, value.type), value) if op else value


def _updated(op: str, own: Expr, value: Expr) -> Expr:
    match value if op == "add" else None:
        case Apply(dot, (left, right, Const(0))) if dot in DOTS:
            return Apply(dot, (left, right, own), value.type)
    match value if op == "add" and value.type.is_float else None:
        case Apply("mul", (left, right)):
            return apply("fma", left, right, own)
        case Apply("neg", (Apply("mul", (left, right)),)):
            return apply("fma", apply("neg", left), right, own)
    return Apply(op, (own, value), value.type)


def has_loops(value: Expr) -> bool:
    return any(isinstance(part, Reduce | Block) for part in find(value, Expr))


def unrolled(node: Node) -> Expr | None:
    """Fully unroll a reduction of a few floats, such as a sum over x, y and z."""
    if not (isinstance(node, Reduce) and node.type.is_float and node.condition is TRUE):
        return None
    # Skipping a table's zeros is defined on the source's products, and unrolling makes others.
    has_table = any(read.buffer.role is Role.TABLE for read in find(node.value, Read))
    return _written_out(node) if _is_short(node, _MAX_UNROLLED) and not has_table else None


def unrolled_window(node: Node) -> Expr | None:
    """Fully unroll a reduction over a record's fields, or over offsets such as `d in (-1, 1)`."""
    if not isinstance(node, Reduce) or nonzero_entries(node.value):
        return None
    reads = [read for read in find(node.value, Read) if read.buffer.role is not Role.TABLE]
    fields = (read.subscripts[-1:] for read in reads if len(read.subscripts) > 1)
    if node.axes in fields and (expression := unrolled(node)):
        return expression
    offsets = [term for read in reads for at in read.subscripts for term in _offsets(at, node.axes)]
    are_fixed = all(
        name in node.axes or (isinstance(name, Buffer) and name.role is Role.TABLE)
        for name in names_in(offsets)
    )
    if not (offsets and are_fixed and _is_short(node, _MAX_WINDOW)):
        return None
    return find_position(node, _written_out) if node.op.startswith("arg") else _written_out(node)


def _offsets(subscript: Expr, axes: tuple[Index, ...]) -> Iterator[Expr]:
    """The terms that are not affine in some axes, inside any clamp or wrap of other variables."""
    for term, _ in affine(subscript, axes).irregular:
        is_edge = isinstance(term, Apply) and term.op in ("min", "max", "mod")
        if isinstance(term, Apply) and is_edge and not set(find(term, Index)) <= set(axes):
            yield from (inner for operand in term.args for inner in _offsets(operand, axes))
        else:
            yield term


def _is_short(node: Reduce, most: int) -> bool:
    counts = [known(axis.stop) or 0 for axis in node.axes]
    is_flat = not (has_loops(node.value) or has_loops(node.condition))
    return is_flat and min(counts) > 0 and math.prod(counts) <= most


def _written_out(node: Reduce) -> Expr:
    counts = (known(axis.stop) or 0 for axis in node.axes)
    result: Expr = identity_of(node.op, node.type)
    for point in itertools.product(*map(range, counts)):
        place = dict(zip(node.axes, map(index, point), strict=True))
        value, test = substitute((node.value, node.condition), place)
        result = cond(test, _updated(node.op, result, cast(value, node.type)), result)
    return result


def accumulator_type(type: Type) -> Type:
    """Indices and bools accumulate as plain integers, whose updates every pass recognises."""
    return {Type.INDEX: Type.I64, Type.BOOL: Type.I32}.get(type, type)


def as_updates(
    node: Reduce, axes: tuple[Index, ...], fresh: Callable[[str], str], where: Where
) -> tuple[Declare, Assign]:
    """A buffer over `axes`, and the update that leaves the reduction in it."""
    value = cast(node.value, accumulator_type(node.type))
    shape = tuple(maximum(axis.stop, 0) for axis in axes)
    result = Buffer(fresh(_LABELS.get(node.op, node.op)), value.type, shape)
    start, condition = identity_of(node.op, value.type), node.condition
    if node.op == "add" and (tests := nonzero_entries(value)):
        condition = cond(condition, all_of(tests), FALSE)
        start = const(-0.0, value.type)  # Unlike 0.0, adding it is no operation at all.
    # The same reduction may be emitted twice, once inside the other.
    own = {axis: axis for axis in node.axes}
    for axis in node.axes:
        own[axis] = Index(fresh(axis.label), substitute(axis.stop, own))
    value, condition = substitute((value, condition), own)
    update = Assign((*axes, *own.values()), Read(result, axes), node.op, value, condition, where)
    return Declare(result, start, where), update


def find_position(node: Reduce, reduce: Callable[[Reduce], Expr]) -> Expr:
    """`argmax` or `argmin` as two plain reductions: the best value, then its first position."""
    (axis,) = node.axes
    value = cast(node.value, Type.I32) if node.value.type is Type.BOOL else node.value
    best = reduce(Reduce(node.op.removeprefix("arg"), node.axes, value, node.condition))
    is_best = apply("or", apply("eq", value, best), apply("ne", value, value))
    type = Type.I32 if axis.stop.interval[1] < 2**31 else Type.I64
    nowhere = identity_of("min", type)
    candidate = cond(is_best, cast(axis, type), nowhere)
    first = reduce(Reduce("min", node.axes, candidate, node.condition))
    position = cast(first, Type.INDEX) + (node.start or ZERO)
    return cond(apply("eq", first, nowhere), index(-1), position)
