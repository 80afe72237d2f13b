"""8-bit floats, against `ml_dtypes`."""

import ml_dtypes
import numpy as np
import pytest

from tests.language.harness import compiled

DTYPES = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


def every_value(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype)


def assert_same_bits(got, expected):
    assert got.dtype == expected.dtype
    word = f"u{got.itemsize}"
    np.testing.assert_array_equal(got.view(word), expected.view(word))


@pytest.mark.parametrize("dtype", DTYPES)
@np.errstate(all="ignore")
def test_every_value_and_every_boundary(dtype):
    op = compiled("""
        op convert(x: T[M], wide: f64[N]) -> (y: f32[M], same: T[M], narrow: T[4, N]):
            T in (f8e4m3, f8e5m2)
            y[i], same[i] = x[i], bitcast(bitcast(x[i], u8), T)
            narrow[0, i], narrow[1, i] = wide[i], f32(wide[i])
            narrow[2, i], narrow[3, i] = f16(wide[i]), T(i - 500)
    """)
    x = every_value(dtype)
    steps = np.float64(x[:128])
    steps = np.append(steps[np.isfinite(steps)], [480, 65536])
    points = np.append(steps, (steps[1:] + steps[:-1]) / 2)
    nudged = np.outer([1 - 2**-23, 1 - 2**-52, 1, 1 + 2**-52, 1 + 2**-23], points)
    wide = np.append(nudged, [np.inf, np.nan, 1e300, 3e38, 1e-40, 5e-324])
    wide = np.append(wide, -wide)
    sources = wide, np.float32(wide), np.float16(wide), np.arange(len(wide)) - 500.0
    for run in (op, op.reference):
        y, same, narrow = run(x, wide)
        assert_same_bits(np.where(y == y, y, np.copysign(np.nan, y)), np.float32(x))
        assert_same_bits(same, x)
        assert_same_bits(narrow, np.stack([np.float64(each).astype(dtype) for each in sources]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_they_are_storage_types_like_the_half_floats(dtype, rng):
    op = compiled("""
        op mixed(a: T[M, K], b: T[K, N], gain: T = 1.5) -> (y: f32[M, N], z: T[K] = 0.3):
            T in (f8e4m3, f8e5m2)
            STEPS: T[2] = [0.3, 3]
            y[m, n] = sum(a[m, k] * b[k, n] for k in K) * gain + (b[0, n + 1] ?? STEPS[m % 2])
            z[k] += a[m, k] for m in M
    """)
    a, b = (rng.integers(-4, 5, shape).astype(dtype) for shape in ((21, 35), (35, 19)))
    start, (wide_a, wide_b) = float(dtype(0.3)), map(np.float32, (a, b))
    expected = wide_a @ wide_b * 1.5 + np.append(wide_b[0, 1:], 0)
    expected[:, -1] += np.resize([start, 3], 21)
    y, z = op(a, b)
    np.testing.assert_array_equal(y, expected)
    assert_same_bits(z, (wide_a.sum(0) + start).astype(dtype))
    op.check(a, b)
