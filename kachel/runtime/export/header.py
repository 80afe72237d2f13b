"""The C declarations of an exported op."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from kachel.dsl import expr as e
from kachel.dsl.types import Type
from kachel.hardware import Hardware
from kachel.runtime.export.interface import Argument, Interface
from kachel.runtime.export.runner import LIBC, MESSAGE_BYTES, Status
from kachel.runtime.export.variants import Box, Case

_TYPES = {
    Type.BOOL: "bool",
    Type.U8: "uint8_t",
    Type.F16: "uint16_t",
    Type.BF16: "uint16_t",
    Type.F32: "float",
    Type.F64: "double",
}
_SHARED = f"""\
#ifndef KACHEL_CONTEXT
#define KACHEL_CONTEXT

enum kachel_status {{
{"".join(f"    KACHEL_{status.name} = {status},{chr(10)}" for status in Status)}}};

/* All zeros means one thread. Calls that run at the same time need a context each. */
typedef struct kachel_context {{
    int64_t threads;
    /* Runs task(data) on up to `threads` threads and waits for them, like GOMP_parallel. */
    void (*fork)(void (*task)(void *), void *data, unsigned threads, unsigned flags);
    /* Which of those threads is asking, from 0. */
    int (*thread_number)(void);
    /* Why the last call that failed did. */
    char message[{MESSAGE_BYTES}];
}} kachel_context;

#ifdef _OPENMP
void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned);

static inline kachel_context kachel_openmp(int64_t threads) {{
    kachel_context context = {{threads, GOMP_parallel, omp_get_thread_num, ""}};
    return context;
}}
#endif

#endif"""


class Passes(StrEnum):
    """It ends a parameter's name, which therefore is no keyword."""

    DATA = "data"
    SHAPE = "shape"
    VALUE = "value"


class Parameter(NamedTuple):
    passes: Passes
    subject: Argument | e.Param
    type: str
    name: str

    def __str__(self) -> str:
        if self.passes is Passes.SHAPE and isinstance(self.subject, Argument):
            return f"{self.type} {self.name}[{len(self.subject.shape)}]"
        return f"{self.type} {'*' * (self.passes is Passes.DATA)}{self.name}"


def parameters_of(interface: Interface, *, with_data: bool) -> list[Parameter]:
    """Those of the op's function or, without data, of that which finds the outputs' shapes."""

    def of_array(argument: Argument, data: str, shape: str) -> Iterator[Parameter]:
        name, type = c_name(argument.buffer.name), argument.buffer.type
        if with_data:
            element = _TYPES.get(type, f"int{8 * type.bytes}_t")
            yield Parameter(Passes.DATA, argument, data + element, f"{name}_data")
        if argument.shape:
            yield Parameter(Passes.SHAPE, argument, shape + "int64_t", f"{name}_shape")

    found = [each for x in interface.inputs for each in of_array(x, "const ", "const ")]
    for param in interface.attributes:
        type = "double" if param.type.is_float else "int64_t"
        found.append(Parameter(Passes.VALUE, param, type, f"{c_name(param.name)}_value"))
    shape = "const " if with_data else ""
    return found + [each for x in interface.outputs for each in of_array(x, "", shape)]


def c_name(name: str) -> str:
    return re.sub(
        r"\W", lambda found: f"_{ord(found[0]):x}_", name.replace(".", "_"), flags=re.ASCII
    )


def shapes_symbol(symbol: str) -> str:
    return f"{symbol}_shapes"


def checked_symbol(symbol: str) -> None:
    taken = ("kachel_context", "kachel_openmp", "kachel_status", *LIBC)
    if not (symbol.isascii() and symbol.isidentifier()) or symbol in taken:
        raise ValueError(f"{symbol!r} cannot be the name of the C function; choose another")


def header_of(
    symbol: str, interface: Interface, ranges: Box, cases: Sequence[Case], hardware: Hardware
) -> str:
    def declaration(name: str, *, with_data: bool) -> str:
        parameters = [*parameters_of(interface, with_data=with_data), "kachel_context *context"]
        return f"int {name}(\n    " + ",\n    ".join(map(str, parameters)) + ");"

    isa = hardware.isa
    needs = f"Written by kachel export. It needs {isa.arch} with {', '.join(isa.features)}."
    return f"""\
{_comment(textwrap.wrap(needs, 90))}

#ifndef {symbol}_H
#define {symbol}_H

#include <stdbool.h>
#include <stdint.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#ifdef __cplusplus
extern "C" {{
#endif

{_SHARED}

{_comment(list(_description(interface, ranges, cases)))}
{declaration(symbol, with_data=True)}

/* Checks the shapes of the inputs, and stores those of the outputs. */
{declaration(shapes_symbol(symbol), with_data=False)}

#ifdef __cplusplus
}}
#endif

#endif
"""


def _description(interface: Interface, ranges: Box, cases: Sequence[Case]) -> Iterator[str]:
    yield f"Runs the op {interface.program.name} on dense, row-major arrays."
    yield "Returns a kachel_status. The context may be null."
    yield ""
    for argument in interface.arguments:
        role = "in " if argument in interface.inputs else "out"
        shape = f"[{', '.join(map(_shown, argument.shape))}]" if argument.shape else ""
        yield f"  {role} {argument.buffer.label}: {argument.buffer.type}{shape}"
    for param, (low, high) in ranges.items():
        yield f"  {param.name} is from {low} to {high}"
    for attribute in interface.program.attributes:
        if attribute.params[0] in interface.fixed:
            values = ", ".join(str(interface.example[param]) for param in attribute.params)
            yield f"  {attribute.name} is fixed at {values}"
    if general := [case for case in cases if not case.is_exact]:
        yield ""
        yield "Outside these sizes the code is general, and may round otherwise than in Python:"
        box = cases[0].box if cases[0] not in general else {}
        yield from (f"  {param.name} from {low} to {high}" for param, (low, high) in box.items())


def _shown(extent: e.Expr) -> str:
    """A question mark stands for what only the function for the shapes can tell."""
    match extent:
        case e.Const(number):
            return str(number)
        case e.Param(name):
            return name
        case e.Sum(terms, offset) if all(isinstance(term, e.Param) for term, _ in terms):
            parts = [_shown(term) if n == 1 else f"{n} * {_shown(term)}" for term, n in terms]
            return " + ".join(parts + [str(offset)] * bool(offset)).replace("+ -", "- ")
    return "?"


def _comment(lines: Sequence[str]) -> str:
    """Nothing in the lines can end it."""
    safe = [re.sub(r"[/\\\x00-\x1f]", "_", line) for line in lines]
    return "/* " + "\n".join(f"   {line}".rstrip() for line in safe).lstrip() + " */"
