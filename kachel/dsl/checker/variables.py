"""Binding names to values, and inferring the types of scalar variables."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cache
from typing import TypeVar, cast

from kachel.dsl import syntax
from kachel.dsl.checker import arithmetic, complexes, ranges, tensors, views
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import (
    INT,
    Complex,
    DType,
    Entity,
    Items,
    Number,
    Range,
    Scalar,
    Strength,
    Tensor,
    weak,
)
from kachel.errors import Where
from kachel.ir import expr as e
from kachel.ir.nodes import Node, rewrite
from kachel.ir.program import Assign, Buffer, Declare, Read
from kachel.ir.types import Type

E = TypeVar("E", bound=Entity)


def zeroed(buffer: Buffer, where: Where) -> Declare:
    return Declare(buffer, e.const(0, buffer.type), where)


def store(buffer: Buffer, value: e.Expr, where: Where) -> Assign:
    return Assign((), Read(buffer, ()), None, value, e.TRUE, where)


def snapshot(context: Context, label: str, value: E, where: Where) -> E:
    """A value that later writes cannot change: whatever reads memory is copied to a scalar."""

    @cache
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
        return cast(E, type(value)([snapshot(context, label, x, where) for x in value.items]))
    if isinstance(value, Number):
        return cast(E, value.map(hold))
    return cast(E, value.map(lambda part: rewrite(part, hold_leaves)))


def bind(context: Context, name: syntax.Name, value: Entity, is_typed: bool = False) -> None:
    """Give a name its first value. It becomes a variable if its block assigns to it again."""
    if not (context.scope.reassigned[name.word] and isinstance(value, Number)):
        context.scope.values[name.word] = snapshot(context, name.word, value, name.where)
        return
    key = None if is_typed or not value.kind.is_weak else (context.calls, name)
    variable = new_buffer(context, name.word, value.declared if is_typed else value.kind, key=key)
    context.body += declarations(variable, name.where)
    assign(context, variable, value, name.where)
    context.scope.values[name.word] = variable


def new_buffer(
    context: Context, label: str, first: DType, axes: Sequence[Range] = (), key: Hashable = None
) -> Tensor:
    """Unless `key` is None, its type is inferred: that of all its values, promoted together."""
    kind, starts = context.inferred.get(key, first), tuple(axis.start for axis in axes)
    shape = tuple(axis.length for axis in axes)
    is_shifted = any(start is not e.ZERO for start in starts)
    buffer = Buffer(context.fresh(label), kind.type, shape, starts=starts if is_shifted else ())
    return Tensor(buffer, kind.strength, key)


def declarations(tensor: Tensor, where: Where) -> list[Declare]:
    return [zeroed(plane, where) for plane in views.planes(tensor.buffer)]


def declare(
    context: Context,
    label: str,
    first: DType,
    axes: Sequence[Range],
    where: Where,
    key: Hashable = None,
) -> Tensor:
    """A new buffer of zeros, over ranges whose bounds are read now."""
    frozen = [snapshot(context, label, axis, where) for axis in axes]
    tensor = new_buffer(context, label, first, frozen, key)
    context.body += declarations(tensor, where)
    return tensor


def widen(context: Context, target: Tensor, value: Number, where: Where) -> Number:
    """If a value does not fit an inferred type, widen that and ask for another pass."""
    if target.key is None:
        return value
    before = context.inferred.get(target.key, target.kind)
    if before == value.declared:
        return value
    after = complexes.promote(_computed(before), value.kind, where)
    if after != before:
        context.inferred[target.key], context.is_stale = after, True
    if after == target.kind:
        return value
    kind = target.kind.part  # Any value will do, as this pass is thrown away.
    return Scalar(e.cast(complexes.parts(value)[0].expr, kind.type), kind.strength)


def _computed(kind: DType) -> DType:
    """The type that an element has once it is read."""
    return kind if kind.type.is_complex else Scalar(e.const(0, kind.type), kind.strength).kind


def paired(target: Tensor, value: Number, where: Where) -> list[tuple[Tensor, Scalar]]:
    """A target with its value or, if it is complex, each part of it with its own."""
    if not target.kind.type.is_complex:
        return [(target, value.as_scalar(where))]
    numbers = [value, weak(0)] if isinstance(value, Scalar) else complexes.parts(value)
    return list(zip(views.parts(target), numbers, strict=True))


def stores(
    context: Context, target: Tensor, value: Number, where: Where, at: Where | None = None
) -> list[tuple[Read, e.Expr]]:
    """The real elements that an assignment writes, each with its value in its type."""
    return [
        (
            tensors.read(part, at or where),
            arithmetic.assignable(x, part.kind, f"'{part.label}'", where),
        )
        for part, x in paired(target, widen(context, target, value, where), where)
    ]


def assign(context: Context, variable: Tensor, value: Number, where: Where) -> None:
    """Set a scalar that the value does not read."""
    for element, stored in stores(context, variable, value, where):
        context.body.append(store(element.buffer, stored, where))


def typed(value: Entity, kind: DType, what: str, where: Where) -> Entity:
    """A number, or each element of a table, in a declared type."""
    if isinstance(value, Items):
        return Items([typed(item, kind, what, where) for item in value.items])
    return typed_number(value.as_number(where), kind, what, where)


def typed_number(value: Number, kind: DType, what: str, where: Where) -> Number:
    if kind.type.is_complex:
        parts = complexes.parts(value) if isinstance(value, Complex) else [value, weak(0)]
        return Complex(*[typed_number(x, kind.part, what, where).as_scalar(where) for x in parts])
    number = value.as_scalar(where)
    strength = Strength.POSITION if kind == INT and number.kind != INT else kind.strength
    return Scalar(arithmetic.assignable(number, kind, what, where), strength)
