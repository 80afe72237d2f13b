"""A step that permutes an array into another, and copies that back, swaps the two instead."""

import numpy as np
import pytest

from tests.language.harness import compiled, integers

BUTTERFLIES = """
op f(x: i32[N, 2]) -> (y: i32[N, 2]):
    y[n, c] = x[n, c]
    next: i32[N, 2] = 7
    for level in 9:
        run = 1 << level % 5
        for g in N // (2 * run), r in run:
            p, q = 2 * run * g + r, run * g + r
            next[q, 0], next[q, 1] = y[p, 0] + y[p + run, 1], y[p, 1]
            next[N // 2 + q, 0], next[N // 2 + q, 1] = y[p, 0], y[p, 1] - y[p + run, 0]
        y[n, c] = next[n, c]
"""


@pytest.mark.parametrize("size", [64, 72], ids=["whole", "some steps leave gaps"])
def test_elements_that_a_step_does_not_write_keep_their_values(size):
    x = integers(-9, 9, size, 2)
    y, following = x, np.full_like(x, 7)
    for run in (1 << level % 5 for level in range(9)):
        q = np.arange(size // (2 * run) * run)
        a, b = y[q + q // run * run], y[q + q // run * run + run]
        following[q] = a + b[:, ::-1] * [1, 0]
        following[size // 2 + q] = a - b[:, ::-1] * [0, 1]
        y = following.copy()
    op = compiled(BUTTERFLIES)
    np.testing.assert_array_equal(op(x), y)
    assert f"memref<2x{size}x2xi32>" in op.ir(x, stage="tile")
