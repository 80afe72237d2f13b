"""A gather whose lanes are close together is a permutation of two vectors."""

import numpy as np
import pytest

from tests.language.harness import compiled, expect, fenced, normal

RESAMPLE = """
op f(x: f32[N], start: f32, pace: f32, *, M: int) -> (y: f32[M]):
    y[m] = x[i32(floor(start + pace * m))]{}
"""


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize(("start", "pace"), [(-9, 0.75), (120, -1.5), (0, 2.125), (-50, 7)])
def test_any_pace_reads_the_right_elements_and_none_outside(start, pace, side):
    x, at = fenced(normal(101), side), np.floor(start + pace * np.arange(170)).astype(int)
    wanted = np.where((at >= 0) & (at < 101), x[at % 101], 5).astype("f4")
    op, inputs = compiled(RESAMPLE.format(" ?? 5")), (x, np.float32(start), np.float32(pace))
    expect(op, inputs, wanted, exact=True, M=170)
    assert "permvar" in op.on("avx512").ir(*inputs, M=170, stage="vector")


def test_a_read_beyond_the_end_still_raises():
    with pytest.raises(IndexError, match="101"):
        compiled(RESAMPLE.format(""))(fenced(normal(101)), np.float32(0), np.float32(0.5), M=203)
