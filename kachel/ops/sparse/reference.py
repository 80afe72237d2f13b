"""Sparse 3-D convolution, one tap at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from kachel.ops.rulebook.reference import Rulebook
from kachel.runtime.memory import Array


def sparse_conv3d(
    features: Array, weight: Array, rules: Rulebook, bias: Array | None = None
) -> Array:
    """Computes in f64, and rounds to the type of `features` at the end."""
    y = np.zeros((rules.num_outputs, weight.shape[4]))
    with np.errstate(invalid="ignore", over="ignore"):
        for matrix, inputs, outputs in _by_tap(weight, rules):
            _add_rows(y, outputs, features[inputs].astype(np.float64) @ matrix)
        if bias is not None:
            y += bias.astype(np.float64)
        return y.astype(features.dtype.newbyteorder("="))


def sparse_conv3d_grad(
    features: Array, weight: Array, grad_out: Array, rules: Rulebook
) -> tuple[Array, Array]:
    dtype = features.dtype.newbyteorder("=")
    grad_features, grad_weight = np.zeros(features.shape), []
    with np.errstate(invalid="ignore", over="ignore"):
        for matrix, inputs, outputs in _by_tap(weight, rules):
            grads = grad_out[outputs].astype(np.float64)
            _add_rows(grad_features, inputs, grads @ matrix.T)
            grad_weight.append(features[inputs].astype(np.float64).T @ grads)
        return grad_features.astype(dtype), np.reshape(grad_weight, weight.shape).astype(dtype)


def _by_tap(weight: Array, rules: Rulebook) -> Iterator[tuple[Array, ...]]:
    matrices = weight.astype(np.float64).reshape(math.prod(weight.shape[:3]), *weight.shape[3:])
    for tap, matrix in enumerate(matrices):
        own = rules.taps == tap
        yield matrix, rules.inputs[own], rules.outputs[own]


def _add_rows(total: Array, rows: Array, values: Array) -> None:
    if np.bincount(rows).max(initial=0) > 1:
        np.add.at(total, rows, values)
    else:
        total[rows] += values
