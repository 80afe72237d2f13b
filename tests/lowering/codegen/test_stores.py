"""A store writes its own elements and no others."""

import numpy as np
import pytest

from tests.language.harness import compiled


@pytest.mark.parametrize("hardware", ["host", "neon"])
@pytest.mark.parametrize(("type", "dtype"), [("i32", "i4"), ("u32", "u4"), ("u8", "u1")])
def test_a_tail_of_one_truncated_lane_stays_inside_the_array(type, dtype, hardware):
    op = compiled(f"op f(inout y: {type}[N], x: i64[N]): y[i] = x[i]", hardware)
    memory = np.full(25, 77, dtype)
    op(memory[:17], np.arange(17))
    assert memory.tolist() == [*range(17), *[77] * 8]
