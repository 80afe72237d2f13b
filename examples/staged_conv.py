"""Try tilings of a hand-staged convolution on an Ascend chip: their bytes, or why they are refused.

python examples/staged_conv.py [HARDWARE]
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import kachel

SOURCE = Path(__file__).with_suffix(".tile")
LEVELS = ("L0A", "L0B", "L0C", "L1")

Shape = tuple[int, ...]


class Tiling(NamedTuple):
    """A 1-D convolution has one row."""

    dtype: str
    x: Shape
    w: Shape
    pad: Shape
    l1: Shape
    l0: Shape

    def arguments(self) -> dict[str, Any]:
        random = np.random.default_rng(0)
        x, w = (random.standard_normal(shape).astype(self.dtype) for shape in (self.x, self.w))
        return {"x": x, "w": w, "pad": self.pad, "l1": self.l1, "l0": self.l0}


TILINGS = [
    Tiling("f4", (1, 16, 1, 64), (64, 16, 1, 3), (0, 1), (1, 64, 8, 8, 32), (1, 64, 24, 32)),
    Tiling("f2", (2, 16, 16, 16), (64, 16, 3, 3), (1, 1), (3, 16, 16, 16, 64), (3, 16, 48, 64)),
    Tiling("f4", (1, 16, 10, 34), (64, 16, 3, 3), (0, 0), (8, 32, 16, 16, 64), (8, 32, 48, 64)),
    Tiling(
        "f2", (1, 256, 16, 16), (16, 256, 1, 1), (0, 0), (16, 16, 256, 256, 16), (16, 16, 256, 16)
    ),
    Tiling(
        "f2", (1, 256, 1, 16), (256, 256, 1, 1), (0, 0), (1, 16, 256, 256, 256), (1, 16, 256, 256)
    ),
    Tiling(
        "f2", (1, 16, 16, 16), (256, 16, 1, 1), (0, 0), (16, 16, 16, 16, 256), (16, 16, 16, 256)
    ),
    Tiling("f2", (1, 512, 32, 32), (16, 512, 1, 1), (0, 0), (32, 32, 512, 16, 16), (1, 16, 16, 16)),
    Tiling("f2", (1, 32, 8, 16), (32, 32, 1, 1), (0, 0), (4, 8, 16, 32, 16), (2, 8, 32, 16)),
]


def main(hardware: str = "ascend910b") -> None:
    op = kachel.load(SOURCE, hardware=hardware, warn=False)
    for tiling in TILINGS:
        print(f"\n{np.dtype(tiling.dtype)} {tiling.x} * {tiling.w}, L1 {tiling.l1}, L0 {tiling.l0}")
        arguments = tiling.arguments()
        try:
            levels = op.plan(**arguments).levels
        except kachel.CompileError as refusal:
            print(refusal)
            continue
        sizes = ", ".join(f"{name} {levels[name].used:,}" for name in LEVELS)
        print(f"fits: {sizes}; error against NumPy {op.check(**arguments):.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
