"""Sparse convolution, for the command. One call builds the rulebook and then uses it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kachel.dsl.sizes import Shape
from kachel.ir.expr import ceil_div
from kachel.ops import sparse
from kachel.ops.entry import CatalogEntry, Random, Settings, Sizes
from kachel.ops.rulebook import sparse_rulebook
from kachel.ops.rulebook.options import checked_shape
from kachel.ops.rulebook.reference import sparse_rulebook as reference_rulebook
from kachel.ops.sparse import reference
from kachel.runtime.memory import Array

_Function = Callable[..., Any]

_SIZES = {"N": 20000, "C": 32, "O": 32, "KD": 3, "KH": 3, "KW": 3}
_DYNAMIC = ("N", "M", "P", "C", "O")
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
    shape = checked_shape(settings["spatial_shape"], 3)
    batches = ceil_div(8 * sizes["N"], math.prod(shape)) or 1
    cells = min(batches * math.prod(shape), 2**62)
    rest = np.random.default_rng(0).choice(cells, sizes["N"], replace=False)
    coords = np.empty((len(rest), 4), np.int32)
    for axis in (3, 2, 1):
        rest, coords[:, axis] = np.divmod(rest, shape[axis - 1])
    coords[:, 0] = rest
    return coords


def _grad_out(sizes: Sizes, settings: Settings, dtype: np.dtype[Any], random: Random) -> Array:
    """`M` rows or, if that is 0, one for each output of the points that are made up."""
    coords, kernel = _coords(sizes, settings), _shapes(sizes)["weight"][:3]
    rows = sizes["M"] or sparse_rulebook(coords, kernel_size=kernel, **settings).num_outputs
    return random.standard_normal((rows, sizes["O"])).astype(dtype)


def _on_points(find: _Function, convolve: _Function, *shared: str) -> _Function:
    """`convolve`, on the rulebook that `find` builds. Both get the arguments named in `shared`."""

    def call(coords: Array, **arguments: Any) -> Any:
        options = {name: arguments.pop(name) for name in _SETTINGS}
        options |= {name: arguments[name] for name in shared}
        rules = find(coords, kernel_size=arguments["weight"].shape[:3], **options)
        return convolve(rules=rules, **arguments)

    return call


def _flops(inputs: Mapping[str, Array], settings: Settings) -> int:
    shape = inputs["weight"].shape
    pairs = sparse_rulebook(inputs["coords"], kernel_size=shape[:3], **settings).num_pairs
    return (4 if "grad_out" in inputs else 2) * pairs * math.prod(shape[3:])


ENTRIES = {
    "sparse_conv3d": CatalogEntry(
        "sparse 3-D convolution with its rulebook, sized as on one LiDAR sweep",
        _SIZES,
        _SETTINGS,
        lambda sizes, _: {**_shapes(sizes), "bias": (sizes["O"],)},
        _on_points(sparse_rulebook, sparse.sparse_conv, "hardware"),
        _on_points(reference_rulebook, reference.sparse_conv),
        _on_points(sparse_rulebook, sparse.forward),
        makers={"coords": _coords},
        flops=_flops,
        dynamic=_DYNAMIC,
    ),
    "sparse_conv3d_grad": CatalogEntry(
        "both gradients of a sparse 3-D convolution, with its rulebook",
        {**_SIZES, "M": 0},
        _SETTINGS,
        lambda sizes, _: {**_shapes(sizes), "grad_out": (sizes["M"], sizes["O"])},
        _on_points(sparse_rulebook, sparse.sparse_conv_grad, "hardware"),
        _on_points(reference_rulebook, reference.sparse_conv_grad),
        _on_points(sparse_rulebook, sparse.weight_gradient),  # The other is the forward op.
        makers={"coords": _coords, "grad_out": _grad_out},
        outputs=("grad_features", "grad_weight"),
        flops=_flops,
        dynamic=_DYNAMIC,
    ),
}
