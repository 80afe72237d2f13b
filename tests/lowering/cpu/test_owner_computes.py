"""Indexed updates on several cores give the bits of a loop in input order."""

from dataclasses import replace

import numpy as np
import pytest

import kachel
from kachel.ir.program import Parallel
from tests.language.harness import compiled, fenced, integers, normal
from tests.lowering.support import TWO_CORES, after, statements

SEGMENT_SUM = """
op segment_sum(values: f32[P, C], ids: i64[P], *, rows: int) -> (y: f32[rows, C] = 0.5):
    dynamic P, rows
    y[ids[p], c] += values[p, c] for p in P if ids[p] != -1
"""
THREE_CORES = replace(TWO_CORES, cores=3, levels=TWO_CORES.levels[:2])
"""With no last cache, these targets are large enough for short rows to be sorted."""
SIZES = {
    "scalars": (100_003, 1, 300_007),
    "short": (20_011, 3, 100_003),
    "long": (5_003, 37, 1_009),
}


def spread(kind, points, rows):
    ids = integers(0, rows, points, dtype=np.int64)
    ranks = (np.random.default_rng(0).zipf(1.2, points) - 1) % rows
    return {
        "random": ids,
        "sorted": np.sort(ids),
        "reversed": np.sort(ids)[::-1].copy(),
        "first": 0 * ids,
        "last": 0 * ids + rows - 1,
        "runs": ids[np.arange(points) // 2500],
        "zipf": ranks,
        "half sorted": np.concatenate([np.sort(ids[: points // 2]), ids[points // 2 :]]),
        "filtered": np.where(ids % 3, ids, -1),
        "all filtered": 0 * ids - 1,
    }[kind]


@pytest.fixture
def set_threads():
    before = kachel.get_num_threads()
    yield kachel.set_num_threads
    kachel.set_num_threads(before)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "kind",
    [
        *("random", "sorted", "reversed", "first", "last", "runs", "zipf", "half sorted"),
        *("filtered", "all filtered"),
    ],
)
def test_sums_have_the_bits_of_a_loop(size, kind, set_threads):
    points, width, rows = SIZES[size]
    values, ids = fenced(normal(points, width)), fenced(spread(kind, points, rows))
    expected = np.full((rows, width), 0.5, np.float32)
    np.add.at(expected, ids[ids >= 0], values[ids >= 0])
    for threads in (1, 2, 7):
        set_threads(threads)
        y = fenced(np.full_like(expected, np.nan))
        compiled(SEGMENT_SUM, THREE_CORES)(values, ids, rows=rows, out=y)
        np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("kind", ["random", "sorted", "last"])
def test_the_first_bad_index_is_reported(size, kind):
    points, width, rows = SIZES[size]
    ids = spread(kind, points, rows)
    ids[[points // 3, points // 2, -1]] = 2**62, -5, rows
    y = fenced(np.empty((rows, width), np.float32))
    with pytest.raises(IndexError, match=str(2**62)):
        compiled(SEGMENT_SUM, THREE_CORES)(normal(points, width), ids, rows=rows, out=y)


def test_only_a_large_update_is_shared():
    def loops(points):
        inputs = normal(points, 37), integers(0, 9, points, dtype=np.int64)
        return statements(after("owner-computes", SEGMENT_SUM, *inputs, rows=9), Parallel)

    assert loops(5_000)
    assert not loops(50)


@pytest.mark.parametrize(
    "statement",
    [
        "y[ids[p, 0], ids[p, 1] % 3, c] = v[p, c] for p in P",
        "y[ids[p, k], 1, c] max= v[p, c] * k for p in P, k in 2",
        "y[ids[ids[p, 0], 1], 2, c] += sum(v[p, c] * j for j in ids[p, 1] % 3) for p in P",
        "y[(ids[p, 0] + k) % 900, k, c] += v[p, c] for p in P, k in 3, c in C if v[p, c] > 0",
        "for t in range(1, 3): y[ids[p, 0], t, c] += v[p, c] * y[ids[p, 1], t - 1, c] for p in P",
    ],
)
def test_other_shapes_of_statement(statement):
    source = f"op f(v: i32[P, C], ids: i32[P, 2]) -> (y: i32[900, 3, C] = 1):\n    {statement}"
    op, values = compiled(source, TWO_CORES), integers(-9, 9, 2_100, 33)
    ids = integers(0, 900, 2_100, 2)
    for each in (ids, np.sort(ids, axis=0), 0 * ids + 5):
        np.testing.assert_array_equal(op(values, each), op.reference(values, each))


HISTOGRAM = """
op histogram(x: T[N], w: f32[N], *, bins: int) -> (y: f32[bins] = 0.5):
    T in (u8, i32)
    {header}
    y[x[i]] += w[i] for i in N
"""


@pytest.mark.parametrize("header", ["", "dynamic N"])
@pytest.mark.parametrize(("bins", "megabytes"), [(256, 2), (5_000_000, 36)])
def test_scratch_memory_does_not_grow_with_the_points(header, bins, megabytes):
    op = compiled(HISTOGRAM.format(header=header), TWO_CORES)
    inputs = [np.broadcast_to(one, 2**31) for one in (np.int32(1), np.float32(1))]
    assert op.plan(*inputs, bins=bins).workspace_bytes < megabytes << 20
    assert "malloc" not in op.ir(*inputs, bins=bins, stage="vector")


def test_batches_of_a_sort_keep_input_order():
    points = 2**22 + 5000
    op = compiled(HISTOGRAM.format(header="dynamic N"), THREE_CORES)
    x, w = integers(0, 300_007, points), normal(points)
    expected = np.full(300_007, 0.5, np.float32)
    np.add.at(expected, x, w)
    np.testing.assert_array_equal(op(x, w, bins=300_007), expected)
    x[[-3, -2]] = -7, 10**6
    with pytest.raises(IndexError, match="-7"):
        op(x, w, bins=300_007)


def test_bound_indices_serve_every_call():
    points, width, rows = SIZES["long"]
    ids = spread("random", points, rows)
    op = compiled(SEGMENT_SUM, THREE_CORES)
    bound = op.bind(ids=ids, rows=rows)
    for seed in (0, 1):
        values = normal(points, width, seed=seed)
        np.testing.assert_array_equal(bound(values), op(values, ids, rows=rows))
