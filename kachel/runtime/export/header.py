"""The C declarations of an exported op."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from kachel.hardware import Hardware
from kachel.ir import expr as e
from kachel.ir.program import Role
from kachel.plan.header import comment
from kachel.runtime.export.interface import Interface
from kachel.runtime.export.parameters import parameters_of, shapes_symbol
from kachel.runtime.export.runner import MESSAGE_BYTES, Status
from kachel.runtime.export.variants import Box, Case

_ROLES = {Role.INPUT: "in", Role.INOUT: "inout", Role.OUTPUT: "out"}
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


def header_of(
    symbol: str, interface: Interface, ranges: Box, cases: Sequence[Case], hardware: Hardware
) -> str:
    def declaration(name: str, *, with_data: bool) -> str:
        parameters = [*parameters_of(interface, with_data=with_data), "kachel_context *context"]
        return f"int {name}(\n    " + ",\n    ".join(map(str, parameters)) + ");"

    isa = hardware.isa
    needs = f"Written by kachel export. It needs {isa.arch} with {', '.join(isa.features)}."
    return f"""\
{comment(*textwrap.wrap(needs, 90))}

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

{comment(*_description(interface, ranges, cases))}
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
        role = _ROLES[argument.buffer.role]
        shape = f"[{', '.join(map(_shown, argument.shape))}]" if argument.shape else ""
        yield f"  {role:5} {argument.buffer.label}: {argument.buffer.type}{shape}"
    for param, (low, high) in ranges.items():
        yield f"  {param.name} is from {low} to {high}"
    for attribute in interface.program.attributes:
        if attribute.params[0] in interface.fixed:
            values = ", ".join(str(interface.example[param]) for param in attribute.params)
            yield f"  {attribute.name} is fixed at {values}"
    if all(case.is_exact for case in cases):
        return
    yield ""
    if not cases[0].is_exact:
        yield "The code is general, and may round otherwise than in Python."
        return
    yield "Outside these sizes the code is general, and may round otherwise than in Python:"
    for param, (low, high) in cases[0].box.items():
        yield f"  {param.name} from {low} to {high}"


def _shown(extent: e.Expr) -> str:
    """An extent that is not a sum of sizes is shown as `?`; the `_shapes` function gives it."""
    match extent:
        case e.Const(number):
            return str(number)
        case e.Param(name):
            return name
        case e.Sum(terms, offset) if all(isinstance(term, e.Param) for term, _ in terms):
            parts = [_shown(term) if n == 1 else f"{n} * {_shown(term)}" for term, n in terms]
            return " + ".join(parts + [str(offset)] * bool(offset)).replace("+ -", "- ")
    return "?"
