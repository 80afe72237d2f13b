"""The dispatcher for expressions, with operators, conditionals and members."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

from kachel.dsl import limits, syntax
from kachel.dsl.checker import arithmetic, calls, complexes, ranges, tensors, views
from kachel.dsl.checker.context import Context, limit_depth
from kachel.dsl.checker.values import (
    Absent,
    Complex,
    DType,
    Entity,
    Inert,
    Items,
    Namespace,
    Number,
    Range,
    Scalar,
    Scope,
    Strength,
    Tensor,
    weak,
)
from kachel.errors import CompileError, Where, suggestion
from kachel.ir import expr as e
from kachel.ir.types import Type


def evaluate(context: Context, node: syntax.Syntax) -> Entity:
    context.count_terms(1, node.where)
    context.depth += 1
    try:
        limit_depth(context.depth, node.where, 2 * limits.EXPRESSION_DEPTH)
        value = _evaluate(context, node)
    finally:
        context.depth -= 1
    if isinstance(value, Tensor) and not value.axes:
        value = tensors.element(value, node.where)
    if isinstance(value, Complex):
        limit_depth(max(value.real.expr.depth, value.imag.expr.depth), node.where)
    if isinstance(value, Scalar):
        limit_depth(value.expr.depth, node.where)
        if context.indexing and value.kind.type in (Type.I32, Type.U32, Type.I64):
            return Scalar(e.cast(value.expr, Type.INDEX), Strength.POSITION)
    return value


def _evaluate(context: Context, node: syntax.Syntax) -> Entity:
    match node:
        case syntax.Name():
            return context.look_up(node)
        case syntax.Number():
            return _number(node.value, node.where)
        case syntax.Unary(op="-", operand=syntax.Number(value=int(value))) if value > 0:
            return _number(-value, node.where)
        case syntax.Unary():
            return complexes.unary(node.op, context.number(node.operand), node.where)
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
            return _member(context.evaluate(node.base), node)
        case syntax.Sequence():
            pairs = context.spread(node.items, context.evaluate)
            return tensors.items([value for _, value in pairs], node.where)
        case syntax.Starred() | syntax.Slice():
            return Inert("a slice" if isinstance(node, syntax.Slice) else "a '*' and its items")
    return Inert("a string" if isinstance(node, syntax.Text) else "a generator")


def _number(value: complex, where: Where) -> Number:
    if isinstance(value, complex):
        return Complex(weak(0.0), weak(value.imag))
    return arithmetic.literal(value, where)


def _binary(context: Context, node: syntax.Binary) -> Number:
    if node.op in ("and", "or"):
        first, is_decided = context.branch_test(node.left)
        if is_decided and (first is e.TRUE) == (node.op == "or"):
            return Scalar(first)
        combine = arithmetic.both if node.op == "and" else arithmetic.either
        with context.conditional():
            return Scalar(combine(first, context.test(node.right)))
    left, right = context.number(node.left), context.number(node.right)
    return complexes.operator(context, node.op, left, right, node.where)


def _comparisons(context: Context, node: syntax.Compare) -> Iterator[e.Expr]:
    left = context.evaluate(node.first)
    for *signs, operand in node.links:
        right = context.evaluate(operand)
        if signs[0] == "is":
            context.type_tests += 1
            yield e.const(isinstance(left, Absent) == (len(signs) == 1), Type.BOOL)
        elif signs[-1] == "in":
            found = _contains(context, left, right, node.where)
            yield e.negate(found) if signs[0] == "not" else found
        else:
            yield _compare(context, signs[0], left, right, node.where)
        left = right


def _compare(context: Context, sign: str, left: Entity, right: Entity, where: Where) -> e.Expr:
    if isinstance(left, DType) and isinstance(right, DType) and sign in ("==", "!="):
        context.type_tests += 1
        return e.const((left == right) == (sign == "=="), Type.BOOL)
    return complexes.compare(sign, left.as_number(where), right.as_number(where), where)


def _contains(context: Context, value: Entity, collection: Entity, where: Where) -> e.Expr:
    if isinstance(collection, Items):
        limit_depth(len(collection.items), where)
        context.count_terms(len(collection.items), where)
        tests = [_compare(context, "==", value, item, where) for item in collection.items]
        return reduce(arithmetic.either, tests) if tests else e.FALSE
    return ranges.contains(
        ranges.as_range(collection, where), arithmetic.as_index(value, where), where
    )


def _conditional(context: Context, node: syntax.Conditional) -> Entity:
    condition, is_decided = context.branch_test(node.test)
    if is_decided:
        return context.evaluate(node.then if condition is e.TRUE else node.otherwise)
    with context.conditional():
        then, otherwise = context.evaluate(node.then), context.evaluate(node.otherwise)
    context.count_terms(then.size if isinstance(then, Items) else 0, node.where)
    return _choose(condition, then, otherwise, node.where)


def _choose(condition: e.Expr, then: Entity, otherwise: Entity, where: Where) -> Entity:
    if isinstance(then, Items) and isinstance(otherwise, Items):
        pairs = zip(then.items, tensors.unpack(otherwise, len(then.items), where), strict=True)
        return Items([_choose(condition, one, other, where) for one, other in pairs])
    if isinstance(then, Range) and isinstance(otherwise, Range):
        parts = [(one.start, one.count, one.step) for one in (then, otherwise)]
        start, count, step = [e.cond(condition, *pair) for pair in zip(*parts, strict=True)]
        return Range(start, count, step)
    return complexes.choose(condition, then.as_number(where), otherwise.as_number(where), where)


def _member(base: Entity, node: syntax.Member) -> Entity:
    word = node.name.word
    members = base.scope if isinstance(base, Namespace) else Scope()
    members.values.update(_members(base, node.where))
    if value := members.own(word):
        return value
    known = [*members.values, *members.pending]
    message = f"{base.noun} has no '{word}'{suggestion(word, known)}"
    raise CompileError.at(node.name.where, message)


def _members(base: Entity, where: Where) -> dict[str, Entity]:
    if isinstance(base, Tensor):
        extents: list[Entity] = [weak(axis.count) for axis in base.axes]
        parts = dict(zip(tensors.PARTS, views.parts(base), strict=False))
        return {"shape": Items(extents), "dtype": base.kind, **parts}
    if isinstance(base, Complex) or (isinstance(base, Scalar) and base.kind.type.is_float):
        return dict(zip(tensors.PARTS, complexes.parts(complexes.of(base, where)), strict=True))
    if isinstance(base, Range) or (isinstance(base, Scalar) and base.kind.type.is_integer):
        whole = ranges.as_range(base, where)
        ends = {"start": whole.start, "stop": whole.stop, "step": whole.step}
        return {word: Scalar(end, Strength.POSITION) for word, end in ends.items()}
    return {}
