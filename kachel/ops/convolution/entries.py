"""Convolution over 1, 2 and 3 axes, for the command."""

from __future__ import annotations

import math
from collections.abc import Mapping

from kachel.dsl.sizes import Shape
from kachel.ops import convolution
from kachel.ops.arguments import integer, per_group
from kachel.ops.convolution import reference
from kachel.ops.entry import CatalogEntry, Settings, Sizes
from kachel.runtime.memory import Array


def _flops(inputs: Mapping[str, Array], settings: Settings) -> int:
    """Of the direct sum, whichever algorithm runs."""
    _, (_, weight, _), options = convolution.invocation(**inputs, **settings, hardware="host")
    return 2 * int(options["out"].size) * math.prod(weight.shape[2:])


def _conv(summary: str, channels: int, **spatial: int) -> CatalogEntry:
    def input_shapes(sizes: Sizes, settings: Settings) -> dict[str, Shape]:
        image = [sizes[axis] for axis in spatial]
        kernel = [sizes[f"K{axis}"] for axis in spatial]
        each = per_group("channels in C", sizes["C"], integer("groups", settings["groups"], 1))
        x = (*image, sizes["C"]) if settings["channels_last"] else (sizes["C"], *image)
        return {"x": (sizes["N"], *x), "weight": (sizes["O"], each, *kernel), "bias": (sizes["O"],)}

    return CatalogEntry(
        summary,
        {"N": 1, "C": channels, "O": channels, **spatial, **{f"K{axis}": 3 for axis in spatial}},
        {
            "stride": 1,
            "padding": 1,
            "dilation": 1,
            "groups": 1,
            "activation": None,
            "channels_last": False,
            "algorithm": "auto",
        },
        input_shapes,
        convolution.conv,
        reference.conv,
        convolution.invocation,
        flops=_flops,
        dynamic=("N", "C", "O", *spatial),
    )


ENTRIES = {
    "conv1d": _conv("1-D convolution, sized as in Whisper's encoder", 384, W=3000),
    "conv2d": _conv("2-D convolution, sized as in ResNet's first stage", 64, H=56, W=56),
    "conv3d": _conv("3-D convolution, sized as in a 3-D U-Net", 32, D=32, H=64, W=64),
}
