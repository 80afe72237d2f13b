"""Buffers with no declaration, and the ranges that are inferred for them."""

import numpy as np
import pytest
import scipy.special

from tests.dsl.checker.support import op, refused, run
from tests.language.harness import compiled, expect, integers, normal

SOFTMAX = """
op softmax(x: T[*B, N]) -> (y: T[*B, N]):
    T in (f16, bf16, f32, f64)
    top[*b] = max(x[*b, j] for j in N)
    e[*b, j] = exp(x[*b, j] - top[*b])
    y[*b, j] = e[*b, j] / sum(e[*b, k] for k in N)
"""


@pytest.mark.parametrize("shape", [(37,), (1, 1), (3, 0, 5), (2, 3, 1, 19)])
def test_softmax_of_any_rank(shape):
    x = normal(*shape)
    expect(SOFTMAX, [x], scipy.special.softmax(x, axis=-1))


def ranges_of(statement, size, rank=1):
    """The start and the length of each axis of `t`, found by running a loop over each."""
    lines = [
        "op f(x: f32[N], w: f32[3], *, stride: int = 2) -> (y: i64[2, 2]):",
        f"    {statement}",
        f"    y[0, 0] = min(i for i in range(-99, 99) if (t[i{', 0' * (rank - 1)}] ?? nan) >= 0)",
        "    y[0, 1] = len(t)",
        f"    y[1, 1] = t.shape[{rank - 1}]",
    ]
    y = run("\n".join(lines), np.ones(size, np.float32), np.ones(3, np.float32))
    return range(y[0, 0], y[0, 0] + y[0, 1]) if y[0, 1] else range(0), y[1, 1]


@pytest.mark.parametrize(
    ("value", "reads"),
    [
        ("x[i + 1] + x[i - 1]", lambda i: [i + 1, i - 1]),
        ("x[i + 2]", lambda i: [i + 2]),
        ("x[N - 1 - i]", lambda i: [i]),
        ("x[2 * i] + x[2 * i + 1]", lambda i: [2 * i, 2 * i + 1]),
        ("x[stride * i - 3]", lambda i: [2 * i - 3]),
        ("x[i // 2] + x[(i + 1) >> 1]", lambda i: [i // 2, (i + 1) // 2]),
        ("sum(w[s] * x[3 * i + s - 1] for s in 3)", lambda i: [3 * i - 1, 3 * i + 1]),
        ("x[i] + (x[i + 5] ?? 0)", lambda i: [i]),
        ("x[i] + (x[i - 1] if i > 0 else 0)", lambda i: [i]),
        ("x[i] + (0 if i == 0 else x[i - 1])", lambda i: [i]),
        ("x[i] + sum(x[i + s] for s in 3 if i + s < N)", lambda i: [i]),
        ("x[i] + x[clamp(i + 1, 0, N - 1)] + x[max(i - 1, 0)] + x[(i + 1) % N]", lambda i: [i]),
        ("x[i] + x[i32(x[i]) - 1]", lambda i: [i]),
        ("sum(x[k] for k in i + 1)", lambda i: [i]),
        ("x[1:][i]", lambda i: [i, i + 1]),
    ],
)
def test_a_range_is_the_largest_that_keeps_the_reads_in_bounds(value, reads):
    for size in 0, 1, 2, 11:
        expected = [i for i in range(-99, 99) if all(0 <= at < size for at in reads(i))]
        assert list(ranges_of(f"t[i] = {value}", size)[0]) == expected


def test_clauses_and_variables_that_wait_for_others():
    assert ranges_of("t[i] = x[i] for i in range(2, 5)", 9)[0] == range(2, 5)
    assert ranges_of("t[i] = x[i] for i in range(1, N, 3)", 9)[0] == range(1, 8)
    assert ranges_of("t[i, s] = x[i + s] * w[s]", 9, rank=2) == (range(7), 3)
    assert ranges_of("t[i, j] = x[i] * x[j] for j in i + 1", 9, rank=2) == (range(9), 9)
    assert ranges_of("t[i] = x[i] if i < N else w[i - N]", 9)[0] == range(12)


@pytest.mark.parametrize("size", [0, 1, 4, 301])
def test_stages_with_no_declarations(size):
    source = """
    op f(x: f32[N], k: u8[N]) -> (y: f32[max(N - 4, 0)], z: i64[N], total: f32):
        d[i] = x[i + 1] - x[i - 1]
        low[i], high[i] = min(d[i - 1], d[i + 1]), max(d[i - 1], d[i + 1])
        y[i] = high[i + 2] - low[i + 2]
        wide[i] = k[i]
        wide[i] += 200
        z = wide
        running[i] = 0 for i in 2
        running[i % 2] += x[i] for i in N
        total = running[0] - running[1]
    """
    x, k = normal(size), integers(0, 256, size, dtype=np.uint8)
    d = x[2:] - x[:-2]
    expect(source, [x, k], abs(d[2:] - d[:-2]), k + np.int64(200), x[::2].sum() - x[1::2].sum())


def test_a_long_chain_of_stages_stays_shallow():
    stages = [f"    s{n + 1}[i] = s{n}[i - 1] + s{n}[i + 1]" for n in range(120)]
    source = "\n".join(["op f(s0: f64[N]) -> (y: f64[N - 240]):", *stages, "    y = s120"])
    assert compiled(source).reference(np.ones(243)).tolist() == [2.0**120] * 3


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("Y[i] = x[i]", "the buffer 'Y', which nothing reads; did you mean 'y'?"),
        ("t[i] = x[i]; t[i] += 1; y = x", "which nothing reads"),
        ("t[i] = 1.0; y = t", "add a clause such as 'for i in N'"),
        ("t[i] = x[i] ?? 0; y = t", "no read limits it"),
        ("t[i + 1] = x[i]; y = t", "declare it first, as in t: f32[N]"),
        ("for n in N:\n    t[n] = x[n]\n    y[n] = t[n]", "declare it first"),
        ("t[i] += x[i]; y = t", "unknown name 't'"),
        ("t[*b] = 1; y = t", "for *b in B"),
    ],
)
def test_refusals_name_the_way_out(body, message):
    refused(op(body), message)
