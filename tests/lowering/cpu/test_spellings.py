"""Spellings that passes single out keep their values and their errors."""

import re

import numpy as np
import pytest

from tests.language.harness import compiled, expect, fenced, integers, normal


@pytest.mark.parametrize(("stride", "taps", "pad"), [(2, 3, 1), (4, 8, 2), (3, 2, 0)])
def test_a_transposed_convolution_as_a_gather(stride, taps, pad):
    source = """
op f(x: f32[C, L], w: f32[C, K, S], *, stride: int, pad: int) -> (y: f32[K, M]):
    M = (L - 1) * stride - 2 * pad + S
    y[k, m] = sum((x[c, (m + pad - s) // stride] ?? 0) * w[c, k, s]
                  for c in C, s in S if (m + pad - s) % stride == 0)
"""
    x, w = normal(5, 21), normal(5, 6, taps, seed=1)
    padded = np.zeros((6, 20 * stride + taps))
    for s in range(taps):
        padded[:, s : s + 20 * stride + 1 : stride] += w[:, :, s].T @ x
    wanted = padded[:, pad : padded.shape[1] - pad].astype("f4")
    expect(compiled(source), (x, w), wanted, stride=stride, pad=pad)


@pytest.mark.parametrize("hardware", ["host", "avx512"])
@pytest.mark.parametrize("size", [3, 16, 27])
def test_a_lookup_in_a_short_array_reads_nothing_beyond_it(size, hardware):
    source = "op f(table: f32[S], at: i32[N]) -> (y: f32[N]): y[i] = table[at[i]]"
    table, at = fenced(normal(size)), integers(0, size, 100)
    op = compiled(source, hardware)
    if hardware == "avx512":
        assert "permvar" in op.ir(table, at, stage="vector")
        return
    expect(op, (table, at), table[at], exact=True)
    with pytest.raises(IndexError, match="table"):
        op(table, at + 1)


def test_a_read_still_fails_if_its_guard_is_too_weak():
    source = "op f(x: f32[N], *, by: int) -> (y: f32[N]): y[i] = x[i - by] if i != 0 else 7"
    op, x = compiled(source), normal(70)
    expect(op, (fenced(x, "before"),), np.r_[7, x[:-1]].astype("f4"), exact=True, by=1)
    with pytest.raises(IndexError, match="-1"):
        op(x, by=2)


def test_a_small_array_that_sets_a_range_stays_an_array():
    source = """
op f(x: i32[B, 3], v: i32[N]) -> (y: i64[B, 3]):
    parallel b in B:
        ends[k] = x[b, k] + k
        y[b, k] = sum(v[p] for p in ends[k])
"""
    x, v = integers(0, 9, 20, 3), integers(-9, 9, 11, seed=1)
    expect(compiled(source), (x, v), np.r_[0, np.cumsum(v)][x + np.arange(3)], exact=True)


def test_batches_of_small_matrices():
    source = """
op f(a: f32[B, 3, 3]) -> (y: f32[B, 3, 3]):
    parallel b in B:
        e: f32[3, 3] = a[b]
        for step in 2:
            square[i, j] = sum(e[i, k] * e[k, j] for k in 3)
            e = square
        y[b] = e
"""
    a = normal(37, 3, 3)
    expect(compiled(source), (a,), a @ a @ a @ a)


def test_the_square_of_a_magnitude_keeps_its_special_values():
    op = compiled("op f(z: c64[N]) -> (y: f32[N]): y[i] = abs(z[i]) ** 2")
    z = np.array([3 + 4j, complex(np.inf, np.nan), complex(np.nan, 1), 1e30j, 1e-30, 0], "c8")
    np.testing.assert_array_equal(op(z), [25, np.inf, np.nan, np.inf, 0, 0])
    assert "sqrt" not in op.ir(z, stage="tile")


def test_a_triangular_loop_that_accumulates():
    source = """
op f(x: i32[N]) -> (y: i64):
    parallel i in N:
        for j in range(i, N):
            y += x[i] * x[j] % 7
"""
    x = integers(-99, 99, 1501)
    expect(compiled(source), (x,), np.triu(np.outer(x, x) % 7).sum(), exact=True)


@pytest.mark.parametrize(("kind", "type", "dtype"), [("max", "u8", "u1"), ("min", "i8", "i1")])
def test_an_extreme_over_a_mask_stays_in_byte_lanes(kind, type, dtype):
    source = f"""
op f(x: {type}[N], mask: bool[R]) -> (y: i32[N - R + 1]):
    y[i] = {kind}(x[i + r] for r in R if mask[r])
"""
    op, x = compiled(source, "avx2"), integers(-128, 128, 300).astype(dtype)
    windows = np.lib.stride_tricks.sliding_window_view(x, 5)
    for mask in np.arange(5) % 2 == 0, np.zeros(5, bool):
        wanted = getattr(np, kind)(windows, 1, where=mask, initial=0 if kind == "max" else 127)
        expect(op, (x, mask), wanted.astype("i4"), exact=True)
    assert re.search(rf"arith.{kind}[su]i .* : i8", op.ir(x, mask, stage="linalg"))


@pytest.mark.parametrize("test", ["x[i, 0] > 0", "y[i, 0] == 0"])
def test_arms_that_set_the_same_elements(test):
    source = f"""
op f(x: f32[N, 2]) -> (y: f32[N, 2]):
    for i in N:
        if {test}:
            y[i] = x[i, 1], x[i, 0] + y[i, 0]
            y[i, 1] += y[i, 0]
        else:
            y[i] = 1, 2
            y[i, 1] = 3
"""
    x = normal(99, 2)
    holds = x[:, :1] > 0 if test.startswith("x") else True
    wanted = np.where(holds, np.stack([x[:, 1], x.sum(1)], 1), [1, 3]).astype("f4")
    expect(compiled(source), (x,), wanted)
