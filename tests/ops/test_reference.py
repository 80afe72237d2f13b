"""The references, against their definitions one element at a time."""

import numpy as np
import pytest

from kachel.ops import reference


def test_conv_is_its_definition(rng):
    x, weight, bias = (rng.standard_normal(shape) for shape in [(2, 4, 6, 7), (6, 2, 3, 2), 6])
    y = reference.conv(
        x, weight, bias, stride=(2, 1), padding=((2, 0), 1), dilation=(1, 3), groups=2
    )
    expected = np.zeros((2, 6, 3, 6)) + bias[:, None, None]
    for n, o, i, j, c, r, s in np.ndindex(*expected.shape, *weight.shape[1:]):
        row, column = 2 * i + r - 2, j + 3 * s - 1
        if 0 <= row < 6 and 0 <= column < 7:
            expected[n, o, i, j] += x[n, o // 3 * 2 + c, row, column] * weight[o, c, r, s]
    np.testing.assert_allclose(y, expected, atol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"padding": "valid"}, [21, 32, 43, 54]),
        ({"padding": "same"}, [21, 32, 43, 54, 5]),
        ({"padding": "same", "stride": 2}, [21, 43, 5]),
        ({"padding": "same", "stride": 5}, [21]),
        ({"padding": "same", "dilation": 3}, [30, 41, 52, 3, 4]),
    ],
)
def test_named_padding(options, expected):
    y = reference.conv(np.array([[[1.0, 2, 3, 4, 5]]]), np.array([[[1.0, 10]]]), **options)
    assert y.tolist() == [[expected]]


def test_channels_last_and_relu():
    x, weight = np.array([[[1.0, 2], [4, 3]]]), np.array([[[1.0], [-1]], [[1], [1]]])
    y = reference.conv(x, weight, activation="relu", channels_last=True)
    assert y.tolist() == [[[0, 3], [1, 7]]]


def test_blocked_layouts_put_an_element_in_its_place():
    x = np.zeros((2, 20, 3, 4, 5), np.float32)
    x[1, 19, 2, 3, 4] = 1
    y = reference.to_nc1hwc0(x, groups=2)
    assert (y.shape, np.argwhere(y).tolist()) == ((2, 3, 4, 4, 5, 8), [[1, 2, 3, 3, 4, 1]])

    weight = np.zeros((36, 20, 2, 3, 3), np.float16)
    weight[35, 18, 1, 0, 2] = 1
    z = reference.to_fractal_z(weight, groups=2)
    assert (z.shape, np.argwhere(z).tolist()) == ((72, 2, 16, 16), [[65, 1, 1, 2]])
