"""An op made of calls, views and undeclared buffers, against its statements written out.

python -m benchmarks.composition [NAME...]

The results are compared, and the two ops timed in turns. The target is a ratio of at most 1.05.
"""

from __future__ import annotations

import sys
from functools import partial
from textwrap import dedent, indent
from typing import NamedTuple

import numpy as np

import kachel
from benchmarks.kernels import inputs_for, median_time

TARGET = 1.05
_ROUNDS, _SECONDS = 7, 0.02

_PARTS = """
from kachel.ops import conv2d, gather_nd

op linear(x: f32[*B, K], w: f32[K, N], bias: f32[N] = None) -> (y: f32[*B, N]):
    y[*b, n] = sum(x[*b, k] * w[k, n] for k in K)
    if bias is not None:
        y[*b, n] += bias[n]

op relu(x: f32[*B]) -> (y: f32[*B]):
    y[*b] = max(x[*b], 0)

op softmax(x: f32[*B, N]) -> (y: f32[*B, N]):
    top[*b] = max(x[*b, j] for j in N)
    e[*b, j] = exp(x[*b, j] - top[*b])
    y[*b, j] = e[*b, j] / sum(e[*b, k] for k in N)

op smooth(x: f32[H, W]) -> (y: f32[H - 2, W - 2]):
    t[i, j] = x[i, j] + 2 * x[i, j + 1] + x[i, j + 2]
    y[i, j] = t[i, j] + 2 * t[i + 1, j] + t[i + 2, j]

op add(a: f32[*B], b: f32[*B]) -> (y: f32[*B]):
    y[*i] = a[*i] + b[*i]

op row_sums(x: f32[*B, N]) -> (y: f32[*B]):
    y[*b] = sum(x[*b, j] for j in N)

op accumulate(inout total: f32[*B], x: f32[*B], *, scale: float):
    total[*b] += scale * x[*b]
"""


class Pair(NamedTuple):
    signature: str
    sizes: dict[str, int]
    composed: str
    written: str


PAIRS = {
    "perceptron": Pair(
        "(x: f32[M, K], w: f32[K, N], bias: f32[N], v: f32[N, K]) -> (y: f32[M, K])",
        {"M": 256, "K": 256, "N": 512},
        "h = linear(x, w, bias); a = relu(h); y = linear(a, v)",
        """
        a: f32[M, N]
        a[m, n] = max(sum(x[m, k] * w[k, n] for k in K) + bias[n], 0)
        y[m, k] = sum(a[m, n] * v[n, k] for n in N)""",
    ),
    "classifier": Pair(
        "(x: f32[M, K], w: f32[K, N], bias: f32[N]) -> (y: f32[M, N])",
        {"M": 512, "K": 64, "N": 1000},
        "h = linear(x, w, bias); y = softmax(h)",
        """
        h: f32[M, N]; top: f32[M]; e: f32[M, N]
        h[m, n] = sum(x[m, k] * w[k, n] for k in K) + bias[n]
        top[m] = max(h[m, n] for n in N)
        e[m, n] = exp(h[m, n] - top[m])
        y[m, n] = e[m, n] / sum(e[m, k] for k in N)""",
    ),
    "convolution": Pair(
        "(x: f32[1, C, H, W], w: f32[C, C, 3, 3], bias: f32[C]) -> (y: f32[1, C, H, W])",
        {"C": 32, "H": 56, "W": 56},
        "h = conv2d(x, w, bias, padding=1); s = add(h, x); y = relu(s)",
        """
        y[n, o, i, j] = max(sum(
            (x[n, c, i + r - 1, j + s - 1] ?? 0) * w[o, c, r, s] for c in C, r in 3, s in 3
        ) + bias[o] + x[n, o, i, j], 0)""",
    ),
    "stencils": Pair(
        "(x: f32[H, W]) -> (y: f32[H - 4, W - 4])",
        {"H": 1080, "W": 1920},
        "once = smooth(x); y = smooth(once)",
        """
        t: f32[H, W - 2]; once: f32[H - 2, W - 2]; u: f32[H - 2, W - 4]
        t[i, j] = x[i, j] + 2 * x[i, j + 1] + x[i, j + 2]
        once[i, j] = t[i, j] + 2 * t[i + 1, j] + t[i + 2, j]
        u[i, j] = once[i, j] + 2 * once[i, j + 1] + once[i, j + 2]
        y[i, j] = u[i, j] + 2 * u[i + 1, j] + u[i + 2, j]""",
    ),
    "slices": Pair(
        "(x: f32[H, W]) -> (y: f32[H - 1, W // 2])",
        {"H": 500, "W": 1000},
        "y = add(x[1:, : W // 2 * 2 : 2], x[: H - 1, 1 : W // 2 * 2 : 2])",
        "y[i, j] = x[i + 1, 2 * j] + x[i, 2 * j + 1]",
    ),
    "heads": Pair(
        "(x: f32[M, N]) -> (y: f32[M, N])",
        {"M": 500, "N": 1024},
        "reshape(y, M, 8, N // 8) = softmax(reshape(x, M, 8, N // 8))",
        """
        D = N // 8
        top: f32[M, 8]; e: f32[M, 8, D]
        top[m, h] = max(x[m, h * D + d] for d in D)
        e[m, h, d] = exp(x[m, h * D + d] - top[m, h])
        y[m, h * D + d] = e[m, h, d] / sum(e[m, h, k] for k in D) for h in 8, d in D""",
    ),
    "flattened": Pair(
        "(x: f32[M, C, H, W], w: f32[K, N]) -> (y: f32[M, N])",
        {"M": 64, "C": 16, "H": 7, "W": 7, "K": 784, "N": 256},
        "y = linear(reshape(x, M, K), w)",
        """
        y[m, n] = sum(
            x[m, c, i, j] * w[(c * H + i) * W + j, n] for c in C, i in H, j in W
        )""",
    ),
    "rows in a loop": Pair(
        "(x: f32[M, N]) -> (y: f32[M, N])",
        {"M": 500, "N": 1000},
        "parallel m in M: y[m] = softmax(x[m])",
        """
        parallel m in M:
            e: f32[N]
            top = max(x[m, j] for j in N)
            e[j] = exp(x[m, j] - top)
            y[m, j] = e[j] / sum(e[k] for k in N)""",
    ),
    "in place": Pair(
        "(a: f32[M, N], b: f32[M, N]) -> (y: f32[M, N])",
        {"M": 500, "N": 1000},
        "y = a; accumulate(y, b, scale=0.5)",
        "y[i, j] = a[i, j]; y[i, j] += 0.5 * b[i, j]",
    ),
    "lookup": Pair(
        "(table: f32[V, C], ids: i64[P, 1]) -> (y: f32[P])",
        {"V": 100, "C": 128, "P": 10_000},
        "rows = gather_nd(table, ids); y = row_sums(rows)",
        """
        rows: f32[P, C]
        rows[p, c] = table[ids[p, 0] + V if ids[p, 0] < 0 else ids[p, 0], c]
        y[p] = sum(rows[p, c] for c in C)""",
    ),
}


def ops_of(pair: Pair) -> list[kachel.Op]:
    bodies = (indent(dedent(body), "    ") for body in (pair.composed, pair.written))
    return [kachel.compile(f"{_PARTS}\nop f{pair.signature}:\n{body}", "f") for body in bodies]


def main(names: list[str]) -> None:
    print("| case | composed, µs | written out, µs | ratio |\n|---|--:|--:|--:|")
    met = 0
    for name in names:
        inputs = inputs_for(PAIRS[name].signature, PAIRS[name].sizes)
        calls = [partial(op, *inputs) for op in ops_of(PAIRS[name])]
        np.testing.assert_allclose(calls[0](), calls[1](), rtol=1e-4, err_msg=name)
        rounds = [[median_time(call, _SECONDS) for call in calls] for _ in range(_ROUNDS)]
        composed, written = map(min, *rounds)
        met += composed <= TARGET * written
        print(f"| {name} | {composed * 1e6:.0f} | {written * 1e6:.0f} | {composed / written:.2f} |")
    print(f"\n{met} of {len(names)} cases are within {TARGET}.")


if __name__ == "__main__":
    main(sys.argv[1:] or list(PAIRS))
