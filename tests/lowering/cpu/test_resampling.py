"""A polyphase filter gives each of its phases whole vectors."""

import numpy as np

from tests.language.harness import compiled, normal


def test_resampling_by_three_halves_matches_a_convolution():
    source = """
    op f(x: f32[N], h: f32[36]) -> (y: f32[N * 3 // 2]):
        y[m] = sum(h[2 * m % 3 + 3 * k] * (x[2 * m // 3 - k] ?? 0) for k in 12)
    """
    x, h = normal(400), normal(36)
    stuffed = np.kron(x, [1, 0, 0])
    wanted = np.convolve(stuffed, h)[:1200:2]
    np.testing.assert_allclose(compiled(source, "avx2")(x, h), wanted, atol=1e-4)
