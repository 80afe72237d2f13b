"""Machine code from the disk cache, or else from MLIR and into the cache."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from kachel import hardware
from kachel.dsl.deep_stack import on_deep_stack
from kachel.ir.nodes import deep_recursion
from kachel.lowering.codegen.llvm import OPT_LEVEL
from kachel.runtime import cache
from kachel.runtime.jit.linker import Linked, LinkError

F = TypeVar("F")
P = ParamSpec("P")

_lock = threading.RLock()
"""Only one thread at a time checks, lowers or compiles."""
# No child starts halfway through a compilation.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def compiles(function: Callable[P, F]) -> Callable[P, F]:
    """Run a function under the compiler's lock. For all that uses the checker, passes or LLVM."""

    @on_deep_stack
    @wraps(function)
    def locked(*args: P.args, **kwargs: P.kwargs) -> F:
        with _lock, deep_recursion(), _without_gc():
            return function(*args, **kwargs)

    return locked


@contextmanager
def _without_gc() -> Iterator[None]:
    """The compiler makes many objects and few cycles: collecting would take a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


Build = tuple[Any, Sequence[str], F]
"""A module in the LLVM dialect, the functions to look up, and metadata to cache with the code."""


class Code(NamedTuple, Generic[F]):
    addresses: dict[str, int]
    metadata: F
    owner: object
    """The addresses are valid for as long as it lives."""


def code_for(key: cache.Key, build: Callable[[], Build[F]], opt_level: int = OPT_LEVEL) -> Code[F]:
    key = (*key, hardware.host().isa)  # The engine writes its wrappers for the host.
    if (found := cache.get(key)) and (code := _linked(*found)):
        return code

    from kachel.runtime.jit.engine import Engine

    module, functions, metadata = build()
    engine = Engine(module, opt_level)
    addresses = {name: engine.address(name) for name in functions}
    # Link the object again and drop the engine, which holds 1.5 MB: ten times as much.
    if code := _linked(object_code := engine.object_code(), functions, metadata):
        cache.put(key, (object_code, functions, metadata))
    return code or Code(addresses, metadata, engine)


def _linked(object_code: bytes, functions: Sequence[str], metadata: F) -> Code[F] | None:
    try:
        linked = Linked(object_code)
        return Code({name: linked.address(name) for name in functions}, metadata, linked)
    except (LinkError, OSError):
        return None
