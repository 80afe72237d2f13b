"""Flattening: rewrites the active statements into the few forms that have a derivative rule.

Afterwards such a statement is `=` or `+=` of a formula or of one sum, or `=` of one maximum or
minimum, or a `max=` or `min=` into shared elements. It never reads its own target.

Before:  y[i] = tanh(sum(x[i, k] for k in K)) * y[i]
After:   total[i] = sum(x[i, k] for k in K);  t[i] = tanh(total[i]);  z[i] = t[i] * y[i];  y = z
"""

from __future__ import annotations

from collections.abc import Sequence

from kachel.dsl.checker.maths import COMPOSITE
from kachel.dsl.gradient import terms
from kachel.dsl.gradient.activity import sources
from kachel.dsl.gradient.boxes import longest
from kachel.dsl.gradient.terms import Guard, Names, assign, element, tests_of
from kachel.ir import expr as e
from kachel.ir.expr import Apply, Cond, Expr, Index
from kachel.ir.kernel import map_bodies
from kachel.ir.nodes import Node, contains, find, names_in, rewrite, substitute
from kachel.ir.program import (
    Assign,
    Block,
    Body,
    Buffer,
    Declare,
    For,
    If,
    Parallel,
    Print,
    Read,
    Reduce,
    Statement,
    Swap,
)
from kachel.ir.scalars import APPROXIMATE
from kachel.ir.types import Type

COSTLY = frozenset({*APPROXIMATE, *COMPOSITE})
_LABELS = {"add": "sum", "mul": "prod", "or": "any", "and": "all"}


class _RaggedError(Exception):
    """A value must be stored over ranges that no box holds closely."""


class Flattener:
    """It adds the buffers that it makes to `active`."""

    def __init__(self, names: Names, active: set[Buffer]) -> None:
        self.names, self.active = names, active

    def block(self, body: Body) -> Body:
        return tuple(each for statement in body for each in self._statement(statement))

    def is_varied(self, value: Expr) -> bool:
        return not self.active.isdisjoint(sources(value))

    def _statement(self, node: Statement) -> Body:
        match node:
            case Print():
                return ()
            case Swap():
                return self.block(node.body)
            case Declare(buffer, fill) if buffer in self.active and terms.has_data(fill):
                axes, at = self.names.everywhere(buffer)
                start = assign(axes, element(buffer, at), fill, where=node.where)
                return terms.zeros(buffer), *self._statement(start)
            case Assign() if node.target.buffer in self.active:
                return self._assignment(node)
        return (map_bodies(node, self.block),)

    def _assignment(self, node: Assign) -> Body:
        target, value = node.target, node.value
        reads_itself = target.buffer in names_in([value, node.condition, *target.subscripts])
        is_shared_extreme = node.op in ("max", "min") and not reads_itself
        if node.op != "add" or reads_itself:
            if not terms.collides(node.axes, target, node.condition):
                if node.op not in (None, "add"):
                    new = e.apply(node.op, e.cast(target, value.type), value)
                    return self._assignment(node.but(op=None, value=e.cast(new, target.type)))
            elif not is_shared_extreme:
                return self.in_loop(node, is_ordered=True)
        try:
            # A value is worth a stage where it is invariant, and then serves its other uses too.
            first = _Stages(self, node, set())
            first.statements(reads_itself)
            return _Stages(self, node, first.chosen).statements(reads_itself)
        except _RaggedError:
            return self.in_loop(node, is_ordered=node.op not in (None, "add"))

    def in_loop(self, node: Assign, is_ordered: bool) -> Body:
        """With a loop in the place of its first axis, or else with its reduction cut in two."""
        if not node.axes:
            return self._assignment(node.but(value=rewrite(node.value, _nested)))
        first, inner = node.axes[0], self._assignment(node.but(axes=node.axes[1:]))
        return (For(first, inner) if is_ordered else Parallel((first,), inner),)


def _nested(node: Node) -> Node | None:
    if isinstance(node, Reduce) and len(node.axes) > 1:
        return Reduce(node.op, node.axes[:1], node.but(axes=node.axes[1:]))
    return node if isinstance(node, Reduce) or node.is_name else None


class _Stages:
    """Cuts one statement into stages, each of which stores a part of its value."""

    def __init__(self, flattener: Flattener, node: Assign, chosen: set[Expr]) -> None:
        self.flattener, self.names, self.node = flattener, flattener.names, node
        self.chosen = chosen
        """The formulas that get a stage."""
        self.body: list[Statement] = []
        self.done: dict[tuple[Expr, tuple[Index, ...], Guard], Expr] = {}

    def statements(self, reads_itself: bool) -> Body:
        node, axes = self.node, self.node.axes
        condition = self._visit(node.condition, axes, ())
        guard, value = tests_of(condition), node.value
        subscripts = tuple(self._visit(at, axes, guard) for at in node.target.subscripts)
        target = node.target.but(subscripts=subscripts)
        kind = value.op if isinstance(value, Reduce) else None
        is_extreme = kind in ("max", "min") and node.op is None and terms.covers_target(node)
        stays = is_extreme or (kind == "add" and node.op in (None, "add"))
        value = self._inside(value, axes, guard) if stays else self._visit(value, axes, guard)
        if reads_itself:
            # The tests too must see the old elements, here and in the backward sweep.
            held = [self._held(x, axes, guard) for x in subscripts]
            value = self._stored(value, axes, guard, target.buffer.label, everywhere=True)
            target, condition = target.but(subscripts=tuple(held)), self._held(condition, axes, ())
        return *self.body, node.but(target=target, value=value, condition=condition)

    def _held(self, value: Expr, axes: tuple[Index, ...], guard: Guard) -> Expr:
        is_safe = self.node.target.buffer not in value.names
        return value if is_safe else self._stored(value, axes, guard, "t")

    def _visit(self, node: Expr, axes: tuple[Index, ...], guard: Guard) -> Expr:
        if node.is_name or not (terms.has_data(node) or contains(node, Reduce, Block)):
            return node
        if not contains(node, Reduce) and terms.cannot_fail(node):
            guard = ()  # So that its uses under different tests share their stages.
        for length in range(len(guard) + 1):
            if known := self.done.get((node, axes, guard[:length])):
                return known
        result = self.done[node, axes, guard] = self._staged(node, axes, guard)
        return result

    def _staged(self, node: Expr, axes: tuple[Index, ...], guard: Guard) -> Expr:
        if isinstance(node, Reduce) and node.op == "mul" and self.flattener.is_varied(node):
            node = self._as_loop(node)
        if isinstance(node, Block):
            return self._after_running(node, axes, guard)
        used = _used(axes, [node])
        is_invariant = len(used) < len(axes) and self._is_formula(node)
        if isinstance(node, Reduce):
            return self._reduced(node, axes, guard)
        is_costly = isinstance(node, Apply) and node.op in COSTLY and self.flattener.is_varied(node)
        # Inside a reduction, a costly function is computed again: a stage would be too large.
        is_costly = is_costly and set(used) <= set(self.node.axes) and self.node.op is None
        is_costly = is_costly and node is not self.node.value
        is_wanted = is_invariant or is_costly or node in self.chosen
        if is_wanted and all(longest(axis, used) for axis in used):
            kept = self._needed(node, axes, guard)
            if _used(axes, [node, *kept]) == used:
                self.chosen.add(node)
                if known := self.done.get((node, used, kept)):
                    return known
                label = self._label(node.op if isinstance(node, Apply) and is_costly else "part")
                stage = self._stored(self._inside(node, used, kept), axes, kept, label)
                return self.done.setdefault((node, used, kept), stage)
        return self._inside(node, axes, guard)

    def _reduced(self, node: Reduce, axes: tuple[Index, ...], guard: Guard) -> Read:
        label = self._label(_LABELS.get(node.op, node.op))
        used, guard, stage = self._space(node, axes, guard, label, everywhere=False)
        statement = assign(used, stage, node, guard, where=self.node.where)
        try:
            value = self._inside(node, used, guard)
            self.body.append(statement.but(value=value))
        except _RaggedError:
            self.body += self.flattener.in_loop(statement, is_ordered=False)
        return stage

    def _label(self, word: str) -> str:
        return f"{self.node.target.buffer.label}_{word}"

    def _is_formula(self, node: Expr) -> bool:
        """Whether it does enough with active values to be worth a stage."""
        steps = [x for x in find(node, Apply) if x.type.is_float and x.op not in ("cast", "neg")]
        is_long = len(steps) > 1 or any(all(map(terms.has_data, x.args)) for x in steps)
        return is_long and not isinstance(node, Read) and self.flattener.is_varied(node)

    def _inside(self, node: Expr, axes: tuple[Index, ...], guard: Guard) -> Expr:
        """The same operation, on operands that have been staged."""
        match node:
            case Reduce():
                inner = *axes, *node.axes
                condition = self._visit(node.condition, inner, guard)
                value = self._visit(node.value, inner, (*guard, *tests_of(condition)))
                return node.but(value=value, condition=condition)
            case Cond():
                test = self._visit(node.test, axes, guard)
                then = self._visit(node.then, axes, (*guard, *tests_of(test)))
                otherwise = self._visit(node.otherwise, axes, (*guard, terms.opposite(test)))
                return e.cond(test, then, otherwise)
            case Read():
                at = tuple(self._visit(each, axes, guard) for each in node.subscripts)
                read = node.but(subscripts=at)
                outside = *guard, terms.opposite(read.is_inside)
                return read.but(default=node.default and self._visit(node.default, axes, outside))
        return e.map_operands(node, lambda part: self._visit(part, axes, guard))

    def _needed(self, node: Expr, axes: tuple[Index, ...], guard: Guard) -> Guard:
        """The tests to keep for a value. One that cannot fail needs none of other variables."""
        others = [axis for axis in axes if axis not in node.names]
        if not terms.cannot_fail(node):  # The statement never evaluates it if a range is empty.
            runs = (e.apply("lt", e.ZERO, axis.stop) for axis in others)
            return tuple(test for test in dict.fromkeys((*guard, *runs)) if test is not e.TRUE)
        own = tuple(test for test in guard if test.names.isdisjoint(others))
        return own if own == guard[: len(own)] or terms.cannot_fail(own) else ()

    def _space(
        self, node: Expr, axes: tuple[Index, ...], guard: Guard, label: str, everywhere: bool
    ) -> tuple[tuple[Index, ...], Guard, Read]:
        """Declare a stage. This gives its variables, its filter and its element."""
        guard = guard if everywhere else self._needed(node, axes, guard)
        used = axes if everywhere else _used(axes, [node, *guard])
        if not (stage := stage_for(self.node, used, label, node.type, self.names)):
            raise _RaggedError
        if self.flattener.is_varied(node):
            self.flattener.active.add(stage.buffer)
        self.body.append(terms.zeros(stage.buffer))
        return used, guard, stage

    def _stored(
        self,
        value: Expr,
        axes: tuple[Index, ...],
        guard: Guard,
        label: str,
        everywhere: bool = False,
    ) -> Read:
        used, guard, stage = self._space(value, axes, guard, label, everywhere)
        self.body.append(assign(used, stage, value, guard, where=self.node.where))
        return stage

    def _after_running(self, node: Block, axes: tuple[Index, ...], guard: Guard) -> Read:
        """The value of a `def` that loops, from a loop over the points that call it."""
        used, guard, stage = self._space(node, axes, guard, "result", everywhere=False)
        own = {x: self.names.like(x) for x in (each.buffer for each in find(node.body, Declare))}
        for old in list(own):  # An extent may read a scalar that is declared before it.
            own[old] = substitute(own[old], {x: new for x, new in own.items() if x is not old})
        self.flattener.active.update(
            new for old, new in own.items() if old in self.flattener.active
        )
        last = assign((), stage, node.value, where=self.node.where)
        body = self.flattener.block(substitute((*node.body, last), own))
        body = (If(terms.holds(guard), body),) if guard else body
        for axis in reversed(used):
            body = (Parallel((axis,), body),)
        self.body += body
        return stage

    def _as_loop(self, node: Reduce) -> Block:
        """A product as a running one, whose derivative needs no division and is right at zeros."""
        running = element(Buffer(self.names("product"), node.type, ()))
        self.flattener.active.add(running.buffer)
        where = self.node.where
        step = assign(node.axes, running, node.value, (node.condition,), "mul", where)
        return Block((Declare(running.buffer, e.const(1, node.type), where), step), running)


def _used(axes: Sequence[Index], values: Sequence[Expr]) -> tuple[Index, ...]:
    names = names_in(values)
    return tuple(axis for axis in axes if axis in names)


def stage_for(
    statement: Assign, axes: Sequence[Index], label: str, type: Type, names: Names
) -> Read | None:
    """An element of a new buffer, for each point of some axes. None if they have no close box."""
    ranges = [(_start_of(x, statement), size) for x in axes if (size := longest(x, axes))]
    if len(ranges) < len(axes):
        return None
    buffer = names.buffer(label, type, ranges)
    return element(buffer, list(map(Expr.__add__, terms.starts_of(buffer), axes)))


def _start_of(axis: Index, statement: Assign) -> Expr:
    """Where the tile starts that a variable runs over, so that a stage has the same subscripts."""
    tiles = [x for x in axis.stop.names if isinstance(x, Index) and x.length is axis.stop]
    subscripts = (at for read in find(statement, Read) for at in read.subscripts)
    return tiles[0] if tiles and tiles[0] + axis in subscripts else e.ZERO
