"""The constants that may differ between written-out steps: floats, and fixed subscripts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise

from kachel.ir.expr import Const, Expr, Index, cast, index
from kachel.ir.kernel import Load, Store, accesses
from kachel.ir.nodes import Node, find, rewrite
from kachel.ir.program import Body, Buffer, Role
from kachel.ir.types import Type


def constants_in(item: Body) -> list[Const]:
    floats = [value for value in find(item, Const) if value.type in (Type.F32, Type.F64)]
    fixed = (at for element in accesses(item) for at in element.indices if isinstance(at, Const))
    return [*floats, *dict.fromkeys(fixed)]


def with_constants(item: Body, values: Mapping[Const, Expr]) -> Body:
    """Replace some of `constants_in(item)`. An integer is replaced only as a whole subscript."""

    def subscript(at: Expr) -> Expr:
        return values.get(at, at) if isinstance(at, Const) else rewrite(at, rule)

    def rule(node: Node) -> Node | None:
        match node:
            case Load(buffer, indices):
                return Load(buffer, tuple(map(subscript, indices)))
            case Store(buffer, indices, value):
                return Store(buffer, tuple(map(subscript, indices)), rewrite(value, rule))
            case Const() if node.type.is_float:
                return values.get(node)
        return node if node.is_name else None

    return rewrite(item, rule)


def at_step(values: Sequence[Const], step: Index, name: str) -> Expr:
    """An expression for `values[step]`. Floats go in a table of this name."""
    first = values[0]
    if len(set(values)) == 1:
        return first
    if not first.type.is_float:
        return step * (int(values[1].value) - int(first.value)) + first
    entries = tuple(cast(value, Type.F64) for value in values)
    table = Buffer(name, Type.F64, (index(len(entries)),), Role.TABLE, values=entries)
    return cast(Load(table, (step,)), first.type)


def has_formula(values: Sequence[Const]) -> bool:
    """Whether `at_step` can give these values: subscripts must be evenly spaced."""
    return values[0].type.is_float or len({b.value - a.value for a, b in pairwise(values)}) < 2
