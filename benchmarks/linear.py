"""The one-line `linear`: a matrix product, a bias and a ReLU."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np

import kachel
from benchmarks.case import KACHEL, Case, Contender, Family, Setup, Work, random_array
from benchmarks.peers import NUMPY, PYTORCH, pytorch, tensor
from kachel.runtime.memory import Array

SOURCE = Path(__file__).with_name("linear.tile")

_SIZES = {
    "square": [(size,) * 3 for size in (64, 128, 256, 512, 1024, 2048)],
    "odd": [(65, 67, 63), (127, 255, 129), (333, 517, 271), (1001, 999, 1003)],
    "skinny": [
        (1, 1024, 1024),
        (1, 4096, 4096),
        (8, 1024, 1024),
        (32, 4096, 1024),
        (1024, 1024, 1),
        (4096, 512, 16),
        (2048, 8, 2048),
        (1024, 32, 1024),
        (64, 16384, 64),
    ],
}
_TRANSPOSED_SIZES = [(64, 64, 64), (333, 517, 271), (1024, 1024, 1024), (8, 1024, 1024)]


def with_numpy(x: Array, w: Array, bias: Array) -> Array:
    y: Array = x @ w
    y += bias
    np.maximum(y, 0, out=y)
    return y


def _with_pytorch(*operands: Array) -> Contender:
    addmm, (x, w, bias) = pytorch().addmm, map(tensor, operands)
    return Contender(lambda: addmm(bias, x, w).relu_())


def _setup(m: int, k: int, n: int, transposed: str = "") -> Setup:
    x = random_array(0, k, m).T if "x" in transposed else random_array(0, m, k)
    w = random_array(1, n, k, terms=k).T if "w" in transposed else random_array(1, k, n, terms=k)
    operands = x, w, random_array(2, n)
    return Setup(
        {
            KACHEL: lambda: Contender(partial(kachel.load(SOURCE), *operands)),
            NUMPY: lambda: Contender(partial(with_numpy, *operands)),
            PYTORCH: partial(_with_pytorch, *operands),
        },
        with_numpy(*(operand.astype(np.float64) for operand in operands)),
        Work(2 * m * k * n, sum(operand.nbytes for operand in operands), 4 * m * n),
    )


FAMILY = Family(
    "max(x @ w + bias, 0) in f32. Sizes are M x K x N.",
    (NUMPY, PYTORCH),
    [
        Case(f"{kind} {m}x{k}x{n}", partial(_setup, m, k, n))
        for kind, sizes in _SIZES.items()
        for m, k, n in sizes
    ]
    + [
        Case(f"transposed {which} {m}x{k}x{n}", partial(_setup, m, k, n, which))
        for which in ("x", "w", "x,w")
        for m, k, n in _TRANSPOSED_SIZES
    ],
)
