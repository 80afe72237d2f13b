"""The disk cache: checked ops, predictions and machine code, which outlive their process.

A key is a tuple of everything that a value depends on. Keys are compared by their `repr`.
The compiler itself is a part of every key.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from kachel.lowering.codegen.llvm import llvm_folder
from kachel.runtime.cache.store import DiskStore

T = TypeVar("T")
Key = tuple[object, ...]

DEFAULT_BYTES = 256 << 20
_PACKAGE = Path(__file__).parents[2]


def get(key: Key) -> Any:
    """None if there is nothing under the key."""
    store = _store()
    content = store and store.read(_name(key))
    return pickle.loads(content) if content else None


def put(key: Key, value: object) -> None:
    store = _store()
    # Passes are imported late, so after an edit this process may run a mixture of two versions.
    if store and _compiler() == _COMPILER:
        with suppress(RecursionError):
            store.write(_name(key), pickle.dumps(value, pickle.HIGHEST_PROTOCOL))


def memoised(key: Key, make: Callable[[], T]) -> T:
    value: T | None = get(key)
    if value is None:
        value = make()
        put(key, value)
    return value


def is_enabled() -> bool:
    return _store() is not None


def version() -> str:
    """It differs wherever the compiler does."""
    return _name(())


def _name(key: Key) -> str:
    return hashlib.sha256(_COMPILER + ascii(key).encode()).hexdigest()


def _store() -> DiskStore | None:
    limit = os.environ.get("KACHEL_CACHE_BYTES") or str(DEFAULT_BYTES)
    if not limit.isdecimal():
        raise ValueError(f"KACHEL_CACHE_BYTES must be a whole number, not {limit!r}")
    try:
        folder = os.environ.get("KACHEL_CACHE_DIR") or _usual_folder()
        # A folder for each user lets several share the one that is named.
        private = Path(folder, f"user-{os.geteuid()}").expanduser()
    except RuntimeError:  # There is no home directory.
        return None
    return _store_at(private, int(limit)) if int(limit) and _COMPILER else None


_store_at = cache(DiskStore)


def _usual_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (caches if caches.is_absolute() else Path.home() / ".cache") / "kachel"


def _compiler() -> bytes:
    """A digest of Kachel's source and the versions that it runs on; empty if they are unknown."""
    digest = hashlib.sha256(f"{sys.version} {sys.platform} {np.__version__}".encode())
    try:
        beside = os.listdir(llvm_folder().parent)  # noqa: PTH208
        digest.update(ascii(sorted(name for name in beside if name.startswith("xtc_"))).encode())
        for name, content in _sources(str(_PACKAGE)):
            digest.update(f"{name!a} {len(content)} ".encode() + content)
    except (OSError, ImportError):
        return b""
    return digest.digest()


def _sources(folder: str) -> Iterator[tuple[str, bytes]]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(("__pycache__", ".")):
            continue
        if entry.is_dir():
            yield from _sources(entry.path)
        else:
            with open(entry.path, "rb", buffering=0) as file:  # noqa: PTH123
                yield entry.name, file.read()


_COMPILER = _compiler()
