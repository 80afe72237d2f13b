"""Compiling and calling ops. MLIR is imported when the first one is lowered, not before."""

from importlib import import_module

from kachel.runtime.gpu import simulate_gpu
from kachel.runtime.jit.threads import get_num_threads, set_num_threads
from kachel.runtime.memory import empty
from kachel.runtime.op import Op, compile, load
from kachel.runtime.tensors import takes_tensors
from kachel.runtime.variants import RecompileWarning

__all__ = [
    "Op",
    "RecompileWarning",
    "compile",
    "empty",
    "get_num_threads",
    "load",
    "set_num_threads",
    "simulate_gpu",
    "takes_tensors",
]


def __getattr__(name: str) -> object:
    """`export` needs MLIR, so it is imported on first use."""
    if name != "export":
        raise AttributeError(f"module 'kachel.runtime' has no attribute {name!r}")
    return import_module("kachel.runtime.export")
