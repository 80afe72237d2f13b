"""A `dynamic` range is one variant, and calls with new lengths are replayed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kachel

STEP = """
op step(inout cache: f32[H, S, D], row: f32[H, D]{}) -> (scores: f32[H, {}]):
    {}
    cache[h, at, d] = row[h, d]
    scores[h, t] = sum(cache[h, t, d] * row[h, d] for d in D) for t in at + 1
"""
SPELLINGS = {
    "scalar": (STEP.format(", at: i64", "S", ""), lambda cache, row, n: (cache, row, np.int32(n))),
    "attribute": (
        STEP.format(", at: int", "at + 1", "dynamic at in range(120)"),
        lambda cache, row, n: (cache, row, n),
    ),
    "view": (
        STEP.format("", "S", "dynamic S in range(1, 121); at = S - 1"),
        lambda cache, row, n: (cache[:, : n + 1], row),
    ),
}


def variants(op):
    return len(op._caller.compiler._kernels)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_decode_step(spelling, slow_calls, rng):
    source, arguments = SPELLINGS[spelling]
    op, rows = kachel.compile(source), rng.standard_normal((120, 11, 5), np.float32)
    cache = np.zeros((11, 120, 5), np.float32)
    for n, row in enumerate(rows):
        scores = op(*arguments(cache, row, n))
        assert_allclose(scores[:, : n + 1], (rows[: n + 1] * row).sum(-1).T, atol=1e-5)
    assert (variants(op), len(slow_calls)) == (1, 2)
    longer = np.zeros((11, 121, 5), np.float32) if spelling == "view" else cache
    with pytest.raises(
        IndexError if spelling == "scalar" else ValueError, match=r"range\(.*12[01]\)"
    ):
        op(*arguments(longer, rows[0], 120))
    assert_array_equal(cache, rows.transpose(1, 0, 2))


def test_empty_arrays_slices_and_copies_share_a_variant(rng):
    op = kachel.compile("""
op shift(x: f32[B, N], at: i64) -> (y: f32[B, max(N - 1, 0)], top: f32[B]):
    dynamic N in range(2000)
    y[b, n] = x[b, n + 1] - x[b, at]
    top[b] = max(x[b, n] for n in N)
""")
    whole = rng.standard_normal((3, 1999), np.float32)
    for n in (0, 1, 2, 1999, 37, 1, 0):
        for x in (whole[:, :n], whole[:, :n].copy()):
            y, top = op(x, 0)
            assert_array_equal(y, x[:, 1:] - x[:, :1], strict=True)
            assert_array_equal(top, x.max(1, initial=-np.inf))
    assert variants(op) == 1
    bound = op.bind(x=whole[:, :0])
    assert [bound(at).top.tolist() for at in range(4)] == [[-np.inf] * 3] * 4
    with pytest.raises(IndexError, match=r"index 2 is out of range\(0, 2\)"):
        op(whole[:, :2], 2)


def test_what_guards_cannot_compute_is_pinned():
    op = kachel.compile("""
op head(x: f32[N], *, share: float, scale: float) -> (y: f32[i64(N * share)]):
    dynamic N in range(99)
    y[i] = x[i] * scale
""")
    x = np.arange(40, dtype=np.float32)
    for n, share, scale in (
        (9, 0.5, 1.0),
        (20, 0.5, 2.0),
        (20, 0.5, 3.0),
        (20, 0.3, 1.0),
        (40, 0.5, 1.0),
    ):
        assert_array_equal(op(x[:n], share=share, scale=scale), x[: int(n * share)] * scale)
