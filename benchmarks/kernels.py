"""Kernels given as a signature and a body, with made-up inputs, for `spellings` and `sizes`."""

from __future__ import annotations

import re
import statistics
import textwrap
import time
from collections.abc import Callable, Mapping

import numpy as np

import kachel
from kachel.ir.types import Type
from kachel.runtime import Op, empty
from kachel.runtime.memory import Array

_INPUT = re.compile(r"\w+: (\w+)\[([^]]*)\]")
_LARGEST_INTEGER = 99


def compiled(signature: str, body: str) -> Op:
    return kachel.compile(f"op f{signature}:\n{textwrap.indent(textwrap.dedent(body), '    ')}")


def inputs_for(signature: str, sizes: Mapping[str, int]) -> list[Array]:
    """Floats from 0 to 1, and integers from 0 to 99. Each extent is a number or a size."""
    random, arrays = np.random.default_rng(0), []
    for type, extents in _INPUT.findall(signature.partition("->")[0]):
        shape = tuple(sizes.get(extent) or int(extent) for extent in extents.split(", "))
        arrays.append(array := empty(shape, Type(type).dtype))
        scale = 1 if Type(type).is_float else _LARGEST_INTEGER + 1
        array[...] = random.random(shape, np.float32) * scale
    return arrays


def median_time(call: Callable[[], object], seconds: float) -> float:
    """Over at least three calls, and as many as fit in about `seconds`."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
