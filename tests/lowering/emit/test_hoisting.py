"""Sums are hoisted out of expressions, so that they can be tiled."""

import pytest

from tests.language.harness import compiled, normal


@pytest.mark.parametrize(
    ("statement", "is_tiled"),
    [
        ("y[i, j] = sum(a[i, k] * b[k, j] for k in N) if j <= i else -inf", True),
        ("y[i, j] = sum(a[i, k] * b[k, j] for k in N) if a[i, j] > 0 else 0", True),
        ("y[i, j] = sum(a[i, k] * b[k, j] for k in range(i + 1))", True),
        ("y[(i + j) // 2, j // 2] += sum(a[i, k] * b[k, j] for k in N) for i in N, j in N", True),
        ("y[i, j] = sum(a[i, k] * b[k, j] for k in N) if i == j else 0", False),
        ("y[i, j] = sum(a[i, k] * b[k, j - 1] for k in N) if j > 0 else 0", False),
        ("y[i // 2, j] += sum(a[i, k] * y[i // 2, j] for k in N) for i in N", False),
    ],
)
def test_a_contraction_is_computed_ahead_where_that_is_safe_and_pays(statement, is_tiled):
    op = compiled(f"op f(a: f32[N, N], b: f32[N, N]) -> (y: f32[N, N] = 1): {statement}")
    a, b = normal(37, 37) / 9, normal(37, 37, seed=1)
    op.check(a, b)
    assert ("scf.for" not in op.ir(a, b, stage="tile")) == is_tiled
