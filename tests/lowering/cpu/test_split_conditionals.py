"""A statement that picks its source by position becomes one for each source."""

import numpy as np
import pytest

from kachel.ir.kernel import Check
from kachel.ir.nodes import find
from tests.language.harness import compiled, normal
from tests.lowering.support import TWO_CORES, after, stores


@pytest.mark.parametrize("header", ["", "dynamic A, B"])
@pytest.mark.parametrize(
    "value",
    [
        "a[i, j] if j < A else b[i, j - A] if j < A + B else a[i, j - A - B]",
        "a[i, j - A - B] if j >= A + B else b[i, j - A] if j >= A else a[i, j]",
    ],
)
def test_a_concatenation_is_cut_into_copies(value, header):
    source = f"""
        op join(a: f32[M, A], b: f32[M, B]) -> (y: f32[M, 2 * A + B]):
            {header}
            y[i, j] = {value}
    """
    op, (a, b) = compiled(source, TWO_CORES), (normal(5, 37), normal(5, 21))
    kernel = after("split-conditionals", op, a, b)
    assert stores(kernel) == ["y"] * 3
    assert header or not find(kernel.body, Check)
    np.testing.assert_array_equal(op(a, b), np.hstack([a, b, a]))
