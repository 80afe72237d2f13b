"""Deformable convolution, for the command."""

from __future__ import annotations

import numpy as np

from kachel.dsl.sizes import Shape
from kachel.ops import deform
from kachel.ops.arguments import integer, per_group
from kachel.ops.convolution.shapes import describe_layer
from kachel.ops.deform import reference
from kachel.ops.entry import CatalogEntry, Settings, Sizes


def _shapes(sizes: Sizes, settings: Settings) -> dict[str, Shape]:
    each = per_group("channels in C", sizes["C"], integer("G", sizes["G"], 1))
    weight = np.broadcast_to(np.float32(0), (sizes["O"], each, sizes["KH"], sizes["KW"]))
    layer = describe_layer(weight, None, **settings, groups=sizes["G"])
    output = layer.output_spatial((sizes["H"], sizes["W"]))
    samples = sizes["DG"] * sizes["KH"] * sizes["KW"]
    return {
        "x": (sizes["N"], sizes["C"], sizes["H"], sizes["W"]),
        "offset": (sizes["N"], 2 * samples, *output),
        "weight": weight.shape,
        "bias": (sizes["O"],),
        "mask": (sizes["N"], samples, *output),
    }


ENTRIES = {
    "deform_conv2d": CatalogEntry(
        "modulated deformable convolution, sized as in CenterNet's last upsampling stage",
        {"N": 1, "C": 64, "O": 64, "H": 128, "W": 128, "KH": 3, "KW": 3, "G": 1, "DG": 1},
        {"stride": 1, "padding": 1, "dilation": 1},
        _shapes,
        deform.deform_conv2d,
        reference.deform_conv2d,
        deform.invocation,
        dynamic=("N", "C", "H", "W", "O", "CG", "P", "OW"),
    ),
}
