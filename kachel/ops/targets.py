"""CenterPoint's training targets. A call takes microseconds, so the ops do most of the checks."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from kachel.hardware import Hardware
from kachel.ops.sources import hardware_key, library_op
from kachel.runtime import Op
from kachel.runtime.memory import Array
from kachel.runtime.op import Target

_GRID = ("voxel_x", "voxel_y", "range_x", "range_y")
_OPTIONS = ("stride", "overlap", "min_radius", "norm_bbox", "flip_angle")


class Targets(NamedTuple):
    center: Array
    radius: Array
    mask: Array
    ind: Array
    boxes: Array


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
    hardware: Target = "host",
) -> Targets:
    """Each box's cell, Gaussian radius, validity, flat index and regression row.

    `boxes` is f32 [n, D]: x, y, z, three sizes, the yaw and any extras. `voxel_size`, `range_min`
    and `map_size` are (x, y) pairs. Only the first `max_objs` boxes count.
    """
    op = encoder(
        stride,
        overlap,
        min_radius,
        voxel_size,
        range_min,
        map_size,
        norm_bbox,
        flip_angle,
        hardware,
    )
    return tuple.__new__(Targets, op(boxes, max_objs=slots(boxes, max_objs)))


def slots(boxes: Array, max_objs: int | None) -> int:
    if max_objs is not None:
        return max_objs
    return boxes.shape[0] if getattr(boxes, "ndim", 0) else 0


def encoder(
    stride: float,
    overlap: float,
    min_radius: int,
    voxel_size: Sequence[float],
    range_min: Sequence[float],
    map_size: Sequence[int],
    norm_bbox: bool,
    flip_angle: bool,
    hardware: Target,
) -> Op:
    """The op that `gaussian_targets` calls, with all but `boxes` and `max_objs` bound."""
    try:
        (voxel_x, voxel_y), (range_x, range_y), (width, height) = voxel_size, range_min, map_size
    except (TypeError, ValueError):
        pairs = {"voxel_size": voxel_size, "range_min": range_min, "map_size": map_size}
        for name, value in pairs.items():
            pair(name, value)
        raise
    grid = voxel_x, voxel_y, range_x, range_y
    options = stride, overlap, min_radius, norm_bbox, flip_angle
    values = hardware_key(hardware), width, height, *grid, *options
    try:
        return _bound(*values)
    except TypeError:  # One cannot be hashed. The op takes it, or says what is wrong with it.
        return _bound.__wrapped__(*values)


@lru_cache(maxsize=256, typed=True)
def _bound(hardware: str | Hardware, width: int, height: int, *values: Any) -> Op:
    op = library_op("targets.tile", "gaussian_targets", hardware)
    return op.bind(map_size=(width, height), **dict(zip(_GRID + _OPTIONS, values, strict=True)))


def draw_heatmap(
    center: Array,
    radius: Array,
    classes: Array,
    mask: Array,
    *,
    num_classes: int,
    map_size: Sequence[int],
    hardware: Target = "host",
) -> Array:
    """f32 [num_classes, map_y, map_x]: the maximum of the Gaussians of the boxes in `mask`."""
    op = library_op("targets.tile", "draw_heatmap", hardware_key(hardware))
    size = pair("map_size", map_size)
    heatmap: Array = op(center, radius, classes, mask, num_classes=num_classes, map_size=size)
    return heatmap


def pair(name: str, value: Any) -> tuple[Any, Any]:
    try:
        x, y = value
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be an (x, y) pair, not {reprlib.repr(value)}") from None
    return x, y
