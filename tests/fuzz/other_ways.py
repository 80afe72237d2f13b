"""Two more ways to run an op. Each takes the arguments by name and fills dense `outs`."""

import ctypes
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from mlir.execution_engine import ExecutionEngine
from mlir.runtime import get_ranked_memref_descriptor

from kachel.dialect.context import parse, run_passes
from kachel.runtime.export import export

UPSTREAM = (
    "convert-linalg-to-loops,expand-strided-metadata,lower-affine,convert-scf-to-cf,"
    "func.func(llvm-request-c-wrappers),convert-to-llvm,reconcile-unrealized-casts"
)
PASSING_CHECK = """func.func private @kachel.check(
    %holds: i1, %fault: index, %value: index, %start: index, %stop: index) -> i1 {
  return %holds : i1
}"""
ARM_COMPILER, ARM_EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
CAN_EMULATE_ARM = bool(shutil.which(ARM_COMPILER) and shutil.which(ARM_EMULATOR))

DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include "op.h"

static void *given(size_t bytes) {{
    void *data = malloc(bytes + 1);
    return fread(data, 1, bytes, stdin) == bytes ? data : NULL;
}}

int main(void) {{
    kachel_context context = {{0}};
    {declarations}
    if (op({arguments}, &context)) return fputs(context.message, stderr), 1;
    {results}
    return 0;
}}
"""


def suits_upstream(text):
    """It cannot link its roundings to half types or a dot product, and aborts on an `i1`."""
    return not re.search(r"f16|kachel\.dot|kachel\.unlikely|memref<i1\b", text)


def by_upstream_loops(op, arguments, outs):
    """MLIR's own lowering of the `linalg` stage. It raises no fault."""
    inputs = [arguments[name] for name in op.definition.input_names]
    arguments = arguments | {"out": outs if len(outs) > 1 else outs[0]}
    text = op.ir(**arguments, stage="linalg")
    text = text.replace("memref.alloca", "memref.alloc")  # In a loop, they would fill the stack.
    module = parse(re.sub(r"func.func private @kachel.check.*", PASSING_CHECK, text))
    run_passes(module, UPSTREAM)
    arrays = (x.view("i1") if x.dtype.char in "?B" else x for x in (*inputs, *outs))
    descriptors = [ctypes.pointer(get_ranked_memref_descriptor(array)) for array in arrays]
    params = list(map(ctypes.c_int64, op._request((), arguments).params))  # Floats as bits.
    engine = ExecutionEngine(module, opt_level=0)
    engine.invoke(op.name, *map(ctypes.pointer, descriptors + params))


def on_emulated_arm(op, arguments, outs):
    """The exported code of an op for an Arm description. It may have no `dynamic` attribute."""
    inputs = [np.array(arguments[name], order="C") for name in op.definition.input_names]
    exported = export(op, (), arguments, "op")
    arrays, words = [*inputs, *outs], []
    for number, array in enumerate(arrays):
        shape = f", (int64_t[]){{{', '.join(map(str, array.shape))}}}"
        words.append(f"a{number}{shape * bool(array.ndim)}")
    settings = {**op.definition.defaults, **arguments}
    words[len(inputs) : len(inputs)] = [repr(x) for x in settings.values() if type(x) is float]
    driver = DRIVER.format(
        declarations="".join(f"void *a{n} = given({x.nbytes});" for n, x in enumerate(arrays)),
        arguments=", ".join(words),
        results="".join(
            f"fwrite(a{n}, 1, {x.nbytes}, stdout);" for n, x in enumerate(outs, len(inputs))
        ),
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "op.o").write_bytes(exported.object)
        Path(folder, "op.h").write_text(exported.header)
        Path(folder, "main.c").write_text(driver)
        subprocess.check_call([ARM_COMPILER, "-static", "main.c", "op.o", "-lm"], cwd=folder)
        given = b"".join(array.tobytes() for array in arrays)
        data = subprocess.check_output([ARM_EMULATOR, "a.out"], input=given, cwd=folder)
    for out in outs:
        out[...] = np.frombuffer(data, out.dtype, out.size).reshape(out.shape)
        data = data[out.nbytes :]
