"""Reductions inside others are tiled, however they are spelt and however large they are."""

import numpy as np
import pytest

from kachel.ir.kernel import Generic
from kachel.ir.nodes import find
from kachel.ir.program import For
from tests.language.harness import compiled, integers
from tests.lowering.support import TWO_CORES, after, statements

FAR = "sum((p[n, d] - c[k, d]) ** 2 for d in D)"


def points(statement, result="f32[N]"):
    return compiled(f"op f(p: f32[N, D], c: f32[K, D]) -> (y: {result}): {statement}", TWO_CORES)


def is_tiled(op, *inputs):
    """Whether no sum is left as a loop in a body."""
    return not find(statements(after("emit", op, *inputs), Generic), For)


@pytest.mark.parametrize(
    "statement",
    [
        f"y[n] = min({FAR} for k in K if k != n)",
        f"y[n] = min({FAR} for k in K if c[k, 0] > 0)",
        f"y[n] = f32(sum(1 for k in K if {FAR} < 300))",
    ],
)
def test_a_sum_in_a_filter_or_under_one_is_tiled(statement):
    op, (p, c) = points(statement), integers(-5, 5, 2, 20, 16, dtype=np.float32)
    assert is_tiled(op, p, c)
    np.testing.assert_array_equal(op(p, c), op.reference(p, c))


def test_nested_sums_and_choices_of_zero_become_one_filtered_sum():
    inputs = integers(-5, 5, 2, 20, 16, dtype=np.float32)
    flat = points("y[n] = sum(p[n, d] * c[k, d] for k in K, d in D if k <= n)")
    nested = points("y[n] = sum(sum(p[n, d] * c[k, d] for d in D) if k <= n else 0 for k in K)")
    assert nested.plan(*inputs).statements == flat.plan(*inputs).statements


def test_inner_results_beyond_any_buffer_are_made_in_blocks():
    p, c = (integers(-99, 99, n, 5, seed=n, dtype=np.float32) for n in (70_001, 1000))
    op = points(f"y[n] = argmin({FAR} for k in range(3, K))", "i64[N]")
    assert is_tiled(op, p, c)
    assert op.plan(p, c).workspace_bytes < 4e6
    expected = 3 + ((p[::700, None] - c[3:]) ** 2).sum(-1).argmin(-1)
    np.testing.assert_array_equal(op(p, c)[::700], expected)


def test_one_result_of_many_inner_ones_is_summed_in_blocks():
    p, c = (integers(0, 2, n, 5, seed=n, dtype=np.float32) for n in (2501, 2003))
    op = points(f"y = sum(i64({FAR}) for n in N, k in K)", "i64")
    assert is_tiled(op, p, c)
    assert op(p, c) == ((p[:, None] - c) ** 2).sum(dtype=np.float64)
