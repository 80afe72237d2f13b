"""Ranges, and the `for` clauses of statements and generators."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from kachel.dsl import limits, syntax
from kachel.dsl.checker import arithmetic, tensors
from kachel.dsl.checker.context import Context, limit_depth
from kachel.dsl.checker.values import (
    Entity,
    Items,
    Range,
    Scalar,
    Scope,
    Sizes,
    Strength,
    Tensor,
    Tiling,
)
from kachel.errors import CompileError, Where
from kachel.ir import bounds
from kachel.ir import expr as e
from kachel.ir.nodes import Node, find
from kachel.ir.program import Assign, Block, Buffer, NonZero, Read, Reduce, Require


def as_range(value: Entity, where: Where) -> Range:
    if isinstance(value, Scalar):
        return Range(e.ZERO, arithmetic.as_index(value, where))
    if isinstance(value, Tiling):
        raise CompileError.at(where, "only a 'for' or 'parallel' loop can run over tiles")
    if not isinstance(value, Range):
        raise value.mismatch("a size or a range", where)
    return value


def contains(whole: Range, value: e.Expr, where: Where) -> e.Expr:
    if whole.step is e.ONE:
        return e.within(value, whole.start, whole.stop)
    distance, step = value - whole.start, arithmetic.divisor(whole.step, where)
    is_inside = e.within(distance // step, e.ZERO, whole.count)
    return arithmetic.both(is_inside, e.apply("eq", distance % step, e.ZERO))


def domain(value: Entity, where: Where) -> Range:
    """What a clause counts through. For a table or a tensor, that is its first axis."""
    if isinstance(value, Items):
        return Range(e.ZERO, e.index(len(value.items)))
    return value.axes[0] if isinstance(value, Tensor) else as_range(value, where)


def member(context: Context, over: Entity, position: e.Expr, node: syntax.Syntax) -> Entity:
    """The value of a clause's variable."""
    if isinstance(over, Items | Tensor):
        return tensors.item(context, over, tensors.label_of(node), (position,), node.where)
    return Scalar(position, Strength.POSITION)


class IterationSpace:
    """The points of a statement or a generator: its axes, and a condition on them."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.axes: list[e.Index] = []
        self.ranges: list[Range] = []
        self.condition: e.Expr = e.TRUE

    def add_axis(self, name: syntax.Name, whole: Range) -> e.Expr:
        """Add an axis and give its value."""
        if len(self.axes) == limits.RANK:
            raise CompileError.at(name.where, f"this has more than {limits.RANK} index variables")
        count = whole.count
        if can_fail(count):  # A filter protects the bounds of the clauses after it.
            count = e.cond(self.condition, count, e.ZERO)
        self.axes.append(e.Index(self.context.fresh(name.word), count))
        self.context.statement_axes.add(self.axes[-1])
        self.ranges.append(whole)
        return whole.at(self.axes[-1])

    def add_variable(self, name: syntax.Name, wholes: Range | list[Range]) -> None:
        """Define an index variable or, for a list of ranges, a `*b`."""
        listed = wholes if isinstance(wholes, list) else [wholes]
        values: list[Entity] = [Scalar(self.add_axis(name, x), Strength.POSITION) for x in listed]
        self.context.scope.values[name.word] = Items(values) if wholes is listed else values[0]

    def assign(self, target: Read, op: str | None, value: e.Expr, where: Where) -> Assign:
        return Assign(tuple(self.axes), target, op, value, self.condition, where)

    def add(self, clause: syntax.Clause | syntax.Filter) -> None:
        context = self.context
        if isinstance(clause, syntax.Filter):
            self.condition = arithmetic.both(self.condition, context.test(clause.test))
            limit_depth(self.condition.depth, clause.where)
            return
        over = iterable(context, clause.over)
        if (wholes := pack_ranges(clause, over)) is not None:
            self.add_variable(clause.name, wholes)
            return
        position = self.add_axis(clause.name, domain(over, clause.over.where))
        context.scope.values[clause.name.word] = member(context, over, position, clause.over)


def pack_ranges(clause: syntax.Clause, over: Entity) -> list[Range] | None:
    """The range of each variable of `*b in B`, or None if the clause has one variable."""
    if not (isinstance(clause, syntax.Pack) or isinstance(over, Sizes)):
        return None
    if not isinstance(over, Items):
        raise over.mismatch("the sizes of a '*B', or a tuple of ranges", clause.over.where)
    return [as_range(item, clause.over.where) for item in over.items]


def iterable(context: Context, node: syntax.Syntax) -> Entity:
    return context.evaluate(node) if isinstance(node, syntax.Sequence) else context.position(node)


def has_data(value: Node) -> bool:
    """Whether a value reads memory or loops."""
    return any(isinstance(node, Buffer | Reduce | Block) for node in find(value, Node))


def can_fail(value: e.Expr) -> bool:
    return has_data(value) or bool(find(value, NonZero))


@contextmanager
def generator(context: Context, node: syntax.Generator) -> Iterator[IterationSpace]:
    """The space of a generator, with its variables in scope."""
    with context.setting(scope=Scope(context.scope)):
        space = IterationSpace(context)
        for clause in node.clauses:
            space.add(clause)
        if not space.axes:  # `*b` stands for no variable, so there is one point.
            space.add_axis(syntax.Name(node.where, "only"), Range(e.ZERO, e.ONE))
        yield space


def span(context: Context, node: syntax.Generator) -> Range:
    """The smallest range that holds every value of a generator."""
    with generator(context, node) as space:
        value = context.index(node.value)
    axes, condition = tuple(space.axes), space.condition
    is_exact = _reaches_extremes(value, axes)
    ends = bounds.extremes(value, axes, trusting=True)
    is_box = condition is e.TRUE and all(axis.stop.names.isdisjoint(axes) for axis in axes)
    if ends and is_box and is_exact:
        is_filled = e.all_of(e.apply("lt", e.ZERO, axis.stop) for axis in axes)
        return Range(ends[0], e.cond(is_filled, ends[1] - ends[0] + 1, e.ZERO))
    low, high = Reduce("min", axes, value, condition), Reduce("max", axes, value, condition)
    is_filled = e.apply("le", low, high)
    count = e.cond(is_filled, high - low + 1, e.ZERO)
    if ends and not any(map(can_fail, ends)):  # The bound tells the planner how large it can be.
        count = e.minimum(count, ends[1] - ends[0] + 1)
    return Range(e.cond(is_filled, low, e.ZERO), count)


def _reaches_extremes(value: Node, axes: tuple[e.Index, ...]) -> bool:
    """Whether each axis occurs once, and none in a remainder."""
    used = [used for child in value.children if (used := child.names.intersection(axes))]
    if value.is_name or not used:
        return True
    if isinstance(value, e.Apply) and value.op == "mod":
        return False
    are_apart = sum(map(len, used)) == len(frozenset().union(*used))
    return are_apart and all(_reaches_extremes(child, axes) for child in value.children)


def tiling(context: Context, whole: Range, options: dict[str, e.Expr], where: Where) -> Tiling:
    """`tiles(whole, align=..., size=...)`."""
    for word, value in options.items():
        if not context.is_static(value):
            raise CompileError.at(where, f"{word}= must depend on sizes and attributes alone")
        # A size of 0 is let through, so that `size=N` works on an empty axis.
        least = int(word == "align" or isinstance(value, e.Const) or value.interval[0] < 0)
        is_valid = e.within(value, e.index(least), e.index(limits.SIZE + 1))
        _add_require(context, is_valid, f"{word}= must be between 1 and 2**56", where)
    align, size = options.get("align", e.ONE), options.get("size")
    if size is None:
        return Tiling(whole, align, None, where)
    is_aligned = e.apply("eq", size % align, e.ZERO)
    _add_require(context, is_aligned, "size= must be a multiple of align=", where)
    return Tiling(whole, align, e.maximum(size, align), where)


def _add_require(context: Context, test: e.Expr, message: str, where: Where) -> None:
    if test is e.FALSE:
        raise CompileError.at(where, message)
    if test is not e.TRUE:
        context.requires.append(Require(test, message, where))
