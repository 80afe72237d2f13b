"""CenterPoint's training targets. A call takes microseconds, so the ops do most of the checks."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from kachel.ops.arguments import array
from kachel.ops.entry import Invocation
from kachel.ops.sources import hardware_key, library_op
from kachel.runtime.memory import Array
from kachel.runtime.op import Target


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
    options = stride, overlap, min_radius, voxel_size, range_min, map_size, norm_bbox, flip_angle
    op, operands, attributes = invocation(boxes, *options, max_objs, hardware)
    return Targets._make(op(*operands, **attributes))


def invocation(
    boxes: Array,
    stride: float,
    overlap: float,
    min_radius: int,
    voxel_size: Sequence[float],
    range_min: Sequence[float],
    map_size: Sequence[int],
    norm_bbox: bool,
    flip_angle: bool,
    max_objs: int | None,
    hardware: Target,
) -> Invocation:
    """The op that `gaussian_targets` calls, and the arguments of that call."""
    boxes = array("boxes", boxes)
    voxel_x, voxel_y = _pair("voxel_size", voxel_size)
    range_x, range_y = _pair("range_min", range_min)
    attributes = {
        "stride": stride,
        "overlap": overlap,
        "min_radius": min_radius,
        "voxel_x": voxel_x,
        "voxel_y": voxel_y,
        "range_x": range_x,
        "range_y": range_y,
        "map_size": _pair("map_size", map_size),
        "norm_bbox": norm_bbox,
        "flip_angle": flip_angle,
        "max_objs": (len(boxes) if boxes.ndim else 0) if max_objs is None else max_objs,
    }
    return (
        library_op("targets.tile", "gaussian_targets", hardware_key(hardware)),
        (boxes,),
        attributes,
    )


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
    size = _pair("map_size", map_size)
    heatmap: Array = op(center, radius, classes, mask, num_classes=num_classes, map_size=size)
    return heatmap


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    try:
        x, y = value
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be an (x, y) pair, not {reprlib.repr(value)}") from None
    return x, y
