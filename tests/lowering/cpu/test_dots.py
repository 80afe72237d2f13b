"""Products of bytes are summed four at a time, and stay exact."""

import numpy as np
import pytest

from kachel import hardware
from tests.fuzz.plans import with_features
from tests.language.harness import compiled, expect, fenced, integers

DTYPES = {"i8": np.int8, "u8": np.uint8}


def with_feature(name, feature):
    return with_features(hardware.load(name), feature)


def bytes_of(type, *shape, seed=0):
    """With a whole row at each limit."""
    limits = np.iinfo(DTYPES[type])
    array = integers(limits.min, limits.max + 1, *shape, dtype=DTYPES[type], seed=seed)
    array[0], array[-1] = limits.min, limits.max
    return fenced(array)


@pytest.mark.parametrize("machine", [("avx512", "avx512vnni"), ("avx2", "avxvnni")])
@pytest.mark.parametrize(
    ("left", "right", "depth"),
    [("i8", "i8", 37), ("u8", "u8", 70), ("u8", "i8", 8), ("i8", "u8", 19)],
)
def test_a_product_of_bytes(left, right, depth, machine):
    source = f"""
op f(a: {left}[M, K], b: {right}[N, K]) -> (y: i32[M, N]):
    y[m, n] = sum(a[m, k] * b[n, k] for k in K)
"""
    op = compiled(source, with_feature(*machine))
    a, b = bytes_of(left, 21, depth), bytes_of(right, 51, depth, seed=1)
    expect(op, (a, b), a.astype("i4") @ b.astype("i4").T, exact=True)
    assert "kachel.dot.u8.i8" in op.ir(a, b, stage="linalg")


def test_padding_adds_nothing_to_a_convolution_of_signed_bytes():
    source = """
op f(x: i8[L, C], w: i8[3, C, K]) -> (y: i8[L, K]):
    y[i, k] = clamp(sum((x[i + r - 1, c] ?? 0) * w[r, c, k] for r in 3, c in C) >> 10, -128, 127)
"""
    op = compiled(source, with_feature("avx512", "avx512vnni"))
    x, w = bytes_of("i8", 30, 13), bytes_of("i8", 3, 13, 70, seed=1)
    padded = np.pad(x.astype("i4"), ((1, 1), (0, 0)))
    total = sum(padded[r : r + 30] @ w[r] for r in range(3))
    expect(op, (x, w), (total >> 10).clip(-128, 127).astype("i1"), exact=True)
    assert "kachel.dot.u8.i8" in op.ir(x, w, stage="linalg")
