"""What a call costs beyond its arithmetic: overhead, compiling, and steps that work in place."""

from __future__ import annotations

import io
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import count, cycle, starmap
from typing import Any

import numpy as np

import kachel
from benchmarks.case import KACHEL, Case, Contender, Family, Setup, Work, random_array
from benchmarks.linear import SOURCE, with_numpy
from benchmarks.peers import NUMBA, NUMPY, PYTORCH, pytorch, tensor
from kachel.runtime.memory import Array

_ADD = """
op add(a: f32[N], b: f32[N]) -> (y: f32[N]):
    y[i] = a[i] + b[i]
"""

_ADAM = """
op adam(inout p: T[*B], inout m: T[*B], inout v: T[*B], g: T[*B], step: i64, *,
        rate: float = 1e-3, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8):
    T in (f32, f64, bf16)
    size = rate / (1 - beta1 ** step)
    scale = 1 / sqrt(1 - beta2 ** step)
    m[*b] = beta1 * m[*b] + (1 - beta1) * g[*b]
    v[*b] = beta2 * v[*b] + (1 - beta2) * g[*b] * g[*b]
    p[*b] -= size * m[*b] / (sqrt(v[*b]) * scale + epsilon)
"""

_DECODE = """
op decode(inout k: f32[H, S, D], inout v: f32[H, S, D], q: f32[H, D], key: f32[H, D],
          value: f32[H, D]{parameter}) -> (y: f32[H, D]):
    {length}
    k[h, at, d] = key[h, d]
    v[h, at, d] = value[h, d]
    score[h, t] = sum(q[h, d] * k[h, t, d] for d in D) / sqrt(D) for t in at + 1
    top[h] = max(score[h, t] for t in at + 1)
    e[h, t] = exp(score[h, t] - top[h]) for t in at + 1
    y[h, d] = sum(e[h, t] * v[h, t, d] for t in at + 1) / sum(e[h, t] for t in at + 1)
"""
_LENGTH_AS = {
    "a scalar": {"parameter": ", at: i64", "length": "pass"},
    "an attribute": {"parameter": ", at: int", "length": "dynamic at in range(4096)"},
    "a view": {"parameter": "", "length": "dynamic S in range(1, 4097); at = S - 1"},
}
_FUSED_KERNEL = "PyTorch's kernel"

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


def _adam(*shape: int) -> Setup:
    """Each call is the next step. PyTorch's kernel is its optimiser's, without the bookkeeping."""
    gradient = random_array(1, *shape)

    def state() -> list[Array]:
        p, m, v = (random_array(0, *shape) for _ in range(3))
        m[...] = v[...] = 0
        return [p, m, v]

    def with_kachel() -> Contender:
        steps = map(partial(kachel.compile(_ADAM), *(arrays := state()), gradient), count(1))
        return Contender(steps.__next__, lambda _: arrays[0] - start)

    def with_optimiser() -> Contender:
        p = tensor(state()[0])
        p.grad = tensor(gradient)
        return Contender(pytorch().optim.Adam([p], fused=True).step, lambda _: p.numpy() - start)

    def with_kernel() -> Contender:
        torch, (p, m, v), step = pytorch(), map(tensor, state()), np.zeros((), np.float32)
        operands: list[list[Any]] = [[p], [tensor(gradient)], [m], [v], [], [tensor(step)]]
        options = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8}

        def call() -> None:
            step[()] += 1
            torch._fused_adam_(*operands, **options, amsgrad=False, maximize=False)

        return Contender(call, lambda _: p.numpy() - start)

    start, exact = state()[0], gradient.astype(np.float64)
    return Setup(
        {KACHEL: with_kachel, PYTORCH: with_optimiser, _FUSED_KERNEL: with_kernel},
        -1e-3 * exact / (np.abs(exact) + 1e-8),
        Work(13 * gradient.size, 4 * gradient.nbytes, 3 * gradient.nbytes),
        tolerance=5e-4,  # The change is a thousandth of the parameter that it is rounded to.
    )


def _decode(spelling: str, heads: int, depth: int, tokens: int) -> Setup:
    """Each call has another length than the one before, in turn the eight up to `tokens`."""
    k, v = random_array(0, heads, 4096, depth), random_array(1, heads, 4096, depth)
    rows = [random_array(seed, heads, depth) for seed in (2, 3, 4)]
    positions = range(tokens - 1, tokens - 9, -1)

    def in_turn(step: Callable[..., Any], calls: list[tuple[Any, ...]]) -> Contender:
        return Contender(starmap(step, cycle(calls)).__next__)

    def with_kachel() -> Contender:
        op, own = kachel.compile(_DECODE.format(**_LENGTH_AS[spelling])), (k.copy(), v.copy())
        if spelling == "a view":
            return in_turn(op, [(*(x[:, : at + 1] for x in own), *rows) for at in positions])
        return in_turn(op, [(*own, *rows, at) for at in positions])

    def by_numpy(k: Array, v: Array, q: Array, key: Array, value: Array) -> Any:
        k[:, -1], v[:, -1] = key, value
        score = (k @ q[..., None])[..., 0] * depth**-0.5
        e = np.exp(score - score.max(1, keepdims=True))
        return (e[:, None] @ v)[:, 0] / e.sum(1, keepdims=True)

    def with_pytorch() -> Contender:
        attend = pytorch().nn.functional.scaled_dot_product_attention
        own, (q, key, value) = [tensor(x[None].copy()) for x in (k, v)], map(tensor, rows)

        def step(k: Any, v: Any, q: Any) -> Any:
            k[0, :, -1], v[0, :, -1] = key, value
            return attend(q, k, v)

        calls = [(*(x[:, :, : at + 1] for x in own), q[None, :, None]) for at in positions]
        return replace(in_turn(step, calls), to_numpy=lambda y: y.numpy()[0, :, 0])

    own = k.copy(), v.copy()
    views = [(*(x[:, : at + 1] for x in own), *rows) for at in positions]
    return Setup(
        {KACHEL: with_kachel, NUMPY: partial(in_turn, by_numpy, views), PYTORCH: with_pytorch},
        by_numpy(*(x.astype(np.float64) for x in views[0])),
    )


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
    "with an empty cache, is met ahead of Numba. A step of decoding has a new length in every "
    "call, so the shortest show what such a call costs.",
    (NUMPY, NUMBA, PYTORCH, _FUSED_KERNEL),
    [
        Case("add of 8 elements", _small_call, target=0.5),
        Case("first call of linear", _first_call, target=1.0),
        *(
            Case("decode {}x{}, up to {} as {}".format(*sizes, how), partial(_decode, how, *sizes))
            for sizes in ((1, 8, 8), (8, 64, 1024))
            for how in _LENGTH_AS
        ),
        *(
            Case(f"Adam {'x'.join(map(str, shape))}", partial(_adam, *shape))
            for shape in ((768,), (64, 64, 3, 3), (768, 768), (4096, 4096))
        ),
    ],
)
