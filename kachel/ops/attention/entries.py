"""Attention, for the command."""

from __future__ import annotations

from kachel.dsl.sizes import Shape
from kachel.ops.attention import attention, invocation, reference
from kachel.ops.entry import CatalogEntry, Settings, Sizes


def _shapes(sizes: Sizes, _: Settings) -> dict[str, Shape]:
    keys = tuple(sizes[name] for name in "BGLD")
    return {"q": tuple(sizes[name] for name in "BHSD"), "k": keys, "v": keys}


ENTRIES = {
    "attention": CatalogEntry(
        "causal attention of S queries over L keys, with the grouped heads of a small model",
        {"B": 1, "H": 9, "G": 3, "S": 512, "L": 512, "D": 64},
        {"causal": True, "window": None},
        _shapes,
        attention,
        reference.attention,
        invocation,
        dynamic=("B", "S", "L"),
    ),
}
