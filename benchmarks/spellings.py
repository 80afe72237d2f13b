"""Equivalent spellings of one kernel should take equally long.

python -m benchmarks.spellings [--check] [NAME...]

Each set's results are compared, and its spellings timed in turns. The target is a slowest spelling
within 1.3 times the fastest. `--check` only compiles and compares.
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks.kernels import compiled, inputs_for, median_time
from kachel.runtime.call.results import as_tuple

TARGET = 1.3
_ROUNDS, _SECONDS = 3, 0.008


@dataclass(frozen=True)
class Spellings:
    signature: str
    sizes: dict[str, int]
    bodies: dict[str, str]


def spellings(signature: str, sizes: dict[str, int], **bodies: str) -> Spellings:
    return Spellings(signature, sizes, bodies)


_PRODUCT = "(a: f32[M, K], b: f32[K, N]) -> (y: f32[M, N])"
_SQUARES = "(a: f32[N, N], b: f32[N, N]) -> (y: f32[N, N])"
_MAP = "(x: f32[M, N]) -> (y: f32[M, N])"
_ROWS = "(x: f32[M, N]) -> (y: f32[M])"
_CUBE = {"M": 256, "K": 256, "N": 256}
_PLANE = {"M": 500, "N": 1000}

SETS = {
    "product": spellings(
        _PRODUCT,
        _CUBE,
        sum="y[m, n] = sum(a[m, k] * b[k, n] for k in K)",
        update="y[m, n] += a[m, k] * b[k, n] for k in K",
        parallel="parallel m in M, n in N: y[m, n] = sum(a[m, k] * b[k, n] for k in K)",
        rank_one="for k in K: y[m, n] += a[m, k] * b[k, n]",
        loops="for m in M, n in N, k in K: y[m, n] += a[m, k] * b[k, n]",
        scalar="""
            for m in M, n in N:
                total = 0.0
                for k in K: total += a[m, k] * b[k, n]
                y[m, n] = total""",
    ),
    "scaled product": spellings(
        _PRODUCT,
        _CUBE,
        outside="y[m, n] = 0.3 * sum(a[m, k] * b[k, n] for k in K)",
        first="y[m, n] = sum(0.3 * a[m, k] * b[k, n] for k in K)",
        last="y[m, n] = sum(a[m, k] * b[k, n] * 0.3 for k in K)",
        divided="y[m, n] = sum(a[m, k] * b[k, n] / (1 / 0.3) for k in K)",
    ),
    "weighted product": spellings(
        "(a: f32[M, K], w: f32[K], b: f32[K, N]) -> (y: f32[M, N])",
        _CUBE,
        middle="y[m, n] = sum(a[m, k] * w[k] * b[k, n] for k in K)",
        last="y[m, n] = sum(a[m, k] * b[k, n] * w[k] for k in K)",
        staged="""
            t: f32[M, K]
            t[m, k] = a[m, k] * w[k]
            y[m, n] = sum(t[m, k] * b[k, n] for k in K)""",
    ),
    "guarded product": spellings(
        "(a: f32[M, K], b: f32[K, N], keep: i32[K]) -> (y: f32[M, N])",
        _CUBE,
        filter="y[m, n] = sum(a[m, k] * b[k, n] for k in K if keep[k] > 9)",
        choice="y[m, n] = sum(a[m, k] * b[k, n] if keep[k] > 9 else 0 for k in K)",
        factor="y[m, n] = sum((a[m, k] if keep[k] > 9 else 0) * b[k, n] for k in K)",
    ),
    "nested sums": spellings(
        "(a: f32[M, G, K], b: f32[G, K, N]) -> (y: f32[M, N])",
        {"M": 256, "G": 8, "K": 32, "N": 256},
        flat="y[m, n] = sum(a[m, g, k] * b[g, k, n] for g in G, k in K)",
        nested="y[m, n] = sum(sum(a[m, g, k] * b[g, k, n] for k in K) for g in G)",
        swapped="y[m, n] = sum(sum(a[m, g, k] * b[g, k, n] for g in G) for k in K)",
        loop="for g in G: y[m, n] += sum(a[m, g, k] * b[g, k, n] for k in K)",
    ),
    "scaled groups": spellings(
        "(w: i8[N, G, K], scale: f32[N, G], x: f32[G, K]) -> (y: f32[N])",
        {"N": 1024, "G": 16, "K": 64},
        flat="y[n] = sum(f32(w[n, g, k]) * scale[n, g] * x[g, k] for g in G, k in K)",
        nested="y[n] = sum(scale[n, g] * sum(f32(w[n, g, k]) * x[g, k] for k in K) for g in G)",
    ),
    "bilinear form": spellings(
        "(u: f32[M], a: f32[M, N], v: f32[N]) -> (y: f32)",
        _PLANE,
        flat="y = sum(u[i] * a[i, j] * v[j] for i in M, j in N)",
        rows="y = sum(u[i] * sum(a[i, j] * v[j] for j in N) for i in M)",
        columns="y = sum(v[j] * sum(a[i, j] * u[i] for i in M) for j in N)",
    ),
    "total": spellings(
        "(x: f32[M, N]) -> (y: f32)",
        _PLANE,
        flat="y = sum(x[i, j] for i in M, j in N)",
        transposed="y = sum(x[i, j] for j in N, i in M)",
        nested="y = sum(sum(x[i, j] for j in N) for i in M)",
        parallel="parallel i in M, j in N: y += x[i, j]",
    ),
    "guarded sum": spellings(
        _ROWS,
        _PLANE,
        filter="y[i] = sum(x[i, j] for j in N if x[i, j] > 0.5)",
        choice="y[i] = sum(x[i, j] if x[i, j] > 0.5 else 0 for j in N)",
        factor="y[i] = sum(x[i, j] * (x[i, j] > 0.5) for j in N)",
    ),
    "masked rows": spellings(
        "(x: f32[M, N], keep: i32[M]) -> (y: f32[M])",
        _PLANE,
        choice="y[i] = sum(x[i, j] for j in N) if keep[i] > 9 else 0",
        filter="y[i] = sum(x[i, j] for j in N) for i in M if keep[i] > 9",
        factor="y[i] = sum(x[i, j] for j in N) * (keep[i] > 9)",
        branch="""
            parallel i in M:
                if keep[i] > 9: y[i] = sum(x[i, j] for j in N)""",
    ),
    "column sums": spellings(
        "(x: f32[M, N]) -> (y: f32[N])",
        _PLANE,
        sum="y[j] = sum(x[i, j] for i in M)",
        update="y[j] += x[i, j] for i in M",
        loop="for i in M: y[j] += x[i, j]",
        columns="parallel j in N: y[j] = sum(x[i, j] for i in M)",
    ),
    "row maxima": spellings(
        "(x: f32[M, N]) -> (y: f32[M] = -inf)",
        _PLANE,
        max="y[i] = max(x[i, j] for j in N)",
        update="y[i] max= x[i, j] for j in N",
        loops="for i in M, j in N: y[i] = max(y[i], x[i, j])",
    ),
    "matrix by vector": spellings(
        "(a: f32[M, N], x: f32[N]) -> (y: f32[M])",
        _PLANE,
        sum="y[i] = sum(a[i, j] * x[j] for j in N)",
        loop="for i in M: y[i] = sum(a[i, j] * x[j] for j in N)",
        parallel="""
            parallel i in M:
                total = sum(a[i, j] * x[j] for j in N)
                y[i] = total""",
    ),
    "gram": spellings(
        "(x: f32[K, N]) -> (y: f32[N, N])",
        {"K": 400, "N": 400},
        full="y[i, j] = sum(x[k, i] * x[k, j] for k in K)",
        chained="y[i, j] = y[j, i] = sum(x[k, i] * x[k, j] for k in K) for i in N, j in i + 1",
        mirrored="""
            low: f32[N, N]
            low[i, j] = sum(x[k, i] * x[k, j] for k in K) for i in N, j in i + 1
            y[i, j] = low[i, j] if j <= i else low[j, i]""",
    ),
    "distances": spellings(
        "(x: f32[N, D]) -> (y: f32[N, N])",
        {"N": 400, "D": 128},
        power="y[i, j] = sqrt(sum((x[i, d] - x[j, d]) ** 2 for d in D))",
        product="y[i, j] = sqrt(sum((x[i, d] - x[j, d]) * (x[i, d] - x[j, d]) for d in D))",
        guarded="y[i, j] = 0 if i == j else sqrt(sum((x[i, d] - x[j, d]) ** 2 for d in D))",
    ),
    "triangle of results": spellings(
        _SQUARES,
        {"N": 384},
        range="y[i, j] = sum(a[i, k] * b[k, j] for k in N) for i in N, j in i + 1",
        columns="y[i, j] = sum(a[i, k] * b[k, j] for k in N) for j in N, i in range(j, N)",
        filter="y[i, j] = sum(a[i, k] * b[k, j] for k in N) for i in N, j in N if j <= i",
        choice="y[i, j] = sum(a[i, k] * b[k, j] for k in N) if j <= i else 0",
        loop="parallel i in N: y[i, j] = sum(a[i, k] * b[k, j] for k in N) for j in i + 1",
    ),
    "triangle of terms": spellings(
        _SQUARES,
        {"N": 384},
        range="y[i, j] = sum(a[i, k] * b[k, j] for k in i + 1)",
        filter="y[i, j] = sum(a[i, k] * b[k, j] for k in N if k <= i)",
        choice="y[i, j] = sum(a[i, k] * b[k, j] if k <= i else 0 for k in N)",
        update="y[i, j] += a[i, k] * b[k, j] for i in N, j in N, k in i + 1",
    ),
    "triangle by vector": spellings(
        "(a: f32[N, N], x: f32[N]) -> (y: f32[N])",
        {"N": 1000},
        range="y[i] = sum(a[i, j] * x[j] for j in i + 1)",
        filter="y[i] = sum(a[i, j] * x[j] for j in N if j <= i)",
        parallel="parallel i in N: y[i] = sum(a[i, j] * x[j] for j in i + 1)",
    ),
    "band": spellings(
        "(a: f32[N, N], x: f32[N]) -> (y: f32[N])",
        {"N": 2000},
        range="y[i] = sum(a[i, j] * x[j] for j in range(max(i - 50, 0), min(i + 51, N)))",
        filter="y[i] = sum(a[i, j] * x[j] for j in N if i - 50 <= j <= i + 50)",
        distance="y[i] = sum(a[i, j] * x[j] for j in N if abs(i - j) <= 50)",
    ),
    "upper triangle": spellings(
        _MAP,
        _PLANE,
        range="y[i, j] = x[i, j] for i in M, j in range(i, N)",
        filter="y[i, j] = x[i, j] for i in M, j in N if j >= i",
        choice="y[i, j] = x[i, j] if j >= i else 0",
    ),
    "nearest": spellings(
        "(p: f32[N, D], c: f32[K, D]) -> (y: i64[N])",
        {"N": 2000, "K": 200, "D": 16},
        argmin="y[n] = argmin(sum((p[n, d] - c[k, d]) ** 2 for d in D) for k in K)",
        dynamic="""
            dynamic N, K
            y[n] = argmin(sum((p[n, d] - c[k, d]) ** 2 for d in D) for k in K)""",
        staged="""
            far: f32[N, K]
            far[n, k] = sum((p[n, d] - c[k, d]) ** 2 for d in D)
            y[n] = argmin(far[n, k] for k in K)""",
        loop="""
            parallel n in N:
                best = inf
                for k in K:
                    far = sum((p[n, d] - c[k, d]) ** 2 for d in D)
                    if far < best: best, y[n] = far, k""",
    ),
    "elementwise": spellings(
        _MAP,
        _PLANE,
        statement="y[i, j] = 2 * x[i, j] + 1",
        transposed="y[i, j] = 2 * x[i, j] + 1 for j in N, i in M",
        parallel="parallel i in M, j in N: y[i, j] = 2 * x[i, j] + 1",
        rows="for i in M: y[i, j] = 2 * x[i, j] + 1",
        loops="for i in M, j in N: y[i, j] = 2 * x[i, j] + 1",
        flat="y[t // N, t % N] = 2 * x[t // N, t % N] + 1 for t in M * N",
    ),
    "relu": spellings(
        _MAP,
        _PLANE,
        max="y[i, j] = max(x[i, j] - 0.5, 0)",
        choice="y[i, j] = x[i, j] - 0.5 if x[i, j] > 0.5 else 0",
        filter="y[i, j] = x[i, j] - 0.5 for i in M, j in N if x[i, j] > 0.5",
        branch="""
            parallel i in M, j in N:
                if x[i, j] > 0.5: y[i, j] = x[i, j] - 0.5""",
    ),
    "two results": spellings(
        "(x: f32[M, N]) -> (y: f32[M, N], z: f32[M, N])",
        _PLANE,
        statements="y[i, j] = x[i, j] + 1; z[i, j] = x[i, j] * 2",
        tuple="y[i, j], z[i, j] = x[i, j] + 1, x[i, j] * 2",
        parallel="parallel i in M, j in N: y[i, j] = x[i, j] + 1; z[i, j] = x[i, j] * 2",
    ),
    "channels": spellings(
        "(x: u8[M, N, 3]) -> (y: u8[M, N, 3])",
        _PLANE,
        statement="y[i, j, c] = x[i, j, 2 - c]",
        tuple="y[i, j, 0], y[i, j, 1], y[i, j, 2] = x[i, j, 2], x[i, j, 1], x[i, j, 0]",
        three="y[i, j, 0] = x[i, j, 2]; y[i, j, 1] = x[i, j, 1]; y[i, j, 2] = x[i, j, 0]",
        loop="for c in 3: y[i, j, c] = x[i, j, 2 - c]",
    ),
    "grey": spellings(
        "(x: u8[M, N, 3]) -> (y: u8[M, N])",
        _PLANE,
        written="y[i, j] = (77 * x[i, j, 0] + 150 * x[i, j, 1] + 29 * x[i, j, 2]) >> 8",
        table="W = [77, 150, 29]; y[i, j] = sum(W[c] * x[i, j, c] for c in 3) >> 8",
        divided="y[i, j] = (77 * x[i, j, 0] + 150 * x[i, j, 1] + 29 * x[i, j, 2]) // 256",
    ),
    "saturation": spellings(
        "(a: u8[M, N], b: u8[M, N]) -> (y: u8[M, N])",
        _PLANE,
        min="y[i, j] = min(2 * a[i, j] + b[i, j], 255)",
        choice="y[i, j] = 255 if 2 * a[i, j] + b[i, j] > 255 else 2 * a[i, j] + b[i, j]",
        wide="y[i, j] = min(2 * i32(a[i, j]) + i32(b[i, j]), 255)",
    ),
    "norms of points": spellings(
        "(x: f32[N, 3]) -> (y: f32[N])",
        {"N": 200_000},
        sum="y[i] = sqrt(sum(x[i, d] ** 2 for d in 3))",
        written="y[i] = sqrt(x[i, 0] ** 2 + x[i, 1] ** 2 + x[i, 2] ** 2)",
        update="y[i] += x[i, d] ** 2 for d in 3\ny[i] = sqrt(y[i])",
    ),
    "even elements": spellings(
        _MAP,
        _PLANE,
        step="y[i, j] = x[i, j] for j in range(0, N, 2)",
        doubled="y[i, 2 * j] = x[i, 2 * j] for j in N // 2",
        filter="y[i, j] = x[i, j] for j in N if j % 2 == 0",
        choice="y[i, j] = x[i, j] if j % 2 == 0 else 0",
    ),
    "box filter": spellings(
        "(x: f32[M, N]) -> (y: f32[M - 2, N - 2])",
        _PLANE,
        flat="y[i, j] = sum(x[i + r, j + s] for r in 3, s in 3)",
        nested="y[i, j] = sum(sum(x[i + r, j + s] for s in 3) for r in 3)",
        taps="for r in 3, s in 3: y[i, j] += x[i + r, j + s]",
        staged="""
            t: f32[M, N - 2]
            t[i, j] = x[i, j] + x[i, j + 1] + x[i, j + 2]
            y[i, j] = t[i, j] + t[i + 1, j] + t[i + 2, j]""",
    ),
    "padded filter": spellings(
        "(x: f32[M, N], w: f32[S]) -> (y: f32[M, N])",
        {**_PLANE, "S": 9},
        default="y[i, j] = sum((x[i, j + s - 4] ?? 0) * w[s] for s in S)",
        filter="y[i, j] = sum(x[i, j + s - 4] * w[s] for s in S if 0 <= j + s - 4 < N)",
        range="""
            y[i, j] = sum(x[i, j + s - 4] * w[s] for s in range(max(4 - j, 0), min(N + 4 - j, S)))
        """,
    ),
    "clamped stages": spellings(
        _MAP,
        _PLANE,
        staged="""
            t: f32[M, N]
            t[i, j] = x[i, max(j - 1, 0)] + x[i, min(j + 1, N - 1)]
            y[i, j] = t[max(i - 1, 0), j] + t[min(i + 1, M - 1), j]""",
        inlined="""
            def t(i, j): return x[i, max(j - 1, 0)] + x[i, min(j + 1, N - 1)]
            y[i, j] = t(max(i - 1, 0), j) + t(min(i + 1, M - 1), j)""",
    ),
    "softmax": spellings(
        _MAP,
        _PLANE,
        staged="""
            top: f32[M]; e: f32[M, N]; total: f32[M]
            top[i] = max(x[i, j] for j in N)
            e[i, j] = exp(x[i, j] - top[i])
            total[i] = sum(e[i, j] for j in N)
            y[i, j] = e[i, j] / total[i]""",
        parallel="""
            parallel i in M:
                top = max(x[i, j] for j in N)
                y[i, j] = exp(x[i, j] - top)
                total = sum(y[i, j] for j in N)
                y[i, j] /= total""",
        loop="""
            for i in M:
                top = max(x[i, j] for j in N)
                y[i, j] = exp(x[i, j] - top)
                total = sum(y[i, j] for j in N)
                y[i, j] /= total""",
    ),
    "centred rows": spellings(
        _MAP,
        _PLANE,
        inline="y[i, j] = x[i, j] - sum(x[i, k] for k in N) / N",
        inside="y[i, j] = x[i, j] - sum(x[i, k] / N for k in N)",
        staged="mean: f32[M]\nmean[i] = sum(x[i, j] for j in N) / N\ny[i, j] = x[i, j] - mean[i]",
    ),
    "running sums": spellings(
        _MAP,
        _PLANE,
        rows="y[0, j] = x[0, j]\nfor i in range(1, M): y[i, j] = y[i - 1, j] + x[i, j]",
        columns="""
            parallel j in N:
                total = 0.0
                for i in M: total += x[i, j]; y[i, j] = total""",
        loops="for j in N, i in M: y[i, j] = (y[i - 1, j] ?? 0) + x[i, j]",
    ),
    "histogram": spellings(
        "(x: u8[M, N]) -> (y: i32[256])",
        _PLANE,
        statement="y[x[i, j]] += 1 for i in M, j in N",
        parallel="parallel i in M, j in N: y[x[i, j]] += 1",
        loops="for i in M, j in N: y[x[i, j]] += 1",
    ),
    "count": spellings(
        "(x: f32[M, N]) -> (y: i64)",
        _PLANE,
        bools="y = sum(x[i, j] > 0.5 for i in M, j in N)",
        filter="y = sum(1 for i in M, j in N if x[i, j] > 0.5)",
        update="y += 1 for i in M, j in N if x[i, j] > 0.5",
    ),
}


def calls_of(name: str) -> dict[str, Callable[[], object]]:
    """The call of each spelling, once it has given the first one's results."""
    case = SETS[name]
    inputs = inputs_for(case.signature, case.sizes)
    calls = {
        key: partial(compiled(case.signature, body), *inputs) for key, body in case.bodies.items()
    }
    first, *others = (as_tuple(call()) for call in calls.values())
    for results in others:
        for result, expected in zip(results, first, strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-4, err_msg=name)
    return dict(calls)


def table(names: Sequence[str]) -> Iterator[str]:
    yield "| set | slowest over fastest | µs |\n|---|--:|---|"
    ratios = []
    for name in names:
        calls = calls_of(name)
        rounds = [[median_time(call, _SECONDS) for call in calls.values()] for _ in range(_ROUNDS)]
        times = dict(zip(calls, map(min, *rounds), strict=True))
        ratios.append(max(times.values()) / min(times.values()))
        each = ", ".join(f"{key} {seconds * 1e6:.0f}" for key, seconds in times.items())
        yield f"| {name} | {ratios[-1]:.2f} | {each} |"
    met, mean = sum(ratio <= TARGET for ratio in ratios), statistics.geometric_mean(ratios)
    yield f"\n{met} of {len(ratios)} sets are within {TARGET}. The geometric mean is {mean:.2f}."


def main(arguments: Sequence[str]) -> None:
    names = [name for name in arguments if name != "--check"] or list(SETS)
    if "--check" in arguments:
        for name in names:
            calls_of(name)
    else:
        for line in table(names):
            print(line, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
