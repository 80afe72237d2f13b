"""The ops of `std.tile`, for Python. A source imports them by the same line."""

from pathlib import Path

from kachel.runtime import load

__all__ = ["argsort", "sort", "top_k"]

argsort, sort, top_k = (load(Path(__file__).with_suffix(".tile"), x, warn=False) for x in __all__)
