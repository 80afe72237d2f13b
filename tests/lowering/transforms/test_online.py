"""A softmax and what it weights run in one pass, with the results of the plain formula."""

import numpy as np
import pytest

from tests.language.harness import assert_matches, compiled, integers, normal
from tests.lowering.support import TWO_CORES

HEAD = "op f(q: f32[S, D], k: f32[S, D], v: f32[S, D], n: i64) -> (y: f32[S, D]):"
PRODUCT = "sum(q[i, d] * k[j, d] for d in D)"
MASK = "mask: f32[S, S] = -inf; mask[i, j] = 0 for j in i + 1"
EARLIER = "e[i, j] = q[i, j % D] for i in S, j in S"
WEIGHING = """
    top[i] = max(s[i, j] for j in {0})
    s[i, j] = exp(s[i, j] - top[i]) for j in {0}
    y[i, d] = sum(s[i, j] * v[j, d] for j in {0}) / sum(s[i, j] for j in {0})
"""
SPELLINGS = {
    "choice": f"s[i, j] = {PRODUCT} if j <= i - n else -inf" + WEIGHING.format("S"),
    "addend": f"s[i, j] = {PRODUCT} + (-inf if j > i - n else 0)" + WEIGHING.format("S"),
    "range": f"s[i, j] = {PRODUCT}" + WEIGHING.format("min(i + 1 - clamp(n, 0, S), S)"),
    "stored mask": f"{MASK}; s[i, j] = {PRODUCT} + mask[i, j]" + WEIGHING.format("S"),
}


def attention(spelling):
    return compiled(f"{HEAD}\n    {SPELLINGS[spelling]}", TWO_CORES)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_attention_has_no_matrix_of_scores(spelling):
    x = np.empty((4096, 16), "f4")
    assert attention(spelling).plan(x, x, x, 0).workspace_bytes < 4096**2 // 8


@pytest.mark.parametrize("spelling", ["choice", "addend", "range"])
def test_skipped_columns_give_what_the_formula_gives(spelling):
    """Two rows are wholly masked. A NaN under a mask of `-inf` reaches every row, times 0."""
    op, (q, k, v) = attention(spelling), (normal(203, 8, seed=n) for n in range(3))
    y = op(q, k, v, 2)
    assert np.isnan(y[:2]).all()
    assert_matches(y, op.reference(q, k, v, 2))
    for spoilt in k, v:
        spoilt[190, 3] = np.nan
        y = op(q, k, v, 2)
        assert_matches(y, op.reference(q, k, v, 2))
        assert np.isnan(y[2]).any() == (
            spelling == "addend" or (spelling == "choice" and spoilt is v)
        )
        spoilt[190, 3] = 0


def test_cross_entropy_picks_its_label_and_checks_it():
    op = compiled("""
    op f(x: f32[M, K], w: f32[V, K], labels: i32[M]) -> (loss: f32):
        z[m, v] = sum(x[m, k] * w[v, k] for k in K)
        top[m] = max(z[m, v] for v in V)
        loss = sum(top[m] + log(sum(exp(z[m, v] - top[m]) for v in V)) - z[m, labels[m]] for m in M)
    """)
    x, w, labels = normal(21, 9), normal(3001, 9), integers(0, 3001, 21)
    z = x.astype("f8") @ w.T
    assert_matches(op(x, w, labels), (np.log(np.exp(z).sum(1)) - z[range(21), labels]).sum())
    assert "rescale" in op.ir(x, w, labels, stage="tile")
    labels[5] = 3001
    with pytest.raises(IndexError, match=r"3001.* z"):
        op(x, w, labels)


def test_the_cores_share_one_long_row():
    op = compiled("""
    op f(x: f32[N]) -> (y: f32):
        top = max(x[j] for j in N)
        y = top + log(sum(exp(x[j] - top) for j in N))
    """)
    x = np.linspace(-30, 200, 3_000_001, dtype="f4")
    x[:500_000] = -np.inf
    assert "rescale" in op.ir(x, stage="tile")
    assert_matches(op(x), np.log(np.exp(x.astype("f8")).sum()))


@pytest.mark.parametrize(
    "use",
    [
        "y[i, j] = exp(s[i, j] - top[i]) for j in D",
        "y[i, d] = sum(exp(s[i, j] - top[i]) * (s[i, j] - top[i]) for j in S)",
        "y[i, d] = sum(exp(s[i, j] - top[i]) for j in S) + sum(s[i, j] for j in D, t in 9)",
        f"{EARLIER}; e[i, j] += exp(s[i, j] - top[i]); y[i, d] = sum(e[i, j] for j in S)",
        "y[i, d] = sum(exp(s[i, j] - top[i]) * v[j + n, d] for j in S) if n == 0 else 0",
        "y[i, d] = sum(exp(s[j, i] - top[i]) for j in S)",
        "y[i, d] = sum(exp(s[i, j] - top[S - 1 - i]) for j in S)",
    ],
)
def test_what_one_pass_would_change_is_not_fused(use):
    op = compiled(
        f"{HEAD}\n    s[i, j] = {PRODUCT}\n    top[i] = max(s[i, j] for j in S)\n    {use}"
    )
    x = np.empty((1024, 16), "f4")
    assert "rescale" not in op.ir(x, x, x, 0, stage="tile")
