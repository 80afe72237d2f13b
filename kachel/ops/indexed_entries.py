"""The command's entries for the operators that index by data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kachel.dsl.sizes import Shape
from kachel.ir.types import Type
from kachel.ops import deform, reference, scatter, targets
from kachel.ops.arguments import integer, per_group
from kachel.ops.conv_shapes import describe_layer
from kachel.ops.entry import Entry, Invocation, Maker, Settings, Sizes
from kachel.ops.sources import hardware_key, library_op
from kachel.runtime.memory import Array
from kachel.runtime.op import Target

_Random = np.random.Generator


def _deform_shapes(sizes: Sizes, settings: Settings) -> dict[str, Shape]:
    each = per_group("channels in C", sizes["C"], integer("G", sizes["G"], 1))
    weight = np.broadcast_to(np.float32(0), (sizes["O"], each, sizes["KH"], sizes["KW"]))
    steps = settings["stride"], settings["padding"], settings["dilation"]
    layer = describe_layer(weight, None, *steps, sizes["G"], None, False, "direct", "host")
    output = layer.output_spatial((sizes["H"], sizes["W"]))
    samples = sizes["DG"] * sizes["KH"] * sizes["KW"]
    return {
        "x": (sizes["N"], sizes["C"], sizes["H"], sizes["W"]),
        "offset": (sizes["N"], 2 * samples, *output),
        "weight": weight.shape,
        "bias": (sizes["O"],),
        "mask": (sizes["N"], samples, *output),
    }


def _by_name(function: Callable[..., Invocation]) -> Callable[..., Invocation]:
    return lambda inputs, settings, hardware: function(**inputs, **settings, hardware=hardware)


def _scatter_shapes(sizes: Sizes, settings: Settings) -> dict[str, Shape]:
    shape = scatter.checked_shape(settings["shape"])
    return {"indices": (sizes["P"], sizes["R"]), "updates": (sizes["P"], *shape[sizes["R"] :])}


def _tuples(sizes: Sizes, settings: Settings, dtype: np.dtype[Any], random: _Random) -> Array:
    shape = scatter.checked_shape(settings["shape"])
    extents = np.maximum([*shape, *[1] * sizes["R"]][: sizes["R"]], 1)
    return random.integers(0, extents, (sizes["P"], sizes["R"]))


def _boxes(sizes: Sizes, settings: Settings, dtype: np.dtype[Any], random: _Random) -> Array:
    """Spread over the default map and a little beyond, from pedestrians to buses."""
    boxes = random.uniform(-3, 3, (sizes["N"], sizes["D"]))
    boxes[:, :2] *= 18
    boxes[:, 3:6] = 2 * np.exp(0.6 * boxes[:, 3:6])
    return boxes.astype(dtype)


def _targets_invocation(
    inputs: Mapping[str, Array], settings: Settings, hardware: Target
) -> Invocation:
    options, boxes = dict(settings), inputs["boxes"]
    attributes = {"max_objs": targets.slots(boxes, options.pop("max_objs"))}
    return targets.encoder(**options, hardware=hardware), (boxes,), attributes


def _heatmap_shapes(sizes: Sizes, settings: Settings) -> dict[str, Shape]:
    each = (sizes["N"],)
    return {"center": (*each, 2), "radius": each, "classes": each, "mask": each}


def _integers(name: str, type: Type, stop: Callable[[Settings], Any]) -> Maker:
    def make(sizes: Sizes, settings: Settings, dtype: np.dtype[Any], random: _Random) -> Array:
        shape = _heatmap_shapes(sizes, settings)[name]
        return random.integers(0, np.maximum(stop(settings), 1), shape).astype(type.dtype)

    return make


def _map_size(settings: Settings) -> list[int]:
    return [integer("map_size", side, 0) for side in targets.pair("map_size", settings["map_size"])]


def _class_count(settings: Settings) -> int:
    return integer("num_classes", settings["num_classes"], 0)


def _heatmap_invocation(
    inputs: Mapping[str, Array], settings: Settings, hardware: Target
) -> Invocation:
    op = library_op("targets.tile", "draw_heatmap", hardware_key(hardware))
    return op, tuple(inputs.values()), dict(settings)


def _heatmap_flops(inputs: Mapping[str, Array], settings: Settings) -> int:
    """A product and a maximum for each cell of each square that is drawn."""
    center, radius = inputs["center"].astype(float), inputs["radius"].astype(float)[:, None]
    ends = np.clip([center - radius, center + radius + 1], 0, _map_size(settings))
    cells = np.maximum(ends[1] - ends[0], 0).prod(axis=1)
    return 2 * int(cells @ (inputs["mask"][: len(cells)] != 0))


ENTRIES = {
    "deform_conv2d": Entry(
        "modulated deformable convolution, sized as in CenterNet's last upsampling stage",
        {"N": 1, "C": 64, "O": 64, "H": 128, "W": 128, "KH": 3, "KW": 3, "G": 1, "DG": 1},
        {"stride": 1, "padding": 1, "dilation": 1},
        _deform_shapes,
        deform.deform_conv2d,
        reference.deform_conv2d,
        _by_name(deform.invocation),
    ),
    "scatter_nd": Entry(
        "scatter-add of P tuples of R coordinates, sized as in pooling onto a bird's-eye grid",
        {"P": 400_000, "R": 2},
        {"shape": (180, 180, 80), "out_of_range": "raise"},
        _scatter_shapes,
        scatter.scatter_nd,
        reference.scatter_nd,
        _by_name(scatter.invocation),
        makers={"indices": _tuples},
    ),
    "gaussian_targets": Entry(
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
        types=(Type.F32,),
    ),
    "draw_heatmap": Entry(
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
        types=(Type.F32,),
    ),
}
