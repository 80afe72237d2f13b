"""Binding names to values, and inferring the types of scalar variables."""

from __future__ import annotations

from collections.abc import Hashable

from kachel.dsl import syntax
from kachel.dsl.checker import arithmetic, ranges
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import INT, DType, Entity, Items, Scalar, Strength, Tensor, Variable
from kachel.errors import Where
from kachel.ir import expr as e
from kachel.ir.nodes import Node, rewrite
from kachel.ir.program import Assign, Buffer, Declare, Read
from kachel.ir.types import Type


def zeroed(buffer: Buffer, where: Where) -> Declare:
    return Declare(buffer, e.const(0, buffer.type), where)


def store(buffer: Buffer, value: e.Expr, where: Where) -> Assign:
    return Assign((), Read(buffer, ()), None, value, e.TRUE, where)


def snapshot(context: Context, label: str, value: Entity, where: Where) -> Entity:
    """A value that later writes cannot change: whatever reads memory is copied to a scalar."""

    def hold(part: e.Expr) -> e.Expr:
        if not ranges.has_data(part) or (
            isinstance(part, Read) and part.buffer in context.snapshots
        ):
            return part
        buffer = Buffer(context.fresh(label), part.type, ())
        context.body += zeroed(buffer, where), store(buffer, part, where)
        context.snapshots.add(buffer)
        return Read(buffer, ())

    def hold_leaves(node: Node) -> Node | None:
        # Copy only the leaves of index arithmetic, so that range analysis still sees it.
        assert isinstance(node, e.Expr)
        is_arithmetic = isinstance(node, e.Apply) and node.args[0].type is Type.INDEX
        return None if is_arithmetic or isinstance(node, e.Sum) else hold(node)

    if isinstance(value, Items) and not value.is_constant:
        return Items([snapshot(context, label, item, where) for item in value.items])
    if isinstance(value, Scalar):
        return value.map(hold)
    return value.map(lambda part: rewrite(part, hold_leaves))


def bind(context: Context, name: syntax.Name, value: Entity, is_typed: bool = False) -> None:
    """Give a name its first value. It becomes a variable if its block assigns to it again."""
    if not (context.scope.reassigned[name.word] and isinstance(value, Scalar)):
        context.scope.values[name.word] = snapshot(context, name.word, value, name.where)
        return
    key = None if is_typed or not value.kind.is_weak else (context.calls, name)
    variable = new_variable(context, name.word, value.declared if is_typed else value.kind, key)
    context.body.append(zeroed(variable.buffer, name.where))
    assign(context, variable, value, name.where)
    context.scope.values[name.word] = variable


def new_variable(context: Context, label: str, first: DType, key: Hashable) -> Variable:
    """Unless `key` is None, its type is inferred: that of all its values, promoted together."""
    kind = context.inferred.get(key, first)
    return Variable(Buffer(context.fresh(label), kind.type, ()), kind.strength, key)


def widen(context: Context, target: Tensor, value: Scalar, where: Where) -> Scalar:
    """If a value does not fit an inferred variable, widen its type and ask for another pass."""
    if not isinstance(target, Variable) or target.key is None:
        return value
    before = context.inferred.get(target.key, target.kind)
    after = arithmetic.promote(before, value.kind, where)
    if after != before:
        context.inferred[target.key], context.is_stale = after, True
    if after == target.kind:
        return value
    return Scalar(e.cast(value.expr, target.kind.type), target.kind.strength)


def converted(context: Context, target: Tensor, value: Scalar, where: Where) -> e.Expr:
    """A value in the type of the target that it is assigned to."""
    value = widen(context, target, value, where)
    return arithmetic.assignable(value, target.kind, f"'{target.buffer.label}'", where)


def assign(context: Context, variable: Variable, value: Scalar, where: Where) -> None:
    context.body.append(store(variable.buffer, converted(context, variable, value, where), where))


def typed(value: Entity, kind: DType, what: str, where: Where) -> Entity:
    """A scalar, or each element of a table, in a declared type."""
    if isinstance(value, Items):
        return Items([typed(item, kind, what, where) for item in value.items])
    number = value.as_scalar(where)
    strength = Strength.POSITION if kind == INT and number.kind != INT else kind.strength
    return Scalar(arithmetic.assignable(number, kind, what, where), strength)
