"""Common subexpressions: which to name, so that the text is no larger than the DAG."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable

from kachel.ir import expr as e
from kachel.ir.nodes import Node
from kachel.ir.program import Assign, Block, Buffer, For, Parallel, Reduce, guarded_extreme
from kachel.ir.types import Type

_MIN_NAMED_SIZE = 6
"""A value of fewer nodes is easier to read twice than under a name."""


def bound_by(node: Node) -> tuple[e.Index, ...]:
    match node:
        case Assign(axes=axes) | Reduce(axes=axes) | Parallel(indices=axes):
            return axes
    return (node.index,) if isinstance(node, For) else ()


def operands(node: Node) -> list[Node]:
    """What the text of a node spells out: its children, and the ranges that it binds."""
    if isinstance(node, e.Apply) and node.op == "mul" and node.args[0] is node.args[1]:
        return [node.args[0]] * (1 + (node.type is Type.INDEX))  # It is written as a power.
    if isinstance(node, e.Cond) and (extreme := guarded_extreme(node)):
        return [extreme]
    children = [*[axis.stop for axis in bound_by(node)], *node.children]
    return [child for child in children if not isinstance(child, Buffer)]


def shared(
    roots: Iterable[Node],
    parts_of: Callable[[Node], list[Node]],
    can_name: Callable[[e.Expr], bool],
) -> list[e.Expr]:
    """The values to name, each after those that it uses."""
    uses = Counter[Node]()
    parts: dict[Node, list[Node]] = {}

    def visit(node: Node) -> None:
        uses[node] += 1
        if uses[node] == 1 and (found := parts_of(node)):
            for part in found:
                visit(part)
            parts[node] = found

    for root in roots:
        visit(root)
    sizes: dict[Node, int] = {}
    named = []
    for node, found in parts.items():
        size = sum([sizes.get(part, 1) for part in found], _own_size(node))
        if (
            uses[node] > 1
            and size >= _MIN_NAMED_SIZE
            and isinstance(node, e.Expr)
            and can_name(node)
        ):
            named.append(node)
        else:
            sizes[node] = size
    return named


def _own_size(node: Node) -> int:
    if isinstance(node, Block | Reduce):
        return _MIN_NAMED_SIZE
    return 0 if isinstance(node, e.Apply) and node.op == "cast" else 1
