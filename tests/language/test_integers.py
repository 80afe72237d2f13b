"""Integers are exact, by Python's own, and still run in narrow lanes."""

import math
import re
import sys
import zlib

import numpy as np
import pytest

from tests.language.harness import compiled, expect, integers

I32_MIN, I32_MAX = -(2**31), 2**31 - 1
ENDS = np.array([I32_MIN, I32_MIN + 1, -70_000, -1, 0, 1, 5000, 70_000, I32_MAX], np.int32)


def test_the_mean_of_a_large_photo():
    source = """
    op mean(x: u8[H, W]) -> (y: f32):
        y = sum(x[i, j] for i in H, j in W) / (H * W)
    """
    assert compiled(source)(np.full((3000, 4000), 200, np.uint8)) == 200


@pytest.mark.parametrize("prefix", ["pass", "dynamic H, W"])
@pytest.mark.parametrize("shape", [(1, 100_003), (3, 70_001), (301, 600)])
def test_long_sums_of_small_terms(shape, prefix):
    source = f"""
    op f(x: u8[H, W]) -> (y: i64):
        {prefix}
        y = sum(x[i, j] ** 2 for i in H, j in W if j != 7)
    """
    x = integers(250, 256, *shape, dtype=np.uint8)
    assert compiled(source)(x) == (np.delete(x, 7, axis=1).astype(np.int64) ** 2).sum()


def test_the_root_mean_square_of_loud_samples():
    source = """
    op rms(x: i16[N]) -> (y: f32):
        y = sqrt(sum(x[i] ** 2 for i in N) / N)
    """
    expect(source, [np.full(100, 20_000, np.int16)], 20_000)


@pytest.mark.parametrize(
    "text",
    [
        "min(v, cap)",
        "max(v, -cap)",
        "v + 3000000000",
        "v + 1",
        "v * 1000",
        "v * N",
        "v << 20",
        "v ** 2",
        "(v + 1) // 2",
        "(v * 3) % 7",
        "(v * 1103515245 + 12345) >> 16 & 0x7FFF",
        "(v - 1) // -1",
        "abs(v - 1)",
        "v & 0xFFFFFFFF",
        "v + (v > 0)",
        "v - 1 < v",
        "v if v > 0 else cap",
        "sum((v, v, v))",
        "sum(v for k in range(3))",
    ],
)
def test_an_i32_with_a_weak_int_is_exact_until_it_is_stored(text):
    source = f"""
    op f(x: i32[N], *, cap: int) -> (y: i64[N], word: i32[N], byte: u8[N]):
        y[i] = word[i] = byte[i] = {text.replace("v", "x[i]")}
    """
    names = {"cap": sys.maxsize, "N": len(ENDS)}
    exact = np.array([eval(text, {**names, "v": v}) for v in ENDS.tolist()], np.int64)
    expect(source, [ENDS], exact, exact.astype(np.int32), exact.astype(np.uint8), cap=sys.maxsize)


def test_vectors_divide_exactly():
    source = """
    op f(x: i32[N], d: i32[N]) -> (q: i64[N, N], r: i64[N, N], short: i32[N, N]):
        q[i, j], r[i, j] = divmod(x[j] * 1000003 + 1, d[i])
        short[i, j] = x[j] // d[i]
    """
    divisors = np.where(ENDS == 0, 3, ENDS)
    wide, column = ENDS.astype(np.int64), divisors[:, None]
    expect(
        source,
        [ENDS, divisors],
        *divmod(wide * 1000003 + 1, column),
        (wide // column).astype(np.int32),
    )


def test_two_i32s_wrap():
    source = """
    op f(x: i32[N]) -> (y: i64[N]):
        y[i] = x[i] * x[i]
    """
    expect(source, [ENDS], ENDS * ENDS)


def test_wide_integers_become_the_nearest_float():
    source = """
    op f(x: i32[N]) -> (y: f32[N], z: f64[N]):
        y[i] = x[i] * 1001 + 1
        z[i] = x[i] * 1001 + 1
    """
    exact = ENDS.astype(np.int64) * 1001 + 1
    expect(source, [ENDS], exact.astype(np.float32), exact, exact=True)


def test_a_named_offset_reaches_past_32_bits():
    source = """
    op pick(x: u8[L], blocks: i32[P], *, B: int) -> (y: u8[P, 4]):
        for p in P:
            start = blocks[p] * B
            y[p, j] = x[start + j]
    """
    x = np.zeros(2**32 + 8192, np.uint8)  # Its pages are never touched.
    x[2**32 + 4096 : 2**32 + 4100] = [1, 2, 3, 4]
    assert compiled(source)(x, np.array([2**20 + 1], np.int32), B=4096).tolist() == [[1, 2, 3, 4]]


def test_crc32():
    source = """
    op crc32(data: u8[N]) -> (y: i64):
        crc = 0xFFFFFFFF
        for byte in data:
            crc ^= byte
            for bit in 8:
                crc = (crc >> 1) ^ 0xEDB88320 if crc & 1 else crc >> 1
        y = crc ^ 0xFFFFFFFF
    """
    expect(source, [np.frombuffer(b"123456789", np.uint8)], zlib.crc32(b"123456789"))


def test_sums_products_and_running_totals_of_i32_are_exact():
    source = """
    op f(x: i32[N]) -> (total: i64, product: i64, running: i64):
        dynamic N
        total, product = sum(x[i] for i in N), prod(x[i] for i in 2)
        t = 0
        for i in N:
            t += x[i]
        running = t
    """
    expect(source, [np.full(50, I32_MAX, np.int32)], 50 * I32_MAX, I32_MAX**2, 50 * I32_MAX)


def test_updates_and_defaults_compare_in_64_bits():
    source = """
    op f(x: i32[N], *, cap: int) -> (low: i32[N], beyond: i64[N]):
        low[i] = x[i]
        low[i] min= cap
        beyond[i] = x[i + 1] ?? cap
    """
    expect(source, [ENDS], ENDS, [*ENDS[1:].tolist(), sys.maxsize], cap=sys.maxsize)


@pytest.mark.parametrize(("term", "add"), [("x[j] + 1", 1), ("x[j] >> 0", 0), ("x[j] + gap", 0)])
def test_the_least_of_nothing_survives_being_stored_in_an_i32(term, add):
    source = f"""
    op f(x: i32[N], gaps: i32[1]) -> (y: i32[N]):
        gap = gaps[0] << 32
        y[i] = min({term} for j in i)
    """
    x = np.array([7, 3, 9], np.int32)
    expect(source, [x, np.zeros(1, np.int32)], [I32_MAX, 7 + add, 3 + add])


def test_a_narrow_integer_meets_a_float_with_no_cast():
    source = """
    op f(x: u8[N], gain: f32[N]) -> (y: f32[N], z: f32[N]):
        y[i] = x[i] * gain[i]
        z[i] = x[i]
    """
    x = integers(0, 256, 37, dtype=np.uint8)
    expect(source, [x, np.full(37, 0.5, np.float32)], x * 0.5, x, exact=True)


def test_a_scalar_that_feeds_itself_is_not_cut_short():
    source = """
    op f(x: u8[N]) -> (y: i64):
        a, b = 0, 1
        for i in N:
            a, b = b, a + b + x[i] // 256
        y = a // 3
    """
    fibonacci = round(((1 + math.sqrt(5)) / 2) ** 60 / math.sqrt(5))
    expect(source, [np.ones(60, np.uint8)], fibonacci // 3)


NARROW = {
    "a box filter": "y[i, j] = sum(x[i + r, j + s] ?? 0 for r in 3, s in 3) // 9",
    "a table of weights": "y[i, j] = sum([1, 2, 1][r] * (x[i, j + r] ?? 0) for r in 3) + 2 >> 2",
    "a saturating sum": "y[i, j] = min(max(2 * x[i, j] - w[i, j], 0), 255)",
    "a scaled product": "z[i, j] = sum(x[i, k] * w[k, j] for k in N) * gain[j]",
    "a product that is stored": "t[i, j] = sum(x[i, k] * w[k, j] * N * N * N for k in N)",
    "a count": "t[i, j] = sum(x[i, k] > w[k, j] for k in N)",
    "a window's range": "y[i, j] = max(abs(x[i, j] - (x[i, j + r] ?? 0)) for r in 5)",
    "a nearest row": "t[i, j] = argmin(abs(x[i, k] - w[k, j]) for k in N)",
    "two passes": """
        t[i, j] = x[i, j] + (x[i, j + 1] ?? 0) + (x[i, j + 2] ?? 0)
        y[i, j] = (2 * t[i, j] + (t[i + 1, j] ?? 0)) // 9""",
    "a running total": """
        parallel i in N, j in N:
            total = 0
            for k in N:
                total = total + x[i, k] * w[k, j]
            z[i, j] = total * gain[j]""",
    "a filter with feedback": """
        parallel j in N:
            level = 0
            for i in N:
                level = (3 * level + x[i, j]) // 4
                y[i, j] = level""",
    "a hash": """
        parallel j in N:
            h = 5381
            for i in N:
                h = h * 33 ^ x[i, j]
            t[0, j] = h""",
}


@pytest.mark.parametrize("body", NARROW.values(), ids=NARROW)
def test_exact_integers_need_no_64_bit_lanes(body):
    outputs = "y: u8[N, N] = 0, t: i32[N, N] = 0, z: f32[N, N] = 0"
    op = compiled(f"""
    op f(x: u8[N, N], w: i8[N, N], gain: f32[N]) -> ({outputs}):
        dynamic N
        {body}
    """)
    arrays = [integers(0, 256, 33, 33, dtype=type) for type in (np.uint8, np.int8)]
    arguments = *arrays, np.ones(33, np.float32)
    assert op.check(*arguments) == 0
    lanes = set(re.findall(r"arith.* : vector<\d+x(i\d+)>\n", op.ir(*arguments, stage="vector")))
    assert "i32" in lanes
    assert "i64" not in lanes
