"""The functions beyond the prelude's keep to their documented errors, and `random` is uniform."""

import ctypes.util
import functools
import platform
from dataclasses import replace

import numpy as np
import pytest

import kachel
from kachel.ir.scalars import APPROXIMATE
from tests.fuzz.exact import python_random
from tests.language.harness import assert_matches, compiled, expect


def erfc(x):
    function = ctypes.CDLL(ctypes.util.find_library("m")).erfcl
    function.argtypes, function.restype = [ctypes.c_longdouble], ctypes.c_longdouble
    return np.array(list(map(function, np.float64(x).tolist())), x.dtype)


FUNCTIONS = {
    **{name: getattr(np, name) for name in ("exp2", "expm1", "log2", "log10", "log1p", "cbrt")},
    **{name: getattr(np, name) for name in ("tan", "asin", "acos", "atan", "sinh", "cosh")},
    "erfc": erfc,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))),
    "softplus": lambda x: np.logaddexp(0, x),
    "trunc": np.trunc,
    "sign": np.sign,
}
OF_TWO = {"atan2": np.arctan2, "hypot": np.hypot, "copysign": np.copysign}
MOST_ULPS = 3.5
EDGES = [0.5, 1, 2**15, 2**30, 10.05, 27.2, 88.72, 88.73, 89.41, 89.42, 709.78, 710.47, 710.48]
EDGES += [127.99999, 128, 149.5, 150.1, 1023.9999, 1024, 1074.5, 1075.1]


@functools.cache
def sample(dtype):
    """Zeros, infinities and NaN first. Then every exponent, the edges, and ordinary values."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    special = [0, np.inf, np.nan, limits.smallest_subnormal, limits.tiny, limits.max, 1, 3]
    word = np.dtype(f"i{limits.bits // 8}")
    every_size = rng.integers(0, dtype(np.inf).view(word), 2000, word).view(dtype)
    even = rng.uniform(0, [[1], [4], [30], [750]], (4, 1000)).flat
    parts = [special, EDGES, every_size, even, np.arange(1, 30_000, 41) * (np.pi / 2)]
    positive = np.concatenate(parts).astype(dtype)
    return np.stack([positive, -positive], 1).ravel()


@functools.cache
def arguments(dtype):
    x, special = sample(dtype), np.meshgrid(*[sample(dtype)[:16]] * 2)
    near = x * np.random.default_rng(1).uniform(-1, 1, x.shape).astype(dtype)
    return np.append(special[0], [x, x]), np.append(special[1], [near, np.roll(x, 77)])


def source_of(names):
    calls = (f"{name}(x[i], z[i])" if name in OF_TWO else f"{name}(x[i])" for name in names)
    lines = [f"    y[{row}, i] = {call}" for row, call in enumerate(calls)]
    head = f"op apply(x: T[N], z: T[N]) -> (y: T[{len(names)}, N]):\n    T in (f32, f64)"
    return "\n".join([head, *lines])


def ulps(name, got, x, z):
    """The greatest error. Zeros, infinities and NaN must be just where a wider type has them."""
    limits, wider = np.finfo(x.dtype), np.float64 if x.dtype == np.float32 else np.longdouble
    with np.errstate(all="ignore"):
        exact = OF_TWO[name](wider(x), wider(z)) if name in OF_TWO else FUNCTIONS[name](wider(x))
        rounded = exact.astype(x.dtype)
    is_special = ~np.isfinite(rounded) | (exact == 0)
    assert_matches(got[is_special], rounded[is_special], exact=True)
    got, exact = got[~is_special], exact[~is_special]
    exponent = np.maximum(np.frexp(exact)[1] - 1, limits.minexp) - limits.nmant
    return (np.abs(got - exact) / wider(2) ** exponent).max()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_errors_in_ulps(dtype):
    if dtype is np.float64 and np.finfo(np.longdouble).nmant < 60:
        pytest.skip("needs a wider float to judge by")
    names, (x, z) = [*FUNCTIONS, *OF_TWO], arguments(dtype)
    op = compiled(source_of(names))
    for run in (op, op.reference):
        errors = {name: ulps(name, y, x, z) for name, y in zip(names, run(x, z), strict=True)}
        assert {name: error for name, error in errors.items() if not error <= MOST_ULPS} == {}
    code = op.ir(x, z, stage="vector")
    assert [name for name in APPROXIMATE if f"math.{name} " in code] == ["tan"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86")
def test_the_errors_hold_without_fused_multiply_adds():
    avx2 = kachel.hardware.load("avx2")
    old = replace(avx2, isa=replace(avx2.isa, cpu="generic", features=("avx",)))
    names, (x, z) = ["sigmoid", "tan", "expm1"], arguments(np.float32)
    y = kachel.compile(source_of(names), hardware=old)(x, z)
    assert max(ulps(name, row, x, z) for name, row in zip(names, y, strict=True)) <= MOST_ULPS


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whole_results_are_exact(dtype):
    n = np.arange(10, dtype=dtype)
    x = np.stack([n, 2**n, 10**n, (n * 7) ** 3])
    source = """
        op whole(x: T[4, N]) -> (y: T[4, N]):
            T in (f32, f64)
            y[0, i], y[1, i] = exp2(x[0, i]), log2(x[1, i])
            y[2, i], y[3, i] = log10(x[2, i]), cbrt(x[3, i])
    """
    assert_matches(compiled(source)(x), [2**n, n, n, n * 7], exact=True)


def test_a_clamped_subscript_needs_no_check():
    op = compiled(
        "op edge(x: f32[N]) -> (y: f32[N]): y[i] = clamp(x[clamp(i - 2, 0, N - 1)], 0, 1)"
    )
    x = np.float32([0.5, np.nan, -3, 7, 0.25, 0, 0])
    expect(op, (x,), np.clip(np.pad(x, (2, 0), "edge")[:-2], 0, 1), exact=True)
    assert "kachel.check" not in op.ir(x, stage="tile")


def test_the_new_words_are_not_reserved():
    source = """
        def clamp(x):
            return x + 1

        op own(random: f32[sign, tan], *, cbrt: int = 2) -> (sigmoid: f32[sign]):
            trunc = 3
            sigmoid[hypot] = clamp(sum(random[hypot, clz] for clz in tan)) * trunc * cbrt
    """
    expect(source, (np.ones((2, 4), np.float32),), [30, 30])


NOISE = """
    op noise(seed: i64, *, rows: int, columns: int) -> (y: f32[rows, columns]):
        y[i, j] = random(seed, i, j)
"""


def test_random_depends_on_values_alone():
    source = """
        op draws(a: i8[N], b: u32[N], c: i64[N]) -> (y: f32[5, N]):
            y[0, i], y[1, i] = random(a[i], b[i]), random(i32(a[i]), u64(b[i]))
            y[2, i], y[3, i], y[4, i] = random(c[i]), random(-7, i - 3, True), random(1, 2)
    """
    a, b = np.int8([-128, -1, 0, 5]).repeat(5), np.uint32([0, 1, 2**31, 2**32 - 1]).repeat(5)
    c = np.arange(-10, 10) << 31
    rows = enumerate(zip(a.tolist(), b.tolist(), c.tolist(), strict=True))
    arguments = [[(p, q), (p, q), (r,), (-7, i - 3, 1), (1, 2)] for i, (p, q, r) in rows]
    expected = np.transpose([[python_random(*each) for each in row] for row in arguments])
    expect(source, (a, b, c), expected, exact=True)


def test_random_is_uniform_and_uncorrelated():
    y = np.stack([compiled(NOISE)(seed, rows=256, columns=1024) for seed in (0, 1, 2**32)])
    assert 0 <= y.min() <= y.max() < 1
    high, low = np.int64(y * 32), np.int64(y * 2**24) % 32
    for digits in (high, low):
        for axis in range(3):
            counts = np.bincount((32 * digits + np.roll(digits, 1, axis)).ravel())
            chi_square = counts.var() / counts.mean() * len(counts)
            assert abs(chi_square - 1023) < 5 * np.sqrt(2 * 1023)
    assert "vector<8xi64>" not in compiled(NOISE, "avx2").ir(0, rows=9, columns=64, stage="vector")


@pytest.mark.parametrize("call", ["random(1, x[i])", "popcount(x[i])", "clz(x[i])"])
def test_floats_have_no_bits_to_count(call):
    with pytest.raises(kachel.CompileError, match="takes integers, not f32: convert it"):
        kachel.compile(f"op wrong(x: f32[N]) -> (y: f32[N]): y[i] = {call}")
