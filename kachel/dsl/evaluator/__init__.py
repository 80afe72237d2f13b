"""Run a checked program with NumPy alone. This is every op's reference.

A loop whose order does not matter becomes an axis of the arrays, a chunk at a time, and each of its
points a *lane*. Control flow switches lanes off with masks. Float reductions and maths functions
are computed in f64 and rounded, so the reference is more accurate than the code that it judges.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from kachel.dsl.evaluator.arithmetic import Array, convert
from kachel.dsl.evaluator.expressions import compute
from kachel.dsl.evaluator.scope import Evaluation, LaneScope, Storage
from kachel.dsl.evaluator.sizes import Estimates, large_tiles
from kachel.dsl.evaluator.statements import run_body
from kachel.ir.expr import Param
from kachel.ir.nodes import deep_recursion, names_in
from kachel.ir.program import Buffer, Call, Role


@deep_recursion()
def evaluate(call: Call, tile_sizes: Mapping[Param, int] | None = None) -> tuple[Array, ...]:
    """The outputs of a call, which also updates its `inout` arrays.

    A tile that `tile_sizes` leaves out is as large as memory allows.
    """
    program = call.program
    values = {**call.values, **large_tiles(call), **(tile_sizes or {})}
    scope = LaneScope(
        Evaluation(compute, Estimates(values)),
        indices={param: np.array(value, param.type.dtype) for param, value in values.items()},
        stores={b.parts: _storage(b, x) for b, x in zip(program.inputs, call.arrays, strict=True)},
    )
    with np.errstate(all="ignore"):
        for table in names_in((program.body, program.fills)):
            if isinstance(table, Buffer) and table.role is Role.TABLE:
                elements = [convert(scope.value(value), table.type) for value in table.values]
                shape = [int(scope.value(extent)) for extent in table.shape]
                scope.stores[table] = Storage.of(
                    np.array(elements, table.type.dtype).reshape(shape)
                )
        outputs = zip(program.outputs, call.output_shapes, program.fills, strict=True)
        for output, extents, fill in outputs:
            shape = [*extents, 2] if output.type.is_complex else list(extents)
            scope.stores[output.parts] = Storage.of(
                np.full(shape, scope.value(fill), fill.type.dtype)
            )
        run_body(scope, program.body)
    for buffer, array in zip(program.inputs, call.arrays, strict=True):
        if buffer.role is Role.INOUT:
            array[...] = _result(buffer, scope)
    return tuple(_result(output, scope) for output in program.outputs)


def _storage(buffer: Buffer, array: Array) -> Storage:
    """What is written must be dense, so an `inout` is updated in a copy."""
    if buffer.type.is_complex:
        return Storage.of(np.stack([array.real, array.imag], axis=-1).copy())
    return Storage.of(array.copy() if buffer.role is Role.INOUT else array)


def _result(buffer: Buffer, scope: LaneScope) -> Array:
    data = scope.stores[buffer.parts].data
    return data.view(buffer.type.dtype)[..., 0] if buffer.type.is_complex else data
