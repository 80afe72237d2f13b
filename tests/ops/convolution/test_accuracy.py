"""Each output of a convolution is accurate relative to its own window."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo
from numpy.lib.stride_tricks import sliding_window_view

from kachel import ops


def assert_accurate(x, weight, bias=None, *, algorithm="winograd", **options):
    """Within 1e-5 of the window's largest magnitude times the filter's, plus the final rounding."""
    y = ops.conv(x, weight, bias, algorithm=algorithm, **options)
    expected = ops.reference.conv(x.astype(np.float64), weight, bias, **options)
    rank, groups = x.ndim - 2, options.get("groups", 1)
    if options.get("channels_last"):
        x, y, expected = (np.moveaxis(each, -1, 1) for each in (x, y, expected))
    stride, dilation = (np.broadcast_to(options.get(k, 1), rank) for k in ("stride", "dilation"))

    pixels = np.abs(x.astype(np.float64)).reshape(len(x), groups, -1, *x.shape[2:]).max(2)
    pixels = np.pad(pixels, [(0, 0)] * 2 + [(options.get("padding", 0),) * 2] * rank)
    extents = dilation * (np.array(weight.shape[2:]) - 1) + 1
    windows = sliding_window_view(pixels, extents, tuple(range(2, rank + 2)))
    windows = windows[:, :, *(slice(None, None, step) for step in (*stride, *dilation))]
    largest = windows.max(tuple(range(-rank, 0))).repeat(len(weight) // groups, 1)
    norms = np.abs(weight.astype(np.float64)).reshape(len(weight), -1).sum(1)

    tolerance = 1e-13 if x.dtype == np.float64 else 1e-5
    limits = finfo(x.dtype)
    rounding = np.abs(expected) * float(limits.eps) / 2 + float(limits.smallest_subnormal)
    bound = tolerance * largest * norms.reshape(-1, *[1] * rank) + rounding * (largest > 0)
    assert (np.abs(y.astype(np.float64) - expected) <= bound).all()
    return y


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize("outlier", [1e20, -1e9, 1e4, 100, 1e36])
def test_an_outlier_reaches_only_the_outputs_whose_windows_hold_it(outlier, rng):
    x = normal(rng, 1, 64, 56, 56)
    x[0, 5, 21, 30] = outlier
    assert_accurate(x, normal(rng, 64, 64, 3, 3) / 24, padding=1, algorithm="auto")


def test_a_causal_layer_does_not_see_later_steps(rng):
    x, weight = normal(rng, 1, 128, 1000), normal(rng, 128, 128, 3) / 20
    layer = ops.prepare_conv(weight, padding=((2, 0),))
    before = layer(x)
    x[..., 501:] = -1e9
    np.testing.assert_allclose(layer(x)[..., :501], before[..., :501], rtol=0, atol=1e-4)


def test_spikes_among_zeros_give_no_negative_output(rng):
    x = np.zeros((1, 64, 56, 56), np.float32)
    x.flat[rng.choice(x.size, 30)] = rng.uniform(1, 100, 30)
    y = assert_accurate(x, np.abs(normal(rng, 64, 64, 3, 3)), padding=1, algorithm="auto")
    assert y.min() == 0


@pytest.mark.parametrize(
    ("dtype", "shape", "kernel", "options"),
    [
        (bfloat16, (1, 8, 5, 30, 27), (2, 3, 3), {"stride": 2, "groups": 2, "channels_last": True}),
        (np.float64, (3, 10, 90), (3,), {"dilation": 3}),
    ],
)
def test_other_kinds_of_layer_are_accurate_on_uneven_inputs(dtype, shape, kernel, options, rng):
    magnitudes = np.exp(2 * normal(rng, shape[0], 1, *shape[2:])).clip(max=500)
    magnitudes[..., 5:12] = 0
    x = (normal(rng, *shape) * magnitudes).astype(dtype)
    x = np.moveaxis(x, 1, -1).copy() if options.get("channels_last") else x
    weight = normal(rng, 6, shape[1] // options.get("groups", 1), *kernel) / 10
    assert_accurate(x, weight.astype(dtype), normal(rng, 6).astype(dtype), padding=1, **options)


@pytest.mark.parametrize("kind", ["one weight", "one tap", "equal weights", "tiny", "zeros"])
def test_hard_filters_are_accurate_when_the_channels_are_alike(kind, rng):
    noise, taps = normal(rng, 64, 64, 3, 3), np.eye(9)[np.arange(64) % 9].reshape(64, 1, 3, 3)
    gains = rng.uniform(1, 2, (64, 1, 1, 1))
    weight = {
        "one weight": gains * taps * np.eye(64)[0, :, None, None] + 1e-4 * noise,
        "one tap": np.abs(noise) * taps,
        "equal weights": gains * np.ones_like(noise),
        "tiny": 1e-25 * np.abs(noise) * taps,
        "zeros": 0 * noise,
    }[kind].astype(np.float32)
    signs = rng.choice([-1, 1], (56, 1)) * rng.choice([-1, 1], 56)
    for image in signs * rng.uniform(1, 2, (56, 56)), np.full((56, 56), 1.37):
        x = np.broadcast_to(image, (1, 64, 56, 56)).astype(np.float32, order="C")
        assert_accurate(x, weight, padding=1, algorithm="auto")


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_reaches_windows_of_zeros_too(bad, rng):
    x, weight = np.zeros((1, 64, 56, 56), np.float32), normal(rng, 64, 64, 3, 3)
    x[..., :20], weight[3, 2, 1, 0] = 1, bad
    expected = ops.reference.conv(x, weight, padding=1)
    np.testing.assert_allclose(ops.conv(x, weight, padding=1), expected, atol=1e-3)
