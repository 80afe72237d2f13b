"""The types, ranks, optional inputs and constants that a call chooses."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kachel
from kachel.ir.types import Type

SCALE = """
op scale(x: T[*B, N], gain: T = 2, low: T[N] = None, high: T[N] = None) -> (y: T[*B, N]):
    T in (f32, c64, u64, f8e4m3, f8e5m2)
    y[*b, n] = x[*b, n] * gain - (0 if low is None else low[n]) + (0 if high is None else high[n])
"""
HALVE = """
def halved(x, levels):
    if levels == 0:
        return x
    return halved(x, levels - 1) / 2

op halve(x: f32[N], *, levels: int) -> (y: f32[N]):
    dynamic N
    y[i] = halved(x[i], levels)
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_each_instance_has_its_own_code_on_disk_and_in_a_pickle(tmp_path, monkeypatch):
    monkeypatch.setenv("KACHEL_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("KACHEL_CACHE_BYTES")
    row = X[0]
    for op in (kachel.compile(SCALE), pickle.loads(pickle.dumps(kachel.compile(SCALE)))):
        for _ in range(2):
            assert_array_equal(op(X, low=row), 2 * X - row, strict=True)
            assert_array_equal(op(X, 2, None, row), 2 * X + row, strict=True)
            assert_array_equal(op.bind(low=None, high=None)(row), 2 * row, strict=True)


@pytest.mark.parametrize(
    ("type", "gains"), [("c64", (1j, 2 - 1j, 3j, 2)), ("u64", (2**63, 1)), ("f8e4m3", (1, 2, 3))]
)
def test_new_types(type, gains):
    op, x = kachel.compile(SCALE), X.astype(Type(type).dtype)
    for gain in gains:
        assert_array_equal(op(x, gain), (x * x.dtype.type(gain)).astype(x.dtype), strict=True)
    assert op.check(x) == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X[0, 0, ...],), ValueError, "x must have at least 1 axis, not 0"),
        ((np.zeros([1] * 33, "f4"),), ValueError, "at most 32 axes"),
        ((None,), TypeError, "x must be a NumPy array, not NoneType"),
        ((X, 1j), TypeError, "gain must be a real number, not complex"),
        ((X, None), TypeError, "gain must be a NumPy array, not NoneType"),
        ((X, 2, X), ValueError, "low must have 1 axis, not 2"),
        ((X.astype("c16"),), TypeError, r"not c128 \(complex128\)"),
        ((X.astype("u8"), -1), ValueError, "gain must be between 0 and"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        kachel.compile(SCALE)(*arguments)


def test_a_recursion_that_an_attribute_ends():
    op, x = kachel.compile(HALVE), X.ravel()
    for size, levels in ((2, 1), (3, 1), (4, 1), (4, 3), (5, 1), (5, 3)):
        assert_array_equal(op(x[:size], levels=levels), x[:size] / 2**levels)
