"""The ops of `examples/gallery.tile`, small and large, each against every peer that can do it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any

import kachel
from benchmarks.case import KACHEL, Case, Contender, Family, Setup, Work
from benchmarks.peers import NUMBA, NUMPY, PYTORCH, pytorch, tensor
from examples.gallery import CASES, SOURCE, Sizes, inputs
from kachel.runtime import empty
from kachel.runtime.memory import Array

COMPILED = "torch.compile"

_MODULES = {NUMPY: "numpy", PYTORCH: "pytorch", COMPILED: "pytorch", NUMBA: "numba"}
_GATHERS = ("roi_align", "embedding_bag")
"""These read only a part of their first input."""


def function(peer: str, name: str) -> Any:
    """None if the peer has no such op."""
    return getattr(import_module(f"{__name__}.with_{_MODULES[peer]}"), name, None)


@cache
def _jitted(loops: Callable[..., Any], parallel: bool) -> Any:
    import numba

    return numba.njit(loops, parallel=parallel, fastmath=True, error_model="numpy", cache=parallel)


def contender(peer: str, name: str, arrays: list[Array]) -> Contender:
    call = function(peer, name)
    if peer == NUMBA:
        call = _jitted(call, parallel="prange" in call.__code__.co_names)
    if peer == COMPILED:
        call = pytorch().compile(call, dynamic=False)
    operands = map(tensor, arrays) if peer in (PYTORCH, COMPILED) else arrays
    # Distances by a matrix product round differently, so a near tie can go the other way.
    return Contender(partial(call, *operands), is_right=name != "nearest" or peer == NUMBA)


def _can(peer: str, name: str) -> bool:
    try:
        return function(peer, name) is not None
    except ImportError:
        return True  # Making it reports what is missing.


def aligned(array: Array) -> Array:
    copy = empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def _setup(name: str, sizes: Sizes) -> Setup:
    op, arrays = kachel.load(SOURCE, name), list(map(aligned, inputs(name, sizes)))
    peers = {peer: partial(contender, peer, name, arrays) for peer in _MODULES if _can(peer, name)}
    expected = op.reference(*arrays)
    read = sum(array.nbytes for array in arrays[name in _GATHERS :])
    contenders = {KACHEL: partial(Contender, partial(op, *arrays)), **peers}
    return Setup(contenders, expected, Work(0, read, expected.nbytes))


FAMILY = Family(
    "Kernels written the plain way, with no tile loop. A name gives the sizes.",
    tuple(_MODULES),
    [
        Case(f"{name} {'x'.join(map(str, sizes))}", partial(_setup, name, sizes))
        for name, (_, *both) in CASES.items()
        for sizes in both
    ],
)
