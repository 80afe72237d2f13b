"""What the end-to-end tests share."""

import ctypes
import functools
import mmap
import textwrap
from unittest.mock import patch

import numpy as np
from ml_dtypes import bfloat16

import kachel
from kachel.runtime import memory as runtime_memory

TOLERANCES = {np.float16: 2e-3, bfloat16: 1.6e-2, np.float32: 2e-5, np.float64: 1e-12}


@functools.cache
def compiled(source, hardware="host"):
    """One op for each source, so that tests share its compiled code."""
    return kachel.compile(textwrap.dedent(source), hardware=hardware, warn=False)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(low, high, *shape, dtype=np.int32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def assert_matches(got, expected, *, exact=False):
    got, expected = np.asarray(got), np.asarray(expected)
    assert got.shape == expected.shape
    tolerance = TOLERANCES.get(got.dtype.type)
    if tolerance is None:
        np.testing.assert_array_equal(got, expected)
        return
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    if exact:
        np.testing.assert_array_equal(got, expected)
        np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))
        return
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance * largest / 4)


def expect(op, inputs, *outputs, exact=False, **attributes):
    """Both the reference and the compiled code of an op, or of a source, give these outputs."""
    op = compiled(op) if isinstance(op, str) else op
    for run in (op.reference, op):
        result = run(*inputs, **attributes)
        results = result if isinstance(result, tuple) else (result,)
        for got, expected in zip(results, outputs, strict=True):
            assert_matches(got, expected, exact=exact)


def fenced(array, side="after"):
    """A copy that touches a page which kills the process if it is read or written."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    protect = ctypes.CDLL(None).mprotect
    for offset in (0, page + size):
        assert protect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page), 0) == 0
    start = page + (size - array.nbytes if side == "after" else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def dirty_workspace():
    """A context in which every call finds its workspace full of NaN, or -1."""

    def dirty(size, take=runtime_memory.workspace):
        workspace = take(size)
        workspace[:size] = 0xFF
        return workspace

    return patch.object(runtime_memory, "workspace", dirty)
