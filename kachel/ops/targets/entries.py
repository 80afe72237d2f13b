"""CenterPoint's targets, for the command."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kachel.dsl.sizes import Shape
from kachel.ir.types import Type
from kachel.ops import targets
from kachel.ops.arguments import integer
from kachel.ops.entry import CatalogEntry, Maker, Random, Settings, Sizes
from kachel.ops.sources import Invocation, hardware_key, library_op
from kachel.ops.targets import OPTIONS, PAIRS, reference
from kachel.runtime.memory import Array
from kachel.runtime.op import Target


def _boxes(sizes: Sizes, settings: Settings, dtype: np.dtype[Any], random: Random) -> Array:
    """Spread over the default map and a little beyond, from pedestrians to buses."""
    boxes = random.uniform(-3, 3, (sizes["N"], sizes["D"]))
    boxes[:, :2] *= 18
    boxes[:, 3:6] = 2 * np.exp(0.6 * boxes[:, 3:6])
    return boxes.astype(dtype)


def _targets_invocation(boxes: Array, hardware: Target, **settings: Any) -> Invocation:
    pairs, options = ([settings[name] for name in each] for each in (PAIRS, OPTIONS))
    attributes = {"max_objs": targets.slots(boxes, settings["max_objs"])}
    return targets.encoder(pairs, options, hardware), (boxes,), attributes


def _heatmap_shapes(sizes: Sizes, settings: Settings) -> dict[str, Shape]:
    each = (sizes["N"],)
    return {"center": (*each, 2), "radius": each, "classes": each, "mask": each}


def _integers(name: str, type: Type, stop: Callable[[Settings], Any]) -> Maker:
    def make(sizes: Sizes, settings: Settings, dtype: np.dtype[Any], random: Random) -> Array:
        shape = _heatmap_shapes(sizes, settings)[name]
        return random.integers(0, np.maximum(stop(settings), 1), shape).astype(type.dtype)

    return make


def _map_size(settings: Settings) -> list[int]:
    return [integer("map_size", side, 0) for side in targets.pair("map_size", settings["map_size"])]


def _class_count(settings: Settings) -> int:
    return integer("num_classes", settings["num_classes"], 0)


def _heatmap_invocation(hardware: Target, **arguments: Any) -> Invocation:
    op = library_op("targets/targets.tile", "draw_heatmap", hardware_key(hardware))
    return op, tuple(map(arguments.pop, op.definition.input_names)), arguments


def _heatmap_flops(inputs: Mapping[str, Array], settings: Settings) -> int:
    """A product and a maximum for each cell of each square that is drawn."""
    center, radius = inputs["center"].astype(float), inputs["radius"].astype(float)[:, None]
    ends = np.clip([center - radius, center + radius + 1], 0, _map_size(settings))
    cells = np.maximum(ends[1] - ends[0], 0).prod(axis=1)
    return 2 * int(cells @ (inputs["mask"][: len(cells)] != 0))


ENTRIES = {
    "gaussian_targets": CatalogEntry(
        "CenterPoint's targets for N boxes, set as for nuScenes",
        {"N": 500, "D": 9},
        {
            "stride": 8,
            "overlap": 0.1,
            "min_radius": 2,
            "voxel_size": (0.1, 0.1),
            "range_min": (-51.2, -51.2),
            "map_size": (128, 128),
            "norm_bbox": True,
            "flip_angle": False,
            "max_objs": None,
        },
        lambda sizes, _: {"boxes": (sizes["N"], sizes["D"])},
        targets.gaussian_targets,
        reference.gaussian_targets,
        _targets_invocation,
        makers={"boxes": _boxes},
        outputs=targets.Targets._fields,
        dynamic=("N", "max_objs"),
        types=(Type.F32,),
    ),
    "draw_heatmap": CatalogEntry(
        "CenterPoint's heatmap of N boxes, set as for nuScenes",
        {"N": 500},
        {"num_classes": 10, "map_size": (128, 128)},
        _heatmap_shapes,
        targets.draw_heatmap,
        reference.draw_heatmap,
        _heatmap_invocation,
        makers={
            "center": _integers("center", Type.I32, _map_size),
            "radius": _integers("radius", Type.I32, lambda _: 7),
            "classes": _integers("classes", Type.I64, _class_count),
            "mask": _integers("mask", Type.U8, lambda _: 2),
        },
        outputs=("heatmap",),
        flops=_heatmap_flops,
        dynamic=("T", "L", "M", "num_classes", "map_size"),
        types=(Type.F32,),
    ),
}
