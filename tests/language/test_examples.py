"""The manual's examples against NumPy, at odd sizes and at sizes 0 and 1."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.language import examples
from tests.language.harness import compiled, expect, integers, normal


@pytest.mark.parametrize(
    ("M", "K", "N"), [(37, 53, 71), (131, 517, 19), (1, 1, 1), (1, 35, 67), (5, 0, 7), (0, 3, 5)]
)
def test_linear(M, K, N):
    inputs = normal(M, K), normal(K, N, seed=1), normal(N)
    expect(examples.LINEAR, inputs, examples.linear(*inputs))


def test_linear_of_transposed_and_reversed_views():
    inputs = normal(29, 23).T, normal(45, 58).T[::2], normal(45)[::-1]
    expect(examples.LINEAR, inputs, examples.linear(*inputs))


@pytest.mark.parametrize(
    ("dtype", "image", "kernel", "stride", "pad"),
    [
        (np.float32, (23, 67), (3, 5), 1, 0),
        (np.float32, (23, 67), (3, 3), 2, 3),
        (np.float16, (9, 35), (3, 3), 1, 1),
        (bfloat16, (9, 35), (2, 3), 3, 1),
        (np.float64, (9, 35), (3, 1), 1, 2),
        (np.float32, (1, 1), (1, 1), 1, 0),
        (np.float32, (0, 3), (1, 1), 1, 1),
        (np.float32, (3, 4), (0, 2), 1, 0),
    ],
)
def test_blur(dtype, image, kernel, stride, pad):
    x, w = normal(*image, dtype=dtype), normal(*kernel, dtype=dtype, seed=1)
    expect(examples.BLUR, (x, w), examples.blur(x, w, stride, pad), stride=stride, pad=pad)
    assert compiled(examples.BLUR)(x, w, stride=stride, pad=pad).dtype == dtype


def test_blur_refuses_a_kernel_larger_than_its_input():
    with pytest.raises(ValueError, match="the kernel is larger than the padded input"):
        compiled(examples.BLUR)(normal(2, 9), normal(3, 3), stride=2)


@pytest.mark.parametrize(
    ("N", "P", "C", "outputs"),
    [(41, 301, 19, 37), (43, 299, 19, 37), (1, 1, 1, 1), (0, 0, 3, 5), (3, 5, 0, 7)],
)
def test_gather_matmul(N, P, C, outputs):
    inputs = normal(N, C), integers(0, max(N, 1), P), normal(C, outputs)
    expect(examples.GATHER_MATMUL, inputs, examples.gather_matmul(*inputs))


@pytest.mark.parametrize(
    ("P", "C", "segments"), [(1001, 37, 13), (301, 1, 7), (1, 1, 1), (0, 3, 5), (5, 3, 0)]
)
def test_segment_sum(P, C, segments):
    inputs = normal(P, C), integers(-1, segments, P, dtype=np.int64)
    expected = examples.segment_sum(*inputs, segments)
    expect(examples.SEGMENT_SUM, inputs, expected, exact=True, segments=segments)


@pytest.mark.parametrize(
    ("B", "Q", "L", "D", "E"),
    [(3, 37, 531, 19, 23), (1, 1, 1, 1, 1), (2, 3, 0, 5, 7), (0, 3, 5, 7, 9), (1, 3, 5, 0, 3)],
)
def test_attention(B, Q, L, D, E):
    inputs = normal(B, Q, D), normal(B, L, D, seed=1), normal(B, L, E, seed=2)
    expect(examples.ATTENTION, inputs, examples.attention(*inputs, 0.3), scale=0.3)


@pytest.mark.parametrize(("C", "W", "outputs", "S"), [(19, 45, 21, 3), (1, 1, 1, 1), (0, 5, 3, 3)])
def test_staged_convolution_without_its_memory_levels(C, W, outputs, S):
    inputs = normal(C, W, dtype=np.float16), normal(outputs, C, S, dtype=np.float16)
    expect(re.sub(" @ .*", "", examples.CONV1D_STAGED), inputs, examples.conv1d(*inputs))
