"""A float sum stays within 1e-4 of the sum of its terms' magnitudes, however long it is."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import kachel
from tests.gpu.support import small_gpu
from tests.language.harness import compiled, dirty_workspace, normal
from tests.lowering.support import TWO_CORES

TOTAL = "op total(x: T[N]) -> (y: wide(T)):\n T in (f32, f64, bf16)\n y = sum(x[i] for i in N)"
GUARDED_MEAN = """
op mean(x: f32[N], m: bool[N]) -> (y: f32):
    n = f32(sum(i64(m[i]) for i in N))
    y = sum(x[i] for i in N if m[i]) / n if n > 0 else 0
"""
EARLY_RETURN = """
def mean(x, m, n):
    if n == 0:
        return f32(0)
    return sum(x[i] for i in len(x) if m[i]) / n

op f(x: f32[N], m: bool[N]) -> (y: f32):
    y = mean(x, m, f32(sum(i64(m[i]) for i in N)))
"""
SEGMENTS = """
op segments(x: f32[N], ends: i64[E]) -> (y: f32[E - 1]):
    y[b] = sum(x[i] for i in range(ends[b], ends[b + 1]))
"""
MATMUL = """
op matmul(a: T[M, K], b: T[K, N]) -> (y: f32[M, N]):
    T in (f32, f16)
    y[m, n] = sum(a[m, k] * b[k, n] for k in K)
"""


def copies(value, *shape, dtype=np.float32):
    return np.broadcast_to(np.array(value, dtype), shape)


def assert_promised(got, expected):
    np.testing.assert_allclose(got, np.broadcast_to(expected, np.shape(got)), rtol=1e-4)


@pytest.mark.parametrize("source", [GUARDED_MEAN, EARLY_RETURN], ids=["guarded", "returning"])
def test_a_mean_under_a_condition(source, rng):
    x, m = rng.random(50_000_000, np.float32), copies(True, 50_000_000, dtype=bool)
    op = compiled(source)
    assert_promised(op(x, m), x.mean(dtype=np.float64))


def test_a_range_that_is_data():
    ends = np.array([0, 3, 3, 1283, 2564, 20_002_564])
    np.testing.assert_array_equal(compiled(SEGMENTS)(copies(1, ends[-1]), ends), np.diff(ends))


def test_the_means_of_columns():
    source = "op f(x: f32[N, C]) -> (y: f32[C]):\n y[c] = sum(x[n, c] for n in N) / N"
    assert_promised(compiled(source, TWO_CORES)(np.full((1_000_000, 64), 201, np.float32)), 201)


def test_a_billion_terms():
    assert_promised(compiled(TOTAL)(copies(0.1, 10**9)), 1e8)


# Each gives the sum of `x` in every element of `y`.
SPELLINGS = {
    "clauses": "y[c] = sum(x[i, j] for i in N, j in M) if on[c] else 0",
    "flat": "y[c] = sum(x[i, j] * w[c] for i in N, j in M)",
    "filter": "y[c] = sum(x[i, j] * w[c] for i in N, j in M if on[ids[j]])",
    "nested": "y[c] = sum(sum(x[i, j] for j in M) * w[c] for i in N)",
    "triangle": "y[c] = sum(x[i, j] * w[c] for i in N, j in min(i + M, M + ids[0]))",
    "one triangle": "t = sum(x[i, j] for i in N, j in min(i + M, M + ids[0]))\n y[c] = t",
    "gathered": "y[c] = sum(x[i, j + ids[j]] * w[c] for i in N, j in M)",
    "in a loop": "for c in C:\n  y[c] = sum(x[i, j] for i in N, j in M)",
    "in a parallel": "parallel c in C:\n  t = sum(x[i, j] for i in N, j in M)\n  y[c] = t * w[c]",
    "in tiles": "parallel cs in tiles(C):\n  y[c] = sum(x[i, j] for i in N, j in M) for c in cs",
    "dynamic": "dynamic N, M\n y[c] = sum(x[i, j] * w[c] for i in N, j in M)",
    "scalar across parallel": "t = f32(0)\n parallel i in N, j in M:\n  t += x[i, j]\n y[c] = t",
    "row across parallel": "parallel i in N, j in M:\n  y[c] += x[i, j] * w[c]",
    "loop across parallel": "parallel i in N, j in M:\n  for c in C:\n   y[c] += x[i, j]",
    "tiles across parallel": (
        "parallel ns in tiles(N, size=1), j in M:\n  y[c] += sum(x[i, j] * w[c] for i in ns)"
    ),
    "scatter across parallel": "parallel i in N, j in M:\n  y[c + ids[j]] += x[i, j] for c in C",
}


@pytest.mark.parametrize(
    ("spelling", "target"),
    [
        *((spelling, "host") for spelling in SPELLINGS),
        *((name, "ascend910b") for name in ("flat", "triangle", "row across parallel")),
        *((name, "gpu") for name in ("clauses", "flat", "one triangle")),
    ],
)
def test_every_spelling_on_every_target(spelling, target):
    head = "op f(x: f32[N, M], w: f32[C], on: bool[C], ids: i32[M]) -> (y: f32[C]):\n "
    op = compiled(
        head + SPELLINGS[spelling],
        small_gpu() if target == "gpu" else target,
    )
    x = np.full((2500, 2) if target == "gpu" else (40_000, 7), 2.9e-8, np.float32)
    x[0, 0] = 0.5  # The others are under half its ulp, so one chain would lose them all.
    with kachel.simulate_gpu(), dirty_workspace():
        y = op(x, np.ones(19, np.float32), np.ones(19, bool), np.zeros(x.shape[1], np.int32))
    assert_promised(y, x.sum(dtype=np.float64))


@pytest.mark.parametrize(
    ("target", "shape"),
    [
        ("host", (50, 20_001, 70)),
        ("host", (1, 50_000, 100)),
        ("host", (3, 200_000, 1)),
        ("ascend910b", (17, 20_001, 35)),
        ("gpu", (4, 2001, 4)),
    ],
)
def test_a_matrix_product_with_a_long_k(target, shape):
    m, k, n = shape
    dtype = np.float16 if target == "ascend910b" else np.float32
    a, b = np.full((m, k), 2.0**-12, dtype), np.full((k, n), 0.99 * 2.0**-12, dtype)
    a[:, 0], b[0] = 1, 1
    scale = 2.0 ** (np.arange(n) % 3)
    a, b = a * (1 + np.arange(m) % 2)[:, None].astype(dtype), b * scale.astype(dtype)
    with kachel.simulate_gpu(), dirty_workspace():
        y = compiled(MATMUL, small_gpu(cores=1) if target == "gpu" else target)(a, b)
    assert_promised(y, a.astype(np.float64) @ b.astype(np.float64))


def test_a_gpu_flushes_no_element_beyond_a_partial_tile():
    source = """
    op f(x: bool[N, C], z: bool[C, N]) -> (y: f64[C, C]):
        dynamic N, C
        y[i, j] = sum(f64(x[n, i]) * f64(z[j, n]) for n in N) for i in C, j in min(i//8 * 8 + 8, C)
    """
    x = np.ones((2100, 5), bool)
    with kachel.simulate_gpu():
        assert_promised(compiled(source, small_gpu(cores=5))(x, x.T.copy()), 2100)


def test_a_triangle_of_products():
    source = """
    op f(a: f32[M, M], b: f32[M, N]) -> (y: f32[M, N]):
        y[m, n] = sum(a[m, k] * b[k, n] for k in m + 1)
    """
    b = np.full((2500, 40), 5.9e-8, np.float32)
    b[0] = 1
    y = compiled(source)(np.ones((2500, 2500), np.float32), b)
    assert_promised(y, np.cumsum(b, 0, np.float64))


def test_other_types_are_as_accurate_in_proportion():
    tenth = np.float64(0.1)
    assert abs(compiled(TOTAL)(copies(tenth, 10**8, dtype=np.float64)) / 1e7 - 1) < 1e-4 * 2.0**-29
    assert_promised(compiled(TOTAL)(copies(201, 10**8, dtype=bfloat16)), 201e8)


def test_a_histogram_across_a_parallel_loop():
    source = """
    op f(bins: i32[P], x: f32[P]) -> (y: f32[256]):
        parallel p in P:
            y[bins[p]] += x[p]
    """
    y = compiled(source)(copies(7, 10**7, dtype=np.int32), copies(0.1, 10**7))
    assert_promised(y, 1e6 * (np.arange(256) == 7))


@pytest.mark.parametrize("term", ["x[n, c]", "x[n, c] * w[n]"])
@pytest.mark.parametrize("shape", [(1_000_000, 1), (3000, 300)])
def test_the_reference_keeps_the_promise_in_f64(term, shape):
    op = compiled(f"op f(x: f64[N, C], w: f64[N]) -> (y: f64[C]):\n y[c] = sum({term} for n in N)")
    x = np.full(shape, 1.1e-16)
    x[0] = 1
    y = op.reference(x, np.ones(len(x)))
    np.testing.assert_allclose(y, 1 + (len(x) - 1) * 1.1e-16, rtol=1e-4 * 2.0**-29)


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan, 3e38])
def test_a_total_that_is_not_finite_stays_so(special):
    x = np.ones(9000, np.float32)
    x[[5, 2000]] = special
    y = compiled(SEGMENTS)(x, np.array([0, 9000]))
    np.testing.assert_array_equal(y, [np.inf if special == 3e38 else special])


@pytest.mark.parametrize(
    "body",
    [
        "y[c] += x[n, c] for n in N",
        "parallel c in C:\n  for n in N:\n   y[c] += x[n, c]",
        "t = f32(0)\n parallel c in C:\n  t += x[0, c]\n  y[c] += x[n, c] for n in N",
    ],
)
def test_an_update_keeps_its_order(body):
    x = normal(5000, 3)
    y = compiled(f"op f(x: f32[N, C]) -> (y: f32[C]):\n {body}")(x)
    np.testing.assert_array_equal(y, np.cumsum(x, 0)[-1])


def test_a_short_sum_has_one_accumulator():
    op = compiled(GUARDED_MEAN)
    for size in 1280, 10**6:
        text = op.ir(normal(size), np.ones(size, bool), stage="vector")
        assert ("math.absf" in text) == (size > 1280)
