"""Kachel: a tiling language for tensor operators."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from kachel.dsl.deep_stack import on_deep_stack
from kachel.errors import CompileError, InternalError

if TYPE_CHECKING:
    from kachel.runtime import Op, RecompileWarning, compile, load, simulate_gpu
    from kachel.runtime.jit.threads import get_num_threads, set_num_threads

__all__ = [
    "CompileError",
    "InternalError",
    "Op",
    "RecompileWarning",
    "compile",
    "get_num_threads",
    "load",
    "set_num_threads",
    "simulate_gpu",
]
_PACKAGES = ("build", "hardware", "ops", "runtime", "std", "torch")


def __getattr__(name: str) -> object:
    """Import the runtime on first use, so that the layers below it can be imported alone."""
    if name not in __all__ and name not in _PACKAGES:
        raise AttributeError(f"module 'kachel' has no attribute {name!r}")
    if name != "hardware" and "kachel.runtime" not in sys.modules:
        on_deep_stack(import_module)("kachel.runtime")  # So that Ctrl-C leaves no import half done.
    if name in _PACKAGES:
        return import_module(f"kachel.{name}")
    globals()[name] = getattr(import_module("kachel.runtime"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: object) -> None:
    """For `%load_ext kachel`."""
    import_module("kachel.authoring.notebook").load(shell)
