"""Constructors and small queries that the steps of a derivation share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import count
from typing import Any, TypeVar

from kachel.dsl.make import NOWHERE
from kachel.errors import Where
from kachel.ir import expr as e
from kachel.ir.dependences import Dependences, Facts, accesses_in, changed_in
from kachel.ir.expr import Apply, Cond, Expr, Index
from kachel.ir.kernel import always_evaluated
from kachel.ir.nodes import contains, find, names_in, substitute
from kachel.ir.program import (
    Assign,
    Block,
    Buffer,
    Declare,
    For,
    NonZero,
    Program,
    Read,
    Reduce,
    Role,
)
from kachel.ir.types import Type

T = TypeVar("T")
Guard = tuple[Expr, ...]
"""Tests that all hold. Each is evaluated only if those before it do."""


class Names:
    """Makes names that the checked op does not have. The printer shows their labels."""

    def __init__(self) -> None:
        self._numbers = count()

    def __call__(self, label: str) -> str:
        return f"{label}.derived{next(self._numbers)}"

    def like(self, buffer: Buffer, label: str | None = None) -> Buffer:
        """A new local buffer over the same ranges."""
        name = self(label or buffer.label)
        return Buffer(name, buffer.type, buffer.shape, starts=buffer.starts)

    def buffer(self, label: str, type: Type, ranges: Sequence[tuple[Expr, Expr]]) -> Buffer:
        """A new local buffer, with the start and the length of each axis."""
        starts = tuple(start for start, _ in ranges)
        shape = tuple(e.maximum(length, 0) for _, length in ranges)
        is_shifted = any(start is not e.ZERO for start in starts)
        return Buffer(self(label), type, shape, starts=starts if is_shifted else ())

    def with_new_axes(self, axes: Sequence[Index], tree: T) -> tuple[tuple[Index, ...], T]:
        """Copies of some variables, and a tree in terms of those."""
        copies: dict[Index, Index] = {}
        for axis in axes:
            copies[axis] = substitute(axis, copies).but(name=self(axis.label))
        return tuple(copies.values()), substitute(tree, copies)

    def axis(self, extent: Expr) -> Index:
        """A new variable, named after its size or its tile: `n` for `N`, and `d` for `ds`."""
        sizes = sorted((not isinstance(x, Index), x.label) for x in find(extent, e.Named))
        word = sizes[0][1] if sizes else "i"
        return Index(self(word[0].lower() if word[0].isalpha() else "i"), extent)

    def everywhere(self, buffer: Buffer) -> tuple[tuple[Index, ...], tuple[Expr, ...]]:
        """A variable for each axis of a buffer, and the subscripts that they give."""
        axes = tuple(map(self.axis, buffer.shape))
        return axes, tuple(map(Expr.__add__, starts_of(buffer), axes))

    def copy(self, target: Buffer, source: Buffer) -> Assign:
        axes, at = self.everywhere(source)
        return assign(axes, element(target, at), e.cast(element(source, at), target.type))


def element(buffer: Buffer, subscripts: Sequence[Expr] = ()) -> Read:
    return Read(buffer, tuple(subscripts), None, NOWHERE if subscripts else None)


def assign(
    axes: Sequence[Index],
    target: Read,
    value: Expr,
    guard: Guard = (),
    op: str | None = None,
    where: Where = NOWHERE,
) -> Assign:
    return Assign(tuple(axes), target, op, value, holds(guard), where)


def zeros(buffer: Buffer) -> Declare:
    return Declare(buffer, e.const(0, buffer.type), NOWHERE)


def starts_of(buffer: Buffer) -> tuple[Expr, ...]:
    return buffer.starts or (e.ZERO,) * len(buffer.shape)


def holds(guard: Iterable[Expr]) -> Expr:
    """A guard as one test."""
    tests = [test for test in dict.fromkeys(guard) if test is not e.TRUE] or [e.TRUE]
    return reduce(lambda before, test: e.cond(before, test, e.FALSE), tests)


def tests_of(condition: Expr) -> Guard:
    """The inverse of `holds`."""
    match condition:
        case Cond(first, second, e.FALSE) | Apply("and", (first, second)):
            return *tests_of(first), *tests_of(second)
    return () if condition is e.TRUE else (condition,)


def opposite(test: Expr) -> Expr:
    match test:
        case Apply("xor", (inner, e.TRUE)):
            return inner
    return e.negate(test)


def is_number(value: Expr, number: float) -> bool:
    return isinstance(value, e.Const) and value.value == number


def minus(value: Expr) -> Expr:
    is_negation = isinstance(value, Apply) and value.op == "neg"
    return value.args[0] if isinstance(value, Apply) and is_negation else e.apply("neg", value)


def _unsigned(value: Expr) -> tuple[Expr, bool]:
    match value:
        case Apply("neg", (inner,)):
            return inner, True
    return value, False


def plus(left: Expr, right: Expr) -> Expr:
    if is_number(left, 0) or is_number(right, 0):
        return right if is_number(left, 0) else left
    if left is right:
        return times(e.const(2, left.type), left)
    size, is_negative = _unsigned(right)
    return e.apply("sub" if is_negative else "add", left, size)


def times(*factors: Expr) -> Expr:
    """A product, with its sign outside."""
    pairs = [_unsigned(factor) for factor in factors]
    sizes = [size for size, _ in pairs if not is_number(size, 1)] or [pairs[0][0]]
    result = reduce(lambda left, right: e.apply("mul", left, right), sizes)
    return minus(result) if sum(is_negative for _, is_negative in pairs) % 2 else result


def over(top: Expr, bottom: Expr) -> Expr:
    size, is_negative = _unsigned(top)
    return minus(e.apply("div", size, bottom)) if is_negative else e.apply("div", size, bottom)


def or_zero(guard: Guard, value: Expr) -> Expr:
    return e.cond(holds(guard), value, e.const(0, value.type))


def factors_of(value: Expr) -> tuple[list[Expr], list[Expr]]:
    """The factors above and below the line of a float product. A sign is a factor of -1."""
    above: list[Expr] = []
    below: list[Expr] = []
    pending = [value]
    while pending:
        match part := pending.pop():
            case Apply("mul", (left, right)) if left is not right and len(above) < 32:
                pending += right, left
            case Apply("div", (top, bottom)):
                pending.append(top)
                below.append(bottom)
            case Apply("neg", (inner,)):
                pending.append(inner)
                above.append(e.const(-1, part.type))
            case _:
                above.append(part)
    return above, below


def product_of(above: Sequence[Expr], below: Sequence[Expr], one: Expr) -> Expr:
    """The inverse of `factors_of`."""
    result = times(one, *[factor for factor in above if not is_number(factor, -1)])
    result = reduce(over, below, result)
    return minus(result) if sum(is_number(factor, -1) for factor in above) % 2 else result


def uncast(value: Expr) -> Expr:
    while isinstance(value, Apply) and value.op == "cast":
        value = value.args[0]
    return value


def whole_axes(read: Read) -> tuple[Index, ...] | None:
    """The variable of each subscript, if they are distinct and each runs over its whole axis."""
    buffer = read.buffer
    offsets = [at - start for at, start in zip(read.subscripts, starts_of(buffer), strict=True)]
    axes = tuple(at for at in offsets if isinstance(at, Index) and at.step is e.ONE)
    is_plain = len(set(axes)) == len(offsets)
    is_whole = is_plain and all(map(e.same_count, (axis.stop for axis in axes), buffer.shape))
    return axes if is_whole else None


def covers_target(statement: Assign) -> bool:
    """Whether it has exactly one point for each element of its buffer."""
    axes = whole_axes(statement.target)
    return axes is not None and set(axes) == set(statement.axes) and statement.condition is e.TRUE


def collides(axes: Sequence[Index], target: Read, condition: Expr = e.TRUE) -> bool:
    """Whether two points may write one element."""
    point = (assign((), target, e.const(0, target.type), (condition,)),)
    accesses = accesses_in(point, [target.buffer])
    return bool(axes) and Dependences(axes, point).first_conflict(accesses) is not None


def is_contraction(node: Assign) -> bool:
    """Whether it is a sum that reuses each operand, and so costs far more than its memory."""
    if not isinstance(total := node.value, Reduce):
        return False
    return not any({*node.axes, *total.axes} <= read.names for read in find(total, Read))


def cannot_fail(tree: Any) -> bool:
    """Whether it may be evaluated anywhere in the ranges of its variables."""
    tree = tree, tuple(axis.stop for total in find(tree, Reduce) for axis in total.axes)
    is_inside = all(read.default or read.is_inside is e.TRUE for read in find(tree, Read))
    return is_inside and not contains(tree, NonZero, Block)


def buffers_in(tree: Any) -> set[Buffer]:
    return {name for name in names_in(tree) if isinstance(name, Buffer)}


def read_by(tree: Any) -> set[Buffer]:
    """The buffers whose elements it uses. A `+=` does not count as a use of its target."""
    written = changed_in(tree)
    accesses = accesses_in(tree if isinstance(tree, tuple) else (tree,), written)
    reads = {access.buffer for access in accesses if not access.is_write}
    reads |= {each.target.buffer for each in find(tree, Assign) if each.op not in (None, "add")}
    reads |= {loop.running for loop in find(tree, For) if loop.running}
    return buffers_in(tree) - written - {each.buffer for each in find(tree, Declare)} | reads


def has_data(value: Expr) -> bool:
    return any(buffer.role is not Role.TABLE for buffer in buffers_in(value))


def facts_of(program: Program) -> Facts:
    """What holds in every call: the `require`s, and that the shapes divide by no zero."""
    shapes = [extent for buffer in (*program.inputs, *program.outputs) for extent in buffer.shape]
    parts = (part for extent in shapes for part in always_evaluated(extent))
    divisors = (part.value for part in parts if isinstance(part, NonZero))
    nonzero = (e.apply("ne", divisor, e.const(0, divisor.type)) for divisor in divisors)
    return *(each.test for each in program.requires), *dict.fromkeys(nonzero)
