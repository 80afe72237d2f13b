"""The checker's abstract values, and the scopes that bind names to them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from enum import IntEnum

from kachel.dsl import syntax
from kachel.errors import CompileError, Where, counted
from kachel.ir import expr as e
from kachel.ir.program import Buffer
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

    def map(self, change: Callable[[e.Expr], e.Expr]) -> Entity:
        """This value with each of its expressions changed."""
        return self


@dataclass(frozen=True)
class DType(Entity):
    """The type of a scalar. The weak ones are `float`, an F64, and `int`, an INDEX or an I64."""

    noun = "a type"

    type: Type
    strength: Strength = Strength.TYPED

    def __str__(self) -> str:
        return ("float" if self.type.is_float else "int") if self.is_weak else self.type.value

    @property
    def is_weak(self) -> bool:
        return self.strength is not Strength.TYPED

    @property
    def wide(self) -> DType:
        return DType(self.type.wide, self.strength)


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


class Tensor(Entity):
    """A buffer, with the subscripts that it has been given so far."""

    noun = "a tensor"

    def __init__(
        self, buffer: Buffer, strength: Strength = Strength.TYPED, given: tuple[e.Expr, ...] = ()
    ) -> None:
        self.buffer, self.given = buffer, given
        self.kind = DType(buffer.type, strength)

    @property
    def axes(self) -> list[Range]:
        """The ranges of the axes that have no subscript yet."""
        starts = self.buffer.starts or (e.ZERO,) * len(self.buffer.shape)
        pairs = list(zip(starts, self.buffer.shape, strict=True))[len(self.given) :]
        return [Range(start, extent, is_clamped=True) for start, extent in pairs]

    def wrong_rank(self, where: Where) -> CompileError:
        axes = counted(len(self.buffer.shape), "axis", "axes")
        given = counted(len(self.given), "subscript")
        return CompileError.at(where, f"'{self.buffer.label}' has {axes}, but is given {given}")

    def as_scalar(self, where: Where) -> Scalar:
        raise self.wrong_rank(where)

    def map(self, change: Callable[[e.Expr], e.Expr]) -> Tensor:
        return Tensor(self.buffer, self.kind.strength, tuple(map(change, self.given)))


class Variable(Tensor):
    """A scalar that may be assigned. With `key`, its type follows what is assigned to it."""

    def __init__(self, buffer: Buffer, strength: Strength, key: Hashable = None) -> None:
        super().__init__(buffer, strength)
        self.key = key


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
        self.flat: tuple[tuple[int, ...], list[Scalar]] | None = None
        self.table: Tensor | None = None

    def map(self, change: Callable[[e.Expr], e.Expr]) -> Items:
        return self if self.is_constant else Items([item.map(change) for item in self.items])


def _is_constant(value: Entity) -> bool:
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


NOTHING = Inert("a call that returns nothing")
