"""The maths functions keep to their documented errors."""

import math

import numpy as np
import pytest

from tests.language.harness import assert_matches, compiled

FUNCTIONS = {
    "exp": (np.exp, 1),
    "log": (np.log, 1.2),
    "sin": (np.sin, 2.1),
    "cos": (np.cos, 2),
    "tanh": (np.tanh, 2.6),
    "erf": (np.vectorize(math.erf), 1.5),
}
SPECIALS = [0, np.inf, np.nan, 1e-45, 1e-39, 1.1754944e-38, 3.4028235e38, 1, 0.92, 4, 10, 131072]
OVERFLOW_EDGES = [88.72283, 88.72284, 87.33655, 103.27893, 103.972084, 104]


def sample():
    """Every exponent, the range where the polynomials work, and the zeros of sin and cos."""
    every_size = np.arange(0, 0x7F800000, 40_009, dtype=np.int32).view(np.float32)
    zeros = np.arange(1, 90_000, 3) * (np.pi / 2)
    parts = [SPECIALS, OVERFLOW_EDGES, every_size, np.linspace(0, 11, 60_000), zeros]
    positive = np.concatenate(parts).astype(np.float32)
    return np.concatenate([positive, -positive])


def source_of(name):
    return f"op apply(x: f32[N]) -> (y: f32[N]):\n    y[i] = {name}(x[i])"


@pytest.mark.parametrize("hardware", ["host", "avx2"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_in_ulps(name, hardware):
    function, most_ulps = FUNCTIONS[name]
    x = sample()
    got = compiled(source_of(name), hardware)(x)
    with np.errstate(all="ignore"):
        exact = function(x.astype(np.float64))
        rounded = exact.astype(np.float32)
    is_special = ~np.isfinite(rounded) | (exact == 0)
    assert_matches(got[is_special], rounded[is_special], exact=True)
    ulp = 2.0 ** np.maximum(np.frexp(exact[~is_special])[1] - 24, -149)
    assert (np.abs(got[~is_special] - exact[~is_special]) / ulp).max() <= most_ulps
    if name not in ("exp", "log"):
        assert np.abs(got[~is_special]).max() <= 1


def test_scalar_and_vector_code_give_the_same_bits():
    total = " + ".join(f"{name}(x[i])" for name in FUNCTIONS)
    op = compiled(f"""
        op both(x: f32[N]) -> (vector: f32[N], scalar: f32[N]):
            vector[i] = {total}
            i = i64(0)
            while i < N:
                scalar[i] = {total}
                i += 1
    """)
    assert_matches(*op(sample()[::97].copy()), exact=True)


needs_long_floats = pytest.mark.skipif(
    np.finfo(np.longdouble).nmant < 60, reason="needs a wider float to judge by"
)
# The C library's erf, which judges ours, may be an ulp off itself.
F64_ULPS = {"exp": 1.1, "log": 0.9, "sin": 2.1, "cos": 2.1, "tanh": 2.6, "erf": 2}


def f64_ulps(got, exact):
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float64)
    is_special = ~np.isfinite(rounded) | (rounded == 0)
    assert_matches(got[is_special], rounded[is_special], exact=True)
    ulp = np.longdouble(2) ** np.maximum(np.frexp(exact[~is_special])[1] - 53, -1074)
    return (np.abs(got[~is_special] - exact[~is_special]) / ulp).max()


@needs_long_floats
@pytest.mark.parametrize(("name", "most_ulps"), F64_ULPS.items())
def test_error_in_f64(name, most_ulps, rng):
    every_size = rng.integers(0, 0x7FF << 52, 50_000).view(np.float64)
    edges = [5e-324, 1.7976931348623157e308, 709.78, 709.79, 745.1, 745.2, 2**30]
    even, zeros = rng.uniform(0, [[2], [750]], (2, 10**5)).flat, np.arange(9000) * (np.pi / 2)
    x = np.concatenate([SPECIALS, edges, every_size, even, zeros])
    x = np.concatenate([x, -x])
    got = compiled(source_of(name).replace("f32", "f64"))(x)
    with np.errstate(all="ignore"):
        assert f64_ulps(got, FUNCTIONS[name][0](x.astype(np.longdouble))) <= most_ulps


@needs_long_floats
def test_a_power_in_f64(rng):
    op = compiled("op power(a: f64[N], b: f64[N]) -> (y: f64[N]): y[i] = a[i] ** b[i]")
    values = np.array([0, 5e-324, 0.5, 1, 1 + 2**-52, 2, 3, 2.5, 2**53 - 1, 1e308, np.inf, np.nan])
    a, b = (grid.ravel() for grid in np.meshgrid(*[np.concatenate([values, -values])] * 2))
    near_one = rng.uniform(0.5, 2, 10**5)
    a, b = np.append(a, near_one), np.append(b, rng.uniform(-750, 750, 10**5) / np.log(near_one))
    with np.errstate(all="ignore"):
        assert f64_ulps(op(a, b), np.longdouble(a) ** np.longdouble(b)) <= 0.9
    assert "math.powf" not in op.ir(a, b, stage="vector")
    exact = [(a, b, a**b) for a in range(2, 200) for b in range(54) if a**b < 2**53]
    a, b, expected = np.array(exact, np.float64).T.copy()
    assert_matches(op(a, b), expected, exact=True)


@pytest.mark.parametrize("name", ["sin", "cos"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_only_large_angles_go_to_the_library(name, dtype):
    op = compiled(source_of(name).replace("f32", f"f{np.finfo(dtype).bits}"), "avx2")
    assert f"%.guarded = math.{name}" in op.ir(np.ones(64, dtype), stage="vector")


def test_a_power_is_that_of_f64_rounded(rng):
    values = [0, 1e-45, 0.5, 1, 1.0000001, 2, 3, 2.5, 2**23 + 1, 2**24, 3e38, np.inf, np.nan]
    values = np.float32([*values, *rng.uniform(0, 9, 100)])
    a, b = (grid.ravel() for grid in np.meshgrid(*[np.concatenate([values, -values])] * 2))
    op = compiled("op power(a: f32[N], b: f32[N]) -> (y: f32[N]): y[i] = a[i] ** b[i]")
    with np.errstate(all="ignore"):
        expected = np.float32(np.float64(a) ** np.float64(b))
    assert_matches(op(a, b), expected, exact=True)
