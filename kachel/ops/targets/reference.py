"""CenterPoint's targets. Boxes are encoded in f32, because the rounding decides their cells."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kachel.ops.targets import Targets
from kachel.runtime.memory import Array


@np.errstate(all="ignore")
def gaussian_targets(
    boxes: Array,
    *,
    stride: float,
    overlap: float,
    min_radius: int,
    voxel_size: Sequence[float],
    range_min: Sequence[float],
    map_size: Sequence[int],
    norm_bbox: bool = True,
    flip_angle: bool = False,
    max_objs: int | None = None,
) -> Targets:
    slots = len(boxes) if max_objs is None else max_objs
    boxes = boxes[:slots].astype(np.float32)
    voxel, step, o = np.array(voxel_size, np.float32), np.float32(stride), np.float32(overlap)
    exact = (boxes[:, :2] - np.array(range_min, np.float32)) / voxel / step
    center = _truncated(exact)
    footprint = boxes[:, 3:5] / voxel / step
    s, p = footprint.sum(1), footprint.prod(1)
    roots = (
        s + np.sqrt(s * s - 4 * p * (1 - o) / (1 + o)),
        2 * s + np.sqrt(4 * s * s - 16 * p * (1 - o)),
        -2 * o * s + np.sqrt(4 * o * o * s * s + 16 * o * (1 - o) * p),
    )
    radius = np.maximum(_truncated(np.min(roots, axis=0) / 2), np.int32(min_radius))
    fits = (footprint > 0) & ~np.isnan(exact) & (center >= 0) & (center < np.array(map_size))
    (valid,) = fits.all(1).nonzero()

    kept, cells = boxes[valid], center[valid]
    sizes = np.log(kept[:, 3:6]) if norm_bbox else kept[:, 3:6]
    angle = [np.sin(kept[:, 6]), np.cos(kept[:, 6])][:: -1 if flip_angle else 1]
    mask, ind = np.zeros(slots, np.uint8), np.zeros(slots, np.int64)
    rows = np.zeros((slots, boxes.shape[1] + 1), np.float32)
    mask[valid] = 1
    ind[valid] = cells[:, 1].astype(np.int64) * map_size[0] + cells[:, 0]
    rows[valid] = np.column_stack([exact[valid] - cells, kept[:, 2], sizes, *angle, kept[:, 7:]])
    return Targets(center, radius, mask, ind, rows)


def _truncated(values: Array) -> Array:
    """Saturating conversion to `int32`. NaN becomes 0."""
    limits = np.iinfo(np.int32)
    whole: Array = np.nan_to_num(values.astype(np.float64)).clip(limits.min, limits.max)
    return whole.astype(np.int32, order="C")


def draw_heatmap(
    center: Array,
    radius: Array,
    classes: Array,
    mask: Array,
    *,
    num_classes: int,
    map_size: Sequence[int],
) -> Array:
    width, height = map_size
    heatmap = np.zeros((num_classes, height, width), np.float32)
    for box in np.flatnonzero(mask[: len(center)]):
        if not 0 <= classes[box] < num_classes:
            raise ValueError(f"classes[{box}] is out of range")
        (x, y), r = center[box].tolist(), int(radius[box])
        dy, dx = np.arange(height)[:, None] - float(y), np.arange(width) - float(x)
        rows, columns = abs(dy[:, 0]) <= r, abs(dx) <= r
        bump = np.exp(-(dx[columns] ** 2 + dy[rows] ** 2) / (2 * ((2 * r + 1) / 6) ** 2))
        square = np.ix_(rows, columns)
        heatmap[classes[box]][square] = np.maximum(heatmap[classes[box]][square], bump)
    return heatmap
