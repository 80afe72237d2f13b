"""A call on CUDA tensors that is like an earlier one only launches, and gives the same answers."""

import gc
import weakref
from unittest.mock import patch

import numpy as np
import pytest

import kachel
from kachel import ops
from kachel.runtime import takes_tensors
from kachel.runtime.call.gpu import GpuCaller
from kachel.runtime.tensors import replay
from tests.gpu.support import CupyArray
from tests.language.harness import assert_matches, integers, normal

MIX = """
op mix(a: f32[M, N], b: f32[M, N], *, by: float = 2) -> (y: f32[M, N], first: f32):
    y[i, j] = a[i, j] - b[i, j] * by
    first = 1 / by
"""


@pytest.fixture
def got(driver):
    def finished(array):
        driver.wait(77)
        return array.get()

    return finished


@pytest.fixture
def checks():
    """It counts the calls that take the slow path."""
    with patch.object(GpuCaller, "_request", autospec=True, side_effect=GpuCaller._request) as spy:
        yield spy


def test_other_tensors_of_the_same_layout_are_not_checked_again(cupy, got, checks):
    op, a, b = kachel.compile(MIX, hardware="h100"), normal(3, 4), normal(3, 4, seed=1)
    twice = cupy(a)
    results = op(twice, twice), op(cupy(a), cupy(b)), op(cupy(b), cupy(a))
    assert checks.call_count == 1
    for result, expected in zip(results, (-a, a - 2 * b, b - 2 * a), strict=True):
        np.testing.assert_array_equal(got(result.y), expected)
        assert got(result.first) == 0.5


def test_layouts_and_attributes_tell_calls_apart(cupy, got):
    op, a = kachel.compile(MIX, hardware="h100"), normal(4, 4)
    x = cupy(a)
    flipped = CupyArray(x.shape, x.dtype, x.data, x.strides[::-1])
    for _ in range(2):
        np.testing.assert_array_equal(got(op(x, x, by=3.0).y), a - 3 * a)
        np.testing.assert_array_equal(got(op(x, flipped, by=3.0).y), a - 3 * a.T)
        assert [got(op(x, x, by=zero).first) for zero in (0.0, -0.0)] == [np.inf, -np.inf]


def test_an_output_that_is_given_is_still_refused_if_it_overlaps(cupy, got, checks):
    op, a = kachel.compile(MIX, hardware="h100"), normal(3, 4)
    for _ in range(2):
        x, y = cupy(a), cupy(np.zeros_like(a))
        assert op(out=(y, None), a=x, b=x).y is y
        np.testing.assert_array_equal(got(y), -a)
    assert checks.call_count == 1
    with pytest.raises(ValueError, match="out= for y overlaps b"):
        op(out=(y, None), a=x, b=y)


def test_an_array_on_the_host_is_read_in_every_call(cupy, got):
    op, a, b = kachel.compile(MIX, hardware="h100"), normal(3, 4), np.zeros((3, 4), np.float32)
    for b[...] in (1, 2):
        np.testing.assert_array_equal(got(op(cupy(a), b).y), a - 2 * b)


def test_a_bound_input_is_copied_once_and_goes_with_its_op(driver, cupy, got):
    a, b = normal(3, 4), normal(3, 4, seed=1)
    op = kachel.compile(MIX, hardware="h100").bind(b=b)
    for by in (1.0, 2.0, 1.0):
        np.testing.assert_array_equal(got(op(cupy(a), by=by).y), a - by * b)
    assert driver.calls.count("cuMemcpyHtoDAsync") == 1
    del op
    gc.collect()
    assert not replay.replays


@pytest.mark.parametrize("is_captured", [0, 1])
def test_only_what_a_graph_reads_outlives_its_op(driver, cupy, got, is_captured):
    op, x = kachel.compile(MIX, hardware="h100").bind(b=normal(3, 4)), cupy(normal(3, 4))
    got(op(x).y)
    driver.is_capturing = is_captured
    got(op(x).y)
    (copy,) = (weakref.ref(each) for kept in replay.replays.values() for each in kept.copies)
    del op
    gc.collect()
    assert (copy() is not None) == is_captured


def test_an_operator_is_replayed_and_still_names_its_bad_index(driver, cupy, got, checks):
    for seed in range(2):
        at, updates = integers(0, 5, 9, 1, seed=seed), normal(9, 3, seed=seed)
        y = ops.scatter_nd(cupy(at), cupy(updates), (5, 3), hardware="h100")
        np.testing.assert_array_equal(got(y), ops.reference.scatter_nd(at, updates, (5, 3)))
    assert checks.call_count == driver.calls.count("cuMemcpyHtoDAsync") == 1
    at[4] = 5
    with pytest.raises(IndexError, match=r"indices\[4\] is \(5,\)"):
        ops.scatter_nd(cupy(at), cupy(updates), (5, 3), hardware="h100")


def test_each_rulebook_has_its_own_pairs(cupy, got):
    x, weight = normal(4, 2), normal(1, 1, 1, 2, 3)
    for source in (0, 1, 2):
        sizes = {"num_inputs": 4, "num_outputs": 1, "kernel_size": 1}
        rules = ops.Rulebook.from_pairs(np.int32([[source, 0, 0]]), **sizes)
        for scale in (1, 2):
            y = ops.sparse_conv3d(cupy(scale * x), cupy(weight), rules, hardware="h100")
            assert_matches(got(y)[0], scale * x[source] @ weight[0, 0, 0])


def test_a_users_function_runs_every_time(cupy, got):
    op, calls = kachel.compile(MIX, hardware="h100"), []

    @takes_tensors
    def counted(x, hardware):
        calls.append(hardware)
        return op(x, x, by=len(calls)).first

    assert [got(counted(cupy(normal(3, 4)), hardware="h100")) for _ in range(2)] == [1, 0.5]
