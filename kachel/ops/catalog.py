"""The library's operators under the names that the command knows, with a real layer's sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping

from kachel.dsl.sizes import Shape
from kachel.ops import convolution, indexed_entries, reference, sparse_entries
from kachel.ops.arguments import integer, per_group
from kachel.ops.entry import Entry, Invocation, Settings
from kachel.runtime.memory import Array
from kachel.runtime.op import Target


def _conv(summary: str, channels: int, **spatial: int) -> Entry:
    def input_shapes(sizes: Mapping[str, int], settings: Settings) -> dict[str, Shape]:
        image = [sizes[axis] for axis in spatial]
        kernel = [sizes[f"K{axis}"] for axis in spatial]
        each = per_group("channels in C", sizes["C"], integer("groups", settings["groups"], 1))
        x = (*image, sizes["C"]) if settings["channels_last"] else (sizes["C"], *image)
        return {"x": (sizes["N"], *x), "weight": (sizes["O"], each, *kernel), "bias": (sizes["O"],)}

    def invocation(inputs: Mapping[str, Array], settings: Settings, hardware: Target) -> Invocation:
        operands = inputs["x"], inputs["weight"], inputs.get("bias")
        return convolution.invocation(*operands, **settings, hardware=hardware)

    def flops(inputs: Mapping[str, Array], settings: Settings) -> int:
        """Of the direct sum, whichever algorithm runs."""
        _, (_, weight, _), options = invocation(inputs, settings, "host")
        return 2 * int(options["out"].size) * math.prod(weight.shape[2:])

    return Entry(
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
        invocation,
        flops=flops,
    )


ENTRIES = {
    "conv1d": _conv("1-D convolution, sized as in Whisper's encoder", 384, W=3000),
    "conv2d": _conv("2-D convolution, sized as in ResNet's first stage", 64, H=56, W=56),
    "conv3d": _conv("3-D convolution, sized as in a 3-D U-Net", 32, D=32, H=64, W=64),
    **indexed_entries.ENTRIES,
    **sparse_entries.ENTRIES,
}
