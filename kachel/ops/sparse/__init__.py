"""Sparse 3-D convolution and its gradients, over the pairs of a rulebook."""

from __future__ import annotations

import math

import numpy as np

from kachel.ops.arguments import array, float_type, operand
from kachel.ops.rulebook import BLOCK, Rulebook
from kachel.ops.sources import Invocation, hardware_key, library_op, preferences
from kachel.runtime.memory import Array
from kachel.runtime.op import Target
from kachel.runtime.tensors import replayable


@replayable
def sparse_conv3d(
    features: Array,
    weight: Array,
    rules: Rulebook,
    bias: Array | None = None,
    *,
    hardware: Target = "host",
) -> Array:
    """[N, Ci] `features` through a [k0, k1, k2, Ci, Co] `weight`: one row for each output."""
    return _run(forward(features, weight, rules, bias, hardware))


@replayable
def sparse_conv3d_grad(
    features: Array, weight: Array, grad_out: Array, rules: Rulebook, *, hardware: Target = "host"
) -> tuple[Array, Array]:
    """The gradients of `features` and of `weight`, given that of the result of `sparse_conv3d`."""
    grad_weight = _run(weight_gradient(features, weight, grad_out, rules, hardware))
    grad_features = sparse_conv3d(
        grad_out, weight.swapaxes(3, 4), rules.inverse(), hardware=hardware
    )
    return grad_features, grad_weight.reshape(weight.shape)


def forward(
    features: Array, weight: Array, rules: Rulebook, bias: Array | None, hardware: Target
) -> Invocation:
    features, matrices = _operands(features, weight, rules)
    outputs = matrices.shape[2:]
    if bias is None:
        bias = np.zeros(outputs, features.dtype)
    bias = operand("bias", bias, outputs, matrices.dtype, "to match the output channels of weight")
    key = hardware_key(hardware)
    attributes = {"M": rules.num_outputs, "block": BLOCK, "whole": preferences(key).whole_tensors}
    op = library_op("sparse/sparse.tile", "sparse_conv", key)
    return op, (features, matrices, bias, *rules.groups), attributes


def weight_gradient(
    features: Array, weight: Array, grad_out: Array, rules: Rulebook, hardware: Target
) -> Invocation:
    features, matrices = _operands(features, weight, rules)
    shape = (rules.num_outputs, matrices.shape[2])
    grad_out = operand("grad_out", grad_out, shape, matrices.dtype, "to match the result")
    key = hardware_key(hardware)
    attributes = {"K": len(matrices), "block": BLOCK, "max_parts": preferences(key).reduction_parts}
    op = library_op("sparse/sparse.tile", "sparse_weight_grad", key)
    return op, (features, grad_out, *rules.groups), attributes


def _run(invocation: Invocation) -> Array:
    op, args, attributes = invocation
    result: Array = op(*args, **attributes)
    return result


def _operands(features: Array, weight: Array, rules: Rulebook) -> tuple[Array, Array]:
    """The features, and the weight as one matrix for each tap."""
    if not isinstance(rules, Rulebook):
        raise TypeError(f"rules must be a Rulebook, not {type(rules).__name__}")
    weight = array("weight", weight)
    float_type("weight", weight.dtype)
    if weight.ndim != 5 or weight.shape[:3] != rules.kernel_size:
        kernel = ", ".join(map(str, rules.kernel_size))
        raise ValueError(
            f"weight must have shape ({kernel}, Ci, Co) to match rules, not {weight.shape}"
        )
    shape = (rules.num_inputs, weight.shape[3])
    why = "to match the inputs of rules and the input channels of weight"
    features = operand("features", features, shape, weight.dtype, why)
    return features, weight.reshape(math.prod(rules.kernel_size), *weight.shape[3:])
