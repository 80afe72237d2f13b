"""Turns repeated updates into reductions, where no grouping can change their result."""

from __future__ import annotations

from collections.abc import Callable

from kachel.ir import bounds
from kachel.ir import expr as e
from kachel.ir.dependences import defined_in
from kachel.ir.kernel import map_bodies
from kachel.ir.nodes import Node, find, substitute
from kachel.ir.presburger import strip_locations
from kachel.ir.program import (
    Assign,
    Block,
    Body,
    Buffer,
    Declare,
    Parallel,
    Read,
    Reduce,
    Statement,
)
from kachel.ir.scalars import UNLIKELY
from kachel.lowering.analysis.dependences import parallel_axes
from kachel.lowering.analysis.iteration_counts import trips

_MODULAR = ("add", "mul", "and", "or")
_EXTREMES = ("min", "max")
_MIN_FLOAT_TERMS = 32


def regroup_exact_updates(body: Body, fresh: Callable[[str], str]) -> Body:
    """Before: n[i] += 1 for j in N if x[i, j] > 0.  After: n[i] += sum(1 for j in N if ...)."""

    def block(body: Body, private: set[Node] | None) -> Body:
        """`private` is None outside parallel loops, and else what the innermost declares."""
        return tuple(statement(each, private) for each in body)

    def statement(node: Statement, private: set[Node] | None) -> Statement:
        if isinstance(node, Assign):
            is_shared = private is not None and node.target.buffer not in private
            return (node.axes and _regrouped(node, is_shared, fresh)) or node
        inner = defined_in(node.body) if isinstance(node, Parallel) else private
        return map_bodies(node, lambda body: block(body, inner))

    return block(body, None)


def is_exact_update(statement: Assign) -> bool:
    """Whether its updates have the same result in any order and any width."""
    op, type = statement.op, statement.target.type
    if type.is_float and op in _EXTREMES and statement.value.type is type:
        return _is_never_negative(statement.value)
    if type.is_float or not op or statement.value.type.is_float:
        return False
    return op not in _EXTREMES or statement.value.type is type


def _is_never_negative(value: e.Expr) -> bool:
    """Whether a float is sure not to be below 0, nor -0, which ties with 0 and yet differs."""
    match value:
        case e.Apply("mul", (left, right)) if left is right:
            return True
        case e.Apply("add" | "mul" | "div" | "sqrt" | "min" | "max" | "cast", operands):
            return all(x.type.is_float and _is_never_negative(x) for x in operands)
        case Reduce("add", _, term):
            return _is_never_negative(term) and not _reads_table(term)
    return isinstance(value, e.Apply) and value.op in ("abs", "exp", "hypot")


def as_update(statement: Assign) -> Assign | None:
    """As an update of integers, or as a `min=` or `max=` of floats, that reads no other target."""
    update = statement if statement.op else _recognised(statement)
    if not update:
        return None
    # The points of a statement read no element that another writes, so only its own can change.
    reads = (
        x for x in find([update.value, update.condition], Read) if x.buffer is update.target.buffer
    )
    if any(
        not update.axes or all(map(_same, x.subscripts, update.target.subscripts)) for x in reads
    ):
        return None
    is_extreme = update.op in _EXTREMES and update.value.type is update.target.type
    return update if is_extreme or (update.op in _MODULAR and is_exact_update(update)) else None


def _recognised(statement: Assign) -> Assign | None:
    """The update in `t = t + v`, in `t = max(t, v)`, or in `t = v if v > t` on integers."""
    target, value = statement.target, statement.value
    while isinstance(value, e.Apply) and value.op == "cast" and value.args[0].type.is_integer:
        if not target.type.is_integer or value.args[0].type.bytes < value.type.bytes:
            break
        value = value.args[0]

    def is_own(part: e.Expr) -> bool:
        read = part.args[0] if isinstance(part, e.Apply) and part.op == "cast" else part
        if not (isinstance(read, Read) and part is e.cast(read, value.type)):
            return False
        return (read.buffer, read.subscripts) == (target.buffer, target.subscripts)

    match value, statement.condition:
        case e.Apply(op, (own, other)), _ if op in (*_MODULAR, *_EXTREMES) and is_own(own):
            return statement.but(op=op, value=other)
        case e.Apply(op, (other, own)), _ if op in (*_MODULAR, *_EXTREMES) and is_own(own):
            return None if value.type.is_float else statement.but(op=op, value=other)
        case e.Sum(terms), _ if old := next((t for t, f in terms if f == 1 and is_own(t)), None):
            return statement.but(op="add", value=value - old)
        case _, e.Apply("lt" | "le", (low, high)) if value.type.is_integer:
            for op, own, other in ("max", low, high), ("min", high, low):
                if is_own(own) and _same(other, value):
                    return statement.but(op=op, value=value, condition=e.TRUE)
    return None


def _same(one: e.Expr, other: e.Expr) -> bool:
    return strip_locations(one) is strip_locations(other)


def _regrouped(statement: Assign, is_shared: bool, fresh: Callable[[str], str]) -> Assign | None:
    target = statement.target
    depth = tuple(axis for axis in statement.axes if axis not in target.names)
    axes = tuple(axis for axis in statement.axes if axis in target.names)
    if not depth or target.is_inside is not e.TRUE or not (update := as_update(statement)):
        return None
    if any(read.subscripts for read in find(target.subscripts, Read)):
        return None
    # The result is stored even if there is no term, when another thread might own the element.
    has_terms = update.condition is e.TRUE and all(bounds.at_most(e.ONE, a.stop) for a in depth)
    if (is_shared and not has_terms) or _reads_table(update.value):
        return None
    assert update.op
    total: e.Expr = Reduce(update.op, depth, update.value, update.condition)
    if total.type.is_float:
        if trips(depth) < _MIN_FLOAT_TERMS or len(parallel_axes(update)) < len(axes):
            return None
        if not is_exact_update(update):
            total = _with_sign_of_zero(total, update, depth, fresh)
    return update.but(axes=axes, value=total, condition=e.TRUE)


def _reads_table(value: e.Expr) -> bool:
    """A sum would skip its zeros, and with them the faults of the other factors."""
    return any(isinstance(name, Buffer) and name.values for name in value.names)


def _with_sign_of_zero(
    best: e.Expr, update: Assign, depth: tuple[e.Index, ...], fresh: Callable[[str], str]
) -> e.Expr:
    """Only 0 and -0 are equal and yet differ, so only such an extreme is sought again in order."""
    assert update.op
    own: dict[e.Index, e.Index] = {}
    for axis in depth:
        own[axis] = e.Index(fresh(axis.label), substitute(axis.stop, own))
    again = Read(Buffer(fresh(update.op), best.type, ()), ())
    start = Declare(again.buffer, e.identity_of(update.op, best.type), update.where)
    search = substitute(update.but(axes=depth, target=again), own)
    is_zero = e.apply(UNLIKELY, e.apply("eq", best, e.const(0, best.type)))
    return e.cond(is_zero, Block((start, search), again), best)
