"""Linear layers with 8-bit and 4-bit weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from kachel.hardware import Hardware
from kachel.ops.arguments import array, choice, integer, same_type
from kachel.ops.sources import Invocation, hardware_key, library_op
from kachel.runtime import Op
from kachel.runtime.memory import Array
from kachel.runtime.op import Target
from kachel.runtime.tensors import replayable, takes_tensors
from kachel.runtime.tensors.replay import Constant

_FLOATS = "float32", "float16", "bfloat16"


@replayable
def quantise(
    weight: Array, *, bits: int = 8, group: int | None = 32, hardware: Target = "host"
) -> tuple[Array, Array]:
    """The codes of `weight` [N, K], and an `f32` scale for each `group` of a row, or for each row.

    8-bit codes are int8 [N, K]. 4-bit ones are uint8 [N, K / 2], each holding two, plus 8.
    """
    weight = _floats("weight", weight)
    choice("bits", bits, (8, 4))
    if weight.ndim != 2:
        raise ValueError(f"weight must be [outputs, inputs], not of shape {weight.shape}")
    columns = weight.shape[1]
    size = max(columns, 2) if group is None else integer("group", group, 1)
    if columns % size or size * bits % 8:
        raise ValueError(
            f"groups of {size} must divide the {columns} inputs, and be even for 4 bits"
        )
    op = _op("quantise_rows" if bits == 8 else "quantise_to_nibbles", hardware)
    codes, scales = op(weight, groups=max(1, columns // size))
    return codes, scales


@replayable
def quantised_linear(
    x: Array,
    weight: Array,
    scales: Array,
    bias: Array | None = None,
    *,
    quantise_input: bool = False,
    hardware: Target = "host",
) -> Array:
    """`x @ w.T + bias` for `x` [..., K], where `quantise(w)` gave `weight` and `scales`.

    `quantise_input` rounds `x` to 8 bits in the same groups, and then multiplies integers.
    """
    call = invocation(x, weight, scales, bias, quantise_input=quantise_input, hardware=hardware)
    y: Array = call[0](*call[1], **call[2])
    return y.reshape(*x.shape[:-1], y.shape[1])


@takes_tensors
def prepare_quantised_linear(
    weight: Array,
    scales: Array,
    bias: Array | None = None,
    *,
    quantise_input: bool = False,
    hardware: Target = "host",
) -> Callable[[Array], Array]:
    """`quantised_linear` as a function of `x` alone. It copies the weights, and packs them once."""
    choice("quantise_input", quantise_input, (False, True))
    weight, scales, bias = _layer(weight, scales, bias)
    bound = {
        "weight": weight,
        "scales": scales,
        "bias": bias,
        "quantise_input": bool(quantise_input),
    }
    op = _op("quantised_linear", hardware).bind(**bound)
    return _Prepared(op, _inputs(weight), None if bias is None else bias.dtype)


@dataclass(eq=False)
class _Prepared(Constant):
    op: Op
    inputs: int
    dtype: np.dtype[Any] | None

    @property
    def hardware(self) -> Hardware:
        return self.op.hardware

    @replayable
    def __call__(self, x: Array) -> Array:
        y: Array = self.op(_rows(x, self.inputs, self.dtype))
        return y.reshape(*x.shape[:-1], y.shape[1])


def invocation(
    x: Array,
    weight: Array,
    scales: Array,
    bias: Array | None = None,
    *,
    quantise_input: bool,
    hardware: Target,
) -> Invocation:
    """The op that `quantised_linear` calls, and the arguments of that call."""
    choice("quantise_input", quantise_input, (False, True))
    weight, scales, bias = _layer(weight, scales, bias)
    rows = _rows(x, _inputs(weight), None if bias is None else bias.dtype)
    attributes = {"quantise_input": bool(quantise_input)}
    return _op("quantised_linear", hardware), (rows, weight, scales, bias), attributes


def _op(name: str, hardware: Target) -> Op:
    return library_op("quantised/quantised.tile", name, hardware_key(hardware))


def _floats(name: str, value: object) -> Array:
    result = array(name, value)
    if result.dtype.name not in _FLOATS:
        raise TypeError(f"{name} must be one of {', '.join(_FLOATS)}, not {result.dtype.name}")
    return result


def _inputs(weight: Array) -> int:
    return int(weight.shape[1]) * (2 if weight.dtype.kind == "u" else 1)


def _layer(weight: Array, scales: Array, bias: Array | None) -> tuple[Array, Array, Array | None]:
    """The arguments, checked, with `scales` as a matrix."""
    weight, scales = array("weight", weight), _floats("scales", scales)
    if weight.dtype.name not in ("int8", "uint8"):
        kinds = "int8, or uint8 with two 4-bit codes each"
        raise TypeError(f"weight must be {kinds}, not {weight.dtype.name}: see `quantise`")
    if weight.ndim != 2:
        raise ValueError(f"weight must be [outputs, inputs], not of shape {weight.shape}")
    outputs, columns = weight.shape
    matrix = scales[:, None] if scales.ndim == 1 else scales
    if (
        matrix.ndim != 2
        or len(matrix) != outputs
        or not matrix.shape[1]
        or columns % matrix.shape[1]
    ):
        raise ValueError(
            f"scales must be [{outputs}] or [{outputs}, groups], where the groups divide the "
            f"{columns} columns of weight, not of shape {scales.shape}"
        )
    if bias is not None and (bias := _floats("bias", bias)).shape != (outputs,):
        raise ValueError(f"bias must have shape {(outputs,)}, not {bias.shape}")
    return weight, matrix, bias


def _rows(x: Array, inputs: int, bias_type: np.dtype[Any] | None) -> Array:
    x = _floats("x", x)
    if bias_type is not None:
        same_type("x", x.dtype, "bias", bias_type)
    if x.shape[-1:] != (inputs,):
        raise ValueError(f"x must be [..., {inputs}] to match weight, not of shape {x.shape}")
    return x.reshape(math.prod(x.shape[:-1]), inputs)
