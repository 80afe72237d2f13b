"""Scatter-add of rows into zeros, with i64 indices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks.case import KACHEL, Case, Contender, Family, Setup, Work, random_array
from benchmarks.peers import NUMBA, NUMPY, ONNX_RUNTIME, PYTORCH, onnx_node, pytorch, tensor
from kachel import ops
from kachel.runtime.memory import Array

_Sizes = tuple[int, tuple[int, ...]]
"""The points, and the shape of the result."""

CORE: list[_Sizes] = [(400_000, (32_400, 80)), (4_000_000, (1_000_000,)), (50_000, (50_000, 512))]
NEIGHBOURS: list[_Sizes] = [
    (40_000, (32_400, 80)),
    (4_000_000, (32_400, 80)),
    (400_000, (1_000_000,)),
    (40_000_000, (1_000_000,)),
    (1_000_003, (250_007, 3)),
    (300_007, (70_001, 19)),
    (100_003, (997, 131)),
]
_ZIPF_EXPONENT = 1.2
_MAX_FOR_NUMPY = 40_000_000


def rows_of(kind: str, points: int, rows: int) -> Array:
    random = np.random.default_rng(0)
    if kind == "zipf":
        ranks = (random.zipf(_ZIPF_EXPONENT, points) - 1) % rows
        return random.permutation(rows)[ranks]
    picked = random.integers(0, rows, points)
    return {"random": picked, "sorted": np.sort(picked), "equal": np.full(points, picked[0])}[kind]


def _add_scalars(y: Any, rows: Any, updates: Any) -> Any:
    for point in range(len(rows)):
        y[rows[point]] += updates[point]
    return y


def _add_rows(y: Any, rows: Any, updates: Any) -> Any:
    for point in range(len(rows)):
        row = rows[point]
        for column in range(updates.shape[1]):
            y[row, column] += updates[point, column]
    return y


@cache
def _compiled(loop: Callable[..., Any]) -> Any:
    """On one thread, because a parallel loop would race."""
    import numba

    return numba.njit(loop)


def _setup(points: int, shape: tuple[int, ...], kind: str) -> Setup:
    rows, updates = rows_of(kind, points, shape[0]), random_array(1, points, *shape[1:])
    zeros = partial(np.zeros, shape, np.float32)

    def add_at() -> Array:
        y = zeros()
        np.add.at(y, rows, updates)
        return y

    def with_pytorch() -> Contender:
        torch, at, values = pytorch(), tensor(rows), tensor(updates)
        return Contender(lambda: torch.zeros(shape).index_add_(0, at, values))

    def with_numba() -> Contender:
        loop = _compiled(_add_rows if shape[1:] else _add_scalars)
        return Contender(lambda: loop(zeros(), rows, updates))

    def with_onnx() -> Contender:
        """Its threads race on duplicates, so it is a peer for time only."""
        inputs = {"data": zeros(), "indices": rows[:, None], "updates": updates}
        return replace(onnx_node("ScatterND", inputs, ("data",), reduction="add"), is_right=False)

    contenders: dict[str, Callable[[], Contender]] = {
        KACHEL: partial(Contender, partial(ops.scatter_nd, rows[:, None], updates, shape)),
        PYTORCH: with_pytorch,
        NUMBA: with_numba,
        ONNX_RUNTIME: with_onnx,
    }
    if updates.size <= _MAX_FOR_NUMPY:
        contenders[NUMPY] = partial(Contender, add_at)
    expected = add_at()
    work = Work(updates.size, rows.nbytes + updates.nbytes, expected.nbytes)
    return Setup(contenders, expected, work, tolerance=0)


def _case(sizes: _Sizes, kind: str) -> Case:
    points, shape = sizes
    return Case(f"{points} into {'x'.join(map(str, shape))} {kind}", partial(_setup, *sizes, kind))


FAMILY = Family(
    "scatter_nd in f32, equal to np.add.at. A name gives the points and the result.",
    (PYTORCH, NUMPY, NUMBA, ONNX_RUNTIME),
    [_case(sizes, kind) for sizes in CORE for kind in ("random", "equal", "sorted", "zipf")]
    + [_case(sizes, "random") for sizes in NEIGHBOURS],
    shows_memory=True,
)
