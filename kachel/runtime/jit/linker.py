"""Loads object code that MLIR's execution engine made earlier, with LLVM's own JIT and no MLIR."""

from __future__ import annotations

import ctypes
import platform
import weakref
from ctypes import byref, c_size_t, c_void_p
from functools import cache

from kachel.lowering.codegen.llvm import llvm_folder


class LinkError(RuntimeError):
    pass


class Linked:
    """Owns machine code, like an `Engine`. Damaged code would crash the process."""

    def __init__(self, code: bytes) -> None:
        llvm = _llvm()
        self._jit = jit = c_void_p()
        _require(llvm.LLVMOrcCreateLLJIT(byref(jit), None))
        weakref.finalize(self, lambda: _require(llvm.LLVMOrcDisposeLLJIT(jit))).atexit = False
        buffer = llvm.LLVMCreateMemoryBufferWithMemoryRangeCopy(code, c_size_t(len(code)), b"")
        library = llvm.LLVMOrcLLJITGetMainJITDylib(jit)
        _require(llvm.LLVMOrcLLJITAddObjectFile(jit, c_void_p(library), c_void_p(buffer)))

    def address(self, name: str) -> int:
        """The address of MLIR's wrapper, which takes an array of pointers to the arguments."""
        address = ctypes.c_uint64()
        _require(_llvm().LLVMOrcLLJITLookup(self._jit, byref(address), f"_mlir_{name}".encode()))
        return address.value


@cache
def set_options(*options: str) -> None:
    """Set LLVM's command-line options, for all that this process compiles from now on."""
    words = [word.encode() for word in ("kachel", *options)]
    _llvm().LLVMParseCommandLineOptions(len(words), (ctypes.c_char_p * len(words))(*words), b"")


@cache
def _llvm() -> ctypes.PyDLL:
    """Calls into it keep the GIL, so no thread forks while another is inside LLVM."""
    suffix = "dylib" if platform.system() == "Darwin" else "so"
    llvm = ctypes.PyDLL(str(llvm_folder() / "lib" / f"libLLVM.{suffix}"))
    target = "X86" if platform.machine() == "x86_64" else "AArch64"
    for part in ("TargetInfo", "Target", "TargetMC"):
        llvm[f"LLVMInitialize{target}{part}"]()
    for name in (
        "CreateMemoryBufferWithMemoryRangeCopy",
        "OrcCreateLLJIT",
        "OrcDisposeLLJIT",
        "OrcLLJITAddObjectFile",
        "OrcLLJITGetMainJITDylib",
        "OrcLLJITLookup",
    ):
        getattr(llvm, f"LLVM{name}").restype = c_void_p
    return llvm


def _require(error: int | None) -> None:
    if error:
        _llvm().LLVMConsumeError(c_void_p(error))
        raise LinkError("LLVM could not link the object code")
