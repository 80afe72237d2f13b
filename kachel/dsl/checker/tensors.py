"""Subscripts of tensors and tables."""

from __future__ import annotations

from kachel.dsl import limits, syntax
from kachel.dsl.checker import arithmetic
from kachel.dsl.checker.context import Context
from kachel.dsl.checker.values import DATA, INT, Entity, Items, Scalar, Tensor, weak
from kachel.errors import CompileError, Where, counted
from kachel.ir import expr as e
from kachel.ir.program import Buffer, Read, Role
from kachel.ir.types import Type


def split(node: syntax.Syntax) -> tuple[syntax.Syntax, tuple[syntax.Syntax, ...]]:
    """What is subscripted and by what: `t[i][j]` is `t[i, j]`, and `t[()]` is `t`."""
    if not isinstance(node, syntax.Subscript):
        return node, ()
    base, earlier = split(node.base)
    is_tuple = len(node.items) == 1 and isinstance(node.items[0], syntax.Sequence)
    return base, earlier + (tuple(syntax.children(node.items[0])) if is_tuple else node.items)


def subscript(context: Context, node: syntax.Subscript, default: Scalar | None = None) -> Entity:
    base, nodes = split(node)
    value = subscripted(context, base)
    subscripts = tuple(context.index(item) for item in nodes)
    if isinstance(base, syntax.Member) and isinstance(value, Items):
        # A shape is counted from the end too, as in NumPy.
        subscripts = tuple(x + len(value.items) * ((e.known(x) or 0) < 0) for x in subscripts)
    constant = _constant_item(value, subscripts) if isinstance(value, Items) else None
    return constant or item(context, value, label_of(base), subscripts, node.where, default)


def subscripted(context: Context, base: syntax.Syntax) -> Entity:
    """The value before a `[`. A scalar variable is not read here."""
    if isinstance(base, syntax.Name):
        return context.look_up(base)
    return context.evaluate(base)


def with_subscripts(value: Entity, subscripts: tuple[e.Expr, ...], where: Where) -> Tensor:
    if not isinstance(value, Tensor):
        raise value.mismatch("a tensor before '['", where)
    tensor = Tensor(value.buffer, value.kind.strength, value.given + subscripts)
    if len(tensor.given) > len(value.buffer.shape):
        raise tensor.wrong_rank(where)
    return tensor if subscripts else value


def read(tensor: Tensor, where: Where, default: e.Expr | None = None) -> Read:
    if tensor.axes:
        raise tensor.wrong_rank(where)
    return (
        Read(tensor.buffer, tensor.given, default, where)
        if tensor.given
        else Read(tensor.buffer, ())
    )


def element(tensor: Tensor, where: Where, default: Scalar | None = None) -> Entity:
    """The element, if every axis has its subscript."""
    if default is None:
        return tensor if tensor.axes else Scalar(read(tensor, where), tensor.kind.strength)
    if tensor.kind.is_weak and default.kind != tensor.kind:
        inside = Scalar(read(tensor, where), tensor.kind.strength)
        return arithmetic.choose(_is_inside(tensor), inside, default, where)
    kind = tensor.kind.wide
    if not arithmetic.fits(default, kind):
        kind = arithmetic.promote(kind, default.kind, where)
    fallback = arithmetic.assignable(default, kind, f"'{tensor.buffer.label}'", where)
    value = read(tensor, where, fallback)
    if tensor.kind.type.is_narrow_integer:
        return Scalar(e.cast(value, DATA.type), DATA.strength)
    return Scalar(value, kind.strength)


def _is_inside(tensor: Tensor) -> e.Expr:
    pairs = zip(tensor.given, Tensor(tensor.buffer).axes, strict=False)
    return e.all_of(e.within(given, axis.start, axis.stop) for given, axis in pairs)


def guarded(context: Context, node: syntax.Guarded) -> Entity:
    if not isinstance(node.read, syntax.Subscript):
        raise CompileError.at(node.read.where, "'??' must follow a subscript, as in x[i] ?? 0")
    with context.setting(indexing=False):
        default = context.scalar(node.default)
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


def axes_source(context: Context, base: syntax.Syntax) -> Entity:
    """Like `subscripted`, with a table as a tensor of its shape."""
    value = subscripted(context, base)
    if not isinstance(value, Items):
        return value
    shape = tuple(map(e.index, flatten(value, base.where)[0]))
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
    default: Scalar | None = None,
) -> Entity:
    """`value[subscripts] ?? default`, for a tensor or a table."""
    if not isinstance(value, Items):
        return element(with_subscripts(value, subscripts, where), where, default)
    shape, numbers = flatten(value, where)
    if value.table is None:
        context.count_terms(len(numbers), where)
        value.table = _table(context, label, shape, numbers, where)
    if value.table:
        return element(with_subscripts(value.table, subscripts, where), where, default)
    # The items are not constant. A table of their positions checks the subscripts; then select.
    places = [weak(place) for place in range(len(numbers))]
    table = _table(context, label, shape, places, where)
    assert table
    tensor = with_subscripts(table, subscripts, where)
    chosen = _select_tree(read(tensor, where), numbers, 0, where)
    return arithmetic.choose(_is_inside(tensor), chosen, default, where) if default else chosen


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
