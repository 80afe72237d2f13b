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

PAIRS = ("voxel_size", "range_min", "map_size")
OPTIONS = ("stride", "overlap", "min_radius", "norm_bbox", "flip_angle")
_GRID = ("voxel_x", "voxel_y", "range_x", "range_y")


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
    options = stride, overlap, min_radius, norm_bbox, flip_angle
    op = encoder((voxel_size, range_min, map_size), options, hardware)
    return tuple.__new__(Targets, op(boxes, max_objs=slots(boxes, max_objs)))


def slots(boxes: Array, max_objs: int | None) -> int:
    if max_objs is not None:
        return max_objs
    return boxes.shape[0] if getattr(boxes, "ndim", 0) else 0


def encoder(pairs: Sequence[Any], options: Sequence[Any], hardware: Target) -> Op:
    """The op that `gaussian_targets` calls, bound to the values of `PAIRS` and `OPTIONS`."""
    try:
        (voxel_x, voxel_y), (range_x, range_y), (width, height) = pairs
    except (TypeError, ValueError):
        for name, value in zip(PAIRS, pairs, strict=True):
            pair(name, value)
        raise
    values = hardware_key(hardware), width, height, voxel_x, voxel_y, range_x, range_y, *options
    try:
        return _bound(*values)
    except TypeError:  # One cannot be hashed. The op takes it, or says what is wrong with it.
        return _bound.__wrapped__(*values)


@lru_cache(maxsize=256, typed=True)
def _bound(hardware: str | Hardware, width: int, height: int, *values: Any) -> Op:
    op = library_op("targets/targets.tile", "gaussian_targets", hardware)
    return op.bind(map_size=(width, height), **dict(zip(_GRID + OPTIONS, values, strict=True)))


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
    op = library_op("targets/targets.tile", "draw_heatmap", hardware_key(hardware))
    size = pair("map_size", map_size)
    heatmap: Array = op(center, radius, classes, mask, num_classes=num_classes, map_size=size)
    return heatmap


def pair(name: str, value: Any) -> tuple[Any, Any]:
    try:
        x, y = value
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be an (x, y) pair, not {reprlib.repr(value)}") from None
    return x, y
