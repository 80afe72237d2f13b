"""Machine code from the disk cache, or else from MLIR and into the cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from kachel import hardware
from kachel.runtime import cache
from kachel.runtime.linker import Linked, LinkError

F = TypeVar("F")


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
    if found := cache.get(key):
        code, functions, facts = found
        with suppress(LinkError, OSError):
            linked = Linked(code)
            return Code({name: linked.address(name) for name in functions}, facts, linked)

    from kachel.runtime.engine import Engine

    built = build()
    engine = Engine(built.module, built.opt_level)
    addresses = {name: engine.address(name) for name in built.functions}

    def entry() -> object:
        code = engine.object_code()
        return (code, built.functions, built.facts) if code else None

    cache.put(key, entry)
    return Code(addresses, built.facts, engine)
