"""Voxels, with a dictionary and one point at a time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kachel.runtime.memory import Array


def voxelise(
    points: Array,
    voxel_size: Sequence[float],
    bounds: Sequence[float],
    *,
    max_points: int,
    max_voxels: int = 2**31 - 1,
    pad_with_mean: bool = False,
) -> tuple[Array, Array, Array, Array]:
    dtype = points.dtype.type
    size, (low, high) = np.array(voxel_size, dtype), np.split(np.array(bounds, dtype), 2)
    with np.errstate(over="ignore"):
        cells = np.floor((points[:, : len(size)] - low) / size)
    shape = ((high - low) / size).astype(np.float64)
    inside = ((cells >= 0) & (cells + 0.5 <= shape)).all(axis=1)
    members: dict[tuple[float, ...], list[int]] = {}
    for row in np.flatnonzero(inside).tolist():
        members.setdefault(tuple(cells[row, ::-1].tolist()), []).append(row)
    kept = list(members.items())[:max_voxels]
    voxels = np.zeros((len(kept), max_points, points.shape[1]), dtype)
    counts, ids = np.zeros(len(kept), np.int32), np.full(len(points), -1, np.int64)
    for number, (_, rows) in enumerate(kept):
        own = points[rows[:max_points]]
        if pad_with_mean:
            voxels[number] = own.mean(axis=0, dtype=np.float64)
        voxels[number, : len(own)], counts[number], ids[rows] = own, len(own), number
    coords = np.array([cell for cell, _ in kept], np.int32).reshape(-1, len(size))
    return voxels, coords, counts, ids
