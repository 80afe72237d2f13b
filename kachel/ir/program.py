"""A checked op: typed, with names resolved, `def`s inlined and every conversion spelled out.

Its meaning is that of running it in order, one element at a time. The evaluator and the emitter
both start from here. Sizes are still symbols; the types of a generic op have been chosen.

Every variable counts from zero: the source's `p in ps` is the start of `ps` plus an `Index`.
A scalar variable is a `Buffer` of no axes, unless it is assigned once and reads nothing, in which
case its value stands in its place. The bounds of a range read nothing that changes while it lives.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from kachel.errors import Fault, Where
from kachel.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Apply,
    Cond,
    Expr,
    Formula,
    Index,
    Named,
    Param,
    all_of,
    apply,
    cast,
    cond,
    const,
    identity_of,
    index,
    product,
    span_of,
    within,
)
from kachel.ir.nodes import Node, cached_property, transform
from kachel.ir.scalars import Number
from kachel.ir.types import Type


class Role(StrEnum):
    INPUT = "input"
    INOUT = "inout"
    OUTPUT = "output"
    LOCAL = "local"
    TABLE = "table"


class Buffer(Named):
    """A tensor, a buffer, a scalar variable or a constant table. No extent is negative."""

    type: Type
    shape: tuple[Expr, ...]
    role: Role = Role.LOCAL
    starts: tuple[Expr, ...] = ()
    """The subscript of the first element along each axis, or nothing if they are all 0."""
    level: str | None = None
    copies: int = 1
    values: tuple[Expr, ...] = ()
    """A table's elements, row by row: constants, or the parameters of an `int[n]` attribute."""
    strides: tuple[Expr, ...] = ()
    """In elements. Unknown, and so empty, until an op is specialised."""

    @cached_property
    def row_major(self) -> tuple[Expr, ...]:
        """The strides that it would have if it were laid out row by row."""
        return tuple(product(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    @property
    def parts(self) -> Buffer:
        """What statements access: for a complex argument, its floats, with a last axis of 2."""
        if not self.type.is_complex:
            return self
        strides = (*(stride * 2 for stride in self.strides), ONE) if self.strides else ()
        return self.but(type=self.type.part, shape=(*self.shape, index(2)), strides=strides)


class Bound(Node):
    """The range that a subscript of a view must be in."""

    subscript: Expr
    start: Expr
    stop: Expr
    axis: tuple[str, int]
    """What an error calls the view, and the number of its axis."""

    @property
    def test(self) -> Expr:
        return within(self.subscript, self.start, self.stop)


class Read(Expr):
    """An element, of the buffer's own type. Outside the buffer it is `default`, or an error."""

    buffer: Buffer
    subscripts: tuple[Expr, ...]
    default: Expr | None = None
    """At least as wide as the buffer's wide type. A read with a default has its type."""
    where: Where | None = None
    """None for a scalar, which cannot be out of range."""
    bounds: tuple[Bound, ...] = ()
    """Those of the views that it is read through. Outside one, it counts as outside the buffer."""

    @property
    def type(self) -> Type:
        return self.default.type if self.default else self.buffer.type

    @cached_property
    def all_bounds(self) -> tuple[Bound, ...]:
        """Those of its views, and then those of its buffer."""
        buffer = self.buffer
        starts = buffer.starts or (ZERO,) * len(buffer.shape)
        axes = enumerate(zip(self.subscripts, starts, buffer.shape, strict=True))
        own = (Bound(at, start, start + size, (buffer.label, n)) for n, (at, start, size) in axes)
        return (*self.bounds, *own)

    @property
    def is_inside(self) -> Expr:
        return all_of(bound.test for bound in self.all_bounds)

    def remake(self, *fields: Any) -> Read:
        buffer, subscripts, default, where, bounds = fields
        unproved = tuple(bound for bound in bounds if bound.test is not TRUE)
        return Read(buffer, subscripts, default, where, unproved)


class NonZero(Expr):
    """An integer divisor: its value, or a `ZeroDivisionError`."""

    value: Expr
    where: Where

    @property
    def type(self) -> Type:
        return self.value.type

    def remake(self, *fields: Any) -> Expr:
        value, where = fields
        low, high = span_of(value)
        return NonZero(value, where) if low <= 0 <= high else value

    def closure(self, compiled: Callable[[Expr], Formula]) -> Formula:
        divisor = compiled(self.value)

        def checked(values: Any) -> Any:
            if value := divisor(values):
                return value
            raise Fault.division(self.where).error()

        return checked


def trusting_divisors(extents: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """Remove the zero checks from extents that have already been computed once."""

    def trusted(node: Node) -> Node | None:
        if not isinstance(node, NonZero):
            return None
        # It can still be zero in an arm that is not taken.
        zero, one = const(0, node.type), const(1, node.type)
        return cond(apply("ne", node.value, zero), node.value, one)

    return transform(extents, trusted)


class Reduce(Expr):
    """`value` combined over `axes`, where `condition` holds, in any grouping.

    `op` is add, mul, min, max, and, or, argmin or argmax. The last two have one axis and give its
    first best value, a NaN being best of all, plus `start`; over nothing they give -1.
    The range of an axis may depend on the axes before it.
    """

    op: str
    axes: tuple[Index, ...]
    value: Expr
    condition: Expr = TRUE
    start: Expr | None = None

    @property
    def type(self) -> Type:
        return Type.INDEX if self.op.startswith("arg") else self.value.type


def with_i32_identity(node: Reduce) -> Expr:
    """A 64-bit `min` or `max` that gives the limit of `i32` over nothing."""
    limit = cast(identity_of(node.op, Type.I32), node.type)
    return cond(node.but(op="or", value=TRUE), node, limit)


def guarded_extreme(value: Cond) -> Reduce | None:
    """The inverse of `with_i32_identity`."""
    match value.then:
        case Reduce("min" | "max") as node if value is with_i32_identity(node):
            return node if node.type is Type.I64 else None
    return None


def nonzero_entries(term: Expr) -> list[Expr]:
    """`entry != 0` for each factor read from a table: a sum skips the term if one is zero."""
    parts: dict[Expr, None] = {}
    pending = [term]
    while pending:
        if (part := pending.pop()) not in parts:
            parts[part] = None
            pending += part.args[::-1] if isinstance(part, Apply) and part.op == "mul" else ()
    entries = (part for part in parts if part is not term and is_from_table(part))
    return [apply("ne", entry, const(0, entry.type)) for entry in entries]


def is_from_table(factor: Expr) -> bool:
    while isinstance(factor, Apply) and factor.op == "cast":
        factor = factor.args[0]
    return isinstance(factor, Read) and factor.buffer.role is Role.TABLE


class Statement(Node):
    pass


Body = tuple[Statement, ...]


class Block(Expr):
    """A `def` that loops: `value` after running `body`, which writes only what it declares."""

    body: Body
    value: Expr

    @property
    def type(self) -> Type:
        return self.value.type


class Declare(Statement):
    """A local buffer comes to life, full of `fill` (of its own type), until its block ends."""

    buffer: Buffer
    fill: Expr
    where: Where


class Assign(Statement):
    """For each point of `axes` in order, where `condition` holds: `target = value`.

    With `op` (add, mul, min, max, and, or, xor) it is `target = op(target, value)`. Then `value`
    has the type in which that is computed, and the target is rounded to its own once, at the end.
    Otherwise `value` has the target's type. The range of an axis may depend on those before it.
    """

    axes: tuple[Index, ...]
    target: Read
    op: str | None
    value: Expr
    condition: Expr
    where: Where


class Require(Statement):
    """A `ValueError` unless `test` holds."""

    test: Expr
    message: str
    where: Where


class Print(Statement):
    """Write a line of text and scalars, with spaces between them. No parallel loop holds one."""

    parts: tuple[str | Expr, ...]
    where: Where


class Swap(Statement):
    """Buffers of one shape and type exchange their elements, as the copies in `body` do."""

    targets: tuple[Buffer, ...]
    sources: tuple[Buffer, ...]
    """A permutation of `targets`."""
    body: Body
    where: Where


class If(Statement):
    test: Expr
    then: Body
    otherwise: Body = ()


class For(Statement):
    """A sequential loop. With `running`, a scalar bool, it ends early once that is false.

    `while` is such a loop with a stop that is never reached. Over `tiles`, the step of `index`
    is the size of a tile, and the tile is `index.length` long.
    """

    index: Index
    body: Body
    running: Buffer | None = None
    is_reduction: bool = False
    """Whether the updates that its iterations make to one element may be regrouped."""


class Parallel(Statement):
    """A loop whose iterations do not race. The ranges of `indices` do not depend on each other."""

    indices: tuple[Index, ...]
    body: Body
    accumulated: tuple[tuple[Buffer, str], ...] = ()
    """The buffers that iterations share, each with the `op` of its updates. Others are owned."""
    line: int = 0


def expand_statements(body: Body, rule: Callable[[Statement], Body | None]) -> Body:
    """Put statements in the place of each one that `rule` picks, from the innermost outwards."""

    def expanded(block: Body) -> Body:
        found = ((statement, rule(statement)) for statement in block)
        return tuple(each for old, new in found for each in ((old,) if new is None else new))

    def visit(node: Node) -> Node | None:
        if isinstance(node, If):
            return If(node.test, expanded(node.then), expanded(node.otherwise))
        has_body = isinstance(node, For | Parallel | Block | Swap)
        return node.but(body=expanded(vars(node)["body"])) if has_body else None

    return expanded(transform(body, visit))


@dataclass(frozen=True)
class Tile:
    """The step of a loop over `tiles`: a positive multiple of `align` that the planner chooses."""

    size: Param
    align: Expr
    pinned: Expr | None
    """The value of `size=`. Like `align`, it depends on sizes and attributes alone."""
    where: Where


@dataclass(frozen=True)
class Attribute:
    name: str
    params: tuple[Param, ...]
    """One of type INDEX, F64 or BOOL, or one for each element of an `int[n]`."""
    is_list: bool
    default: tuple[Number, ...] | None


@dataclass(frozen=True)
class Program:
    name: str
    where: Where
    inputs: tuple[Buffer, ...]
    """With those that are `inout`, and without the optional ones that are absent."""
    outputs: tuple[Buffer, ...]
    """Their shapes, like those of the inputs, depend on sizes and attributes alone."""
    fills: tuple[Expr, ...]
    """What each output, or both parts of a complex one, starts as."""
    sizes: tuple[Param, ...]
    attributes: tuple[Attribute, ...]
    dynamic: tuple[Param, ...]
    """In the order of their declaration."""
    requires: tuple[Require, ...]
    """Those on sizes and attributes alone. They are tested before the op runs."""
    tiles: tuple[Tile, ...]
    body: Body
    ranges: Mapping[Param, tuple[int, int]] = field(default_factory=dict)
    """The least and greatest value of the `dynamic` ones that state a range. It is required."""
    undecided: frozenset[Param] = frozenset()
    """A recursion ends on these, so `body` is empty until the op is checked with their values."""

    @property
    def updated(self) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in self.inputs if buffer.role is Role.INOUT)


@dataclass(frozen=True)
class Call:
    """A program and the arguments of one call, which have passed its `requires`."""

    program: Program
    arrays: tuple[Any, ...]
    """One NumPy array for each input, of the right type and shape."""
    values: Mapping[Param, Number]
    """Every size and attribute."""
    output_shapes: tuple[tuple[int, ...], ...]
