"""What code is specialised to. Nothing here is compiled."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kachel
from kachel.ir.expr import ZERO, Const, value_of
from kachel.runtime.specialise import magnitude, variant_of

SOURCE = """
op window(x: f32[A, B, C], *, scale: float = 1, cut: int = 0) -> (y: f32[max(A - cut, 0), B]):
    {}
    y[a, b] = scale * sum(x[a, b, c] for c in C)
"""
STATIC = kachel.compile(SOURCE.format(""))
DYNAMIC = kachel.compile(SOURCE.format("dynamic A, B, cut"))


def spec(op, x, **attributes):
    return op._caller.request((x,), attributes).spec


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("value", "limits"),
    [
        (0, (0, 0)),
        (1, (1, 1)),
        (-1, (-1, -1)),
        (2, (2, 9)),
        (10, (10, 99)),
        (999, (100, 999)),
        (-10, (-99, -10)),
        (2**63 - 1, (10**18, 2**63 - 1)),
        (-(2**63), (-(2**63), -(10**18))),
    ],
)
def test_magnitude(value, limits):
    assert magnitude(value) == limits


@st.composite
def views(draw):
    x = ones(*draw(st.tuples(*[st.sampled_from([0, 1, 2, 3, 12])] * 3)))
    x = x[tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in range(3))]
    if draw(st.booleans()):
        x = np.broadcast_to(x[:, :1], x.shape)
    return x.transpose(draw(st.permutations(range(3))))


@given(st.sampled_from([STATIC, DYNAMIC]), views(), st.integers(0, 3))
def test_a_variant_describes_its_call(op, x, cut):
    request = op._caller.request((x,), {"scale": -0.5, "cut": cut})
    variant = variant_of(request.call.program, request.spec)
    values = {}
    for param, slot in zip(variant.params, request.params, strict=True):
        values[param] = slot if param.limits else struct.unpack("d", struct.pack("q", slot))[0]
        assert not param.limits or param.limits[0] <= slot <= param.limits[1]
    assert {p: value_of(value, values) for p, value in variant.values} == request.call.values
    for layout, array in zip(
        variant.layouts, (x, ones(*request.call.output_shapes[0])), strict=True
    ):
        assert tuple(value_of(extent, values) for extent in layout.shape) == array.shape
        assert [extent is ZERO for extent in layout.shape] == [n == 0 for n in array.shape]
        for stride, extent, actual in zip(layout.strides, array.shape, array.strides, strict=True):
            assert 4 * value_of(stride, values) == actual or extent == 1 or array.size == 0


def test_dynamic_sizes_share_code_within_an_order_of_magnitude():
    for view in (lambda x: x, lambda x: x.transpose(1, 0, 2), lambda x: x[:, 1:]):
        specs = [spec(DYNAMIC, view(ones(n, n, 2))) for n in (12, 49, 101)]
        assert specs[0] == specs[1] != specs[2]


def test_only_floats_and_dynamic_values_are_left_open():
    x = ones(2, 3, 4)
    assert spec(STATIC, x, scale=1.0) == spec(STATIC, x, scale=2.0)
    assert spec(STATIC, x, cut=2) != spec(STATIC, x, cut=3)
    assert spec(DYNAMIC, x, cut=2) == spec(DYNAMIC, x, cut=3)
    variant = variant_of(STATIC.definition.program(), spec(STATIC, x[:, :, ::2]))
    assert all(isinstance(stride, Const) for stride in variant.layouts[0].strides)


def test_strides_that_do_not_matter_do_not_recompile():
    assert spec(STATIC, ones(1, 3, 8)[..., ::2]) == spec(STATIC, ones(7, 3, 8)[::7, :, ::2])
    assert spec(STATIC, ones(0, 3, 4)) == spec(STATIC, ones(4, 3, 0).T[:, ::-1])


@pytest.mark.parametrize(
    "extent", ["N // s", "N // (s - 5) if s > 5 else 3", "N >> s", "2 ** s", "i64(N * r)"]
)
def test_any_arithmetic_on_run_time_values_may_be_an_extent(extent):
    op = kachel.compile(f"""
op f(x: f32[N], *, s: int, r: float = 0.5) -> (y: f32[2, {extent}]):
    dynamic N, s
    t: f32[{extent}]
    t[i] = x[i]
    y[j, i] = t[len(t) - 1 - i] + j
""")
    for s in (5, 7):
        op.check(np.arange(300, dtype="f4"), s=s)


def test_an_approximate_function_may_shape_an_argument_only_as_a_constant():
    source = "op f(x: f32[N]) -> (y: f32[i64(log(N) / log(2))]):\n    pass\n    y[i] = 1\n"
    x = np.ones(100, "f4")
    assert len(kachel.compile(source)(x)) == 6
    with pytest.raises(kachel.CompileError, match="cannot use log on a run-time value"):
        kachel.compile(source.replace("pass", "dynamic N"))(x)
