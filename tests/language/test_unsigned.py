"""Unsigned integers and bit counts, against Python's integers."""

import numpy as np
import pytest

from tests.language.harness import compiled, expect

TYPES = ["u16", "u32", "u64"]


def dtype_of(type):
    return np.dtype(f"{type[0]}{int(type[1:]) // 8}")


def samples(type, seed=0):
    """Values at both ends, around the sign bit, and of every size."""
    bits, rng = int(type[1:]), np.random.default_rng(seed)
    edges = [0, 1, 2, 7, bits - 1, bits, 2 ** (bits - 1) - 1, 2 ** (bits - 1), 2**bits - 1]
    others = [int.from_bytes(rng.bytes(bits // 8)) >> n for n in range(bits) for n in (0, n)]
    return np.array(edges + others, f"u{bits // 8}").view(dtype_of(type))


def pairs(type):
    values = samples(type)[:24]
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def wrapped(values, type):
    bits = int(type[1:])
    return np.array([int(value) % 2**bits for value in values], f"u{bits // 8}").view(
        dtype_of(type)
    )


def pointwise(type, formulas, result="T"):
    """An op with a row of results for each formula of `a` and `b`."""
    rows = [f"        y[{row}, i] = {text}" for row, text in enumerate(formulas)]
    head = f"op rows(x: T[N], z: T[N]) -> (y: {result}[{len(rows)}, N]):\n    T in ({type},)"
    return "\n".join([head, "    parallel i in N:", "        a, b = x[i], z[i]", *rows])


@pytest.mark.parametrize("type", TYPES)
def test_operators(type):
    bits = int(type[1:])
    formulas = [
        *(f"a {sign} b" for sign in ("+", "-", "*", "^", "<", "<=", ">", "==")),
        *(f"a {sign} {b}" for sign in ("//", "%") for b in ("max(b, 1)", 7, 8, 2**bits - 3)),
        *("a >> 3", "a >> b % 80", "a << b % 80", "min(a, b)", "max(a, b)", "abs(a)", "-a", "~a"),
        *(f"a >= {2 ** (bits - 1):#x}", f"a == {2**bits - 1:#x}", f"min(a, {2**bits - 2})"),
    ]
    x, z = pairs(type)
    values = [{"a": a, "b": b} for a, b in zip(x.tolist(), z.tolist(), strict=True)]
    expected = [wrapped([eval(text, at) for at in values], type) for text in formulas]
    expect(pointwise(type, formulas), (x, z), expected)


def test_u32_wraps_only_among_its_own_kind():
    x, z = pairs("u32")
    formulas = ["a + b", "a + 1 + b", "~a", "-a", "a - i32(b)", "a > -1", "a * 1000 >> 32"]
    a, b = np.int64(x), np.int64(z)
    expected = [x + z, a + 1 + b, ~x, -x, a - z.view("i4"), a > -1, a * 1000 >> 32]
    expect(pointwise("u32", formulas, "i64"), (x, z), expected)


def test_u64_compares_exactly_with_signed_values():
    x, z = pairs("u64")
    signs = ["<", "<=", ">", ">=", "==", "!="]
    values = list(zip(x.tolist(), z.view("i8").tolist(), strict=True))
    expected = [[eval(f"{a} {sign} {b}") for a, b in values] for sign in signs]
    expect(pointwise("u64", [f"a {sign} i64(b)" for sign in signs], "bool"), (x, z), expected)


@pytest.mark.parametrize("type", TYPES)
def test_casts(type):
    x, most = samples(type), np.iinfo(dtype_of(type)).max
    edges = [2.0**n + step for n in (15, 16, 31, 32, 63, 64) for step in (-2048, -256, -0.5, 0, 1)]
    z = np.resize([np.nan, np.inf, -np.inf, -0.9, -3e9, 0.9, 1e30, *edges], x.shape)
    source = f"""
        op casts(x: {type}[N], z: f64[N]) -> (a: f32[N], b: f64[N], c: i64[N], y: {type}[2, N]):
            a[i], b[i], c[i] = f32(x[i]), f64(x[i]), x[i]
            y[0, i], y[1, i] = {type}(z[i]), {type}(f32(z[i]))
    """
    rows = np.nan_to_num([z, np.float32(z)]).tolist()
    saturated = np.array([[min(max(int(v), 0), most) for v in row] for row in rows], x.dtype)
    expect(source, (x, z), np.float32(x), np.float64(x), x.astype("i8"), saturated, exact=True)


@pytest.mark.parametrize("type", TYPES)
def test_reductions_and_updates(type):
    x, most = np.tile(samples(type), 40), np.iinfo(dtype_of(type)).max
    ids = np.random.default_rng(0).integers(0, 900, len(x))
    source = f"""
        op fold(x: T[N], ids: i64[N], n: i64, top: T = {most}) -> (
            y: T[8], total: u64, high: T[1000], low: T[1000] = {most}
        ):
            T in ({type},)
            y[0], y[1] = max(x[k] for k in range(9, N)), min(x[k] for k in N if x[k] > 9)
            y[2], y[3] = max(x[k] for k in n), min(x[k] for k in n)
            y[4], y[5] = argmax(x[k] for k in N), (x[N] ?? top) - (x[0] ?? 1)
            TABLE: T[2] = [1, {most - 1}]
            y[6] = TABLE[n + 1] >> 1
            total = sum(x[k] for k in N)
            high[ids[k]] max= x[k] for k in N
            best: T = 0
            parallel k in N:
                low[ids[k]] min= x[k]
                best max= x[k]
            y[7] = best
    """
    high, low = np.zeros(1000, x.dtype), np.full(1000, most, x.dtype)
    np.maximum.at(high, ids, x)
    np.minimum.at(low, ids, x)
    y = [x[9:].max(), x[x > 9].min(), 0, most, x.argmax(), most, most >> 1, most]
    expect(source, (x, ids, 0), wrapped(y, type), x.sum(dtype="u8"), high, low)


def test_a_32_bit_hash_runs_in_32_bit_lanes():
    op = compiled("""
        def rotated(x: u32, n) -> u32:
            return x << n | x >> 32 - n

        def murmur(h: u32):
            h = rotated(h * 0xcc9e2d51, 15) * 0x1b873593
            h ^= h >> 16
            h *= 0x85ebca6b
            h ^= h << 13
            return h % 1000003

        op scramble(x: u32[N]) -> (y: u32[N]):
            y[i] = murmur(x[i] + i)
    """)
    x = samples("u32")
    h = (x + np.arange(len(x), dtype="u4")) * 0xCC9E2D51
    h = (h << 15 | h >> 17) * 0x1B873593
    h = (h ^ h >> 16) * 0x85EBCA6B
    expect(op, (x,), (h ^ h << 13) % 1000003)
    assert "xi64>" not in op.ir(x, stage="vector")


def test_64_bit_hashes():
    source = """
        op scramble(x: u64[N]) -> (splitmix: u64[N], fnv: u64 = 14695981039346656037):
            parallel i in N:
                z = x[i] + 0x9e3779b97f4a7c15
                z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9
                splitmix[i] = z ^ z >> 31
            for i in N:
                fnv = (fnv ^ u8(x[i])) * 1099511628211
    """
    x, fnv = samples("u64"), 14695981039346656037
    z = x + 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    for value in x.tolist():
        fnv = (fnv ^ value & 255) * 1099511628211 % 2**64
    expect(source, (x,), z ^ z >> 31, np.uint64(fnv))


@pytest.mark.parametrize("type", ["u8", "i8", "u16", "i32", "u32", "i64"])
def test_bit_counts(type):
    x, bits = samples(type), int(type[1:])
    patterns = [value % 2**bits for value in x.tolist()]
    expected = [
        [value.bit_count() for value in patterns],
        [bits - value.bit_length() for value in patterns],
        [((value | 2) % 2**64).bit_count() for value in x.tolist()],
        np.sign(x),
    ]
    formulas = ["popcount(a)", "clz(a)", "popcount(a | 2)", "sign(a)"]
    expect(pointwise(type, formulas, "i32"), (x, x), expected)
