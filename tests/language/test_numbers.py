"""Types, casts and operators."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tests.language.harness import compiled, expect, integers, normal


def pairs(values, dtype):
    return [grid.ravel() for grid in np.meshgrid(*[np.array(values, dtype)] * 2)]


def rows_op(inputs, type, expressions):
    """An op whose output has a row for each expression of `i`."""
    lines = [f"    y[{row}, i] = {text}" for row, text in enumerate(expressions)]
    return "\n".join([f"op rows({inputs}) -> (y: {type}[{len(lines)}, N]):", *lines])


def wrapped(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


@pytest.mark.parametrize("bits", [32, 64])
def test_integers_wrap_and_floor(bits):
    meanings = {
        "a[i] + b[i]": lambda a, b: a + b,
        "a[i] * b[i] - 1": lambda a, b: a * b - 1,
        "a[i] // b[i] if b[i] != 0 else 9": lambda a, b: a // b if b else 9,
        "a[i] % b[i] if b[i] != 0 else 9": lambda a, b: a % b if b else 9,
        "a[i] // 4 + a[i] % -3": lambda a, b: a // 4 + a % -3,
        "abs(a[i]) ^ -b[i]": lambda a, b: abs(a) ^ -b,
        "a[i] & b[i] | ~a[i]": lambda a, b: a & b | ~a,
        "a[i] << b[i]": lambda a, b: a << b if 0 <= b < bits else 0,
        "a[i] >> b[i]": lambda a, b: a >> (b if 0 <= b < bits else bits),
        "max(a[i], b[i]) - min(a[i], b[i], 3)": lambda a, b: max(a, b) - min(a, b, 3),
    }
    top = 2 ** (bits - 1)
    a, b = pairs([-top, -7, -1, 0, 1, 2, 7, bits - 1, bits, top - 1], f"i{bits // 8}")
    expected = [
        [wrapped(meaning(*pair), bits) for pair in zip(a.tolist(), b.tolist(), strict=True)]
        for meaning in meanings.values()
    ]
    expect(rows_op(f"a: i{bits}[N], b: i{bits}[N]", f"i{bits}", meanings), (a, b), expected)


def test_integer_division_by_zero_raises():
    op = compiled("op divide(a: i32[N], b: i32[N]) -> (y: i32[N]):\n    y[i] = a[i] // b[i]")
    a, b = integers(-99, 99, 37), integers(1, 9, 37)
    expect(op, (a, b), a // b)
    b[36] = 0
    for run in (op.reference, op):
        with pytest.raises(ZeroDivisionError, match=r":2:\d+: integer division by zero"):
            run(a, b)


@pytest.mark.parametrize(("type", "dtype"), [("f32", np.float32), ("f64", np.float64)])
def test_float_operators(type, dtype):
    a, b = pairs([-7.5, -2.5, -1, -0.25, -0.0, 0, 0.5, 1.5, 3, 1e10, np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        meanings = {
            "a[i] // b[i]": a // b,
            "a[i] % b[i]": a % b,
            "floor(a[i])": np.floor(a),
            "ceil(a[i])": np.ceil(a),
            "round(a[i])": np.rint(a),
            "-abs(a[i])": -np.abs(a),
            "sqrt(a[i])": np.sqrt(a),
            "a[i] ** 2": a * a,
        }
    source = rows_op(f"a: {type}[N], b: {type}[N]", type, meanings)
    expect(source, (a, b), list(meanings.values()), exact=True)


def test_comparisons_and_logic():
    a, b = pairs([-1, 0, 2, np.inf, np.nan], np.float32)
    meanings = {
        "a[i] < b[i]": a < b,
        "a[i] >= b[i]": a >= b,
        "a[i] == b[i]": a == b,
        "a[i] != b[i]": a != b,
        "not a[i] > b[i]": ~(a > b),
        "-1 < a[i] <= b[i]": (a > -1) & (a <= b),
        "a[i] > 0 and b[i] > 0 or a[i] < 0": (a > 0) & (b > 0) | (a < 0),
        "(a[i] > 0) ^ (b[i] > 0)": (a > 0) ^ (b > 0),
        "bool(a[i])": a != 0,
    }
    expect(rows_op("a: f32[N], b: f32[N]", "bool", meanings), (a, b), list(meanings.values()))


def test_f64_functions_and_powers():
    x = np.abs(normal(37, dtype=np.float64)) + 0.1
    names = ["exp", "log", "sin", "cos", "tanh", "erf"]
    expected = [[getattr(math, name)(value) for value in x] for name in names]
    texts = [*(f"{name}(x[i])" for name in names), "x[i] ** (1 - x[i])"]
    expect(rows_op("x: f64[N]", "f64", texts), (x,), [*expected, x ** (1 - x)])


@pytest.mark.parametrize(("type", "dtype", "bits"), [("f32", "f4", 20), ("f64", "f8", 40)])
def test_fma_rounds_once(type, dtype, bits):
    steps = np.arange(1, 20) * 2.0**-bits
    source = rows_op(f"x: {type}[N]", type, ["fma(1 + x[i], 1 - x[i], -1)"])
    expect(source, (steps.astype(dtype),), [-(steps**2)], exact=True)


@pytest.mark.parametrize(("type", "dtype"), [("f32", np.float32), ("f64", np.float64)])
def test_a_float_truncates_and_saturates_as_it_becomes_an_integer(type, dtype):
    values = [np.nan, np.inf, -np.inf, -0.9, 1.9, -128.5, 255.9, 4e4, 2**31, -3e9, 2**63, -1e19]
    x = np.array(values, dtype)
    limits = {"u8": "u1", "i8": "i1", "i16": "i2", "i32": "i4", "i64": "i8"}
    expected = [
        [0 if math.isnan(v) else int(min(max(v, info.min), info.max)) for v in x.tolist()]
        for info in map(np.iinfo, limits.values())
    ]
    texts = [f"i64({name}(x[i]))" for name in limits]
    expect(rows_op(f"x: {type}[N]", "i64", texts), (x,), expected)


def test_small_integers_compute_in_i32_and_wrap_when_stored():
    source = """
        op small(a: u8[N], b: i8[N]) -> (mean: u8[N], square: i8[N], total: i32, real: f32[N]):
            mean[i] = (a[i] + a[N - 1 - i]) // 2
            square[i] = b[i] * b[i]
            total = sum(a[i] * b[i] for i in N)
            real[i] = f32(a[i]) + f32(b[i])
    """
    a, b = integers(0, 256, 301), integers(-128, 128, 301, seed=1)
    inputs = a.astype(np.uint8), b.astype(np.int8)
    expect(source, inputs, (a + a[::-1]) // 2, (b * b).astype(np.int8), a @ b, a + b)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_half_types_round_once_a_statement(dtype):
    source = """
        op halves(x: T[N], bins: i32[N]) -> (total: T, updated: T[2], shared: T[2], same: T[N]):
            T in (f16, bf16)
            total = sum(x[i] for i in N)
            updated[bins[i]] += x[i] for i in N
            parallel i in N:
                shared[bins[i]] += x[i]
            same[i] = x[i] + 4096 - 4096
    """
    inputs = np.ones(4096, dtype), np.ones(4096, np.int32)
    expect(source, inputs, 4096, [0, 4096], [0, 4096], np.ones(4096), exact=True)


def test_an_f64_is_rounded_to_a_half_type_once():
    source = """
        op narrow(x: f64[N]) -> (a: f16[N], b: bf16[N]):
            a[i] = f16(x[i])
            b[i] = bf16(x[i])
    """
    x = np.array([1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40, 1 + 2**-8, 2**-130, -1e300, np.nan])
    a = [1 + 2**-10, 1 + 2**-8, 1 + 2**-8, 0, -np.inf, np.nan]
    b = [1, 1 + 2**-7, 1, 2**-130, -np.inf, np.nan]
    expect(source, (x,), a, b, exact=True)


def test_bitcast():
    source = """
        op bits(x: f32[N], h: f16[N]) -> (y: i32[N], z: f32[N], g: i16[N]):
            y[i] = bitcast(x[i], i32)
            z[i] = bitcast(y[i] + (1 << 23), f32)
            g[i] = bitcast(h[i], i16)
    """
    x, h = normal(37), normal(37, dtype=np.float16)
    expect(source, (x, h), x.view(np.int32), 2 * x, h.view(np.int16), exact=True)


def test_literals_sizes_and_attributes_take_the_other_type():
    source = """
        op mixed(x: f32[N], d: f64[N], *, scale: float) -> (y: f32[N], z: f64[N]):
            y[i] = x[i] * 0.1 * scale / N
            z[i] = d[i] * 0.1 * scale / N
    """
    x, d = normal(37), normal(37, dtype=np.float64)
    for scale in (0.3, -7.1):
        expected = x * 0.1 * scale / 37, d * 0.1 * scale / 37
        expect(source, (x, d), *expected, exact=True, scale=scale)


def test_index_arithmetic_has_64_bits():
    source = """
        op far(x: f32[N], at: i32[P]) -> (y: f32[P], z: i64[P]):
            y[p] = x[at[p] * 65536 * 65536] ?? -1
            z[p] = p * 3_000_000_000
    """
    x, at = normal(5), np.array([0, 1, -1], np.int32)
    expect(source, (x, at), [x[0], -1, -1], [0, 3 * 10**9, 6 * 10**9], exact=True)


def test_a_range_whose_ends_are_far_apart_is_empty_or_not_as_in_python():
    op = compiled("""
    op count(a: i64[N], b: i64[N], step: i64[N]) -> (y: i64[3, N]):
        y[0, i] = sum(1 for j in range(a[i], b[i]))
        y[1, i] = sum(1 for j in range(b[i], a[i], -2))
        y[2, i] = sum(1 for j in range(a[i], b[i], step[i]))
    """)
    a, b = np.int64([2**63 - 20, 3, 2**63 - 9]), np.int64([-(2**63) + 21, 10, 2**63 - 2])
    expected = np.int64([[0, 7, 7], [0, 4, 4], [0, 3, 0]])
    expect(op, [a, b, np.int64([1, 3, -1])], expected, exact=True)


def test_of_two_zeros_the_last_is_the_larger_and_the_smaller():
    texts = ["max(a[i], b[i])", "min(a[i], b[i])", "max(a[i], 0)", "min(a[i], 0)", "max(0, b[i])"]
    a, b = pairs([0.0, -0.0], np.float32)
    got = compiled(rows_op("a: f32[N], b: f32[N]", "f32", texts))(a, b)
    assert np.signbit(got).tolist() == np.signbit([b, b, abs(a), abs(a), b]).tolist()
