"""Giving names to values: scalars, tuples, ranges and declared buffers."""

from __future__ import annotations

from collections.abc import Hashable

from kachel.dsl import syntax
from kachel.dsl.checker import arithmetic, ranges
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import (
    INT,
    Items,
    Kind,
    Scalar,
    Strength,
    Tensor,
    Value,
    Variable,
    as_scalar,
)
from kachel.errors import Where
from kachel.ir import expr as e
from kachel.ir.nodes import Node, rewrite
from kachel.ir.program import Assign, Buffer, Declare, Read
from kachel.ir.types import Type


def declare_scalar(context: Context, label: str, type: Type, where: Where) -> Buffer:
    buffer = Buffer(context.fresh(label), type, ())
    context.body.append(Declare(buffer, e.const(0, type), where))
    return buffer


def load(buffer: Buffer) -> Read:
    return Read(buffer, (), None, None)


def store(buffer: Buffer, value: e.Expr, where: Where) -> Assign:
    return Assign((), load(buffer), None, value, e.TRUE, where)


def freeze(context: Context, label: str, value: Value, where: Where) -> Value:
    """A value that stays as it is now: what it reads is first copied to scalars."""

    def hold(part: e.Expr) -> e.Expr:
        if not ranges.has_data(part) or (isinstance(part, Read) and part.buffer in context.settled):
            return part
        buffer = declare_scalar(context, label, part.type, where)
        context.body.append(store(buffer, part, where))
        context.settled.add(buffer)
        return load(buffer)

    def hold_leaves(node: Node) -> Node | None:
        # The arithmetic of a bound stays in sight, for proofs.
        assert isinstance(node, e.Expr)
        is_arithmetic = isinstance(node, e.Apply) and node.args[0].type is Type.INDEX
        return None if is_arithmetic or isinstance(node, e.Sum) else hold(node)

    if isinstance(value, Items) and not value.is_constant:
        return Items([freeze(context, label, item, where) for item in value.items])
    if isinstance(value, Scalar):
        return value.map(hold)
    return value.map(lambda part: rewrite(part, hold_leaves))


def bind(context: Context, name: syntax.Name, value: Value, is_typed: bool = False) -> None:
    """Give a name its first value. It becomes a variable if its block assigns to it again."""
    if not (context.scope.reassigned[name.word] and isinstance(value, Scalar)):
        context.scope.values[name.word] = freeze(context, name.word, value, name.where)
        return
    if is_typed or not value.kind.is_weak:
        kind = value.declared if is_typed else value.kind
        buffer = declare_scalar(context, name.word, kind.type, name.where)
        variable = Variable(buffer, kind.strength)
    else:
        variable = inferred(context, name.word, (context.calls, name), value.kind)
        context.body.append(Declare(variable.buffer, e.const(0, variable.kind.type), name.where))
    assign(context, variable, value, name.where)
    context.scope.values[name.word] = variable


def inferred(context: Context, label: str, key: Hashable, first: Kind) -> Variable:
    """A variable whose type is that of all the values assigned to it, promoted together."""
    kind = context.hints.get(key, first)
    return Variable(Buffer(context.fresh(label), kind.type, ()), kind.strength, key)


def admit(context: Context, target: Tensor, value: Scalar, where: Where) -> Scalar:
    """Widen an inferred variable for the next pass, if this value does not fit it."""
    if not isinstance(target, Variable) or target.key is None:
        return value
    before = context.hints.get(target.key, target.kind)
    after = arithmetic.promote(before, value.kind, where)
    if after != before:
        context.hints[target.key], context.is_stale = after, True
    if after == target.kind:
        return value
    return Scalar(e.cast(value.expr, target.kind.type), target.kind.strength)


def assign(context: Context, variable: Variable, value: Scalar, where: Where) -> None:
    value = admit(context, variable, value, where)
    converted = arithmetic.assignable(value, variable.kind, f"'{variable.buffer.label}'", where)
    context.body.append(store(variable.buffer, converted, where))


def typed(value: Value, kind: Kind, what: str, where: Where) -> Value:
    """A scalar, or each element of a table, in a declared type."""
    if isinstance(value, Items):
        return Items([typed(item, kind, what, where) for item in value.items])
    number = as_scalar(value, where)
    strength = Strength.POSITION if kind == INT and number.kind != INT else kind.strength
    return Scalar(arithmetic.assignable(number, kind, what, where), strength)
