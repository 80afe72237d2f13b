"""Writes statements over the rows of a tile, from formulas in the variables of the whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from kachel.errors import Where
from kachel.ir import expr as e
from kachel.ir.expr import Expr, Index
from kachel.ir.nodes import Node, rewrite, substitute
from kachel.ir.program import Assign, Buffer, Declare, Read, Reduce, Statement

T = TypeVar("T")


@dataclass
class TileWriter:
    fresh: Callable[[str], str]
    where: Where
    rows: list[Index]
    """Those that are tiled."""
    are_rows_last: bool
    out: list[Statement] = field(default_factory=list)
    own: dict[Index, Index] = field(default_factory=dict)
    """For each tiled variable, one over the current tile."""
    places: dict[Index, Expr] = field(default_factory=dict)
    """The value of each variable of the whole."""
    lengths: dict[Index, Expr] = field(default_factory=dict)
    """Where the statements stop short of a tile's padding."""
    staged: dict[Node, Node] = field(default_factory=dict)
    """Where they do not, what stands for each read that depends on its row."""

    @contextmanager
    def block(self) -> Iterator[list[Statement]]:
        outer, self.out = self.out, []
        yield self.out
        self.out = outer

    def enter(self, axis: Index, start: Expr, length: Expr) -> None:
        self.own[axis] = Index(self.fresh(axis.label), length)
        self.places[axis] = start + self.own[axis]

    def placed(self, tree: T) -> T:
        return substitute(rewrite(tree, self.staged.get) if self.staged else tree, self.places)

    def declare(self, label: str, axes: tuple[Index, ...], fill: Expr) -> Read:
        """A buffer over `axes`, in that order. Its subscripts are variables of the tile."""
        own = tuple(self.own.get(axis, axis) for axis in axes)
        shape = tuple(e.maximum(self.placed(axis.stop), 0) for axis in own)
        buffer = Buffer(self.fresh(label), fill.type, shape)
        self.out.append(Declare(buffer, fill, self.where))
        return Read(buffer, own)

    def scalar(self, label: str, value: Expr) -> Expr:
        return self.declare(label, (), value) if value.names else value

    def store(self, label: str, value: Expr, axes: tuple[Index, ...] = ()) -> Read:
        """A new buffer with a value for each row, and each point of `axes`."""
        order = (*axes, *self.rows) if self.are_rows_last else (*self.rows, *axes)
        element = self.declare(label, order, e.const(0, value.type))
        self.assign(element, value, axes)
        return element

    def assign(self, target: Read, value: Expr, axes: tuple[Index, ...] = ()) -> None:
        self.emit(Assign((), target, None, value, e.TRUE, self.where), axes)

    def emit(self, statement: Assign, axes: tuple[Index, ...]) -> None:
        """For each row and each point of `axes`, with variables of its own."""

        def in_tile(node: Node) -> Node | None:
            if isinstance(node, Reduce) and node.axes[0] in self.own:
                return node.but(axes=(self.own[node.axes[0]],))
            return node if node.is_name else None

        own = tuple(self.own.get(axis, axis) for axis in (*self.rows, *axes))
        statement = self.placed(rewrite(statement.but(axes=own), in_tile))
        renaming: dict[Index, Index] = {}
        for axis in statement.axes:
            stop = substitute(self.lengths.get(axis, axis.stop), renaming)
            renaming[axis] = Index(self.fresh(axis.label), stop)
        self.out.append(substitute(statement, renaming))
