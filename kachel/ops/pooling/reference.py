"""Sparse pooling, by NumPy's unbuffered updates."""

from __future__ import annotations

import numpy as np

from kachel.ops.rulebook.reference import Rulebook
from kachel.runtime.memory import Array


def sparse_pool(
    features: Array, rules: Rulebook, reduce: str = "max", *, initial: float = -np.inf
) -> Array:
    """Computes in f64, and rounds to the type of `features` at the end."""
    counts = np.bincount(rules.outputs, minlength=rules.num_outputs)[:, None]
    y = np.full((rules.num_outputs, features.shape[1]), initial if reduce == "max" else 0, "f8")
    with np.errstate(invalid="ignore"):
        combine = np.maximum if reduce == "max" else np.add
        combine.at(y, rules.outputs, features[rules.inputs].astype(np.float64))
        y = np.where(counts > 0, y / counts if reduce == "mean" else y, 0)
    return y.astype(features.dtype.newbyteorder("="))


def sparse_pool_grad(
    features: Array, pooled: Array, grad_out: Array, rules: Rulebook, reduce: str = "max"
) -> Array:
    terms = grad_out[rules.outputs].astype(np.float64)
    if reduce == "max":
        terms[features[rules.inputs] != pooled[rules.outputs]] = 0
    elif reduce == "mean":
        terms /= np.bincount(rules.outputs)[rules.outputs, None]
    grad = np.zeros(features.shape)
    np.add.at(grad, rules.inputs, terms)
    return grad.astype(features.dtype.newbyteorder("="))
