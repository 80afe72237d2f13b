"""The shapes of an op's outputs, from sizes that PyTorch may know only as symbols."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kachel.dsl.binding import checked_input, instance_of
from kachel.dsl.definition import Definition
from kachel.dsl.sizes import Equations
from kachel.ir import expr as e
from kachel.ir.program import NonZero
from kachel.ir.types import ML_DTYPES, Type
from kachel.runtime.gpu.loader import dtype_named

# By name, as importing `ml_dtypes` takes half a second.
DTYPES: dict[Type, Any] = {
    type: getattr(torch, ML_DTYPES.get(type) or type.dtype.name)
    for type in Type
    if type is not Type.INDEX
}

_SYMBOLIC: dict[str, Callable[..., Any]] = {
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def empty_outputs(definition: Definition, given: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """The fake kernel. It compares no sizes, which would add guards: the real call does."""
    models = {name: _of_type_and_rank(given[name]) for name in definition.input_names}
    equations = definition.equations(instance_of(definition, models))
    for buffer in equations.program.inputs:
        checked_input(equations.program, buffer, models[buffer.name])
    inputs = [given[buffer.name] for buffer in equations.program.inputs]
    values: dict[e.Expr, Any] = {}
    for attribute in equations.program.attributes:
        items = given[attribute.name] if attribute.is_list else [given[attribute.name]]
        values.update(zip(attribute.params, items, strict=True))
    _solve(equations, [x.shape for x in inputs], values)
    device = inputs[0].device if inputs else None
    return tuple(
        torch.empty([_value(n, values) for n in y.shape], dtype=DTYPES[y.type], device=device)
        for y in equations.program.outputs
    )


def _of_type_and_rank(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    return np.empty((1,) * tensor.ndim, dtype_named(str(tensor.dtype).removeprefix("torch.")))


def _solve(equations: Equations, shapes: Sequence[Any], values: dict[e.Expr, Any]) -> None:
    for place in equations.plain:
        values.setdefault(place.extent, shapes[place.input][place.axis])
    for size, forms in equations.steps:
        values[size] = 1
        for place, *parts in forms:
            scale, rest = (_value(part, values) for part in parts)
            if not isinstance(scale, int) or scale:
                values[size] = (shapes[place.input][place.axis] - rest) // scale
                break


def _value(extent: e.Expr, values: Mapping[Any, Any]) -> Any:
    """Like `ir.expr.formula`, but on `SymInt`s, where its overflow tests would add guards.

    An operation with no symbolic form specialises the graph to this call's sizes.
    """
    match extent:
        case e.Param():
            return values[extent]
        case e.Sum():
            return extent.offset + sum(_value(term, values) * n for term, n in extent.terms)
        case e.Apply(type=Type.INDEX) if extent.op in _SYMBOLIC:
            return _SYMBOLIC[extent.op](*(_value(operand, values) for operand in extent.args))
        case NonZero():
            return _value(extent.value, values)
    used = [param for param in values if param in extent.names]
    return e.value_of(extent, {x: (float if x.type.is_float else int)(values[x]) for x in used})
