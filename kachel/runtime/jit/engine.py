"""From a module in the LLVM dialect to machine code, to run or to read."""

from __future__ import annotations

import ctypes
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mlir._mlir_libs import _mlirExecutionEngine
from mlir.execution_engine import ExecutionEngine

from kachel.lowering.codegen.llvm import LLVM_OPTIONS, OPT_LEVEL
from kachel.runtime.jit.linker import set_options
from kachel.runtime.memory import capsule_pointer


class Engine:
    """Owns machine code: an address is good for as long as its engine lives."""

    def __init__(self, module: Any, opt_level: int = OPT_LEVEL) -> None:
        set_options(*LLVM_OPTIONS)
        self._engine = ExecutionEngine(module, opt_level)

    def address(self, name: str) -> int:
        """The address of MLIR's wrapper, which takes an array of pointers to the arguments."""
        address: int = self._engine.raw_lookup(name)
        if not address:
            raise RuntimeError(f"LLVM could not link {name}; this is a fault in Kachel")
        return address

    def object_code(self) -> bytes:
        """What `Linked` can load; empty if it cannot be had.

        LLVM aborts the process if it fails to write a file, as on a full disk, so it gets a pipe.
        The pipe's reader needs the GIL, which MLIR's binding would keep, so this calls the C API.
        """
        dump = ctypes.CDLL(_mlirExecutionEngine.__file__).mlirExecutionEngineDumpToObjectFile
        engine = ctypes.c_void_p(capsule_pointer(self._engine._CAPIPtr))
        parts: list[bytes] = []
        with suppress(OSError, RuntimeError):
            reading, writing = os.pipe()
            with os.fdopen(reading, "rb") as pipe:
                reader = threading.Thread(target=lambda: parts.append(pipe.read()))
                with os.fdopen(writing, "wb"), _same_signal_handlers():
                    path = f"/dev/fd/{writing}".encode()
                    os.close(os.open(path, os.O_WRONLY))
                    reader.start()
                    dump(engine, _StringRef(path, len(path)))
                reader.join()
        return b"".join(parts)


class _StringRef(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char_p), ("length", ctypes.c_size_t))


@contextmanager
def _same_signal_handlers() -> Iterator[None]:
    """Restore signal handlers. LLVM's, installed when it first writes a file, swallow SIGUSR1."""
    sigaction = ctypes.CDLL(None).sigaction
    before = {number: ctypes.create_string_buffer(256) for number in range(1, signal.NSIG)}
    known = [number for number, action in before.items() if not sigaction(number, None, action)]
    try:
        yield
    finally:
        for number in known:
            now = ctypes.create_string_buffer(256)
            sigaction(number, None, now)
            if now.raw[:8] != before[number].raw[:8]:
                sigaction(number, before[number], None)
