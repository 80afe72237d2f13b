"""Check and time the ops of `gallery.tile`.

python examples/gallery.py [NAME ...]
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from timeit import Timer

import numpy as np

import kachel
from kachel.runtime.memory import Array

SOURCE = Path(__file__).with_suffix(".tile")

Sizes = tuple[int, ...]
Maker = Callable[..., list[Array]]
"""From a random generator and sizes to an op's inputs."""


def normal(*shapes: str) -> Maker:
    """A shape such as "021" lists, for each axis, which of the sizes it has."""
    return lambda random, *sizes: [
        random.standard_normal([sizes[int(at)] for at in shape], np.float32) for shape in shapes
    ]


def boxes(random: np.random.Generator, count: int, side: int) -> list[Array]:
    corner = random.uniform(0, 0.7 * side, (count, 2))
    extent = random.uniform(0.05 * side, 0.3 * side, (count, 2))
    return [np.hstack([corner, corner + extent]).astype(np.float32)]


def regions(random: np.random.Generator, channels: int, side: int, count: int) -> list[Array]:
    return normal("011")(random, channels, side) + boxes(random, count, side)


def bags(random: np.random.Generator, rows: int, channels: int, count: int) -> list[Array]:
    offsets = np.append(0, random.integers(1, 40, count).cumsum())
    return [*normal("01")(random, rows, channels), random.integers(0, rows, offsets[-1]), offsets]


def bytes_(random: np.random.Generator, m: int, k: int, n: int) -> list[Array]:
    return [random.integers(-128, 128, shape, np.int8) for shape in ((m, k), (k, n))]


CASES: dict[str, tuple[Maker, Sizes, Sizes]] = {
    "softmax": (normal("01"), (64, 100), (4096, 1000)),
    "layer_norm": (normal("01", "1", "1"), (50, 192), (4096, 1024)),
    "attention": (normal("012", "012", "012"), (4, 49, 32), (12, 512, 64)),
    "gated_gelu": (normal("01", "1", "01"), (32, 200), (2048, 3072)),
    "transpose": (normal("01"), (100, 70), (3000, 2048)),
    "sum_first": (normal("012"), (20, 30, 40), (200, 256, 300)),
    "sum_middle": (normal("012"), (20, 30, 40), (200, 256, 300)),
    "sum_last": (normal("012"), (20, 30, 40), (200, 256, 300)),
    "max_pool": (normal("0122"), (1, 16, 28), (8, 64, 112)),
    "heat_step": (normal("000"), (24,), (200,)),
    "edges": (normal("01"), (96, 128), (2160, 3840)),
    "roi_align": (regions, (16, 32, 10), (256, 100, 300)),
    "nms": (boxes, (200, 640), (6000, 640)),
    "embedding_bag": (bags, (1000, 32, 64), (500_000, 64, 8192)),
    "cumulative_sum": (normal("01"), (40, 150), (2048, 4000)),
    "forces": (normal("01", "0"), (100, 3), (4096, 3)),
    "matmul_i8": (bytes_, (48, 96, 64), (1024, 1024, 1024)),
    "small_matmuls": (normal("012", "023"), (100, 4, 4, 4), (20_000, 12, 16, 10)),
    "nearest": (normal("02", "12"), (300, 10, 3), (50_000, 256, 16)),
}
"""For each op: how to make its inputs, then small sizes and large ones."""


def inputs(name: str, sizes: Sizes) -> list[Array]:
    return CASES[name][0](np.random.default_rng(0), *sizes)


def main(names: list[str]) -> None:
    for name in names or CASES:
        op = kachel.load(SOURCE, name)
        _, small, large = CASES[name]
        error = op.check(*inputs(name, small))
        call = partial(op, *inputs(name, large))
        call()
        seconds = min(Timer(call).repeat(5, 1))
        print(f"{name:<15} error {error:.0e}; {seconds * 1e3:7.2f} ms at sizes {large}")


if __name__ == "__main__":
    main(sys.argv[1:])
