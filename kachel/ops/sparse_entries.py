"""Sparse convolution for the command. One call builds the rulebook and then uses it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from kachel.dsl.sizes import Shape
from kachel.ops import reference, sparse
from kachel.ops.entry import Entry, Invocation, Settings, Sizes
from kachel.ops.rulebook import Rulebook, sparse_rulebook
from kachel.ops.sparse_options import checked_shape
from kachel.runtime.memory import Array
from kachel.runtime.op import Target

_SIZES = {"N": 20000, "C": 32, "O": 32, "KD": 3, "KH": 3, "KW": 3}
_SETTINGS = {
    "spatial_shape": (10, 128, 128),
    "stride": 1,
    "padding": 1,
    "dilation": 1,
    "submanifold": True,
}


def _shapes(sizes: Sizes) -> dict[str, Shape]:
    weight = tuple(sizes[axis] for axis in ("KD", "KH", "KW", "C", "O"))
    return {"coords": (sizes["N"], 4), "features": (sizes["N"], sizes["C"]), "weight": weight}


def _coords(sizes: Sizes, settings: Settings, *_: object) -> Array:
    """Distinct cells, in as many batches as keep each at most an eighth full."""
    shape = checked_shape(settings["spatial_shape"])
    batches = -(-8 * sizes["N"] // math.prod(shape)) or 1
    cells = min(batches * math.prod(shape), 2**62)
    rest = np.random.default_rng(0).choice(cells, sizes["N"], replace=False)
    coords = np.empty((len(rest), 4), np.int32)
    for axis in (3, 2, 1):
        rest, coords[:, axis] = np.divmod(rest, shape[axis - 1])
    coords[:, 0] = rest
    return coords


def _grad_out(
    sizes: Sizes, settings: Settings, dtype: np.dtype[Any], random: np.random.Generator
) -> Array:
    """`M` rows or, if that is 0, one for each output of the points that are made up."""
    coords, kernel = _coords(sizes, settings), _shapes(sizes)["weight"][:3]
    rows = sizes["M"] or sparse_rulebook(coords, kernel_size=kernel, **settings).num_outputs
    return random.standard_normal((rows, sizes["O"])).astype(dtype)


def _rules(coords: Array, weight: Array, options: Settings) -> Rulebook:
    return sparse_rulebook(coords, kernel_size=weight.shape[:3], **options)


def _forward(coords: Array, features: Array, weight: Array, bias: Array, **options: Any) -> Array:
    rules = _rules(coords, weight, options)
    return sparse.sparse_conv3d(features, weight, rules, bias, hardware=options["hardware"])


def _backward(
    coords: Array, features: Array, weight: Array, grad_out: Array, **options: Any
) -> tuple[Array, Array]:
    rules, hardware = _rules(coords, weight, options), options["hardware"]
    return sparse.sparse_conv3d_grad(features, weight, grad_out, rules, hardware=hardware)


def _plain_forward(
    coords: Array, features: Array, weight: Array, bias: Array, **settings: Any
) -> Array:
    rules = reference.sparse_rulebook(coords, kernel_size=weight.shape[:3], **settings)
    return reference.sparse_conv3d(features, weight, rules, bias)


def _plain_backward(
    coords: Array, features: Array, weight: Array, grad_out: Array, **settings: Any
) -> tuple[Array, Array]:
    rules = reference.sparse_rulebook(coords, kernel_size=weight.shape[:3], **settings)
    return reference.sparse_conv3d_grad(features, weight, grad_out, rules)


def _invocation(inputs: Mapping[str, Array], settings: Settings, hardware: Target) -> Invocation:
    """Of the two gradients, that of the weight: the other is a call of the forward op."""
    features, weight = inputs["features"], inputs["weight"]
    rules = _rules(inputs["coords"], weight, settings)
    if "grad_out" in inputs:
        return sparse.weight_gradient(features, weight, inputs["grad_out"], rules, hardware)
    return sparse.forward(features, weight, rules, inputs["bias"], hardware)


def _flops(inputs: Mapping[str, Array], settings: Settings) -> int:
    pairs = _rules(inputs["coords"], inputs["weight"], settings).num_pairs
    return (4 if "grad_out" in inputs else 2) * pairs * math.prod(inputs["weight"].shape[3:])


ENTRIES = {
    "sparse_conv3d": Entry(
        "sparse 3-D convolution with its rulebook, sized as on one LiDAR sweep",
        _SIZES,
        _SETTINGS,
        lambda sizes, _: {**_shapes(sizes), "bias": (sizes["O"],)},
        _forward,
        _plain_forward,
        _invocation,
        makers={"coords": _coords},
        flops=_flops,
    ),
    "sparse_conv3d_grad": Entry(
        "both gradients of a sparse 3-D convolution, with its rulebook",
        {**_SIZES, "M": 0},
        _SETTINGS,
        lambda sizes, _: {**_shapes(sizes), "grad_out": (sizes["M"], sizes["O"])},
        _backward,
        _plain_backward,
        _invocation,
        makers={"coords": _coords, "grad_out": _grad_out},
        outputs=("grad_features", "grad_weight"),
        flops=_flops,
    ),
}
