"""What a random program is made of."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

WIDE = {"bool": "i32", "u8": "i32", "i8": "i32", "i16": "i32", "f16": "f32", "bf16": "f32"}
TYPES = ["f32"] * 7 + ["i32"] * 2 + ["f64", "i64", "f16", "bf16", "u8", "i8", "i16", "bool"]
EXACT = 2**22
"""Whole numbers a few times as large as this are still exact in `f32`."""


def wide(type):
    return WIDE.get(type, type)


@dataclass(frozen=True)
class Range:
    """All of a size, or a tile of it."""

    text: str
    size: str
    count: int

    @property
    def whole(self):
        return replace(self, text=self.size)


@dataclass(frozen=True)
class Variable:
    name: str
    range: Range

    def fits(self, axis):
        return axis in (self.range, self.range.whole)


@dataclass(frozen=True)
class Value:
    text: str
    bound: float
    """No value is larger in magnitude."""

    def within(self, bound):
        return self if self.bound <= bound else Value(f"min(max({self}, -3), 3)", 3)

    def __str__(self):
        return self.text


@dataclass(frozen=True)
class Tensor:
    name: str
    type: str
    axes: tuple[Range, ...]
    prefix: tuple[str, ...] = ()
    """The subscripts that parallel loops have fixed."""
    bound: float = math.inf

    def at(self, subscripts):
        subscripts = [*self.prefix, *subscripts]
        return f"{self.name}[{', '.join(subscripts)}]" if subscripts else self.name


@dataclass(frozen=True)
class Array:
    """An input, an output or a buffer, as it is declared."""

    name: str
    type: str
    shape: tuple[str, ...]
    values: tuple[int, int] | Callable = (-3, 4)
    """For an input: a range of whole numbers, or a function of a NumPy generator and a shape."""

    def extents(self, sizes):
        return tuple(eval(extent, {}, sizes) for extent in self.shape)

    def __str__(self):
        return f"{self.name}: {self.type}" + f"[{', '.join(self.shape)}]" * bool(self.shape)


class Expected(NamedTuple):
    outputs: tuple
    margin: object = None
    """The error allowed in each element, if any is."""


@dataclass(frozen=True)
class Program:
    source: str
    inputs: list[Array]
    written: list[Array]
    """The outputs and the buffers. An axis that is a tile counts as its whole range."""
    sizes: dict[str, int]
    attributes: dict[str, object]
    oracle: Callable[[dict], Expected] | None = None
    """Computes the outputs from the arguments without Kachel."""


@dataclass(frozen=True)
class Scope:
    variables: tuple[Variable, ...] = ()
    tiles: tuple[Range, ...] = ()
    owners: tuple[Variable | Range, ...] = ()
    """The variables and tiles of the enclosing parallel loops."""
    readable: list[Tensor] = field(default_factory=list)
    writable: list[Tensor] = field(default_factory=list)
    points: int = 1
    """How often an expression here is evaluated."""
    trips: int = 1
    """How often a statement here is run."""

    def over(self, variables):
        points = self.points * math.prod(max(1, v.range.count) for v in variables)
        return replace(self, variables=(*self.variables, *variables), points=points)

    def without(self, tensor):
        return replace(self, readable=[t for t in self.readable if t.name != tensor.name])

    def block(self, **changes):
        return replace(
            self, **{"readable": self.readable[:], "writable": self.writable[:], **changes}
        )
