"""Arrays that are updated where they lie. Calls are repeated, to take every path."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import kachel
from tests.runtime.call.test_arrays import WRITABLE, read_only


@pytest.fixture(scope="module")
def axpy():
    return kachel.compile("""
op axpy(inout y: f32[M, N], x: f32[M, N], a: f32 = 2):
    dynamic M in range(9999), N in range(9999)
    y[m, n] += a * x[m, n]
""")


@pytest.fixture(scope="module")
def count():
    return kachel.compile("""
op count(inout counts: i32[P, C], inout calls: i64, rows: i64[P], table: i32[N]) -> (total: i64):
    calls += 1
    counts[p, c] += table[rows[p]]
    total = calls
""")


@pytest.fixture
def x(rng):
    return rng.integers(9, size=(5, 7)).astype(np.float32)


@pytest.mark.parametrize("view", WRITABLE)
def test_any_writable_view(axpy, x, view):
    y = WRITABLE[view](np.ones_like(x))
    for number, call in enumerate((axpy, axpy, axpy.reference), 1):
        assert call(y, x) is None
        assert_array_equal(y, 1 + 2 * number * x)
    assert axpy.check(y, x) == 0
    assert "axpy" in axpy.ir(y, x, stage="tile")
    assert_array_equal(y, 1 + 6 * x)
    assert axpy.check(y[:0], x[:0]) == 0


def test_a_view_whose_axes_interleave(axpy):
    memory = np.zeros(8, np.float32)
    axpy(as_strided(memory, (3, 2), (8, 12)), np.ones((3, 2), np.float32))
    assert memory.tolist() == [2, 0, 2, 2, 2, 2, 0, 2]


class Lazy:
    def __array__(self, dtype=None, copy=None):
        return np.zeros((5, 7), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda y, x: (read_only(y[:]), x), ValueError, "y is inout, but the array is read-only"),
        (lambda y, x: (as_strided(y, y.shape, (8, 4)), x), ValueError, "y may overlap itself"),
        (lambda y, x: (y, y), ValueError, "y overlaps x.*pass a copy"),
        (lambda y, x: (y[1:], y[:-1]), ValueError, "y overlaps x"),
        (lambda y, x: (y[::-1], y), ValueError, "y overlaps x"),
        (lambda y, x: (y, x, y[0, 0, ...]), ValueError, "y overlaps a"),
        (lambda y, x: (1.0, x), TypeError, "a number cannot be updated"),
        (lambda y, x: (y.tolist(), x), TypeError, "y is inout, so it must be.*not list"),
        (lambda y, x: (Lazy(), x), TypeError, "y is inout, so it must be.*not Lazy"),
        (lambda y, x: (y, x[1:]), ValueError, "axis 0 of x must be M = 5"),
        (lambda y, x: (y, x, "2"), TypeError, "a must be"),
    ],
)
def test_a_bad_argument_changes_nothing(axpy, x, arguments, error, message):
    for rows in (2, 3, 5):
        axpy(x[:rows].copy(), x[:rows])
    y = x.copy()
    for call in (axpy, axpy.reference, axpy.check):
        with pytest.raises(error, match=message):
            call(*arguments(y, x))
    assert_array_equal(y, x)


def test_it_cannot_be_bound_and_is_no_output(axpy, x):
    with pytest.raises(TypeError, match="y is inout, and bind would update a copy"):
        axpy.bind(y=x)
    with pytest.raises(TypeError, match="has no outputs"):
        axpy(x.copy(), x, out=x.copy())
    y, bound = np.zeros_like(x), axpy.bind(x=x)
    for a in (1, 2, 3):
        bound(y, a=a)
    assert_array_equal(y, 6 * x)


@pytest.mark.parametrize(
    "cut",
    [
        lambda a: (a[::2], a[1::2]),
        lambda a: (a[:, :-1:2], a[:, 1::2]),
        lambda a: (a[:, :3], a[:, 4:]),
    ],
    ids=["rows", "columns", "halves"],
)
def test_views_that_share_no_element_are_replayed(axpy, slow_calls, rng, cut):
    op = axpy.bind()
    for rows in (4, 6, 8, 10, 8):
        whole = rng.integers(9, size=(rows, 7)).astype(np.float32)
        expected = whole.copy()
        y, x = cut(expected)
        y += 2 * x
        op(*cut(whole))
        assert_array_equal(whole, expected)
    assert len(slow_calls) == 2


def test_threads_can_update_views_that_interleave(axpy):
    whole, ones = np.zeros((50, 2000), np.float32), np.ones((50, 1000), np.float32)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda at: [axpy(whole[:, at::2], ones) for _ in range(100)], range(2)))
    assert (whole == 200).all()


@pytest.mark.parametrize("threads", [1, 3])
def test_a_fault_applies_nothing_twice_and_is_the_first(count, threads):
    kachel.set_num_threads(threads)
    op, table = count.bind(), np.ones(4, np.int32)
    good, bad = np.zeros(3000, np.int64), np.r_[[0] * 1400, 7, [0] * 100, [9] * 1499]
    for rows in (bad, good, bad, good):
        counts, calls = np.zeros((3000, 200), np.int32), np.array(10)
        if rows is good:
            assert op(counts, calls, rows, table) == 11
        else:
            with pytest.raises(IndexError, match="index 7 is"):
                op(counts, calls, rows, table)
        assert (calls, counts.max()) == (11, 1)


def test_nothing_after_a_fault_is_applied():
    op = kachel.compile("""
op append(inout cache: f32[L, D], inout length: i64, rows: f32[R, D]):
    for r in R:
        cache[length, d] = rows[r, d]
        length += 1
""")
    cache, length, rows = np.zeros((5, 9), np.float32), np.array(0), np.ones((3, 9), np.float32)
    op(cache, length, rows)
    with pytest.raises(IndexError, match="index 5 is"):
        op(cache, length, 2 * rows)
    assert (length, cache.T.tolist()) == (5, [[1, 1, 1, 2, 2]] * 9)


def test_a_fault_that_depends_on_an_update_is_not_sought_again():
    op = kachel.compile("""
op walk(inout at: i64[P], steps: i64[N]):
    at[p] += steps[at[p]]
""")
    kachel.set_num_threads(2)
    for _ in range(2):
        op(at := np.zeros(500_000, np.int64), np.full(4, 50))
        at[:-1] = 0
        at[-1] = 4
        with pytest.raises(IndexError, match="index 4 is"):
            op(at, np.full(4, 50))
        assert at[:-1].max() == 50


def test_check_and_tune_start_each_run_from_the_callers_values(monkeypatch):
    op = kachel.compile("""
op push(inout stack: f32[N], inout top: i64, x: f32[P]):
    stack[top + p] = x[p] for p in P
    top += P
""")
    stack, top, x = np.zeros(70, np.float32), np.array(5), np.ones(64, np.float32)
    op.tune(stack, top, x, seconds=0, progress=False)
    assert (op.check(stack, top, x), top, stack.any()) == (0, 5, False)
    monkeypatch.setattr(op, "_function", lambda stack, top, x: op.reference(stack, top, x + 1))
    with pytest.raises(AssertionError, match=r"stack\[5\] is 2.0, not 1.0"):
        op.check(stack, top, x)
