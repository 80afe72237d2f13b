import numpy as np
import pytest
from ml_dtypes import bfloat16

from kachel.dsl.binding import bind_call
from kachel.dsl.module import parse_module
from kachel.ir.types import Type

WINDOW = parse_module("""
op window(x: T[N, W], w: T[S], gain: T = 1, *, stride: int = 1, pad: int[2] = 0) -> (y: T[N, O]):
    T in (f32, bf16, f64)
    O = (W + pad[0] + pad[1] - S) // stride + 1
    require S > 0, "the window is empty"
    y[n, o] = gain * sum((x[n, o * stride + s - pad[0]] ?? 0) * w[s] for s in S)
""").op()
SOLVED = parse_module("""
op solved(shift: f32[2 * G * K, C // G], w: f32[K, C], ends: i32[M + 1]) -> (y: f32[G, M]):
    require C != 7, "not seven"
    y[g, m] = 1
""").op()
X, W = np.zeros((2, 9), np.float32), np.zeros(3, np.float32)


def bind(*args, **kwargs):
    return bind_call(WINDOW, args, kwargs)


def solve(*shapes):
    arrays = [np.zeros(shape, dtype) for shape, dtype in zip(shapes, "ffi", strict=True)]
    return bind_call(SOLVED, arrays, {})


def test_sizes_attributes_and_shapes():
    call = bind(X, w=W, stride=np.int8(2), pad=[1, 3])
    values = {param.name: value for param, value in call.values.items()}
    assert values == {"N": 2, "W": 9, "S": 3, "stride": 2, "pad.0": 1, "pad.1": 3}
    assert call.output_shapes == ((2, 6),)
    assert call.arrays[0] is X
    assert bind(X, W, pad=2).output_shapes == ((2, 11),)


def test_the_arrays_choose_the_type_and_numbers_follow():
    call = bind(X.astype(bfloat16), W.astype(bfloat16), 0.5)
    assert call.program.outputs[0].type is Type.BF16
    assert (call.arrays[2].dtype, call.arrays[2].shape, call.arrays[2]) == (bfloat16, (), 0.5)


def test_other_kinds_of_array():
    class Capsule:
        __dlpack__, __dlpack_device__ = W.__dlpack__, W.__dlpack_device__

    swapped = (X + 1).astype(X.dtype.newbyteorder()).view(np.recarray)
    first, second, _ = bind(swapped, Capsule()).arrays
    assert (type(first), first.dtype, first.sum()) == (np.ndarray, np.float32, 18)
    assert np.shares_memory(second, W)


def test_sizes_inside_expressions_are_solved():
    assert solve((12, 3), (3, 6), 5).output_shapes == ((2, 4),)
    assert solve((0, 6), (0, 6), 1).output_shapes == ((1, 0),)


@pytest.mark.parametrize(
    ("shapes", "kind", "message"),
    [
        (((13, 3), (3, 6), 5), ValueError, "axis 0 of shift must be 6 \\* G .* not 13"),
        (((12, 4), (3, 6), 5), ValueError, "axis 1 of shift must be 3 \\(with C = 6, G = 2\\)"),
        (((12, 3), (3, 6), 0), ValueError, "axis 0 of ends must be M \\+ 1"),
        (((13, 3), (3, 7), 5), ValueError, "not seven"),
        (((0, 3), (3, 6), 5), ZeroDivisionError, "<source>:2:33: integer division by zero"),
    ],
)
def test_shapes_that_no_sizes_explain(shapes, kind, message):
    with pytest.raises(kind, match=message):
        solve(*shapes)


@pytest.mark.parametrize(
    ("args", "kwargs", "kind", "message"),
    [
        ((X,), {}, TypeError, "missing argument 'w'"),
        ((X, W, 1, 2), {}, TypeError, "too many arguments"),
        ((X, W), {"x": X}, TypeError, "'x' is given twice"),
        ((X, W), {"strides": 1}, TypeError, "unknown argument 'strides'; did you mean 'stride'"),
        ((X.astype("u2"), W), {}, TypeError, "x must be f32 or bf16 or f64, not u16 \\(uint16\\)"),
        ((X, W.astype("f8")), {}, TypeError, r"w must be f32 \(float32\), not f64 \(float64\)"),
        ((X, [1.0]), {}, TypeError, "w must be a NumPy array, not list"),
        ((X, 1.0), {}, TypeError, "w must be a NumPy array, not float"),
        ((X, X), {}, ValueError, r"w must have 1 axis, not 2: its shape is \(2, 9\)"),
        ((X, W), {"stride": 1.0}, TypeError, "stride must be an integer, not float"),
        ((X, W), {"stride": (1, 1)}, TypeError, "stride must be an integer, not tuple"),
        ((X, W), {"stride": 2**63}, ValueError, "stride must be between"),
        ((X, W), {"stride": 0}, ZeroDivisionError, "<source>:4:9: integer division by zero"),
        ((X, W), {"pad": (1, 2, 3)}, ValueError, "pad needs 2 values, not 3"),
        ((X, W), {"pad": -9}, ValueError, r"y would have the negative shape \(2, -11\)"),
        ((X, W), {"pad": 2**60}, ValueError, "too large"),
        ((X, W), {"pad": 2**63 - 1}, ValueError, "the shape of y overflows"),
        ((X, W[:0]), {"stride": 0}, ValueError, "<source>:5:13: the window is empty"),
    ],
)
def test_bad_arguments(args, kwargs, kind, message):
    with pytest.raises(kind, match=message):
        bind(*args, **kwargs)


def test_a_mismatch_names_both_axes():
    dot = parse_module("op dot(a: f32[K], b: f32[K]) -> (s: f32): s = a[0] * b[0]").op()
    with pytest.raises(ValueError, match="axis 0 of b must be K = 3, like axis 0 of a, not 9"):
        bind_call(dot, (W, X[0]), {})
