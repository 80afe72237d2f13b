"""From a module in the NVVM dialect to PTX."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import Any

from mlir import ir
from mlir.dialects.llvm import translate_module_to_llvmir

from kachel.dialect.context import plain_operations, run_passes
from kachel.hardware import Isa
from kachel.lowering.codegen.llvm import run_tool

_TO_NVVM = (
    "convert-scf-to-cf",
    "convert-gpu-to-nvvm{use-bare-ptr-memref-call-conv=true}",
    "reconcile-unrealized-casts",
)
_LIBDEVICE = "nvvm/libdevice/libdevice.10.bc"
_INTRINSICS = {
    f"__nv_{name}{suffix}": f"llvm.{name}.{type}".replace("rint", "roundeven")
    for name in ("fma", "sqrt", "fabs", "rint", "floor", "ceil", "copysign")
    for suffix, type in (("f", "f32"), ("", "f64"))
}
"""What the conversion would call in libdevice, although each is one instruction."""
_LAYOUT = "e-p6:32:32-i64:64-i128:128-i256:256-v16:16-v32:32-n16:32:64"
"""LLVM's data layout for `nvptx64`. Without it, each `i64` would be read in two halves."""
_SHIFT = re.compile(r"(%\S+) = ((?:shl|lshr)[a-z ]* i(16|32|64) \S+, (?:%[\w.]+|15\b|31\b))")


def _opaque_shift(shift: re.Match[str]) -> str:
    """Hide a shift from LLVM 22's instruction selection, behind an inline `mov`.

    That drops the range test on a 64-bit count, and miscompiles a widened shift into the sign bit.
    This edits the output of `opt`, as it and libdevice add shifts that the MLIR does not have.
    """
    name, operation, bits = shift.groups()
    kind, raw = {"16": "h", "32": "r", "64": "l"}[bits], f"%shifted.{shift.start()}"
    move = f'asm "mov.b{bits} $0, $1;", "={kind},{kind}"(i{bits} {raw}) memory(none)'
    return f"{raw} = {operation}\n{name} = call i{bits} {move}"


def missing_from(ptx: str) -> list[str]:
    """The functions of libdevice that some code calls, and lacks."""
    return sorted(set(re.findall(r"^\.extern \.func .*?\b__nv_(\w+)", ptx, re.MULTILINE)))


@plain_operations()
def to_nvvm(module: Any) -> None:
    run_passes(module, f"gpu.module({','.join(_TO_NVVM)})")
    symbols = list(module.body.operations[0].regions[0].blocks[0].operations)
    for symbol in symbols:
        if intrinsic := _INTRINSICS.get(name := symbol.attributes["sym_name"].value):
            ir.SymbolTable.set_symbol_name(symbol, intrinsic)
            for function in symbols:
                ir.SymbolTable.replace_all_symbol_uses(name, intrinsic, function)


def ptx_of(module: Any, isa: Isa) -> str:
    """Without libdevice, the maths functions that need it are left undefined."""
    kernels = module.body.operations[0].operation
    kernels.attributes["llvm.data_layout"] = ir.StringAttr.get(_LAYOUT, module.context)
    text = translate_module_to_llvmir(kernels)
    code = f'target triple = "nvptx64-nvidia-cuda"\n{text}'.encode()
    if "@__nv_" in text and (library := libdevice()):
        code = run_tool("llvm-link", ["-", str(library), "--only-needed", "--internalize"], code)
    target = ["-O3", f"-mcpu={isa.cpu}", *(f"-mattr=+{feature}" for feature in isa.features)]
    code = _SHIFT.sub(_opaque_shift, run_tool("opt", [*target, "-S"], code).decode()).encode()
    # Only the multiply-adds that the language promises may be fused.
    return run_tool("llc", [*target, "-nvptx-fma-level=0"], code).decode()


def libdevice() -> Path | None:
    """From NVIDIA's wheel, or else from a CUDA toolkit."""
    wheels = (found for folder in sys.path for found in Path(folder).glob(f"nvidia/*/{_LIBDEVICE}"))
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", _LIBDEVICE)
    return next(wheels, toolkit if toolkit.is_file() else None)
