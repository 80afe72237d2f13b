"""Results do not depend on the state of the process around a call."""

import ctypes
import platform
import sys
import tracemalloc
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kachel
from kachel import hardware, ops
from tests.runtime.support import output_of

X = np.ones((2, 3), "f4")


def test_a_thread_with_a_small_stack_can_do_everything():
    script = """
        import threading
        import numpy as np, kachel

        def work():
            terms, size = " + ".join(["x[i]"] * 120), "min(" * 25 + "N" + " + k, N)" * 25
            head = f"op f(x: f32[N], *, k: int = 1) -> (y: f32[{size}]):"
            op, x = kachel.compile(f"{head}\\n    y[i] = {terms}"), np.ones(5, "f4")
            op.plan(x), op.ir(x, stage="llvm")
            print(op(x)[0], op.reference(x)[0], op.check(x), threading.stack_size())

        threading.stack_size(128 << 10)
        threading.Thread(target=work).start()
    """
    assert output_of(script) == ["120.0", "120.0", "0.0", str(128 << 10)]


def test_documented_names_need_no_import_of_their_own():
    script = """
        import kachel
        print(kachel.hardware.load.__name__, kachel.runtime.empty((2,), "f4").size)
        print(kachel.ops.conv.__name__, kachel.runtime.export.export.__name__)
        print(hasattr(kachel, "missing"), hasattr(kachel.runtime, "missing"))
    """
    assert output_of(script) == ["load", "2", "conv", "export", "False", "False"]


def test_a_tracer_does_not_make_the_pool_reuse_a_live_result():
    script = """
        import sys
        import numpy

        def tracer(frame, *_):
            frame.f_locals
            return tracer if frame.f_code.co_filename.endswith("memory.py") else None

        sys.settrace(tracer)
        from kachel.runtime import empty
        arrays = []
        for _ in range(2):
            arrays += [empty((5000,), "f4") for _ in range(3)]
            print(len({array.ctypes.data for array in arrays}))
            sys.settrace(None)
    """
    assert output_of(script) == ["3", "6"]


@contextmanager
def flushing_and_rounding_up():
    """Yields a function that reads the mode: MXCSR's control bits, or FPCR."""
    libm, saved, changed = (
        ctypes.CDLL("libm.so.6"),
        (ctypes.c_uint32 * 8)(),
        (ctypes.c_uint32 * 8)(),
    )
    word, bits = (7, 0xC040) if platform.machine() == "x86_64" else (0, 0x1400000)

    def mode():
        libm.fegetenv(changed)
        return changed[word] & ~0x3F

    libm.fegetenv(saved)
    changed[word] = mode() | bits
    libm.fesetenv(changed)
    try:
        yield mode
    finally:
        libm.fesetenv(saved)


@pytest.mark.skipif(sys.platform != "linux", reason="uses the layout of glibc's fenv_t")
@pytest.mark.parametrize("threads", [1, 2])
def test_the_floating_point_mode_of_the_caller_changes_no_bit(threads, rng):
    source = "op f(x: f32[N]) -> (y: f32[N]):\n    y[i] = x[i] * 0.3 + 1e-40\n"
    op = kachel.compile(source, hardware=replace(hardware.host(), cores=2))
    x = rng.random(500_000, "f4")
    x[::50] *= np.float32(1e-38)
    expected = x * np.float32(0.3) + np.float32(1e-40)
    kachel.set_num_threads(threads)
    with flushing_and_rounding_up() as mode:
        before = mode()
        results = [op(x), op(x), op.reference(x)]
        assert mode() == before
    for result in results:
        assert_array_equal(result, expected)


def test_variants_share_equal_packings_of_a_bound_input(rng):
    source = """
op f(x: f32[B, S, K], w: f32[K, N]) -> (y: f32[B, S, N]):
    dynamic B, S
    y[b, s, n] = sum(x[b, s, k] * w[k, n] for k in K)
"""
    w = rng.standard_normal((512, 1024), "f4")
    op = kachel.compile(source)
    inputs = [np.ones((b, s, 512), "f4") for b, s in ((2, 10), (10, 2))]
    for x in inputs:
        op.bind(w=w)(x)
    layer = op.bind(w=w)
    tracemalloc.start()
    try:
        for x in inputs:
            np.testing.assert_allclose(layer(x)[1, 1], w.sum(0), atol=1e-3)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert w.nbytes <= held < 2 * w.nbytes


MASKED = np.ma.array(X.copy(), mask=np.eye(2, 3))


@pytest.mark.parametrize(
    "call",
    [
        lambda op: op(MASKED),
        lambda op: op.reference(MASKED),
        lambda op: op(X, out=MASKED),
        lambda op: op.bind(x=MASKED),
        lambda op: ops.gather_nd(MASKED, np.zeros((1, 1), "i8")),
        lambda op: ops.conv(MASKED[None], np.ones((1, 2, 1), "f4")),
    ],
)
def test_masked_elements_are_refused(double, call):
    with pytest.raises(TypeError, match="has masked elements"):
        call(double)


def test_a_masked_attribute_is_refused_and_an_empty_mask_is_not(add):
    row = np.ma.array(X[0], mask=False)
    assert_array_equal(add(row, row), 2 * X[0])
    with pytest.raises(TypeError, match="scale has masked elements"):
        add(row, row, scale=np.ma.masked)
