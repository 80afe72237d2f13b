"""Evaluating an expression, and demanding a certain sort of value from it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

from kachel.dsl import expr as e
from kachel.dsl import limits, syntax
from kachel.dsl.checker import arithmetic, calls, ranges, tensors
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import (
    Inert,
    Items,
    Kind,
    Namespace,
    Range,
    Scalar,
    Strength,
    Tensor,
    Value,
    mismatch,
)
from kachel.dsl.errors import CompileError, Where, counted, suggestion
from kachel.dsl.types import Type


def evaluate(context: Context, node: syntax.Syntax) -> Value:
    """The value of an expression. This adds no statement."""
    spend(context, 1, node.where)
    context.depth += 1
    try:
        if context.depth > 2 * limits.EXPRESSION_DEPTH:
            raise too_deep(node.where)
        value = _evaluate(context, node)
    finally:
        context.depth -= 1
    if isinstance(value, Tensor) and not value.axes:
        value = tensors.element(value, node.where)
    if isinstance(value, Scalar):
        if value.expr.depth > limits.EXPRESSION_DEPTH:
            raise too_deep(node.where)
        if context.indexing and value.kind.type in (Type.I32, Type.I64):
            return Scalar(e.cast(value.expr, Type.INDEX), Strength.POSITION)
    return value


def spend(context: Context, terms: int, where: Where) -> None:
    context.inlined_nodes += terms
    if context.inlined_nodes > limits.INLINED_NODES:
        message = f"the op has more than {limits.INLINED_NODES:,} terms once its calls are inlined"
        raise CompileError.at(where, message)


def too_deep(where: Where) -> CompileError:
    message = f"this is nested more than {limits.EXPRESSION_DEPTH} deep once it is inlined"
    return CompileError.at(where, message)


def _evaluate(context: Context, node: syntax.Syntax) -> Value:
    match node:
        case syntax.Name():
            return look_up(context, node)
        case syntax.Number():
            return _number(node.value, node.where)
        case syntax.Unary(op="-", operand=syntax.Number(value=int(value))) if value > 0:
            return _number(-value, node.where)
        case syntax.Unary():
            return arithmetic.unary(node.op, scalar(context, node.operand), node.where)
        case syntax.Binary():
            return _binary(context, node)
        case syntax.Subscript():
            return tensors.subscript(context, node)
        case syntax.Call():
            return calls.call(context, node)
        case syntax.Compare():
            return Scalar(reduce(arithmetic.both, _comparisons(context, node)))
        case syntax.Conditional():
            return _conditional(context, node)
        case syntax.Guarded():
            return tensors.guarded(context, node)
        case syntax.Member():
            return _member(evaluate(context, node.base), node)
        case syntax.Sequence():
            return tensors.items([evaluate(context, item) for item in node.items], node.where)
    return Inert("a string" if isinstance(node, syntax.Text) else "a generator")


def look_up(context: Context, name: syntax.Name) -> Value:
    if value := next(context.scope.all(name.word), None):
        return value
    message = f"unknown name '{name.word}'"
    if name.word in context.ended:
        note = "a name ends with its block: give it a value before the block"
        raise CompileError.at(name.where, message, note)
    note = "an index variable must be in a subscript on the left, or in a 'for' clause"
    message += suggestion(name.word, context.scope.words())
    raise CompileError.at(name.where, message, *[note] * context.indexing)


def _number(value: int | float, where: Where) -> Scalar:
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise CompileError.at(where, "this integer does not fit in 64 bits")
    return Scalar(e.const(value, Type.INDEX if isinstance(value, int) else Type.F64), Strength.WEAK)


def _binary(context: Context, node: syntax.Binary) -> Scalar:
    if node.op in ("and", "or"):
        combine = arithmetic.both if node.op == "and" else arithmetic.either
        return Scalar(combine(test(context, node.left), test(context, node.right)))
    left, right = scalar(context, node.left), scalar(context, node.right)
    return operator(context, node.op, left, right, node.where)


def operator(context: Context, sign: str, left: Scalar, right: Scalar, where: Where) -> Scalar:
    if sign == "**":
        return arithmetic.power(left, right, context.fresh("factor"), where)
    return arithmetic.binary(arithmetic.OPERATORS[sign], left, right, where)


def _comparisons(context: Context, node: syntax.Compare) -> Iterator[e.Expr]:
    left = evaluate(context, node.first)
    for *signs, operand in node.links:
        right = evaluate(context, operand)
        if signs[-1] == "in":
            found = _contains(context, left, right, node.where)
            yield e.negate(found) if signs[0] == "not" else found
        else:
            yield _compare(context, signs[0], left, right, node.where)
        left = right


def _compare(context: Context, sign: str, left: Value, right: Value, where: Where) -> e.Expr:
    if isinstance(left, Kind) and isinstance(right, Kind) and sign in ("==", "!="):
        context.type_tests += 1
        return e.const((left == right) == (sign == "=="), Type.BOOL)
    return arithmetic.compare(sign, as_scalar(left, where), as_scalar(right, where), where)


def _contains(context: Context, value: Value, collection: Value, where: Where) -> e.Expr:
    if isinstance(collection, Items):
        if len(collection.items) > limits.EXPRESSION_DEPTH:
            raise too_deep(where)
        spend(context, len(collection.items), where)
        tests = [_compare(context, "==", value, item, where) for item in collection.items]
        return reduce(arithmetic.either, tests) if tests else e.FALSE
    return ranges.contains(ranges.as_range(collection, where), as_index(value, where), where)


def _conditional(context: Context, node: syntax.Conditional) -> Value:
    condition, is_decided = branch_test(context, node.test)
    if is_decided:
        return evaluate(context, node.then if condition is e.TRUE else node.otherwise)
    then, otherwise = evaluate(context, node.then), evaluate(context, node.otherwise)
    spend(context, then.size if isinstance(then, Items) else 0, node.where)
    return _choose(condition, then, otherwise, node.where)


def _choose(condition: e.Expr, then: Value, otherwise: Value, where: Where) -> Value:
    if isinstance(then, Items) and isinstance(otherwise, Items):
        pairs = zip(then.items, tensors.unpack(otherwise, len(then.items), where), strict=True)
        return Items([_choose(condition, one, other, where) for one, other in pairs])
    if isinstance(then, Range) and isinstance(otherwise, Range):
        parts = [(one.start, one.count, one.step) for one in (then, otherwise)]
        start, count, step = [e.cond(condition, *pair) for pair in zip(*parts, strict=True)]
        return Range(start, count, step)
    return arithmetic.choose(condition, as_scalar(then, where), as_scalar(otherwise, where), where)


def branch_test(context: Context, node: syntax.Syntax) -> tuple[e.Expr, bool]:
    """A test, and whether types decide it. Then the other branch need not make sense."""
    before = context.type_tests
    condition = test(context, node)
    return condition, isinstance(condition, e.Const) and context.type_tests > before


def _member(base: Value, node: syntax.Member) -> Value:
    word = node.name.word
    if isinstance(base, Namespace):
        if value := base.scope.own(word):
            return value
        known = [*base.scope.values, *base.scope.pending]
    else:
        members = _members(base, node.where)
        if word in members:
            return members[word]
        known = list(members)
    message = f"{base.describe()} has no '{word}'{suggestion(word, known)}"
    raise CompileError.at(node.name.where, message)


def _members(base: Value, where: Where) -> dict[str, Value]:
    if isinstance(base, Tensor):
        extents: list[Value] = [Scalar(axis.count, Strength.WEAK) for axis in base.axes]
        return {"shape": Items(extents), "dtype": base.kind}
    if isinstance(base, Range) or (isinstance(base, Scalar) and base.kind.type.is_integer):
        whole = ranges.as_range(base, where)
        ends = {"start": whole.start, "stop": whole.stop, "step": whole.step}
        return {word: Scalar(end, Strength.POSITION) for word, end in ends.items()}
    return {}


def as_scalar(value: Value, where: Where) -> Scalar:
    if isinstance(value, Tensor):
        raise tensors.wrong_rank(value.buffer, len(value.given), where)
    if not isinstance(value, Scalar):
        raise mismatch(value, "a number", where)
    return value


def as_index(value: Value, where: Where) -> e.Expr:
    number = as_scalar(value, where)
    if number.kind.type.is_float:
        message = f"expected an integer, not {number.kind}: convert it with i64(...)"
        raise CompileError.at(where, message, "'/' gives a float, and '//' an integer")
    return arithmetic.convert(number.expr, Type.INDEX)


def scalar(context: Context, node: syntax.Syntax) -> Scalar:
    return as_scalar(evaluate(context, node), node.where)


def test(context: Context, node: syntax.Syntax) -> e.Expr:
    return arithmetic.truth(scalar(context, node))


def position(context: Context, node: syntax.Syntax) -> Value:
    """The value of a subscript, a bound or an extent, with all its integers in 64 bits."""
    with context.setting(indexing=True):
        return evaluate(context, node)


def index(context: Context, node: syntax.Syntax) -> e.Expr:
    return as_index(position(context, node), node.where)


def kind(context: Context, node: syntax.Syntax) -> Kind:
    value = evaluate(context, node)
    if not isinstance(value, Kind):
        raise mismatch(value, "a type", node.where)
    return value


def annotation(node: syntax.Syntax) -> tuple[syntax.Syntax, tuple[syntax.Syntax, ...]]:
    """The type and the extents in `f32[M, N]` or `f32`."""
    if not isinstance(node, syntax.Subscript):
        return node, ()
    if len(node.items) > limits.RANK:
        axes = counted(len(node.items), "axis", "axes")
        raise CompileError.at(node.where, f"this has {axes}; the most is {limits.RANK}")
    return node.base, node.items
