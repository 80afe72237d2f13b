"""Panels: a few vectors of outputs, with their weights in the order in which they are read."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from kachel.ir import expr as e
from kachel.ir.expr import Expr, Index
from kachel.ir.nodes import Node, names_in, substitute
from kachel.ir.program import Assign, Body, Buffer, Declare, Parallel, Read, Statement
from kachel.lowering.analysis.iteration_counts import size_of, trips
from kachel.lowering.analysis.operands import PANEL
from kachel.lowering.cpu.narrow_weights.products import Axes

_ALIASED = 128
"""Rows of a multiple of so many words are padded, as they would share the sets of a cache."""
_MAX_SHARING = 2
"""The most elements that a packed copy may have for each byte of its sources."""
_MAX_ROWS = 384
"""The rows that share a panel before the next is taken, so that they stay in a cache."""


@dataclass
class Panels:
    """Cuts a statement along its axis `output`, and copies what its sums read.

    Before:  y[m, n] = sum(x[m, k] * w[n, k] for k in K)
    After:   packed[p, k, lane] = w[32 * p + lane, k]          once if `w` is bound, else for each p
             parallel p: y[m, 32 * p + lane] = sum(x[m, k] * packed[p, k, lane] for k in K)
    """

    statement: Assign
    output: Index
    width: int
    around: Axes
    """The variables of the enclosing loops."""
    constant: Collection[Node]
    fresh: Callable[[str], str]
    once: list[Statement] = field(default_factory=list)
    """What must go before all loops."""

    def __post_init__(self) -> None:
        self.panel = Index(self.fresh(self.output.label), self.output.stop, e.index(self.width))
        self.lane = Index(self.fresh(self.output.label), self.panel.length)
        self.before: list[Statement] = []
        self.copies: list[Statement] = []
        self.stored: dict[Expr, Expr] = {}

    def is_constant(self, value: Expr, axes: Axes) -> bool:
        """Whether it can be packed once, with not too many elements for each byte that it reads."""
        known = {*self.constant, *self.around, *self.statement.axes, *axes}
        used = [name for name in value.names if isinstance(name, Index)]
        stored = sum(size_of(name) for name in value.names if isinstance(name, Buffer))
        are_fixed = not names_in([(axis.stop, axis.step) for axis in used])
        return value.names <= known and are_fixed and trips(used) <= _MAX_SHARING * stored

    def stage(self, value: Expr, axes: Axes) -> Expr:
        """Store a value that is the same for all outputs."""
        if value not in self.stored:
            own = tuple(axis for axis in (*self.statement.axes, *axes) if axis in value.names)
            self.stored[value] = self._store(self.before, "staged", value, own)
        return self.stored[value]

    def pack(self, value: Expr, axes: Axes) -> Expr:
        output, width = self.output, self.width
        if output not in value.names or value in self.stored:
            return self.stored.get(value, value)
        label = min((name.label for name in value.names if isinstance(name, Buffer)), default="w")
        own = tuple(
            a for a in (*self.statement.axes, *axes) if a in value.names and a is not output
        )
        lane = Index(self.fresh("lane"), e.index(width))
        if self.is_constant(value, axes):
            loops = tuple(loop for loop in self.around if loop in value.names)
            number = Index(self.fresh("panel"), self.panel.count)
            outer = tuple(axis for axis in own if axis in self.statement.axes)
            order = (*loops, *outer, number, *own[len(outer) :], lane)
            moved = substitute(value, {output: e.minimum(number * width + lane, output.stop - 1)})
            copy = self._store(self.once, f"{label}_packed", moved, order)
            element = substitute(copy, {number: self.panel // width, lane: self.lane})
        else:
            moved = substitute(value, {output: self.panel + self.lane})
            element = self._store(self.copies, f"{label}_packed", moved, (*own, self.lane))
        self.stored[value] = element
        return element

    def _store(self, block: list[Statement], label: str, value: Expr, axes: Axes) -> Expr:
        lengths = [e.index(self.width) if axis is self.lane else axis.count for axis in axes]
        row = [at for at, axis in enumerate(axes) if axis not in self.statement.axes]
        if block is self.before and row and row[0] and trips(axes[row[0] :]) % _ALIASED == 0:
            lengths[row[0]] += e.ceil_div(_ALIASED // 8, trips(axes[row[0] + 1 :]))
        buffer = Buffer(
            self.fresh(label + PANEL),
            value.type,
            tuple(e.maximum(n, 0) for n in lengths),
        )
        own = {axis: Index(self.fresh(axis.label), axis.count) for axis in axes}
        value = substitute(value, {axis: new * axis.step for axis, new in own.items()})
        where, target = self.statement.where, Read(buffer, tuple(own.values()))
        block.append(Declare(buffer, e.const(0, value.type), where))
        block.append(Assign(tuple(own.values()), target, None, value, e.TRUE, where))
        return Read(buffer, tuple(axis // axis.step for axis in axes))

    def build(self, statement: Assign, rows: Axes) -> Body:
        """`statement` reads the copies. Its `rows` share the weights."""
        if not (self.once or self.copies):
            return *self.before, statement
        places: dict[Index, Expr] = {self.output: self.panel + self.lane}
        own, loops = {self.output: self.lane}, []
        longest = max(rows, key=lambda row: trips([row]), default=None)
        if longest and longest.stop.interval[1] > _MAX_ROWS:
            loops.append(tile := Index(self.fresh(longest.label), longest.stop, e.index(_MAX_ROWS)))
            own[longest] = Index(self.fresh(longest.label), tile.length)
            places[longest] = tile + own[longest]
        axes = tuple(own.get(axis, axis) for axis in statement.axes)
        body = *self.copies, substitute(statement.but(axes=()), places).but(axes=axes)
        # A last, partial panel gets its own code, so that the others have a constant width.
        whole, line = self.output.stop, statement.where.line
        rest = max(e.known(whole) or 0, 0) % self.width
        panel = self.panel.but(stop=whole - rest)
        first = substitute(body, {self.panel: panel})
        parts: list[Statement] = [Parallel((*loops, panel), first, line=line)]
        if rest:
            last = substitute(body, {self.panel: panel.stop})
            parts += [Parallel(tuple(loops), last, line=line)] if loops else last
        return *self.before, *parts
