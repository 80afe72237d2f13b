"""A store writes its own elements and no others."""

import numpy as np
import pytest

from tests.language.harness import compiled, fenced, integers


@pytest.mark.parametrize("hardware", ["host", "neon"])
@pytest.mark.parametrize(("type", "dtype"), [("i32", "i4"), ("u32", "u4"), ("u8", "u1")])
def test_a_tail_of_one_truncated_lane_stays_inside_the_array(type, dtype, hardware):
    op = compiled(f"op f(inout y: {type}[N], x: i64[N]): y[i] = x[i]", hardware)
    memory = np.full(25, 77, dtype)
    op(memory[:17], np.arange(17))
    assert memory.tolist() == [*range(17), *[77] * 8]


@pytest.mark.parametrize(("type", "dtype"), [("u8", "u1"), ("i32", "i4"), ("f64", "f8")])
@pytest.mark.parametrize(("step", "test"), [(2, ""), (3, " if x[i] > 4"), (4, "")])
def test_a_strided_store_leaves_the_gaps_alone(type, dtype, step, test):
    source = f"op f(inout y: {type}[M], x: {type}[N]): y[{step} * i] = x[i] for i in N{test}"
    x = integers(0, 10, 131, dtype=dtype)
    y = fenced(np.full(130 * step + 1, 77, dtype))
    wanted = y.copy()
    wanted[::step] = np.where(x > (4 if test else -1), x, 77)
    compiled(source)(y, x)
    np.testing.assert_array_equal(y, wanted)
    assert "vector.scatter" not in compiled(source, "avx512").ir(y, x, stage="vector")


@pytest.mark.parametrize(("type", "dtype"), [("f32", "f4"), ("f64", "f8")])
def test_checked_stores_to_neighbours_are_interleaved(type, dtype):
    source = f"""
    op f(inout y: {type}[M, 2], x: {type}[N, 2], at: i64):
        parallel i in N:
            y[at + i, 0], y[at + i, 1] = x[i, 0] * x[i, 1], x[i, 0] - x[i, 1]
    """
    op, x, y = (
        compiled(source, "avx2"),
        integers(0, 10, 48, 2, dtype=dtype),
        np.zeros((60, 2), dtype),
    )
    op(y, x, np.int64(12))
    np.testing.assert_array_equal(y[12:].T, [x[:, 0] * x[:, 1], x[:, 0] - x[:, 1]])
    assert "vector.scatter" not in op.ir(y, x, np.int64(12), stage="vector")
    with pytest.raises(IndexError):
        op(fenced(y), x, np.int64(13))
