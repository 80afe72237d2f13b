"""What a random program is made of.

Every float is a whole number, and the terms of a sum are kept small. So sums are exact in any
order, and compiled code must give just the numbers that the reference gives.
"""

import math
from dataclasses import dataclass, field, replace

WIDE = {"bool": "i32", "u8": "i32", "i8": "i32", "i16": "i32", "f16": "f32", "bf16": "f32"}
TYPES = ["f32"] * 7 + ["i32"] * 2 + ["f64", "i64", "f16", "bf16", "u8", "i8", "i16", "bool"]
EXACT = 2**22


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
class Input:
    name: str
    type: str
    shape: tuple[str, ...]
    values: tuple[int, int] = (-3, 4)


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
