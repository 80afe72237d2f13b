"""What a family of benchmarks provides."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kachel.ir.types import Type
from kachel.runtime import empty
from kachel.runtime.memory import Array

KACHEL = "Kachel"


@dataclass(frozen=True)
class Contender:
    call: Callable[[], Any]
    """The public call, which is timed. It allocates its result."""
    to_numpy: Callable[[Any], Array] = np.asarray
    is_right: bool = True
    """If not, it is timed without a check."""
    keeps_memory: bool = False
    """If so, a later call does not show how much it needs."""


@dataclass(frozen=True)
class Work:
    """The least that a case must do."""

    flops: int
    read: int
    written: int
    type: Type = Type.F32
    saving: int = 1
    """By what factor the best known algorithm needs fewer multiplications than `flops` counts."""


@dataclass(frozen=True)
class Setup:
    contenders: Mapping[str, Callable[[], Contender]]
    """Kachel and its peers. Making a peer that is not installed raises `ImportError`."""
    expected: Array
    work: Work | None = None
    tolerance: float = 2e-5
    """On Kachel's error, relative to the largest expected value."""


@dataclass(frozen=True)
class Case:
    name: str
    setup: Callable[[], Setup]
    target: float = 2.0
    """The fastest peer's time over Kachel's at which the case is met."""


@dataclass(frozen=True)
class Family:
    summary: str
    peers: tuple[str, ...]
    cases: list[Case]
    shows_memory: bool = False


def random_array(seed: int, *shape: int, type: Type = Type.F32, terms: int = 1) -> Array:
    """Normal values, scaled for a sum of `terms`. They are aligned, as a peer's own would be."""
    array = empty(shape, type.dtype)
    array[...] = np.random.default_rng(seed).standard_normal(shape, np.float32) / math.sqrt(terms)
    return array
