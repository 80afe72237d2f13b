"""A quantised linear layer, for the command."""

from __future__ import annotations

from typing import Any

import numpy as np

from kachel.dsl.sizes import Shape
from kachel.ir.types import Type
from kachel.ops import quantised
from kachel.ops.arguments import choice
from kachel.ops.entry import CatalogEntry, Random, Settings, Sizes
from kachel.ops.quantised import reference
from kachel.runtime.memory import Array


def _shapes(sizes: Sizes, _: Settings) -> dict[str, Shape]:
    choice("BITS", sizes["BITS"], (8, 4))
    return {
        "x": (sizes["M"], sizes["K"]),
        "weight": (sizes["N"], sizes["K"] * sizes["BITS"] // 8),
        "scales": (sizes["N"], sizes["G"]),
    }


def _codes(sizes: Sizes, settings: Settings, _: np.dtype[Any], random: Random) -> Array:
    codes = random.integers(0, 256, _shapes(sizes, settings)["weight"], np.uint8)
    return codes.view(np.int8) if sizes["BITS"] == 8 else codes


ENTRIES = {
    "quantised_linear": CatalogEntry(
        "M tokens through weights of BITS bits in G groups, sized as in a language model's layer",
        {"M": 1, "N": 2048, "K": 2048, "G": 64, "BITS": 4},
        {"quantise_input": False},
        _shapes,
        quantised.quantised_linear,
        reference.quantised_linear,
        quantised.invocation,
        makers={"weight": _codes},
        types=(Type.F32, Type.F16, Type.BF16),
        dynamic=("M",),
    ),
}
