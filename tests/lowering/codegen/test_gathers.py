"""Neighbouring elements are gathered as rows, which must not reach outside their array."""

import numpy as np
import pytest

from tests.language.harness import compiled, fenced, integers


@pytest.mark.parametrize("side", ["before", "after"])
def test_rows_at_the_ends_of_an_array_and_far_outside_it(side):
    source = """
    op f(x: u8[H, W], rows: i32[M], at: i32[N]) -> (y: i32[M, N]):
        y[i, j] = (x[rows[i], at[j]] ?? 0) + 1000 * (x[rows[i], at[j] + 1] ?? 0)
    """
    x = integers(1, 256, 4, 16, dtype="u1")
    rows = np.array([0, 1, 3, -1, -(2**27), 2**27], "i4")
    at = np.array([*range(8), *range(-1, 17), *range(6), *range(-(2**31), 8 - 2**31)], "i4")
    i, j = (np.where((n >= -1) & (n < 16), n, -2) for n in (rows, at))
    padded = np.pad(x, (0, 2)).astype("i4")
    wanted = padded[i][:, j] + 1000 * padded[i][:, j + 1]
    np.testing.assert_array_equal(compiled(source)(fenced(x, side), rows, at), wanted)
