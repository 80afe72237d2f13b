import math
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16

from kachel import ops


def random_bits(rng, shape, dtype):
    """Any pattern, so signalling NaNs and denormals too."""
    return np.frombuffer(rng.bytes(math.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(
        shape
    )


def assert_same_bits(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert got.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("shape", "groups", "dtype"),
    [
        ((2, 19, 5, 7), 1, np.float16),
        ((1, 27, 2, 3, 18), 3, np.float32),
        ((3, 32, 4, 4), 2, bfloat16),
        ((1, 70, 1, 3), 2, np.int8),
        ((2, 5, 1, 2, 3), 1, np.float64),
        ((0, 5, 2, 3), 1, np.float32),
    ],
)
def test_nc1hwc0_and_back(shape, groups, dtype, rng):
    x = random_bits(rng, shape, dtype)
    blocked = ops.to_nc1hwc0(x, groups)
    assert_same_bits(blocked, ops.reference.to_nc1hwc0(x, groups))
    assert_same_bits(ops.from_nc1hwc0(blocked, shape[1], groups), x)
    assert_same_bits(ops.reference.from_nc1hwc0(blocked, shape[1], groups), x)


@pytest.mark.parametrize(
    ("shape", "groups", "dtype"),
    [
        ((20, 19, 3, 2), 1, np.float16),
        ((36, 9, 2, 3, 3), 2, np.float32),
        ((6, 1, 3, 3), 6, bfloat16),
    ],
)
def test_fractal_z(shape, groups, dtype, rng):
    weight = random_bits(rng, shape, dtype)
    assert_same_bits(ops.to_fractal_z(weight, groups), ops.reference.to_fractal_z(weight, groups))


def test_a_byte_swapped_and_reversed_array(rng):
    x = rng.standard_normal((2, 19, 5, 7)).astype(np.float16)
    odd = x.astype(x.dtype.newbyteorder())[:, ::-1]
    assert_same_bits(ops.to_nc1hwc0(odd), ops.reference.to_nc1hwc0(x[:, ::-1]))


@pytest.mark.parametrize(
    ("function", "shape", "arguments", "message"),
    [
        (ops.to_nc1hwc0, (2, 3, 4), (), "x must be [N, C, H, W] or [N, C, D, H, W], not of shape"),
        (ops.to_nc1hwc0, (1, 3, 4, 4), (2,), "groups=2 does not divide the 3 channels of x"),
        (ops.from_nc1hwc0, (1, 2, 4, 4, 8), (17,), "x must have shape (1, 3, 4, 4, 8) for chan"),
        (ops.from_nc1hwc0, (1, 1, 4, 4, 16), (8,), "x must have shape (1, 1, 4, 4, 8)"),
        (ops.from_nc1hwc0, (1, 1, 4, 4, 8), (-1,), "channels must be from 0"),
        (ops.to_fractal_z, (5, 1, 3, 3), (2,), "does not divide the 5 output channels of weight"),
    ],
)
def test_a_bad_argument_is_named(function, shape, arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        function(np.zeros(shape, np.float32), *arguments)


@pytest.mark.parametrize("dtype", [object, np.complex64, "U2"])
def test_other_types_are_refused(dtype):
    with pytest.raises(TypeError, match="x must hold integers or floats"):
        ops.to_nc1hwc0(np.zeros((1, 1, 1, 1), dtype))
