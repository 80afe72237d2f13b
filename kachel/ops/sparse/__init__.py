"""Sparse convolution and its gradients, over the pairs of a rulebook."""

from __future__ import annotations

import math

import numpy as np

from kachel.ops.arguments import array, float_type, integer, operand, per_group
from kachel.ops.rulebook import BLOCK, Rulebook
from kachel.ops.sources import Invocation, hardware_key, library_op, preferences
from kachel.runtime.memory import Array
from kachel.runtime.op import Target
from kachel.runtime.tensors import replayable


@replayable
def sparse_conv(
    features: Array,
    weight: Array,
    rules: Rulebook,
    bias: Array | None = None,
    *,
    groups: int = 1,
    hardware: Target = "host",
) -> Array:
    """[N, Ci] `features` through a [*kernel, Ci / groups, Co] `weight`: a row for each output."""
    return _run(forward(features, weight, rules, bias, hardware, groups))


@replayable
def sparse_conv_grad(
    features: Array,
    weight: Array,
    grad_out: Array,
    rules: Rulebook,
    *,
    groups: int = 1,
    hardware: Target = "host",
) -> tuple[Array, Array]:
    """The gradients of `features` and of `weight`, given that of the result of `sparse_conv`."""
    grad_weight = _run(weight_gradient(features, weight, grad_out, rules, hardware, groups))
    if groups == 1:
        transposed = weight.swapaxes(-2, -1)
    else:
        transpose = library_op("sparse/sparse.tile", "transpose_groups", hardware_key(hardware))
        transposed = transpose(weight.reshape(grad_weight.shape), G=groups)
        transposed = transposed.reshape(*rules.kernel_size, *transposed.shape[1:])
    grad_features = sparse_conv(
        grad_out, transposed, rules.inverse(), groups=groups, hardware=hardware
    )
    return grad_features, grad_weight.reshape(weight.shape)


def forward(
    features: Array,
    weight: Array,
    rules: Rulebook,
    bias: Array | None,
    hardware: Target,
    groups: int = 1,
) -> Invocation:
    features, matrices = _operands(features, weight, rules, groups)
    outputs = matrices.shape[2:]
    if bias is None:
        bias = np.zeros(outputs, features.dtype)
    bias = operand("bias", bias, outputs, matrices.dtype, "to match the output channels of weight")
    key = hardware_key(hardware)
    attributes = {"M": rules.num_outputs, "block": BLOCK, "whole": preferences(key).whole_tensors}
    op = library_op("sparse/sparse.tile", "sparse_conv", key)
    return op, (features, matrices, bias, *rules.groups), {**attributes, "G": groups}


def weight_gradient(
    features: Array,
    weight: Array,
    grad_out: Array,
    rules: Rulebook,
    hardware: Target,
    groups: int = 1,
) -> Invocation:
    features, matrices = _operands(features, weight, rules, groups)
    shape = (rules.num_outputs, matrices.shape[2])
    grad_out = operand("grad_out", grad_out, shape, matrices.dtype, "to match the result")
    key = hardware_key(hardware)
    attributes = {"K": len(matrices), "block": BLOCK, "max_parts": preferences(key).reduction_parts}
    op = library_op("sparse/sparse.tile", "sparse_weight_grad", key)
    return op, (features, grad_out, *rules.groups), {**attributes, "G": groups}


def _run(invocation: Invocation) -> Array:
    op, args, attributes = invocation
    result: Array = op(*args, **attributes)
    return result


def _operands(features: Array, weight: Array, rules: Rulebook, groups: int) -> tuple[Array, Array]:
    """The features, and the weight as one matrix for each tap."""
    if not isinstance(rules, Rulebook):
        raise TypeError(f"rules must be a Rulebook, not {type(rules).__name__}")
    weight = array("weight", weight)
    float_type("weight", weight.dtype)
    if weight.shape[:-2] != rules.kernel_size:
        kernel = ", ".join(map(str, rules.kernel_size))
        raise ValueError(
            f"weight must have shape ({kernel}, Ci, Co) to match rules, not {weight.shape}"
        )
    per_group("output channels of weight", weight.shape[-1], integer("groups", groups, 1))
    shape = (rules.num_inputs, groups * weight.shape[-2])
    why = "to match the inputs of rules and the input channels of weight"
    features = operand("features", features, shape, weight.dtype, why)
    return features, weight.reshape(math.prod(rules.kernel_size), *weight.shape[-2:])
