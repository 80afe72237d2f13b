"""Derives an op for the sizes of one call, where symbols would hide what its subscripts do.

`x[(i * B + j) // C, (i * B + j) % C]` is what a `reshape` leaves. With numbers it folds, or is
seen to touch each element once. With symbols, its gradient would be a scatter, or a plain loop.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from kachel.dsl.gradient.terms import facts_of
from kachel.ir import expr as e
from kachel.ir.expr import Apply, Expr, Index, Param
from kachel.ir.nodes import find, names_in, rewrite, substitute
from kachel.ir.presburger import can_hold
from kachel.ir.program import Buffer, Program, Read


def wanted_constants(program: Program) -> frozenset[Param]:
    """The parameters whose values are worth waiting for. They are never `dynamic`."""
    attributes = {param for each in program.attributes for param in each.params}
    fixed = {x for x in (*program.sizes, *attributes) if not x.type.is_float} - {*program.dynamic}
    reads = (read for read in find(program.body, Read) if read.buffer.type.is_float)
    for at in dict.fromkeys(at for read in reads for at in read.subscripts if _variables(at) > 1):
        for part in find(at, Apply):
            is_divided = part.op in ("floordiv", "mod") and _variables(part.args[0]) > 1
            if is_divided and not fixed.isdisjoint(part.args[1].names):
                return frozenset(fixed)
            strides = (
                fixed & attributes & {*part.args} if part.op == "mul" and _variables(part) else ()
            )
            if any(can_hold(e.apply("eq", x, e.ZERO), *facts_of(program)) for x in strides):
                return frozenset(fixed)
    return frozenset()


def _variables(value: Expr) -> int:
    return len(find(value, Index))


def with_values(program: Program, values: Mapping[str, int]) -> Program:
    """With constants in the place of some parameters, wherever they are used."""
    parts = program.inputs, program.outputs, program.fills, program.body
    params = (x for x in names_in(parts) if isinstance(x, Param) and x.name in values)
    inputs, outputs, fills, body = substitute(
        parts, {x: e.const(values[x.name], x.type) for x in params}
    )
    return replace(program, inputs=inputs, outputs=outputs, fills=fills, body=body)


def with_arguments(program: Program, general: Program) -> Program:
    """The body of one program under the signature of another, whose shapes have their symbols."""
    pairs = zip(program.inputs + program.outputs, general.inputs + general.outputs, strict=True)
    buffers: dict[object, Buffer] = {own.parts: other.parts for own, other in pairs}
    return replace(
        general, body=rewrite(program.body, buffers.get), tiles=program.tiles, undecided=frozenset()
    )
