"""Contractions over a triangle or a band are tiled like full ones."""

import numpy as np
import pytest

from kachel.ir.kernel import Generic
from kachel.ir.nodes import find
from kachel.ir.program import If
from tests.language.harness import compiled, integers
from tests.lowering.support import TWO_CORES, after, statements

BANDS = {
    "range(i + 1)": lambda i, j, k: k <= i,
    "range(i, N)": lambda i, j, k: k >= i,
    "N if k < j": lambda i, j, k: k < j,
    "N if i - 40 < k <= i + 3": lambda i, j, k: (i - 40 < k) & (k <= i + 3),
    "N if k >= j and i + k < N": lambda i, j, k: (k >= j) & (i + k < len(k)),
    "N if k > 2 * i + 50": lambda i, j, k: k > 2 * i + 50,
}


def product(band, header=""):
    source = f"""
        op product(a: f32[N, N], b: f32[N, N]) -> (y: f32[N, N]):
            {header}
            y[i, j] = sum(a[i, k] * b[k, j] for k in {band})
    """
    return compiled(source, TWO_CORES)


def operands(size):
    return [integers(-9, 9, size, size, seed=seed).astype(np.float32) for seed in (0, 1)]


def expected(band, a, b):
    k, i, j = np.indices((len(a),) * 3, sparse=True)
    with np.errstate(invalid="ignore"):
        return np.where(BANDS[band](i, j, k), a.T[:, :, None] * b[:, None], 0).sum(0)


@pytest.mark.parametrize("band", BANDS)
def test_the_inside_of_a_band_is_not_tested(band):
    op, (a, b) = product(band), operands(101)
    sums = [each for each in statements(after("tile", op, a, b), Generic) if each.serial]
    assert {bool(find(each, If)) for each in sums} == {False, True}
    np.testing.assert_array_equal(op(a, b), expected(band, a, b))


@pytest.mark.parametrize("band", ["range(i + 1)", "N if k < j"])
def test_what_lies_outside_a_band_has_no_effect(band):
    op, (a, b) = product(band, "dynamic N"), operands(75)
    a[20, 22], b[50, 49] = np.nan, np.inf
    np.testing.assert_array_equal(op(a, b), expected(band, a, b))
