"""Removes the scalars of a loop's body, by forward substitution or by scalar expansion."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import product

from kachel.dsl import limits
from kachel.ir import bounds
from kachel.ir import expr as e
from kachel.ir.dependences import defined_in, with_own_element
from kachel.ir.kernel import always_evaluated, walk
from kachel.ir.nodes import Node, find, names_in, rewrite, substitute, transform
from kachel.ir.program import (
    Assign,
    Block,
    Body,
    Buffer,
    Declare,
    For,
    If,
    Read,
    Reduce,
    Role,
    Statement,
)
from kachel.lowering.emit.hoisting import points
from kachel.lowering.emit.reductions import has_loops, new_value

_MAX_UNROLLED, _MAX_UNROLLED_NODES = 9, 100

_Values = dict[Buffer, e.Expr | None]
"""The value of each scalar, or None once what it was computed from has been overwritten."""


class _StuckError(Exception):
    """A scalar cannot be replaced by its value."""


def forwarded(body: Body, kept: Collection[Buffer] = ()) -> Body | None:
    """Declarations and assignments alone, with no scalar of the body's own but those `kept`.

    Before:  t = x[i];  if t < 0: t = -t;  if t > 1: y[i] = t
    After:   y[i] = abs_x if abs_x > 1, where abs_x is (-x[i] if x[i] < 0 else x[i])
    """
    try:
        result = _run(body, {}, kept)
    except _StuckError:
        return None
    return result if _loop_count(result) <= _loop_count(body) else None


def _loop_count(body: Body) -> int:
    """Each statement runs its own reductions, even if another has equal ones."""
    simple = (each for each, _ in walk(body) if not isinstance(each, If))
    return sum(len(find(each, Reduce)) + len(find(each, Block)) for each in simple)


def _run(body: Body, values: _Values, kept: Collection[Buffer]) -> Body:
    """Symbolic execution. It gives the statements that remain."""
    result: list[Statement] = []
    for statement in body:
        match statement:
            case Declare(buffer, fill) if not (buffer.shape or buffer in kept):
                values[buffer] = _resolved(fill, values)
            case Declare(buffer) if buffer.names.isdisjoint(values):
                result.append(statement.but(fill=_resolved(statement.fill, values)))
            case Assign((), target, _, _, test) if target.buffer in values:
                value = e.cond(test, e.cast(new_value(statement), target.type), target)
                values[target.buffer] = _resolved(value, values)
            case Assign(target=target) if target.buffer not in values:
                result.append(_assignment(statement, values))
                values.update(
                    {x: None for x, v in values.items() if v and target.buffer in v.names}
                )
            case For(index, inner, None) if _is_short([index]) and _sets_only(statement, values):
                result += _run(_unrolled([index], inner), values, kept)
            case Assign(axes) if axes and _is_short(axes) and _sets_only(statement, values):
                result += _run(_unrolled(axes, (statement.but(axes=()),)), values, kept)
            case If():
                result += _branch(statement, values, kept)
            case _:
                raise _StuckError
    return tuple(result)


def _is_short(axes: Sequence[e.Index]) -> bool:
    return all(e.known(axis.stop) is not None and axis.step is e.ONE for axis in axes)


def _sets_only(loop: For | Assign, values: _Values) -> bool:
    """Whether it is little work, on scalars that are being replaced and that round as they go."""
    inner, writes = defined_in(loop), find(loop, Assign)
    variables = [name for name in inner if isinstance(name, e.Index)]
    if points(variables) > _MAX_UNROLLED or len(find(loop, Node)) > _MAX_UNROLLED_NODES:
        return False
    is_rounded = any(x.axes and x.value.type is not x.target.type for x in writes)
    return not is_rounded and all(x.target.buffer in inner.union(values) for x in writes)


def _unrolled(axes: Sequence[e.Index], body: Body) -> Body:
    numbers = (map(e.index, range(e.known(axis.stop) or 0)) for axis in axes)
    places = (dict(zip(axes, point, strict=True)) for point in product(*numbers))
    return tuple(each for place in places for each in substitute(body, place))


def _resolved(tree: e.Expr, values: _Values) -> e.Expr:
    def replace(node: Node) -> Node | None:
        if node.names.isdisjoint(values):
            return node
        if isinstance(node, Reduce | Block):  # A sum treats a table's zeros in its own way.
            inner = (values[name] for name in node.names if name in values)
            if any(x and (has_loops(x) or _reads_table(x)) for x in inner):
                raise _StuckError
        if isinstance(node, Read) and node.buffer in values:
            if not (value := values[node.buffer]):
                raise _StuckError
            return value
        return None

    result = rewrite(tree, replace)
    if result.depth > limits.EXPRESSION_DEPTH:
        raise _StuckError
    return result


def _reads_table(value: e.Expr) -> bool:
    return any(isinstance(name, Buffer) and name.role is Role.TABLE for name in value.names)


def _assignment(statement: Assign, values: _Values) -> Assign:
    used = [value for scalar, value in values.items() if value and scalar in statement.names]
    result = rewrite(statement, lambda x: _resolved(x, values) if isinstance(x, e.Expr) else None)
    if result.axes and any(has_loops(v) or result.target.buffer in v.names for v in used):
        raise _StuckError
    # Only a reduction that is sure to run gets loops of its own.
    certain = always_evaluated(result.value, (Reduce, Block)) * (result.condition is e.TRUE)
    parts = (part for value in used for part in always_evaluated(value, Reduce))
    if any(isinstance(part, Reduce) and part not in certain for part in parts):
        raise _StuckError
    if _is_fused(result) and not _is_fused(statement):
        if result.value.type is not result.target.type:
            raise _StuckError
        result = result.but(op=None, value=e.apply("add", result.target, result.value))
    return with_own_element(result)


def _is_fused(statement: Assign) -> bool:
    value = new_value(statement)
    return bool(statement.op) and isinstance(value, e.Apply) and value.op == "fma"


def _branch(statement: If, values: _Values, kept: Collection[Buffer]) -> Body:
    """If-conversion: scalars become conditional expressions, and assignments get filters."""
    test = _resolved(statement.test, values)
    states = dict(values), dict(values)
    then, otherwise = map(_run, (statement.then, statement.otherwise), states, (kept, kept))
    for scalar in values:
        one, other = (state[scalar] for state in states)
        values[scalar] = one and other and e.cond(test, one, other)
    writes = [each for each in then + otherwise if isinstance(each, Assign)]
    if len(writes) < len(then + otherwise):
        raise _StuckError
    targets = [write.target.buffer for write in writes]
    values.update({x: None for x, v in values.items() if v and not v.names.isdisjoint(targets)})
    count = len(then)
    if count == len(otherwise) and test.names.isdisjoint(targets[: count - 1]):
        choices = tuple(filter(None, map(partial(_either, test), writes, writes[count:])))
        if len(choices) == count and (count < 2 or not has_loops(test)):
            return choices
    # A filter is tested at every point, and after the ranges are computed.
    axes = [axis for write in writes for axis in write.axes]
    is_costly = axes and any(isinstance(name, Buffer) for name in names_in([test, axes]))
    if is_costly or (writes and has_loops(test)) or not test.names.isdisjoint(targets[:-1]):
        raise _StuckError
    tests = [test] * len(then) + [e.negate(test)] * len(otherwise)
    pairs = zip(writes, tests, strict=True)
    return tuple(x.but(condition=e.cond(holds, x.condition, e.FALSE)) for x, holds in pairs)


def _either(test: e.Expr, one: Assign, other: Assign) -> Assign | None:
    """One assignment for two arms that write the same element."""
    if one.axes or other.axes or one.condition is not e.TRUE or other.condition is not e.TRUE:
        return None
    if one.target.buffer is not other.target.buffer or one.target.is_inside is not e.TRUE:
        return None
    if one.target.subscripts != other.target.subscripts:
        return None
    arms = (e.cast(new_value(write), write.target.type) for write in (one, other))
    return one.but(op=None, value=e.cond(test, *arms))


def renamed(body: Body, fresh: Callable[[str], str]) -> Body:
    """A copy whose loops and buffers have names of their own."""
    names = sorted(defined_in(body), key=lambda name: name.digest)
    return substitute(
        body, {x: x.but(name=fresh(x.label)) for x in names if isinstance(x, e.Named)}
    )


def expanded(body: Body, index: e.Index) -> Body | None:
    """With a copy of each of the body's buffers for every value of `index`, along a new first axis.

    Before:  t: f32;  t += x[i, k] for k in K
    After:   t: f32[M];  t[i] += x[i, k] for k in K
    """
    larger: dict[Buffer, Buffer] = {}
    for declare in (each for each in body if isinstance(each, Declare)):
        buffer = declare.buffer
        ends = [bounds.extremes(extent, [index]) for extent in buffer.shape]
        shape = (index.stop, *(end[1] for end in ends if end))
        is_known = len(shape) > len(ends) and all(map(bounds.is_exact, shape))
        if buffer.level or declare.fill.names or not is_known or find(shape, Read):
            return None
        larger[buffer] = Buffer(buffer.name, buffer.type, tuple(e.maximum(n, 0) for n in shape))
    return _moved(body, larger, index)


def _moved(body: Body, larger: Mapping[Buffer, Buffer], index: e.Index) -> Body:
    def move(node: Node) -> Node | None:
        if isinstance(node, Declare) and node.buffer in larger:
            return node.but(buffer=larger[node.buffer])
        if not (isinstance(node, Read) and node.buffer in larger):
            return None
        starts = node.buffer.starts or (e.ZERO,) * len(node.subscripts)
        offsets = (index, *map(e.Expr.__sub__, node.subscripts, starts))
        own = node.all_bounds if node.where else ()  # They keep the text of its errors.
        return node.remake(larger[node.buffer], offsets, node.default, node.where, own)

    return transform(body, move)
