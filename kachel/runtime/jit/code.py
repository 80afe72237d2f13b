"""Machine code from the disk cache, or else from MLIR and into the cache."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, Generic, ParamSpec, TypeVar

from kachel import hardware
from kachel.dsl.deep_stack import on_deep_stack
from kachel.ir.nodes import deep_recursion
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
    """Decorates whatever uses the checker, the passes or LLVM."""

    @on_deep_stack
    @wraps(function)
    def locked(*args: P.args, **kwargs: P.kwargs) -> F:
        with _lock, deep_recursion():
            return function(*args, **kwargs)

    return locked


@dataclass(frozen=True)
class Build(Generic[F]):
    module: Any
    """In the LLVM dialect."""
    functions: Sequence[str]
    facts: F
    """Whatever else a user of the code needs. It is pickled."""
    opt_level: int | None = None


@dataclass(frozen=True)
class Code(Generic[F]):
    """The addresses are good for as long as this lives."""

    addresses: dict[str, int]
    facts: F
    owner: object


def code_for(key: cache.Key, build: Callable[[], Build[F]]) -> Code[F]:
    key = (*key, hardware.host().isa)  # The engine writes its wrappers for the host.
    found = cache.get(key)
    if found and (code := _linked(*found)):
        return code

    from kachel.runtime.jit.engine import Engine

    built = build()
    engine = Engine(built.module, built.opt_level)
    addresses = {name: engine.address(name) for name in built.functions}
    # An engine holds 1.5 MB, ten times as much as its object does when it is linked alone.
    entry = engine.object_code(), built.functions, built.facts
    if code := _linked(*entry):
        cache.put(key, entry)
    return code or Code(addresses, built.facts, engine)


def _linked(object_code: bytes, functions: Sequence[str], facts: F) -> Code[F] | None:
    try:
        linked = Linked(object_code)
        return Code({name: linked.address(name) for name in functions}, facts, linked)
    except (LinkError, OSError):
        return None
