"""Sizes, which are numbers or SymPy expressions, and subscripts that are linear in variables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sympy

Size = Any
"""An `int`, or an expression in the symbols that Dynamo gives to dynamic sizes."""

_FORMATS = {
    "FloorDiv": "({} // {})",
    "CleanDiv": "({} // {})",
    "Mod": "({} % {})",
    "PythonMod": "({} % {})",
    "IntTrueDiv": "({} / {})",
    "FloatTrueDiv": "({} / {})",
    "ToFloat": "float({})",
    "TruncToInt": "int({})",
    "FloorToInt": "int(floor({}))",
    "CeilToInt": "int(ceil({}))",
    "FloatPow": "pow({}, {})",
    "OpaqueUnaryFn_sqrt": "sqrt({})",
}
_JOINED = {
    "Add": ("(", " + "),
    "Mul": ("(", " * "),
    "Max": ("max(", ", "),
    "Min": ("min(", ", "),
}


class UnsupportedError(Exception):
    """Why a node is left to PyTorch."""


def canonical(size: Size) -> Size:
    """A form in which equal polynomials compare equal."""
    if isinstance(size, int):
        return size
    return int(size) if (size := sympy.expand(size)).is_Integer else size


def product(sizes: Iterable[Size]) -> Size:
    return canonical(math.prod(sizes))


def quotient(size: Size, divisor: Size) -> Size | None:
    """None unless the division is known to be exact."""
    if isinstance(size, int) and isinstance(divisor, int):
        return None if size % divisor else size // divisor
    return _symbolic_quotient(size, divisor)


@lru_cache(maxsize=4096)
def _symbolic_quotient(size: Size, divisor: Size) -> Size | None:
    ratio = sympy.cancel(sympy.sympify(size) / divisor)
    return canonical(ratio) if ratio.as_numer_denom()[1] == 1 else None


def is_at_most(size: Size, limit: Size) -> bool:
    """False if it is not known."""
    slack = canonical(limit - size)
    return slack >= 0 if isinstance(slack, int) else bool(slack.is_nonnegative)


def symbols_of(sizes: Iterable[Any]) -> set[sympy.Symbol]:
    return {name for size in sizes if isinstance(size, sympy.Basic) for name in size.free_symbols}


def spelt(number: Any) -> str:
    """A number or a size, as an operand in the language."""
    if isinstance(number, sympy.Integer | sympy.Float):
        number = int(number) if number.is_Integer else float(number)
    if isinstance(number, int | float):
        text = "1 << 63" if number == -(2**63) else repr(number)
        return text if text[0] != "-" and " " not in text else f"({text})"
    kind = type(number).__name__
    if kind == "Symbol" and number.is_integer:
        return str(number)
    if kind in _JOINED:
        opening, separator = _JOINED[kind]
        return f"{opening}{separator.join(map(spelt, number.args))})"
    if kind == "Pow" and number.exp.is_Integer and number.exp > 0:
        return f"({' * '.join([spelt(number.base)] * number.exp)})"
    if kind in _FORMATS:
        return _FORMATS[kind].format(*map(spelt, number.args))
    raise UnsupportedError(f"the language cannot say {number}")


@dataclass(frozen=True, eq=False)
class Var:
    """An index variable."""

    name: str
    extent: Size
    origin: tuple[Any, int]
    """The axis that it is a part of, and which part."""


@dataclass(frozen=True)
class Opaque:
    """A subscript that is not linear, or that may be out of range where it is not evaluated."""

    name: str
    """Its text."""
    variables: tuple[Var, ...]


@dataclass(frozen=True)
class Index:
    """A sum of terms, each with its coefficient, and an offset."""

    terms: tuple[tuple[Var | Opaque, Size], ...] = ()
    offset: Size = 0

    @staticmethod
    def opaque(text: str, *uses: Index) -> Index:
        return Index(((Opaque(f"({text})", variables_of(uses)), 1),))

    def __add__(self, other: Index | Size) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, canonical(self.offset + other))
        terms = dict(self.terms)
        for atom, coefficient in other.terms:
            terms[atom] = canonical(terms.get(atom, 0) + coefficient)
        return Index(tuple(terms.items()), canonical(self.offset + other.offset))

    def __mul__(self, factor: Size) -> Index:
        terms = tuple([(atom, canonical(each * factor)) for atom, each in self.terms])
        return Index(terms, canonical(self.offset * factor))

    def __str__(self) -> str:
        parts = [a.name if each == 1 else f"{spelt(each)} * {a.name}" for a, each in self.terms]
        if parts and isinstance(self.offset, int) and self.offset < 0:
            return f"{' + '.join(parts)} - {-self.offset}"
        return " + ".join([*parts, spelt(self.offset)] if self.offset != 0 or not parts else parts)

    @property
    def is_linear(self) -> bool:
        return all(isinstance(atom, Var) for atom, _ in self.terms)


def variables_of(indices: Iterable[Index]) -> tuple[Var, ...]:
    """In the order in which they appear."""
    atoms = [atom for index in indices for atom, _ in index.terms]
    found = [v for atom in atoms for v in ([atom] if isinstance(atom, Var) else atom.variables)]
    return tuple(dict.fromkeys(found))


def flattened(indices: Sequence[Index], shape: Sequence[Size]) -> Index:
    """The position of an element in row-major order."""
    position = Index()
    for index, extent in zip(indices, shape, strict=True):
        position = position * extent + index
    return position


class SplitNeededError(Exception):
    """A subscript would be linear if this variable were two, the inner of this extent."""

    def __init__(self, variable: Var, inner: Size) -> None:
        self.variable, self.inner = variable, inner


def divided(index: Index, divisor: Size) -> tuple[Index, Index]:
    """`divmod`. It keeps both results linear where it can, if need be by asking for a split."""
    if divisor == 1:
        return index, Index()
    high, low = Index(), Index()
    for atom, coefficient in index.terms:
        if (ratio := quotient(coefficient, divisor)) is None:
            low += Index(((atom, coefficient),))
        else:
            high += Index(((atom, ratio),))
    if isinstance(index.offset, int) and isinstance(divisor, int):
        high, low = high + index.offset // divisor, low + index.offset % divisor
    else:
        low += index.offset
    variables = [(atom, each) for atom, each in low.terms if isinstance(atom, Var)]
    last = low.offset + sum(each * (variable.extent - 1) for variable, each in variables)
    if low.is_linear and is_at_most(last + 1, divisor):
        return high, low
    for variable, coefficient in variables:
        inner = quotient(divisor, coefficient)
        if inner is not None and quotient(variable.extent, inner) not in (None, 1):
            raise SplitNeededError(variable, inner)
    whole, rest = (Index.opaque(f"({low}) {sign} {spelt(divisor)}", low) for sign in ("//", "%"))
    return high + whole, rest


class Evaluator(dict[Size, int]):
    """The value of each size, given those of the symbols."""

    def __init__(self, values: Mapping[sympy.Symbol, int]) -> None:
        self._values = {name: sympy.Integer(value) for name, value in values.items()}

    def __missing__(self, size: Size) -> int:
        self[size] = size if isinstance(size, int) else int(size.xreplace(self._values))
        return self[size]
