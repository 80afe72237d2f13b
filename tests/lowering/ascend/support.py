"""Kernels that the planner has not seen, and what must hold of every plan."""

from itertools import combinations

import numpy as np

GATHER = """\
op gather(x: f32[N, C], rows: i32[P]) -> (y: f32[P, C]):
    dynamic N
    parallel ps in tiles(P):
        picked: f32[ps, C] @ UB * 2
        picked[p, c] = x[rows[p], c]
        y[p, c] = picked[p, c] for p in ps
"""

LINEAR = """\
op linear(x: T[M, K], w: T[K, N], bias: T[N]) -> (y: T[M, N]):
    T in (f32, f16, f64)
    y[m, n] = max(sum(x[m, k] * w[k, n] for k in K) + bias[n], 0)
"""

CHAIN = """\
op chain(x: f32[P, C]) -> (y: f32[P, C]):
    parallel ps in tiles(P):
        a: f32[ps, C]
        b: f32[ps, C]
        d: f32[ps, C]
        a[p, c] = x[p, c]
        b[p, c] = a[p, C - 1 - c] * 2
        d[p, c] = b[p, C - 1 - c] + b[p, 0]
        y[p, c] = d[p, C - 1 - c] for p in ps
"""

CONV = """\
op conv(x: f32[C, H, W], w: f32[O, C, R, S], *, stride: int, pad: int) -> (y: f32[O, OH, OW]):
    OH, OW = (H + 2 * pad - R) // stride + 1, (W + 2 * pad - S) // stride + 1
    y[o, i, j] = sum(
        (x[c, i * stride + r - pad, j * stride + s - pad] ?? 0) * w[o, c, r, s]
        for c in C, r in R, s in S
    )
"""


def empty(*shape, dtype=np.float32):
    return np.empty(shape, dtype)


def assert_sound(plan):
    """No buffer leaves its scratchpad, and none overlaps another that is alive."""
    for place in plan.layout:
        level = plan.levels[place.level]
        assert 0 <= place.offset <= place.offset + place.bytes <= level.capacity - level.reserved
        assert place.offset % 32 == place.bytes // place.copies % 32 == 0
    for one, other in combinations(plan.layout, 2):
        meet = one.level == other.level and one.first <= other.last and other.first <= one.last
        overlap = one.offset < other.offset + other.bytes and other.offset < one.offset + one.bytes
        assert not (meet and overlap)
    assert all(loop.cores.used <= loop.available for loop in plan.loops)
    assert plan.limits.keys() == plan.tiles.keys()
