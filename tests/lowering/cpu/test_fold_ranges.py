"""A cast from a float saturates, whichever of its clamps its range lets the compiler leave out."""

import numpy as np

from tests.language.harness import compiled


def test_a_bounded_float_is_clamped_as_an_integer():
    source = """
    op f(x: f32[N]) -> (a: u8[N], b: i8[N], c: u16[N]):
        def wave(i): return (x[i] - floor(x[i])) * 90000 - 9000
        a[i], b[i], c[i] = u8(wave(i) / 200), i8(f32(i) * 9.5 - 200), u16(wave(i))
    """
    x = np.array([np.nan, np.inf, -np.inf, -1e-30, *np.linspace(-2, 2, 60)], "f4")
    with np.errstate(invalid="ignore"):
        wave = np.nan_to_num((x - np.floor(x)) * 90000 - 9000)
    for got, real in zip(
        compiled(source)(x), (wave / 200, np.arange(64) * 9.5 - 200, wave), strict=True
    ):
        limits = np.iinfo(got.dtype)
        np.testing.assert_array_equal(got, real.clip(limits.min, limits.max).astype(got.dtype))
