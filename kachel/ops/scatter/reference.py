"""ScatterNd and GatherNd, by NumPy's own indexing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kachel.runtime.memory import Array

_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def scatter_nd(
    indices: Array, updates: Array, shape: Sequence[int], *, out_of_range: str = "raise"
) -> Array:
    extents = np.array(shape[: indices.shape[-1]])
    fits = ((indices >= 0) & (indices < extents)).all(-1)
    if not fits.all():
        if out_of_range != "skip":
            raise IndexError(f"indices is out of range for shape {shape}")
        indices, updates = indices[fits], updates[fits]
    return scatter_nd_update(np.zeros(shape, updates.dtype), indices, updates, reduce="add")


@np.errstate(invalid="ignore", over="ignore")
def scatter_nd_update(
    data: Array, indices: Array, updates: Array, *, reduce: str | None = None
) -> Array:
    dtype = data.dtype.newbyteorder("=")
    is_half = reduce is not None and dtype.name in ("float16", "bfloat16")
    y = data.astype(np.float32 if is_half else dtype, order="C")
    if reduce is None:  # NumPy does not promise which of several duplicates an assignment keeps.
        for point in np.ndindex(indices.shape[:-1]):
            y[*indices[point]] = updates[point]
    else:
        _UFUNCS[reduce].at(y, tuple(np.moveaxis(indices, -1, 0)), updates.astype(y.dtype))
    return y.astype(dtype, copy=False)


def gather_nd(data: Array, indices: Array) -> Array:
    return np.array(data[*np.moveaxis(indices, -1, 0)], data.dtype.newbyteorder("="), order="C")
