"""Sorts the points of a cloud into the voxels of a grid."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kachel.ops.arguments import MAX_OPTION, array, choice, integer
from kachel.ops.sources import hardware_key, library_op
from kachel.runtime.memory import Array
from kachel.runtime.op import Target
from kachel.runtime.tensors import takes_tensors


class Voxels(NamedTuple):
    points: Array
    """[V, max_points, F]: the first points of each voxel, and then padding."""
    coords: Array
    """i32 [V, axes], with the axes reversed: z, y, x."""
    counts: Array
    """i32 [V]: how many points each voxel kept."""
    ids: Array
    """i64 [P]: each point's voxel, or -1."""


@takes_tensors
def voxelise(
    points: Array,
    voxel_size: Sequence[float],
    bounds: Sequence[float],
    *,
    max_points: int,
    max_voxels: int = MAX_OPTION,
    pad_with_mean: bool = False,
    hardware: Target = "host",
) -> Voxels:
    """The first `max_voxels` voxels that [P, F] `points` fall into, in the order that they are met.

    A point starts with its coordinates. `bounds` has the grid's low corner and then its high one.
    """
    points = array("points", points)
    if points.dtype.type not in (np.float32, np.float64):
        raise TypeError(f"points must be float32 or float64, not {points.dtype.name}")
    grid = voxel_grid(voxel_size, bounds, points.dtype.type)
    if points.ndim != 2 or points.shape[1] < grid.shape[1] or len(points) > MAX_OPTION:
        raise ValueError(
            f"points must have shape [P, F], with P below 2^31 and F at least {grid.shape[1]} "
            f"to match voxel_size, not {points.shape}"
        )
    max_voxels, kept = integer("max_voxels", max_voxels, 0), integer("max_points", max_points, 1)
    choice("pad_with_mean", pad_with_mean, (False, True))
    number, fill = (
        library_op("voxels/voxels.tile", name, hardware_key(hardware))
        for name in ("number_voxels", "fill_voxels")
    )
    bits = min(len(points), max_voxels).bit_length() + 2
    ids, firsts, count = number(points, grid, max_voxels=max_voxels, bits=bits)
    voxels = fill(points, grid, ids, firsts[:count], K=kept, pad_with_mean=pad_with_mean)
    return Voxels._make((*voxels, ids))


def voxel_grid(voxel_size: Sequence[float], bounds: Sequence[float], dtype: Any) -> Array:
    """Rows with the low corner, a voxel's size and the number of voxels. Do not change it."""
    return _grid(_floats("voxel_size", voxel_size), _floats("bounds", bounds), dtype)


def _floats(name: str, values: Sequence[float]) -> tuple[float, ...]:
    try:
        return tuple(map(float, values))
    except (TypeError, ValueError):
        raise TypeError(f"{name} must hold numbers, not {reprlib.repr(values)}") from None


@lru_cache(maxsize=64)
def _grid(voxel_size: tuple[float, ...], bounds: tuple[float, ...], dtype: Any) -> Array:
    if not 1 <= len(voxel_size) <= 4 or len(bounds) != 2 * len(voxel_size):
        raise ValueError(
            f"voxel_size must have 1 to 4 entries and bounds twice as many, "
            f"not {len(voxel_size)} and {len(bounds)}"
        )
    with np.errstate(all="ignore"):
        size, (low, high) = np.array(voxel_size, dtype), np.array(bounds, dtype).reshape(2, -1)
        shape = np.floor((high - low) / size + np.float64(0.5)).astype(dtype)
    fits = ((size > 0) & (shape >= 1) & (shape < 2**31)).all()
    if not fits or math.prod(map(int, shape)) >= 2**63:
        raise ValueError(
            f"bounds {bounds} must hold 1 to 2^31 - 1 voxels of a positive voxel_size along each "
            f"axis and under 2^63 in all, not {shape.tolist()} of {voxel_size}"
        )
    return np.stack([low, size, shape])
