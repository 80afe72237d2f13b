import numpy as np
import pytest
from ml_dtypes import bfloat16

import kachel
from kachel import ops
from kachel.ops import reference
from tests.language.harness import fenced, integers, normal
from tests.ops.support import awkward_copies, compilations

TYPES = [np.float32, np.float16, bfloat16, np.float64, np.uint8, np.int16, np.int32, np.uint64]


def assert_same(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.tobytes() == expected.tobytes()


def tuples(rng, outer, shape, dtype=np.int64, wrap=False):
    low = -np.array(shape) * wrap
    return rng.integers(low, shape, (*outer, len(shape))).astype(dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_a_negative_index_is_skipped_for_every_type(dtype):
    indices, updates = np.array([[-1], [1], [2]]), np.array([10, 11, 12], dtype)
    for library in (ops, reference):
        y = library.scatter_nd(indices, updates, (5,), out_of_range="skip")
        assert_same(y, np.array([0, 11, 12, 0, 0], dtype))


@pytest.mark.parametrize(
    ("bad", "shape"),
    [
        ([-1], (5,)),
        ([5], (5,)),
        ([2**32 + 1], (4,)),
        ([-(2**63)], (4,)),
        ([0, 7], (4, 5)),
        ([1, -1], (4, 5)),
        ([2**62, 1], (4, 4)),
    ],
)
def test_each_coordinate_is_tested_by_itself(bad, shape):
    indices, updates = fenced(np.array([[0] * len(bad), bad])), fenced(np.float32([3, 4]))
    with pytest.raises(IndexError, match=rf"indices\[1\] is \({bad[0]},.*shape"):
        ops.scatter_nd(indices, updates, shape)
    y = ops.scatter_nd(indices, updates, shape, out_of_range="skip")
    assert y.flat[0] == y.sum() == 3


@pytest.mark.parametrize(
    ("outer", "shape", "length"),
    [
        ((40,), (2, 3, 2, 2, 3, 2, 2), 7),
        ((5, 6), (2, 3, 2, 2, 3, 2, 2, 3), 3),
        ((9,), (2,) * 16, 16),
        ((1,), (4, 3), 1),
        ((), (4, 3), 1),
        ((2,), (3, 10**6), 1),
        ((0,), (4, 3), 1),
        ((3,), (4, 0), 1),
    ],
)
def test_it_equals_add_at(outer, shape, length, rng):
    indices, updates = tuples(rng, outer, shape[:length]), normal(*outer, *shape[length:])
    expected = np.zeros(shape, np.float32)
    np.add.at(expected, tuple(np.moveaxis(indices, -1, 0)), updates)
    assert_same(ops.scatter_nd(indices, updates, shape), expected)


@pytest.mark.parametrize(("points", "shape"), [(150_000, (700, 900)), (12_000, (30, 40, 80))])
def test_the_bits_do_not_depend_on_the_threads(points, shape, rng):
    indices, updates = tuples(rng, (points,), shape[:2], np.int32), normal(points, *shape[2:])
    indices[::97, 1] = 2**31 - 1
    expected = reference.scatter_nd(indices, updates, shape, out_of_range="skip")
    before = kachel.get_num_threads()
    try:
        for threads in (1, 2, 7):
            kachel.set_num_threads(threads)
            assert_same(ops.scatter_nd(indices, updates, shape, out_of_range="skip"), expected)
    finally:
        kachel.set_num_threads(before)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_half_types_round_once(dtype):
    y = ops.scatter_nd(np.zeros((4096, 1), np.int32), np.ones((4096, 40), dtype), (2, 40))
    assert_same(y, np.repeat([[4096], [0]], 40, axis=1).astype(dtype))


@pytest.mark.parametrize(
    ("reduce", "dtype"),
    [
        *[(reduce, np.float32) for reduce in (None, "add", "mul", "max", "min")],
        *[(None, bfloat16), ("add", np.float16), ("mul", np.uint8), ("max", np.int16)],
        *[("max", np.uint8), ("min", np.uint32)],
    ],
)
@pytest.mark.parametrize("points", [20, 3_000])
def test_updates_follow_the_reference(reduce, dtype, points, rng):
    shape, length = ((7, 5, 3), 2) if points == 20 else ((211, 70), 1)
    indices = tuples(rng, (points,), shape[:length], wrap=True)
    data, updates = (
        integers(-200, 200, *extents).astype(dtype)
        if np.dtype(dtype).kind in "iu"
        else normal(*extents, dtype=dtype)
        for extents in (shape, (points, *shape[length:]))
    )
    if dtype is np.float32:
        updates[3, 1] = np.nan
    before = data.copy()
    y = ops.scatter_nd_update(fenced(data), fenced(indices), fenced(updates), reduce=reduce)
    assert_same(y, reference.scatter_nd_update(data, indices, updates, reduce=reduce))
    assert_same(data, before)


def test_the_last_duplicate_wins_and_negative_coordinates_wrap():
    y = ops.scatter_nd_update(np.arange(4), np.array([[3], [0], [-1]]), np.array([7, 8, 9]))
    assert y.tolist() == [8, 1, 2, 9]


@pytest.mark.parametrize("seed", range(5))
def test_gather_follows_the_reference(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 7, seed + 1).tolist())
    data = integers(0, 100, *shape).astype(TYPES[seed])
    indices = tuples(rng, (3, 11)[: seed % 3], shape[: seed // 2 + 1], wrap=True)
    assert_same(ops.gather_nd(fenced(data), fenced(indices)), reference.gather_nd(data, indices))


@pytest.mark.parametrize("bad", [4, -5, 2**63 - 1, -(2**63)])
def test_wrapping_goes_round_once(bad):
    data, indices = fenced(np.arange(4)), np.array([[3], [bad], [-4]])
    with pytest.raises(IndexError, match=r"indices\[1\]"):
        ops.gather_nd(data, indices)
    with pytest.raises(IndexError, match=r"indices\[1\]"):
        ops.scatter_nd_update(data, indices, np.arange(3))


@pytest.mark.parametrize("shape", [(0, 2), (3, 0)])
def test_an_index_into_nothing_is_still_tested(shape):
    with pytest.raises(IndexError, match="out of range"):
        ops.scatter_nd(np.array([[3]]), np.ones((1, shape[1]), np.float32), shape)


def test_any_array_will_do(rng):
    indices, updates = tuples(rng, (6,), (4, 3)), normal(6, 5)
    expected = reference.scatter_nd(indices, updates, (4, 3, 5))
    for at, values in zip(awkward_copies(indices), awkward_copies(updates), strict=True):
        assert_same(ops.scatter_nd(at, values, [4, 3, 5]), expected)
    swapped = expected.astype(expected.dtype.newbyteorder())
    assert_same(ops.gather_nd(swapped, indices), reference.gather_nd(expected, indices))


def test_counts_of_one_magnitude_share_their_code(rng):
    with compilations() as compiled:
        for points, rows in [(100, 10), (371, 99), (999, 45), (1000, 12), (9999, 77)]:
            ops.scatter_nd(tuples(rng, (points,), (rows,)), normal(points, 7), (rows, 7))
    assert len(compiled) == 2


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"indices": [[1]]}, TypeError, "indices must be a NumPy array"),
        ({"indices": np.ones((2, 1))}, TypeError, "indices must be int32 or int64, not float64"),
        ({"indices": np.ones((2, 3), int)}, ValueError, "r from 1 to 2"),
        ({"indices": np.ones((2, 0), int)}, ValueError, "r from 1 to 2"),
        ({"indices": np.array(1)}, ValueError, "r from 1 to 2"),
        ({"updates": np.ones((3, 2))}, ValueError, r"updates must have shape \(2, 3\).*\(3, 2\)"),
        ({"updates": np.ones((2, 3), complex)}, TypeError, "updates must hold integers or floats"),
        ({"shape": 4}, TypeError, "shape must be a sequence of integers"),
        ({"shape": (-4, 3)}, ValueError, "shape must have"),
        ({"shape": (2**55, 3)}, ValueError, "shape must have"),
        ({"out_of_range": "clip"}, ValueError, "out_of_range must be 'raise' or 'skip'"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = {"indices": np.ones((2, 1), int), "updates": np.ones((2, 3)), "shape": (4, 3)}
    with pytest.raises(error, match=message):
        ops.scatter_nd(**arguments | changes)


def test_updates_must_have_the_type_of_data():
    with pytest.raises(TypeError, match="updates must be float64 like data, not float32"):
        ops.scatter_nd_update(np.ones(3), np.array([[1]]), np.float32([1]))
