"""An op as an object file and a C header that need no Python.

`interface.py` says what the C function takes, `parameters.py` how C spells that, and `variants.py`
which variants of the op stand behind it. `entry.py` writes it, and `header.py` declares it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kachel.dialect.context import parse
from kachel.dsl.sizes import Shape
from kachel.lowering.codegen.llvm import object_file
from kachel.lowering.target import target_for
from kachel.runtime.export.entry import entry_module
from kachel.runtime.export.header import header_of
from kachel.runtime.export.interface import interface_of
from kachel.runtime.export.parameters import require_symbol
from kachel.runtime.export.sizing import Sizing
from kachel.runtime.export.variants import cases_of, ranges_of
from kachel.runtime.jit.code import compiles
from kachel.runtime.op import Op
from kachel.runtime.specialise import Limits


class CExport(NamedTuple):
    header: str
    object: bytes
    variants: int


@compiles
def export(
    op: Op,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    symbol: str,
    ranges: Mapping[str, Limits] | None = None,
    shapes: Mapping[str, Shape] | None = None,
) -> CExport:
    """The C function `symbol`, for calls that differ from this one only in what is dynamic.

    `ranges` has limits for dynamic sizes and attributes. `shapes` has shapes for the function to
    take in place of the op's own; one that is not the op's with some axes merged is ignored.
    Only with `shapes` do the axes keep the order that they have in the example's memory.
    """
    require_symbol(symbol)
    if reason := target_for(op.hardware).why_no_object_file:
        raise ValueError(reason.format(op.hardware.name))
    interface = interface_of(op._request(tuple(args), kwargs), shapes)
    limits = ranges_of(interface, ranges or {})
    cases = cases_of(interface, limits)
    lowerings = [op._caller.compiler.inspect(interface.program, case.spec) for case in cases]
    sizing = Sizing(interface, limits, op.hardware)
    module = parse(entry_module(symbol, sizing, cases, lowerings))
    code = object_file(module, op.hardware.isa)
    return CExport(header_of(symbol, interface, limits, cases, op.hardware), code, len(cases))
