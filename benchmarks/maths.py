"""The maths functions, one at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import kachel
from benchmarks.case import KACHEL, Case, Contender, Family, Setup, Work, random_array
from benchmarks.peers import NUMPY, PYTORCH, pytorch, tensor
from kachel.ir.types import Type
from kachel.runtime.memory import Array

_SIZE = 2**20
_POSITIVE = ("log2", "log10", "log1p", "rsqrt")
_UP_TO_ONE = ("asin", "acos")
_OF_TWO = ("atan2", "hypot")
_OTHERS = ("exp2", "expm1", "cbrt", "tan", "atan", "sinh", "cosh", "erfc", "sigmoid", "softplus")
_NOT_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.log1p(np.exp(x)),
    "erfc": np.vectorize(math.erfc),
}


def _with_pytorch(name: str, operands: list[Array]) -> Contender:
    function = getattr(pytorch(), name, None) or getattr(pytorch().nn.functional, name)
    return Contender(partial(function, *map(tensor, operands)))


def _setup(name: str, type: Type) -> Setup:
    operands = [random_array(seed, _SIZE, type=type) for seed in range(1 + (name in _OF_TWO))]
    if name in (*_POSITIVE, *_UP_TO_ONE):
        (np.exp if name in _POSITIVE else np.tanh)(operands[0], out=operands[0])
    words = "xz"[: len(operands)]
    inputs = ", ".join(f"{word}: {type}[N]" for word in words)
    call = f"{name}({', '.join(f'{word}[i]' for word in words)})"
    source = f"op apply({inputs}) -> (y: {type}[N]): y[i] = {call}"
    in_numpy = _NOT_IN_NUMPY.get(name) or getattr(np, name)
    contenders = {KACHEL: lambda: Contender(partial(kachel.compile(source), *operands))}
    if name != "erfc":  # That one is a loop in Python.
        contenders[NUMPY] = lambda: Contender(partial(in_numpy, *operands))
    if name != "cbrt":
        contenders[PYTORCH] = partial(_with_pytorch, name, operands)
    expected = in_numpy(*(operand.astype(np.float64) for operand in operands))
    size = operands[0].nbytes
    return Setup(contenders, expected, Work(0, len(operands) * size, size, type))


FAMILY = Family(
    f"A function of each of {_SIZE:,} elements.",
    (NUMPY, PYTORCH),
    [
        Case(f"{name} {type}", partial(_setup, name, type))
        for type in (Type.F32, Type.F64)
        for name in sorted((*_POSITIVE, *_UP_TO_ONE, *_OF_TWO, *_OTHERS))
    ],
)
