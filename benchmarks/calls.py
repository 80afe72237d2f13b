"""What a call costs beyond its arithmetic: the overhead of each, and compiling for the first."""

from __future__ import annotations

import io
import os
import subprocess
import sys
import tempfile
from functools import partial
from importlib import import_module

import numpy as np

import kachel
from benchmarks.case import KACHEL, Case, Contender, Family, Setup, random_array
from benchmarks.linear import SOURCE, with_numpy
from benchmarks.peers import NUMBA, NUMPY
from kachel.runtime.memory import Array

_ADD = """
op add(a: f32[N], b: f32[N]) -> (y: f32[N]):
    y[i] = a[i] + b[i]
"""

_FRESH_PROCESS = """
import io, sys
import numpy as np
{definition}
operands = np.load(io.BytesIO(sys.stdin.buffer.read())).values()
sys.stdout.buffer.write(linear(*operands).tobytes())
"""

_KACHEL_LINEAR = """
import kachel
kachel.set_num_threads(int(sys.argv[1]))
linear = kachel.load(sys.argv[2])
"""

_NUMBA_LINEAR = """
import numba

@numba.njit(parallel=True)
def linear(x, w, bias):
    y = np.empty((x.shape[0], w.shape[1]), np.float32)
    for m in numba.prange(x.shape[0]):
        for n in range(w.shape[1]):
            total = np.float32(0)
            for k in range(x.shape[1]):
                total += x[m, k] * w[k, n]
            y[m, n] = max(total + bias[n], np.float32(0))
    return y
"""


def _small_call() -> Setup:
    a, b = random_array(0, 8), random_array(1, 8)
    contenders = {
        KACHEL: lambda: Contender(partial(kachel.compile(_ADD), a, b)),
        NUMPY: lambda: Contender(partial(np.add, a, b)),
    }
    return Setup(dict(contenders), a + b)


def _in_fresh_process(package: str, definition: str, *operands: Array) -> Contender:
    import_module(package)
    stored = io.BytesIO()
    np.savez(stored, *operands)
    script = _FRESH_PROCESS.format(definition=definition)
    command = [sys.executable, "-c", script, str(kachel.get_num_threads()), str(SOURCE)]

    def call() -> bytes:
        with tempfile.TemporaryDirectory() as cache:
            environment = {**os.environ, "KACHEL_CACHE_DIR": cache}
            return subprocess.check_output(command, input=stored.getvalue(), env=environment)

    return Contender(call, lambda data: np.frombuffer(data, "f4").reshape(len(operands[0]), -1))


def _first_call(size: int = 256) -> Setup:
    operands = random_array(0, size, size), random_array(1, size, size), random_array(2, size)
    return Setup(
        {
            KACHEL: partial(_in_fresh_process, "kachel", _KACHEL_LINEAR, *operands),
            NUMBA: partial(_in_fresh_process, "numba", _NUMBA_LINEAR, *operands),
        },
        with_numpy(*(operand.astype(np.float64) for operand in operands)),
    )


FAMILY = Family(
    "A small call is met within twice the time of np.add. A first call, timed as a whole process "
    "with an empty cache, is met ahead of Numba.",
    (NUMPY, NUMBA),
    [
        Case("add of 8 elements", _small_call, target=0.5),
        Case("first call of linear", _first_call, target=1.0),
    ],
)
