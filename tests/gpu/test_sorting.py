"""Indexed updates with so many points that they are sorted in batches."""

import numpy as np
import pytest

import kachel
from tests.gpu.support import small_gpu
from tests.language.harness import compiled, integers, normal

SOURCE = """
op f(ids: u8[P], v: f32[P]) -> (y: f32[200] = 1):
    dynamic P
    y[ids[p]] = y[ids[p]] * 0.5 + v[p] for p in P
"""


def test_the_workspace_does_not_grow_with_the_points():
    arrays = (np.broadcast_to(np.zeros(1, dtype), 2**31) for dtype in ("u1", "f4"))
    assert compiled(SOURCE, "h100").plan(*arrays).workspace_bytes < 2**30


def test_batches_keep_input_order_and_raise_for_the_first_bad_point():
    op = compiled(SOURCE, small_gpu(warp=8, block=32, launch=1))
    ids, values = integers(0, 200, 4200, dtype="u1"), normal(4200)
    assert "batch" in op.ir(ids, values)
    with kachel.simulate_gpu():
        np.testing.assert_array_equal(op(ids, values), op.reference(ids, values))
        ids[[4000, 4100]] = 201, 202
        with pytest.raises(IndexError, match="index 201 is out of range"):
            op(ids, values)
