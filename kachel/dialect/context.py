"""MLIR contexts that know the `tile` dialect."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from typing import Any

from mlir import ir
from mlir._mlir_libs._mlir import globals as bindings
from mlir._mlir_libs._mlirDialectsIRDL import load_dialects
from mlir.passmanager import PassManager

_TILE_DIALECT = resources.files(__package__).joinpath("tile.mlir").read_text(encoding="utf-8")


def new_context() -> Any:
    """A context for one compilation. It starts no threads, which a forked child would wait for."""
    context = ir.Context(load_on_create_dialects=[])
    context.enable_multithreading(False)
    return context


def parse(text: str) -> Any:
    """The verified module of any stage's text, in a new context."""
    context = new_context()
    if '"tile.' in text:
        load_dialects(ir.Module.parse(_TILE_DIALECT, context))
    return ir.Module.parse(text, context)


def run_passes(module: Any, pipeline: str) -> None:
    PassManager.parse(f"builtin.module({pipeline})", module.context).run(module.operation)


@contextmanager
def plain_operations() -> Iterator[None]:
    """Keep the bindings from importing a class for each op that is looked at, which takes 0.1 s."""
    searched = bindings.dialect_search_modules
    bindings.dialect_search_modules = []
    try:
        yield
    finally:
        bindings.dialect_search_modules = searched
