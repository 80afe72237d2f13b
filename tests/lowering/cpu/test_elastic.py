"""Tasks are sized at run time along an axis whose length is only known then."""

import numpy as np

from tests.language.harness import compiled, normal
from tests.lowering.support import TWO_CORES


def test_a_short_dynamic_axis_is_threaded_once_it_is_long():
    source = """
        op f(x: f32[N], count: i32) -> (y: f32[N]):
            y[i] = x[i] * 2 for i in count
    """
    op, x = compiled(source, TWO_CORES), normal(100_003)
    assert [each.threaded for each in op.plan(x, 5).statements][-1]
    for count in (-1, 0, 1, 33, 4097, 70_001, len(x)):
        np.testing.assert_array_equal(op(x, count), np.where(np.arange(len(x)) < count, x * 2, 0))
