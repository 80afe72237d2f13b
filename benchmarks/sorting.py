"""`argsort` and `top_k` of `kachel.std`, along rows."""

from __future__ import annotations

from functools import partial

import numpy as np

from benchmarks.case import KACHEL, Case, Contender, Family, Setup
from benchmarks.peers import PYTORCH, pytorch, tensor
from kachel.runtime.memory import Array

_ROWS = [(20_000, 8), (4096, 64), (1024, 200), (256, 1000), (8, 32_000), (1, 1000), (1, 1_000_000)]
_SELECTIONS = [
    *((20_000, 8, 2), (4096, 64, 6), (1024, 256, 8), (256, 1000, 1), (256, 1000, 5)),
    *((256, 1000, 100), (256, 1000, 500), (1, 1000, 5), (32, 50_257, 50), (1, 128_256, 40)),
    *((1, 1_000_000, 10), (1, 1_000_000, 10_000), (1, 1_000_000, 300_000)),
]


def _values(dtype: str, rows: int, length: int) -> Array:
    if dtype == "int64":
        return np.random.default_rng(0).integers(0, 2**40, (rows, length))
    return np.random.default_rng(0).standard_normal((rows, length)).astype(dtype)


def _argsort(dtype: str, rows: int, length: int) -> Setup:
    from kachel.std import argsort

    x = _values(dtype, rows, length)
    contenders = {
        KACHEL: lambda: Contender(partial(argsort, x)),
        PYTORCH: lambda: Contender(partial(pytorch().argsort, tensor(x), dim=-1, stable=True)),
    }
    return Setup(contenders, np.argsort(x, kind="stable"), tolerance=0)


def _top_k(dtype: str, rows: int, length: int, k: int) -> Setup:
    from kachel.std import top_k

    x = _values(dtype, rows, length)

    def picked(result: tuple[Array, Array]) -> Array:
        """PyTorch breaks ties in any way, so the indices are compared by what they pick."""
        return np.stack([result[0], np.take_along_axis(x, np.asarray(result[1]), -1)])

    contenders = {
        KACHEL: lambda: Contender(partial(top_k, x, k=k), picked),
        PYTORCH: lambda: Contender(partial(pytorch().topk, tensor(x), k), picked),
    }
    return Setup(contenders, np.stack([np.sort(x)[:, ::-1][:, :k]] * 2), tolerance=0)


FAMILY = Family(
    "A stable argsort, and the k largest with their indices. Sizes are rows x length.",
    (PYTORCH,),
    [
        Case(f"argsort {dtype} {m}x{n}", partial(_argsort, dtype, m, n))
        for dtype, sizes in (("float32", _ROWS), ("float64", _ROWS[1::2]), ("int64", _ROWS[::3]))
        for m, n in sizes
    ]
    + [
        Case(f"top_k {dtype} {m}x{n} k={k}", partial(_top_k, dtype, m, n, k))
        for dtype, sizes in (("float32", _SELECTIONS), ("float64", _SELECTIONS[::4]))
        for m, n, k in sizes
    ],
)
