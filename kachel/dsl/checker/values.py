"""The checker's abstract values, and the scopes that bind names to them."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from kachel.dsl import syntax
from kachel.dsl.definition import Definition
from kachel.errors import CompileError, Where, counted
from kachel.ir import expr as e
from kachel.ir.nodes import Node, cached_property, names_in
from kachel.ir.program import Buffer, NonZero, Read, Role
from kachel.ir.types import Type


class Strength(IntEnum):
    WEAK = 0
    """Has no type of its own: literals, sizes, attributes, untyped tables and narrow integers."""
    POSITION = 1
    """Weak too. Arithmetic on an index variable stays an INDEX, so subscripts can be analysed."""
    TYPED = 2


class Entity:
    noun: str
    """What error messages call it."""

    def mismatch(self, expected: str, where: Where) -> CompileError:
        return CompileError.at(where, f"expected {expected}, not {self.noun}")

    def as_scalar(self, where: Where) -> Scalar:
        raise self.mismatch("a number", where)

    def as_number(self, where: Where) -> Number:
        """Like `as_scalar`, where a complex number will do too."""
        return self.as_scalar(where)

    def map(self, change: Callable[[e.Expr], e.Expr]) -> Entity:
        """This value with each of its expressions changed."""
        return self

    @property
    def expressions(self) -> list[e.Expr]:
        found = []

        def note(part: e.Expr) -> e.Expr:
            found.append(part)
            return part

        self.map(note)
        return found

    @property
    def names(self) -> frozenset[Node]:
        return names_in(self.expressions)


@dataclass(frozen=True)
class DType(Entity):
    """The type of a scalar. The weak ones are `float`, an F64, and `int`, an INDEX or an I64."""

    noun = "a type"

    type: Type
    strength: Strength = Strength.TYPED

    def __str__(self) -> str:
        if not self.is_weak:
            return self.type.value
        return "complex" if self.type.is_complex else "float" if self.type.is_float else "int"

    @property
    def is_weak(self) -> bool:
        return self.strength is not Strength.TYPED

    @property
    def wide(self) -> DType:
        return DType(self.type.wide, self.strength)

    @property
    def part(self) -> DType:
        """The type of the parts of a complex number. A real type is its own."""
        return DType(self.type.part, self.strength)

    @property
    def complex(self) -> DType:
        """The type whose parts have this float type."""
        return DType(Type.C64 if self.type is Type.F32 else Type.C128, self.strength)


INT, FLOAT = DType(Type.INDEX, Strength.WEAK), DType(Type.F64, Strength.WEAK)
POSITION, BOOL = DType(Type.INDEX, Strength.POSITION), DType(Type.BOOL)
DATA = DType(Type.I64, Strength.WEAK)
"""An `int` that comes of narrow or `i32` data. Unlike an INDEX, it is not multiplied out."""


class Scalar(Entity):
    """A number, widened for arithmetic. `origin` is the type that it was read or cast as."""

    noun = "a number"

    def __init__(
        self, value: e.Expr, strength: Strength = Strength.TYPED, origin: Type | None = None
    ) -> None:
        self.origin = origin or value.type
        self.kind = DATA if value.type.is_narrow_integer else DType(value.type.wide, strength)
        self.expr = e.cast(value, self.kind.type)

    @property
    def declared(self) -> DType:
        """The type that the source gave it."""
        return self.kind if self.origin is self.kind.type else DType(self.origin)

    @property
    def stored(self) -> e.Expr:
        return e.cast(self.expr, self.origin)

    def as_scalar(self, where: Where) -> Scalar:
        return self

    def map(self, change: Callable[[e.Expr], e.Expr]) -> Scalar:
        return Scalar(change(self.expr), self.kind.strength, self.origin)


def weak(value: e.Expr | float) -> Scalar:
    """A weakly typed scalar, such as a literal or a size."""
    if not isinstance(value, e.Expr):
        value = e.const(value, Type.INDEX if isinstance(value, int) else Type.F64)
    return Scalar(value, Strength.WEAK)


class Complex(Entity):
    """A complex number: two floats of one kind. The IR never sees more than those."""

    noun = "a complex number"

    def __init__(self, real: Scalar, imag: Scalar) -> None:
        self.real, self.imag = real, imag
        self.kind = self.declared = real.kind.complex

    def as_scalar(self, where: Where) -> Scalar:
        note = "take its .real, its .imag or its abs(...)"
        raise CompileError.at(where, "expected a real number, not a complex one", note)

    def as_number(self, where: Where) -> Complex:
        return self

    def map(self, change: Callable[[e.Expr], e.Expr]) -> Complex:
        return Complex(self.real.map(change), self.imag.map(change))


Number = Scalar | Complex


class Tensor(Entity):
    """A buffer, with the subscripts that it has been given so far. See also `views.py`."""

    noun = "a tensor"

    def __init__(
        self, buffer: Buffer, strength: Strength = Strength.TYPED, key: Hashable = None
    ) -> None:
        self.buffer = buffer
        self.kind = DType(buffer.type, strength)
        self.key = key
        """Unless it is None, the type follows what is assigned, and is found under this key."""
        self.given: tuple[e.Expr, ...] = ()

    @property
    def label(self) -> str:
        return self.buffer.label

    @property
    def all_axes(self) -> list[Range]:
        starts = self.buffer.starts or (e.ZERO,) * len(self.buffer.shape)
        pairs = zip(starts, self.buffer.shape, strict=True)
        return [Range(start, extent, is_clamped=True) for start, extent in pairs]

    @property
    def axes(self) -> list[Range]:
        """The ranges of the axes that have no subscript yet."""
        return self.all_axes[len(self.given) :]

    @property
    def shape(self) -> tuple[e.Expr, ...]:
        return tuple(axis.count for axis in self.axes)

    @property
    def is_writable(self) -> bool:
        return self.buffer.role not in (Role.INPUT, Role.TABLE)

    @property
    def is_whole(self) -> bool:
        """Whether it is a buffer itself, and not a view or a row of one."""
        return type(self) is Tensor and not self.given

    def at(self, *subscripts: e.Expr) -> Self:
        """With more subscripts."""
        tensor = copy.copy(self)
        tensor.given += subscripts
        return tensor

    def at_offsets(self, *offsets: e.Expr) -> Self:
        """Like `at`, counting from the start of each axis."""
        return self.at(*[axis.start + n for axis, n in zip(self.axes, offsets, strict=False)])

    def read(self, where: Where, default: e.Expr | None = None) -> Read:
        """The element of a real tensor that has all its subscripts."""
        return (
            Read(self.buffer, self.given, default, where) if self.given else Read(self.buffer, ())
        )

    def wrong_rank(self, where: Where) -> CompileError:
        axes = counted(len(self.all_axes), "axis", "axes")
        given = counted(len(self.given), "subscript")
        notes = ["arithmetic is on elements, as in y[i] = x[i] + 1"] * (not self.given)
        return CompileError.at(where, f"'{self.label}' has {axes}, but is given {given}", *notes)

    def as_scalar(self, where: Where) -> Scalar:
        raise self.wrong_rank(where)

    def map(self, change: Callable[[e.Expr], e.Expr]) -> Self:
        tensor = copy.copy(self)
        tensor.given = tuple(map(change, self.given))
        return tensor


class Range(Entity):
    """`count` values, `step` apart. Unless it is clamped, `count` may be negative."""

    noun = "a range"

    def __init__(
        self, start: e.Expr, count: e.Expr, step: e.Expr = e.ONE, is_clamped: bool = False
    ) -> None:
        self.start, self.count, self.step, self.is_clamped = start, count, step, is_clamped

    @property
    def stop(self) -> e.Expr:
        return self.at(self.count)

    @property
    def length(self) -> e.Expr:
        return self.count if self.is_clamped else e.maximum(self.count, 0)

    def at(self, position: e.Expr) -> e.Expr:
        return self.start + position * self.step

    def map(self, change: Callable[[e.Expr], e.Expr]) -> Range:
        return Range(change(self.start), change(self.count), change(self.step), self.is_clamped)


def between(start: e.Expr, stop: e.Expr, step: e.Expr, where: Where) -> Range:
    """Python's `range`."""
    if step is e.ZERO:
        raise CompileError.at(where, "the step of a range cannot be 0")
    if (known := e.known(step)) is None:
        is_up = e.apply("lt", e.ZERO, step)
        distance = e.cond(is_up, _distance(start, stop), -_distance(stop, start))
        return Range(start, -(-distance // NonZero(step, where)), step)
    distance = _distance(start, stop) if known > 0 else _distance(stop, start)
    return Range(start, e.ceil_div(distance, abs(known)) if abs(known) > 1 else distance, step)


def _distance(low: e.Expr, high: e.Expr) -> e.Expr:
    """`high - low`, except that a negative one never wraps round to be positive."""
    may_wrap = (high - low).interval[0] < Type.INDEX.limits[0]
    return (e.maximum(high, low) if may_wrap else high) - low


class Tiling(Entity):
    noun = "tiles(...)"

    def __init__(self, whole: Range, align: e.Expr, pinned: e.Expr | None, where: Where) -> None:
        self.whole, self.align, self.pinned, self.where = whole, align, pinned, where

    def map(self, change: Callable[[e.Expr], e.Expr]) -> Tiling:
        return Tiling(self.whole.map(change), self.align, self.pinned, self.where)


class Items(Entity):
    """A tuple or a list. It becomes a table where a subscript is not a constant."""

    noun = "a table"

    def __init__(self, items: list[Entity]) -> None:
        self.items = items
        inner = [item for item in items if isinstance(item, Items)]
        self.size: int = len(items) + sum(max(0, item.size - 1) for item in inner)
        self.rank: int = 1 + max([item.rank for item in inner], default=0)
        self.is_constant: bool = all(map(_is_constant, items))
        self.is_complex: bool = any(isinstance(item, Complex) for item in items) or any(
            item.is_complex for item in inner
        )
        self.flat: tuple[tuple[int, ...], list[Scalar]] | None = None
        self.table: Tensor | None = None

    def map(self, change: Callable[[e.Expr], e.Expr]) -> Items:
        return self if self.is_constant else Items([item.map(change) for item in self.items])


class Sizes(Items):
    """The extents that a `*B` stands for."""

    noun = "the sizes of any number of axes"

    def map(self, change: Callable[[e.Expr], e.Expr]) -> Sizes:
        return Sizes([item.map(change) for item in self.items])


def _is_constant(value: Entity) -> bool:
    if isinstance(value, Complex):
        return _is_constant(value.real) and _is_constant(value.imag)
    if isinstance(value, Items):
        return value.is_constant
    return isinstance(value, Scalar) and isinstance(value.expr, e.Const | e.Param)


class Scope:
    """The names of a block. Those in `pending` are worked out when they are first used."""

    def __init__(self, parent: Scope | None = None, is_function: bool = False) -> None:
        self.parent, self.is_function = parent, is_function
        self.values: dict[str, Entity] = {}
        self.pending: dict[str, Callable[[], Entity | None]] = {}
        self.reassigned: Counter[str] = Counter()
        """How often the rest of the block assigns to each name."""
        self.undeclared: set[str] = set()
        """The names that were given a whole tensor, which nothing but they and their views hold."""

    def chain(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def own(self, word: str) -> Entity | None:
        if word not in self.values and word in self.pending:
            return self.pending[word]()
        return self.values.get(word)

    def all(self, word: str) -> Iterator[Entity]:
        """Every meaning of a word, innermost first."""
        return (value for scope in self.chain() if (value := scope.own(word)))

    def find(self, word: str) -> Entity | None:
        return next(self.all(word), None)

    def local(self, word: str) -> Entity | None:
        """What assigning to a word would change. As in Python, that is nothing past a `def`."""
        for scope in self.chain():
            if word in scope.values or scope.is_function:
                return scope.values.get(word)
        return None

    def words(self) -> list[str]:
        return [word for scope in self.chain() for word in (*scope.values, *scope.pending)]


class Function(Entity):
    noun = "a function"

    def __init__(self, node: syntax.Function, scope: Scope) -> None:
        self.node, self.scope = node, scope

    @cached_property
    def callees(self) -> list[Function]:
        calls = [node for node in syntax.walk(self.node.body) if isinstance(node, syntax.Call)]
        words = {call.function.word for call in calls if isinstance(call.function, syntax.Name)}
        found = (scope.values.get(word) for word in words for scope in self.scope.chain())
        return [value for value in found if isinstance(value, Function)]

    @cached_property
    def is_recursive(self) -> bool:
        """Whether it calls itself by name, directly or through others."""
        reached = set(pending := list(self.callees))
        for function in pending:
            pending += set(function.callees) - reached
            reached.update(function.callees)
        return self in reached


class Operator(Entity):
    noun = "an op"

    def __init__(self, node: syntax.Op, define: Callable[[syntax.Op], Definition]) -> None:
        self.node, self.define = node, define


class Builtin(Entity):
    noun = "a function"

    def __init__(self, name: str) -> None:
        self.name = name


class Namespace(Entity):
    noun = "an imported file"

    def __init__(self, scope: Scope) -> None:
        self.scope = scope


class Inert(Entity):
    """Something that can be named, but not computed with."""

    def __init__(self, noun: str) -> None:
        self.noun = noun


class Absent(Inert):
    """`None`: an optional input that was not given, or the result of a call that has none."""

    def mismatch(self, expected: str, where: Where) -> CompileError:
        notes = ["test an optional input first, as in 'if bias is not None:'"] * (
            self is not NOTHING
        )
        return CompileError.at(where, f"expected {expected}, not {self.noun}", *notes)


NONE, NOTHING = Absent("None"), Absent("a call that returns nothing")
