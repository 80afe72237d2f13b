"""Products whose results form a triangle or a band."""

import numpy as np
import pytest

from kachel.ir.kernel import Generic
from tests.language.harness import compiled, integers
from tests.lowering.support import TWO_CORES, after, statements

PRODUCT = "sum(x[k, i] * x[k, j] for k in N)"
TILED = {
    "i in M, j in i + 1": lambda i, j: j <= i,
    "i in range(3, M), j in range(i + 1, M - 2)": lambda i, j: (i >= 3) & (j > i) & (j < 73),
    "i in M, j in M - i": lambda i, j: i + j < 75,
    "i in M, j in range(max(i - 30, 0), i + 1)": lambda i, j: (i - 30 <= j) & (j <= i),
    "i in M, j in M if j <= i": lambda i, j: j <= i,
}


def gram(statement, header=""):
    source = f"op f(x: f64[N, M]) -> (y: f64[M, M] = -1):\n    {header}\n    {statement}"
    return compiled(source, TWO_CORES)


@pytest.mark.parametrize("points", TILED)
def test_a_triangle_is_tiled_like_a_full_product(points):
    op, x = gram(f"y[i, j] = {PRODUCT} for {points}"), integers(-9, 9, 40, 75, dtype=np.float64)
    assert any(len(each.axes) == 3 for each in statements(after("fuse", op, x), Generic))
    np.testing.assert_array_equal(
        op(x), np.where(TILED[points](*np.indices((75, 75))), x.T @ x, -1)
    )


def test_a_bad_subscript_outside_the_triangle_raises_nothing():
    op = gram("y[i, j] = sum(x[k, i - j] * x[k, j] for k in N) for i in M, j in i + 1")
    x = integers(-9, 9, 20, 30, dtype=np.float64)
    np.testing.assert_array_equal(op(x), op.reference(x))


def test_an_update_over_a_triangle_is_tiled_too():
    op = gram("y[i, j] += x[k, i] * x[k, j] for i in M, j in range(i, M), k in N")
    x = integers(-9, 9, 40, 75, dtype=np.float64)
    assert any(len(each.axes) == 3 for each in statements(after("fuse", op, x), Generic))
    np.testing.assert_array_equal(op(x), np.triu(x.T @ x) - 1)


def test_only_the_triangle_is_paid_for():
    x = np.empty((500, 500))
    full, half = (gram(f"y[i, j] = {PRODUCT} for i in M, j in {n}") for n in ("M - 1", "i + 1"))
    assert half.plan(x).cycles < 0.7 * full.plan(x).cycles
