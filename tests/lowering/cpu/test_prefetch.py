"""A prefetch names only variables that are in scope where it stands."""

import numpy as np
import pytest

from tests.language.harness import compiled

RANGES = {"m + 1": (4, 100_000), "range(max(m - 2, 0), m + 1)": (100, 30_000)}


def running_sum(terms, hardware):
    source = f"op f(x: f32[M, N]) -> (y: f32[M, N]): y[m, n] = sum(x[k, n] for k in {terms})"
    return compiled(source, hardware)


@pytest.mark.parametrize("hardware", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize("terms", RANGES)
def test_a_loop_whose_first_run_is_short(terms, hardware):
    assert running_sum(terms, hardware).ir(np.empty(RANGES[terms], np.float32), stage="vector")


def test_a_running_sum():
    x = np.ones(RANGES["m + 1"], np.float32)
    np.testing.assert_array_equal(running_sum("m + 1", "host")(x), x.cumsum(0))


def test_a_gathered_row_that_is_chosen_inside_the_loop():
    source = """
        op f(x: f32[R, C], ids: i32[B, K]) -> (y: f32[B, C]):
            def total(b, c):
                result = f32(0)
                for k in K:
                    row = ids[b, k]
                    row += 1
                    result += x[row + ids[b, k], c]
                return result
            y[b, c] = total(b, c)
    """
    inputs = np.empty((500_000, 64), np.float32), np.zeros((1000, 20), np.int32)
    assert compiled(source, "avx512").ir(*inputs, stage="vector")
