"""What counts as a contraction or a fill, and how its axes and factors are classified."""

import numpy as np
import pytest

from kachel.ir.kernel import Generic
from kachel.ir.nodes import find
from kachel.ir.types import Type
from kachel.lowering.analysis.contractions import contraction_of, fill_of, reused_factors
from kachel.lowering.analysis.iteration_counts import trips
from kachel.lowering.analysis.operands import arrays_in
from tests.language.harness import compiled, normal
from tests.lowering.support import TWO_CORES, after


def fill_and_sum(term):
    source = f"""
    op f(x: f16[B, M, K], w: f16[B, K, N]) -> (y: f32[B, M, N]):
        y[b, m, n] = sum({term} for k in K)
    """
    inputs = normal(2, 8, 32, dtype=np.float16), normal(2, 32, 16, dtype=np.float16)
    return find(after("emit", compiled(source, TWO_CORES), *inputs).body, Generic)[1:3]


def test_the_axes_and_types_of_a_batched_product():
    fill, product = fill_and_sum("x[b, m, k] * w[b, k, n]")
    found = contraction_of(product)
    labels = [[axis.label for axis in axes] for axes in (found.batch, found.rows, found.columns)]
    assert labels == [["b"], ["m"], ["n"]]
    assert [factor.type for factor in found.narrow_factors] == [Type.F16] * 2
    assert fill_of(fill).buffer is found.target.buffer
    assert contraction_of(fill) is fill_of(product) is None


def test_each_factor_needs_an_axis_of_its_own():
    assert contraction_of(fill_and_sum("x[b, m, k] * w[b, k, 0]")[1]) is None


@pytest.mark.parametrize(
    ("rest", "is_contraction"), [("1", True), ("k", False), ("x[b, 0, k]", False)]
)
def test_any_pure_function_of_two_given_factors_counts(rest, is_contraction):
    _, total = fill_and_sum(f"abs(x[b, m, k] - w[b, k, n] + {rest})")
    _, left, right, *_ = arrays_in(total)
    assert contraction_of(total) is None
    assert bool(contraction_of(total, (left, right))) == is_contraction


def test_reuse_is_counted_for_each_factor():
    _, total = fill_and_sum("x[b, m, k] * w[b, k, n]")
    counts = [
        reused_factors(total.body, total.parallel, total.serial, n, trips) for n in (8, 9, 17)
    ]
    assert counts == [2, 1, 0]
