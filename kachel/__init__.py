"""Kachel: a tiling language for tensor operators."""

from importlib import import_module
from typing import TYPE_CHECKING

from kachel.dsl.errors import CompileError

if TYPE_CHECKING:
    from kachel.runtime import (
        Op,
        RecompileWarning,
        compile,
        get_num_threads,
        load,
        set_num_threads,
        simulate_gpu,
    )

__all__ = [
    "CompileError",
    "Op",
    "RecompileWarning",
    "compile",
    "get_num_threads",
    "load",
    "set_num_threads",
    "simulate_gpu",
]


def __getattr__(name: str) -> object:
    """Import the runtime on first use, so that the layers below it can be imported alone."""
    if name not in __all__:
        raise AttributeError(f"module 'kachel' has no attribute {name!r}")
    globals()[name] = getattr(import_module("kachel.runtime"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: object) -> None:
    """For `%load_ext kachel`."""
    import_module("kachel.authoring.notebook").load(shell)
