"""ScatterNd, for the command."""

from __future__ import annotations

from typing import Any

import numpy as np

from kachel.dsl.sizes import Shape
from kachel.ops import scatter
from kachel.ops.entry import CatalogEntry, Random, Settings, Sizes
from kachel.ops.scatter import reference
from kachel.runtime.memory import Array


def _shapes(sizes: Sizes, settings: Settings) -> dict[str, Shape]:
    shape = scatter.checked_shape(settings["shape"])
    return {"indices": (sizes["P"], sizes["R"]), "updates": (sizes["P"], *shape[sizes["R"] :])}


def _tuples(sizes: Sizes, settings: Settings, dtype: np.dtype[Any], random: Random) -> Array:
    shape = scatter.checked_shape(settings["shape"])
    extents = np.maximum([*shape, *[1] * sizes["R"]][: sizes["R"]], 1)
    return random.integers(0, extents, (sizes["P"], sizes["R"]))


ENTRIES = {
    "scatter_nd": CatalogEntry(
        "scatter-add of P tuples of R coordinates, sized as in pooling onto a bird's-eye grid",
        {"P": 400_000, "R": 2},
        {"shape": (180, 180, 80), "out_of_range": "raise"},
        _shapes,
        scatter.scatter_nd,
        reference.scatter_nd,
        scatter.invocation,
        makers={"indices": _tuples},
        dynamic=("P", "ROWS", "C"),
    ),
}
