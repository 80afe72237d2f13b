"""Subscripts of tensors and tables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeGuard

from kachel.dsl import limits, syntax
from kachel.dsl.checker import arithmetic, complexes, views
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import (
    DATA,
    INT,
    NONE,
    Complex,
    Entity,
    Items,
    Number,
    Scalar,
    Sizes,
    Tensor,
    weak,
)
from kachel.errors import CompileError, Where, counted
from kachel.ir import expr as e
from kachel.ir.program import Buffer, Read, Role
from kachel.ir.types import Type

PARTS = ("real", "imag")


def split(node: syntax.Syntax) -> tuple[syntax.Syntax, tuple[syntax.Syntax, ...]]:
    """What is subscripted and by what: `t[i][j]` is `t[i, j]`, and `t[()]` is `t`."""
    if not isinstance(node, syntax.Subscript):
        return node, ()
    base, earlier = split(node.base)
    if has_slice(earlier):
        base, earlier = node.base, ()
    is_tuple = len(node.items) == 1 and isinstance(node.items[0], syntax.Sequence)
    return base, earlier + (tuple(syntax.children(node.items[0])) if is_tuple else node.items)


def has_slice(nodes: tuple[syntax.Syntax, ...]) -> bool:
    return any(isinstance(node, syntax.Slice) for node in nodes)


def subscript(context: Context, node: syntax.Subscript, default: Number | None = None) -> Entity:
    base, nodes = split(node)
    value = subscripted(context, base)
    if default and value is NONE:
        return default
    if has_slice(nodes) and _is_shape(value, base) and len(nodes) == 1:
        return _part_of_shape(context, value, nodes[0])
    if has_slice(nodes):
        tensor = as_tensor(context, value, base, "before '['")
        return element(views.sliced(context, tensor, nodes, node.where), node.where, default)
    subscripts = context.indices(nodes)
    if _is_shape(value, base):
        # A shape is counted from the end too, as in NumPy.
        subscripts = tuple(x + len(value.items) * ((e.known(x) or 0) < 0) for x in subscripts)
    if isinstance(value, Number) and not subscripts:
        return value
    constant = _constant_item(value, subscripts) if isinstance(value, Items) else None
    return constant or item(context, value, label_of(base), subscripts, node.where, default)


def _is_shape(value: Entity, base: syntax.Syntax) -> TypeGuard[Items]:
    return isinstance(value, Sizes) or (
        isinstance(base, syntax.Member) and isinstance(value, Items)
    )


def _part_of_shape(context: Context, shape: Items, node: syntax.Syntax) -> Sizes:
    """`x.shape[:-1]`, as in Python."""
    assert isinstance(node, syntax.Slice)
    ends = [context.index(end) if end else None for end in (node.start, node.stop, node.step)]
    if ends[2] is e.ZERO or not all(isinstance(end, e.Const | None) for end in ends):
        raise CompileError.at(
            node.where, "a shape is sliced by constants, with a step other than 0"
        )
    return Sizes(shape.items[slice(*[e.known(end) if end else None for end in ends])])


def as_tensor(context: Context, value: Entity, node: syntax.Syntax, purpose: str) -> Tensor:
    """A tensor, or a table of constants as one."""
    table = (
        _table_of(context, value, label_of(node), node.where) if isinstance(value, Items) else value
    )
    if not isinstance(table, Tensor):
        raise value.mismatch(f"a tensor {purpose}", node.where)
    return table


def subscripted(context: Context, base: syntax.Syntax) -> Entity:
    """The value before a `[`. A scalar variable is not read here."""
    if isinstance(base, syntax.Name):
        return context.look_up(base)
    if isinstance(base, syntax.Member) and base.name.word in PARTS:
        whole = place(context, base.base)
        if isinstance(whole, Tensor) and whole.kind.type.is_complex:
            return views.parts(whole)[PARTS.index(base.name.word)]
    return context.evaluate(base)


def place(context: Context, node: syntax.Syntax) -> Entity:
    """Like `Context.evaluate`, but an element of a tensor is not read, so it can be written."""
    base, nodes = split(node)
    value = subscripted(context, base)
    if not isinstance(value, Tensor):
        return context.evaluate(node) if nodes else value
    if has_slice(nodes):
        return views.sliced(context, value, nodes, node.where)
    return with_subscripts(value, context.indices(nodes), node.where)


def with_subscripts(value: Entity, subscripts: tuple[e.Expr, ...], where: Where) -> Tensor:
    if not isinstance(value, Tensor):
        raise value.mismatch("a tensor before '['", where)
    if len(subscripts) > len(value.axes):
        raise value.at(*subscripts).wrong_rank(where)
    return value.at(*subscripts) if subscripts else value


def read(tensor: Tensor, where: Where, default: e.Expr | None = None) -> Read:
    if tensor.axes:
        raise tensor.wrong_rank(where)
    return tensor.read(where, default)


def element(tensor: Tensor, where: Where, default: Number | None = None) -> Entity:
    """The element, if every axis has its subscript."""
    if default is None and tensor.axes:
        return tensor
    if not tensor.kind.type.is_complex:
        return _real_element(tensor, where, default.as_scalar(where) if default else None)
    defaults = complexes.parts(complexes.of(default, where)) if default else [None, None]
    pairs = zip(views.parts(tensor), defaults, strict=True)
    return Complex(*[_real_element(part, where, fallback) for part, fallback in pairs])


def _real_element(tensor: Tensor, where: Where, default: Scalar | None) -> Scalar:
    if default is None:
        return Scalar(read(tensor, where), tensor.kind.strength)
    if tensor.kind.is_weak and default.kind != tensor.kind:
        inside = read(tensor, where)
        value = Scalar(inside, tensor.kind.strength)
        return arithmetic.choose(inside.is_inside, value, default, where)
    kind = tensor.kind.wide
    if not arithmetic.fits(default, kind):
        kind = arithmetic.promote(kind, default.kind, where)
    found = read(tensor, where, arithmetic.assignable(default, kind, f"'{tensor.label}'", where))
    if tensor.kind.type.is_narrow_integer:
        origin = tensor.kind.type if arithmetic.fits(default, tensor.kind) else None
        return Scalar(e.cast(found, DATA.type), DATA.strength, origin)
    return Scalar(found, kind.strength)


def guarded(context: Context, node: syntax.Guarded) -> Entity:
    if not isinstance(node.read, syntax.Subscript):
        raise CompileError.at(node.read.where, "'??' must follow a subscript, as in x[i] ?? 0")
    with context.setting(indexing=False), context.conditional():
        default = context.number(node.default)
    return subscript(context, node.read, default)


def items(values: list[Entity], where: Where) -> Items:
    result = Items(values)
    if result.size > limits.TABLE_ELEMENTS or result.rank > limits.RANK:
        message = f"a table has at most {limits.TABLE_ELEMENTS:,} elements and {limits.RANK} axes"
        raise CompileError.at(where, message)
    return result


def unpack(value: Entity, count: int, where: Where) -> list[Entity]:
    """The `count` items of a tuple, or of a tensor whose first axis has that length."""
    if isinstance(value, Tensor) and value.axes and e.known(value.axes[0].count) == count:
        rows = [(value.axes[0].start + offset,) for offset in range(count)]
        return [element(with_subscripts(value, row, where), where) for row in rows]
    if not isinstance(value, Items):
        raise value.mismatch(counted(count, "value"), where)
    if len(value.items) != count:
        raise CompileError.at(where, f"expected {counted(count, 'value')}, not {len(value.items)}")
    return value.items


def match(
    target: syntax.Syntax, value: Entity, where: Where
) -> Iterator[tuple[syntax.Syntax, Entity]]:
    """Each single target in what may be a tuple of them, with its part of a value."""
    if not isinstance(target, syntax.Sequence):
        yield target, value
        return
    for pair in zip(target.items, unpack(value, len(target.items), where), strict=True):
        yield from match(*pair, where)


def flatten(value: Entity, where: Where) -> tuple[tuple[int, ...], list[Scalar]]:
    """The shape of a table and its elements, row by row."""
    if not isinstance(value, Items):
        return (), [value.as_scalar(where)]
    if value.flat:
        return value.flat
    rows = [flatten(item, where) for item in value.items]
    shapes = {shape for shape, _ in rows}
    if len(shapes) > 1:
        raise CompileError.at(where, "the rows of this table differ in length")
    value.flat = (len(rows), *next(iter(shapes), ())), [x for _, row in rows for x in row]
    return value.flat


def shape_of(table: Entity, where: Where) -> tuple[int, ...]:
    is_complex = isinstance(table, Items) and table.is_complex
    return flatten(_part(table, 0, where) if is_complex else table, where)[0]


def axes_source(context: Context, base: syntax.Syntax) -> Entity:
    """Like `subscripted`, with a table as a tensor of its shape."""
    value = subscripted(context, base)
    if not isinstance(value, Items):
        return value
    shape = tuple(map(e.index, shape_of(value, base.where)))
    return Tensor(Buffer(label_of(base), Type.INDEX, shape, Role.TABLE))


def label_of(base: syntax.Syntax) -> str:
    name = base.name if isinstance(base, syntax.Member) else base
    return name.word if isinstance(name, syntax.Name) else "table"


def _constant_item(value: Entity, subscripts: tuple[e.Expr, ...]) -> Entity | None:
    for position in map(e.known, subscripts):
        if not isinstance(value, Items) or position not in range(len(value.items)):
            return None
        value = value.items[position or 0]
    return value


def item(
    context: Context,
    value: Entity,
    label: str,
    subscripts: tuple[e.Expr, ...],
    where: Where,
    default: Number | None = None,
) -> Entity:
    """`value[subscripts] ?? default`, for a tensor or a table."""
    if not isinstance(value, Items):
        return element(with_subscripts(value, subscripts, where), where, default)
    if value.is_complex:
        defaults = complexes.parts(complexes.of(default, where)) if default else [None, None]
        context.count_terms(value.size, where)
        found = [
            item(context, _part(value, n, where), label, subscripts, where, fallback)
            for n, fallback in enumerate(defaults)
        ]
        return complexes.pair(found[0].as_scalar(where), found[1].as_scalar(where), where)
    if table := _table_of(context, value, label, where):
        return element(with_subscripts(table, subscripts, where), where, default)
    shape, numbers = flatten(value, where)
    # The items are not constant. A table of their positions checks the subscripts; then select.
    places = [weak(place) for place in range(len(numbers))]
    table = _table(context, label, shape, places, where)
    assert table
    position = read(with_subscripts(table, subscripts, where), where)
    chosen = _select_tree(position, numbers, 0, where)
    return complexes.choose(position.is_inside, chosen, default, where) if default else chosen


def _part(value: Entity, number: int, where: Where) -> Entity:
    """The real or the imaginary parts of a table."""
    if isinstance(value, Items):
        return Items([_part(item, number, where) for item in value.items])
    return complexes.parts(complexes.of(value.as_number(where), where))[number]


def _table_of(context: Context, value: Items, label: str, where: Where) -> Tensor | None:
    """None if the items are not constant."""
    if value.table is None:
        shape, numbers = flatten(value, where)
        context.count_terms(len(numbers), where)
        value.table = _table(context, label, shape, numbers, where)
    return value.table


def _table(
    context: Context, label: str, shape: tuple[int, ...], numbers: list[Scalar], where: Where
) -> Tensor | None:
    kind = arithmetic.common(numbers, where) if numbers else INT
    values = tuple(e.cast(number.expr, kind.type) for number in numbers)
    if not all(isinstance(value, e.Const) or value in context.params for value in values):
        return None
    extents = tuple(map(e.index, shape))
    buffer = Buffer(context.fresh(label), kind.type, extents, Role.TABLE, values=values)
    return Tensor(buffer, kind.strength)


def _select_tree(place: e.Expr, numbers: list[Scalar], first: int, where: Where) -> Scalar:
    if len(numbers) == 1:
        return numbers[0]
    half = len(numbers) // 2
    low = _select_tree(place, numbers[:half], first, where)
    high = _select_tree(place, numbers[half:], first + half, where)
    return arithmetic.choose(e.apply("lt", place, e.index(first + half)), low, high, where)
