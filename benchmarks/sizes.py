"""The cost of a unit of work should change smoothly with the size of a problem.

python -m benchmarks.sizes [--check] [NAME...]

One size of each kernel sweeps four orders of magnitude: compiled in, `dynamic`, and `dynamic` with
one range for the whole sweep. A cliff is a cost that doubles from one size to the next, though the
arrays leave no cache there, or one that is twice that with the size compiled in. `--check` only
compiles.
"""

from __future__ import annotations

import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from benchmarks.kernels import compiled, inputs_for, median_time
from kachel import RecompileWarning, hardware
from kachel.runtime.call.results import as_tuple

CLIFF = 2
_STEPS = 1, 3, 11, 33, 110, 330, 1100, 3300, 9900
_ROUNDS, _SECONDS = 3, 0.002


@dataclass(frozen=True)
class Sweep:
    """`N` is swept, from `least`. The work is in proportion to it."""

    signature: str
    body: str
    least: int
    others: dict[str, int]


_SOFTMAX = """
    top: f32[len(x)]; e: f32[len(x), {0}]; total: f32[len(x)]
    top[i] = max(x[i, j] for j in {0})
    e[i, j] = exp(x[i, j] - top[i])
    total[i] = sum(e[i, j] for j in {0})
    y[i, j] = e[i, j] / total[i]"""
_FAR = "sum((p[i, d] - c[k, d]) ** 2 for d in D)"

SWEEPS = {
    "axpy": Sweep("(a: f32[N], b: f32[N]) -> (y: f32[N])", "y[i] = 2 * a[i] + b[i]", 1000, {}),
    "dot": Sweep("(a: f32[N], b: f32[N]) -> (y: f32)", "y = sum(a[i] * b[i] for i in N)", 1000, {}),
    "exp": Sweep("(x: f32[N]) -> (y: f32[N])", "y[i] = exp(x[i])", 300, {}),
    "column sums": Sweep(
        "(x: f32[N, C]) -> (y: f32[C])", "y[c] = sum(x[i, c] for i in N)", 10, {"C": 100}
    ),
    "transpose": Sweep("(x: f32[N, C]) -> (y: f32[C, N])", "y[c, i] = x[i, c]", 10, {"C": 100}),
    "softmax, rows": Sweep("(x: f32[N, C]) -> (y: f32[N, C])", _SOFTMAX.format("C"), 1, {"C": 500}),
    "softmax, length": Sweep(
        "(x: f32[R, N]) -> (y: f32[R, N])", _SOFTMAX.format("N"), 30, {"R": 12}
    ),
    "product, rows": Sweep(
        "(a: f32[N, K], b: f32[K, C]) -> (y: f32[N, C])",
        "y[i, c] = sum(a[i, k] * b[k, c] for k in K)",
        4,
        {"K": 96, "C": 96},
    ),
    "product, depth": Sweep(
        "(a: f32[R, N], b: f32[N, C]) -> (y: f32[R, C])",
        "y[r, c] = sum(a[r, i] * b[i, c] for i in N)",
        4,
        {"R": 96, "C": 96},
    ),
    "gram": Sweep(
        "(x: f32[N, C]) -> (y: f32[C, C])",
        "y[r, c] = sum(x[i, r] * x[i, c] for i in N)",
        4,
        {"C": 96},
    ),
    "nearest, points": Sweep(
        "(p: f32[N, D], c: f32[K, D]) -> (y: i64[N])",
        f"y[i] = argmin({_FAR} for k in K)",
        10,
        {"K": 1000, "D": 8},
    ),
    "nearest, centres": Sweep(
        "(p: f32[P, D], c: f32[N, D]) -> (y: i64[P])",
        f"y[i] = argmin({_FAR} for k in N)",
        10,
        {"P": 1000, "D": 8},
    ),
}


def calls_of(sweep: Sweep) -> Iterator[tuple[int, int, dict[str, Callable[[], object]]]]:
    """For each size: it, the bytes of the arrays, and a call of each kind of variant."""
    sizes = [sweep.least * step for step in _STEPS]
    headers = {
        "fixed": "",
        "dynamic": "dynamic N",
        "range": f"dynamic N in range(1, {sizes[-1] + 1})",
    }
    body = textwrap.dedent(sweep.body)
    ops = {kind: compiled(sweep.signature, f"{line}\n{body}") for kind, line in headers.items()}
    for size in sizes:
        inputs = inputs_for(sweep.signature, {**sweep.others, "N": size})
        calls = {kind: partial(op, *inputs) for kind, op in ops.items()}
        results = [as_tuple(call()) for call in calls.values()]
        yield size, sum(array.nbytes for array in (*inputs, *results[0])), dict(calls)


def _leaves_a_cache(before: int, after: int) -> bool:
    """A cache starts to miss when it is about half full."""
    return any(before < level.capacity < 2 * after for level in hardware.host().levels)


def table(names: Sequence[str]) -> Iterator[str]:
    yield "| kernel | variant | ns for each unit of N, from the least size up | cliffs |"
    yield "|---|---|---|---|"
    empty = partial(
        compiled("(x: f32[1]) -> (y: f32[1])", "y[0] = x[0]"), *inputs_for("x: f32[1]", {})
    )
    empty()
    overhead, count = median_time(empty, _SECONDS), 0
    for name in names:
        sizes, arrays, costs = [], [], dict[str, list[float]]()
        for size, nbytes, calls in calls_of(SWEEPS[name]):
            sizes.append(size)
            arrays.append(nbytes)
            for kind, call in calls.items():
                seconds = min(median_time(call, _SECONDS) for _ in range(_ROUNDS))
                costs.setdefault(kind, []).append(max(seconds - overhead, overhead / 2) / size)
        for kind, own in costs.items():
            steps = zip(sizes[1:], pairwise(own), pairwise(arrays), strict=True)
            cliffs = {
                n for n, (a, b), data in steps if b > CLIFF * a and not _leaves_a_cache(*data)
            }
            cliffs |= {
                n for n, a, b in zip(sizes, costs["fixed"], own, strict=True) if b > CLIFF * a
            }
            count += len(cliffs)
            each = " ".join(f"{cost * 1e9:.3g}" for cost in own)
            yield f"| {name} | {kind} | {each} | {', '.join(map(str, sorted(cliffs)))} |"
    yield f"\n{count} cliffs in {3 * len(_STEPS) * len(names)} timings."


def main(arguments: Sequence[str]) -> None:
    names = [name for name in arguments if name != "--check"] or list(SWEEPS)
    warnings.simplefilter("ignore", RecompileWarning)
    if "--check" in arguments:
        for name in names:
            list(calls_of(SWEEPS[name]))
    else:
        for line in table(names):
            print(line, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
