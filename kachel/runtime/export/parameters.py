"""The names and the parameters of the exported functions, as C sees them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from kachel.ir import expr as e
from kachel.ir.types import Type
from kachel.runtime.export.interface import Argument, Interface
from kachel.runtime.export.runner import LIBC

_KEYWORDS = """
    alignas alignof and asm auto bool break case catch char class const constexpr continue default
    delete do double else enum explicit export extern false float for friend goto if inline int
    long main mutable namespace new not operator or private protected public register restrict
    return short signed sizeof static struct switch template this throw true try typedef typename
    union unsigned using virtual void volatile while xor
"""
_MATHS = (
    "ceil", "cos", "erf", "exp", "floor", "fma", "fmod", "log", "pow", "round", "roundeven", "sin",
    "sincos", "sqrt", "tan", "tanh", "trunc",
)  # fmt: skip
_ADDED_BY_LLVM = ("memset", "memcpy", "memmove", "puts", "putchar")
_CALLED = (*LIBC, *_ADDED_BY_LLVM, *_MATHS, *(f"{name}f" for name in _MATHS))
"""What compiled code may call. A function with such a name would get those calls."""
_TAKEN = {*_KEYWORDS.split(), *_CALLED, "kachel_context", "kachel_openmp", "kachel_status"}
_TYPES = {Type.BOOL: "bool", Type.F32: "float", Type.F64: "double"}


class Carries(StrEnum):
    """What a parameter carries. It is a suffix of its name, so that is never a keyword."""

    DATA = "data"
    SHAPE = "shape"
    VALUE = "value"


class Parameter(NamedTuple):
    carries: Carries
    subject: Argument | e.Param
    type: str
    name: str

    def __str__(self) -> str:
        if self.carries is Carries.SHAPE and isinstance(self.subject, Argument):
            return f"{self.type} {self.name}[{len(self.subject.shape)}]"
        return f"{self.type} {'*' * (self.carries is Carries.DATA)}{self.name}"


def parameters_of(interface: Interface, *, with_data: bool) -> list[Parameter]:
    """The parameters of the op's function, or without data, of its `_shapes` function."""

    def of_array(argument: Argument, shape: str) -> Iterator[Parameter]:
        name = c_name(argument.buffer.name)
        if with_data:
            element = "const " * (not argument.is_written) + _c_type(argument.buffer.type)
            yield Parameter(Carries.DATA, argument, element, f"{name}_data")
        if argument.shape:
            yield Parameter(Carries.SHAPE, argument, shape + "int64_t", f"{name}_shape")

    found = [each for x in interface.inputs for each in of_array(x, "const ")]
    for attribute in interface.program.attributes:
        for number, param in enumerate(attribute.params):
            if param not in interface.fixed:
                name = f"{c_name(attribute.name)}_value" + f"_{number}" * attribute.is_list
                type = "double" if param.type.is_float else "int64_t"
                found.append(Parameter(Carries.VALUE, param, type, name))
    shape = "const " if with_data else ""
    return found + [each for x in interface.outputs for each in of_array(x, shape)]


def _c_type(type: Type) -> str:
    """A float that C lacks is passed as its bits, and a complex number as two floats."""
    is_unsigned = type.is_unsigned or type.is_float
    return _TYPES.get(type.part, f"{'u' * is_unsigned}int{8 * type.bytes}_t")


def c_name(name: str) -> str:
    return re.sub(r"(?a)\W", lambda found: f"_{ord(found[0]):x}_", name.replace(".", "_"))


def shapes_symbol(symbol: str) -> str:
    return f"{symbol}_shapes"


def require_symbol(symbol: str) -> None:
    if not (symbol.isascii() and symbol.isidentifier()) or symbol in _TAKEN:
        raise ValueError(f"{symbol!r} cannot be the name of the C function; choose another")
