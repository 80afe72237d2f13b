"""From a module in the LLVM dialect to machine code, to run or to read."""

from __future__ import annotations

import subprocess
from importlib.resources import files
from typing import Any

from mlir.dialects.llvm import translate_module_to_llvmir
from mlir.execution_engine import ExecutionEngine

from kachel.hardware import Hardware

OPT_LEVEL = 2


class Engine:
    """Owns machine code: an address is good for as long as its engine lives."""

    def __init__(self, module: Any, opt_level: int = OPT_LEVEL) -> None:
        self._engine = ExecutionEngine(module, opt_level=opt_level, enable_object_dump=False)

    def address(self, name: str) -> int:
        """Of MLIR's wrapper, which takes an array of pointers to the function's arguments."""
        address: int = self._engine.raw_lookup(name)
        if not address:
            raise RuntimeError(f"LLVM could not link {name}; this is a fault in Kachel")
        return address


def assembly(module: Any, hardware: Hardware) -> str:
    """What the engine would make of a module, on a machine with this description's instructions."""
    options = [f"-O{OPT_LEVEL}", f"-mtriple={hardware.isa.arch}-unknown-linux-gnu"]
    text = translate_module_to_llvmir(module.operation)
    return _run_tool("llc", options, _run_tool("opt", [*options, "-S"], text))


def _run_tool(name: str, options: list[str], text: str) -> str:
    tool = str(files("llvm") / "bin" / name)
    done = subprocess.run([tool, *options], input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{name} failed: {done.stderr}")
    return done.stdout
