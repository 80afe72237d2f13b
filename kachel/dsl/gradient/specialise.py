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
from kachel.ir.program import Buffer, Program, Read, Require
from kachel.ir.types import Type


def wanted_constants(program: Program) -> frozenset[Param]:
    """The parameters whose values are worth waiting for. They are never `dynamic`."""
    attributes = {param for each in program.attributes for param in each.params}
    fixed = {x for x in (*program.sizes, *attributes) if not x.type.is_float} - {*program.dynamic}
    reads = (read for read in find(program.body, Read) if read.buffer.type.is_float)
    subscripts = {at for read in reads for at in read.subscripts if _variables(at) > 1}

    def is_opaque(part: Apply) -> bool:
        """A stride that is one attribute is as good as a number."""
        factors = [x for x in e.factors_of(part) if not _variables(x)]
        if part.op in ("floordiv", "mod"):
            return _variables(part.args[0]) > 1 and not fixed.isdisjoint(part.args[1].names)
        if part.op != "mul" or not _variables(part) or fixed.isdisjoint(names_in(factors)):
            return False
        return len(factors) > 1 or factors[0] not in attributes

    def may_stand_still(at: Expr) -> bool:
        """Whether its strides can all be 0, so that it cannot be solved for any variable."""
        moving = (term for term, _ in e.terms_of(at)[0] if _variables(term))
        strides = fixed & attributes & {x for term in moving for x in e.factors_of(term)}
        zeros = (e.apply("eq", stride, e.ZERO) for stride in strides)
        return bool(strides) and can_hold(*zeros, *facts_of(program))

    parts = (part for at in subscripts for part in find(at, Apply))
    is_hidden = any(map(is_opaque, parts)) or any(map(may_stand_still, subscripts))
    return frozenset(fixed if is_hidden else ())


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


def with_arguments(program: Program, general: Program, values: Mapping[str, int]) -> Program:
    """The body of one program under the signature of another, whose shapes have their symbols."""
    pairs = zip(program.inputs + program.outputs, general.inputs + general.outputs, strict=True)
    buffers: dict[object, Buffer] = {own.parts: other.parts for own, other in pairs}
    fixed = (
        e.apply("eq", e.cast(x, Type.INDEX), e.index(values[x.name])) for x in general.undecided
    )
    message = "this op was derived for other sizes or attributes"
    same = Require(e.all_of(sorted(fixed, key=lambda x: x.digest)), message, general.where)
    return replace(
        general,
        requires=(*general.requires, same),
        body=rewrite(program.body, buffers.get),
        tiles=program.tiles,
        undecided=frozenset(),
    )
