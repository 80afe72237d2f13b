"""Kernels that the compiler was not tuned to.

A model that had read only the language's manual wrote them, the first way that came to mind, and
their peers. The figure that counts is that of a set's first timing, so replace the set often.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

import kachel
from benchmarks.case import KACHEL, Case, Contender, Family, Setup
from benchmarks.peers import NUMBA, NUMPY, PYTORCH, pytorch
from benchmarks.untuned import arrays, tables
from benchmarks.untuned.problem import THREADED, Problem

PROBLEMS: list[Callable[[], Problem]] = [*arrays.PROBLEMS, *tables.PROBLEMS]


def _setup(make: Callable[[], Problem]) -> Setup:
    problem = make()
    if PYTORCH in problem.peers:
        pytorch()
    call = partial(kachel.compile(problem.source), *problem.arguments, **problem.attributes)
    calls: dict[str, Callable[[], object]] = {KACHEL: call, **problem.peers}
    expected = np.array(next(iter(problem.peers.values()))())
    contenders = {name: partial(Contender, each) for name, each in calls.items()}
    return Setup(contenders, expected, tolerance=problem.tolerance)


FAMILY = Family(
    "Textbook kernels from seven fields, which the compiler was not tuned to.",
    (NUMPY, "SciPy", "OpenCV", PYTORCH, NUMBA, THREADED),
    [Case(make.__name__, partial(_setup, make)) for make in PROBLEMS],
)
