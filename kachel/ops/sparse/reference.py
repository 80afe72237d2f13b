"""Sparse convolution, one tap at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from kachel.ops.rulebook.reference import Rulebook
from kachel.runtime.memory import Array


def sparse_conv(
    features: Array, weight: Array, rules: Rulebook, bias: Array | None = None, *, groups: int = 1
) -> Array:
    """Computes in f64, and rounds to the type of `features` at the end."""
    y = np.zeros((rules.num_outputs, weight.shape[-1]))
    with np.errstate(invalid="ignore", over="ignore"):
        for matrix, inputs, outputs in _by_tap(weight, rules, groups):
            _add_rows(y, outputs, features[inputs].astype(np.float64) @ matrix)
        if bias is not None:
            y += bias.astype(np.float64)
        return y.astype(features.dtype.newbyteorder("="))


def sparse_conv_grad(
    features: Array, weight: Array, grad_out: Array, rules: Rulebook, *, groups: int = 1
) -> tuple[Array, Array]:
    dtype = features.dtype.newbyteorder("=")
    grad_features, grad_weight = np.zeros(features.shape), []
    with np.errstate(invalid="ignore", over="ignore"):
        for matrix, inputs, outputs in _by_tap(weight, rules, groups):
            grads = grad_out[outputs].astype(np.float64)
            _add_rows(grad_features, inputs, grads @ matrix.T)
            parts = np.hsplit(features[inputs].astype(np.float64), groups), np.hsplit(grads, groups)
            grad_weight.append(np.hstack([x.T @ own for x, own in zip(*parts, strict=True)]))
        return grad_features.astype(dtype), np.reshape(grad_weight, weight.shape).astype(dtype)


def _by_tap(weight: Array, rules: Rulebook, groups: int) -> Iterator[tuple[Array, ...]]:
    """Each tap's block-diagonal matrix, and the rows of its pairs."""
    matrices = weight.astype(np.float64).reshape(math.prod(weight.shape[:-2]), *weight.shape[-2:])
    inside = np.kron(np.eye(groups), np.ones((weight.shape[-2], weight.shape[-1] // groups)))
    for tap, matrix in enumerate(matrices):
        own = rules.taps == tap
        yield (
            np.where(inside, np.tile(matrix, (groups, 1)), 0),
            rules.inputs[own],
            rules.outputs[own],
        )


def _add_rows(total: Array, rows: Array, values: Array) -> None:
    if np.bincount(rows).max(initial=0) > 1:
        np.add.at(total, rows, values)
    else:
        total[rows] += values
