"""Gathered rows are prefetched, which changes no result and raises nothing."""

import numpy as np
import pytest

import kachel

SOURCE = """
op rows(x: f32[N, C], ids: i32[P], w: f32[C, O]) -> (y: f32[P, O]):
    y[p, o] = sum(x[ids[p], c] * w[c, o] for c in C)

op outer(x: f32[N, C], ids: i32[P], w: f32[P, O]) -> (y: f32[C, O]):
    y[c, o] = sum(x[ids[p], c] * w[p, o] for p in P)

op divided(x: f32[N, C], ids: i32[P], w: f32[C, O]) -> (y: f32[P, O]):
    y[p, o] = sum(x[ids[p] // (P - p), c] * w[c, o] for c in C)
"""


def operands(rng, name, rows):
    x = rng.standard_normal((rows, 32), np.float32)
    w = rng.standard_normal((70 if name == "outer" else 32, 48), np.float32)
    return x, rng.integers(0, rows, 70, np.int32), w


@pytest.mark.parametrize("name", ["rows", "outer"])
def test_only_uncached_rows_are_prefetched(name, rng):
    op = kachel.compile(SOURCE, name, "avx2")
    assert "memref.prefetch" not in op.ir(*operands(rng, name, 100))
    x, ids, w = operands(rng, name, 40_000)
    assert "memref.prefetch %x" in op.ir(x, ids, w)
    assert op.check(x, ids, w) < 1e-5
    ids[-1] = 40_000
    with pytest.raises(IndexError, match="40000"):
        op(x, ids, w)


def test_a_subscript_that_could_trap_is_not_computed_ahead(rng):
    op = kachel.compile(SOURCE, "divided", "avx2")
    arguments = operands(rng, "divided", 40_000)
    assert "memref.prefetch %x" not in op.ir(*arguments)
    assert op.check(*arguments) < 1e-5


def test_a_subscript_may_use_a_variable_whose_range_is_data():
    source = """
        op f(x: f32[V, C], ids: i32[A, P], counts: i32[A], at: i32) -> (y: f32[A, C]):
            for a in counts[at]:
                y[a, c] = sum(x[ids[a, p], c] for p in P)
                require y[a, 0] > 0
    """
    x, ids = np.ones((100_000, 32), np.float32), np.zeros((3, 50), np.int32)
    op, counts = kachel.compile(source, hardware="avx2"), np.full(3, 2, np.int32)
    assert "memref.prefetch" in op.ir(x, ids, counts, 0, stage="linalg")
    np.testing.assert_array_equal(op(x, ids, counts, 0)[:, 0], [50, 50, 0])
