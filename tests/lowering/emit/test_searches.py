"""Loops that keep a best value become reductions, with the results of the loops."""

import numpy as np
import pytest

from tests.language.harness import compiled, integers, normal


@pytest.mark.parametrize("test", ["<", "<="])
def test_a_search_ignores_nan_and_keeps_its_ties(test):
    op = compiled(f"""
    op f(x: f32[N], taken: bool[N]) -> (best: f32 = inf, at: i64 = -1):
        for k in N:
            if not taken[k] and x[k] {test} best:
                best, at = x[k], k
    """)
    x, taken = abs(normal(100)) + 1, np.zeros(100, bool)
    x[[3, 20, 40, 70, 90]], taken[20] = (np.nan, -1, -0.0, 0.0, np.nan), True
    best, at = op(x, taken)
    assert (at, np.signbit(best)) == ((40, True) if test == "<" else (70, False))
    assert "scf.for" not in op.ir(x, taken, stage="tile")


def test_a_best_value_that_wraps_is_sought_in_order():
    op = compiled("""
    op f(x: i32[N]) -> (best: i32):
        for k in N:
            best = max(best, x[k] + 1)
    """)
    x = integers(0, 50, 100)
    assert op(x) == x.max() + 1
    x[90] = 2**31 - 1
    assert op(x) == x[91:].max() + 1


def test_reductions_at_the_top_of_a_loop_run_ahead_of_it():
    op = compiled("""
    op f(x: f32[N, K]) -> (y: f32[K]):
        for i in N:
            k = argmax(x[i, c] for c in K)
            y[k] = y[k] / 2 + 1
    """)
    x = normal(200, 9)
    op.check(x)
    assert "linalg.generic" not in op.ir(x, stage="tile").partition("scf.for")[2]
