"""Printing: the text is what a person would write, and it means what the op does."""

import re
from textwrap import dedent

import numpy as np
import pytest

import kachel
from kachel.dsl import syntax
from kachel.dsl.module import parse_module
from kachel.dsl.parser import parse
from kachel.dsl.printer import source_of
from kachel.dsl.unparser import unparse
from tests.fuzz.printing import expect_same_when_printed

AS_WRITTEN = [
    """
    op f(x: f32[N], k: i32[N], gain: f32 = 0.5, *, pad: int[2] = [1, 2]) -> (y: f32[N] = -inf):
        dynamic N in range(1, 4097)
        require pad[0] >= 0, "a \\"quote\\", a \\\\ and\\na line"
        y[i] = (x[i + 1] - x[i - 1]) * gain - (x[k[i]] ?? 0.1) for i in range(1, N - 1)
        y[i] max= -(x[i] + 1) ** 2 / (k[i] << 2 & 7) for i in range(2, N, 3)
        y[i] -= sum(x[j] for j in range(i + 1, N) if j != pad[1])
    """,
    """
    op f(x: f32[N], starts: i64[R + 1]) -> (y: f32[R], count: i64):
        for r in reversed(R):
            total: f32 = 0
            for p in range(starts[r], starts[r + 1]):
                if p > 0:
                    if x[p] < x[p - 1]:
                        continue
                total += x[p]
                if total > 3:
                    break
                count += 1
            while total > 1:
                total = total / 2
            y[r] = total
    """,
    """
    op f(x: u8[H, W]) -> (y: u8[H, W], top: u8[H]):
        TAPS = [1, 2, 1]
        parallel h in H, ws in tiles(W, align=16):
            line: i16[ws] @ L1 = 3
            line[w] += sum(TAPS[s] * (x[h, w + s - 1] ?? 0) for s in 3)
            y[h, w] = line[w] >> 2 for w in ws
        top[h] = max(x[h, w] for w in W)
    """,
    """
    op f(inout a: f32[N], z: c64[N]) -> (w: c64[N]):
        b: f32[N]
        for t in 3:
            b[i] = a[i] + z.imag[i]
            a, b = b, a
        w.real[i] = a[i]
    """,
]


def printed(source):
    definition = parse_module(source).op()
    return source_of(definition.program(), definition.signature)


@pytest.mark.parametrize("source", AS_WRITTEN)
def test_plain_source_comes_back_as_it_was_written(source):
    assert printed(source) == dedent(source).lstrip()


X, K = np.float32([3, -1, 0.5, 7, -2, 1, 0.25]), np.int32([2**31 - 1, 5, -7, 0, 3, 1, 2])


@pytest.mark.parametrize(
    "body",
    [
        "y[i] = f32(f64(x[i]) * 0.1 + 1e-9) + f32(k[i] * k[i]) + f32(k[i] * 1000) + f16(x[i] / 3)",
        "y[i] = x[i32(k[i] + k[i]) % N] + x[i if i32(k[i] * k[i]) > 1 else 0]",
        "y[i] += f64(x[i]) / 3 for i in N, t in 9",
        "y[i] = f32(u64(k[i]) // 3 >> 50) + bitcast(k[1] << 27, f32) + random(k[i], i) ",
        "y[i] = max(k[j] + 1 for j in i) + min(u8(k[j]) for j in i) ",
        "y[i] = f32(max(i64(k[j]) for j in i) + k[4] ** k[6] + clz(u8(k[i])) + popcount(k[i]))",
        "y[i] = argmax(x[j] for j in range(i, N, 2)) + argmin(x[j] for j in range(3, i))",
        "v = x[1::2]; y[i] = (v[i] ?? 9) + (x[::-1][2:5][i] ?? 8)",
        "y[i] = reshape(x[:6], 2, 3)[1, i] ?? 7",
        "v = x[:3]; y[i] = v[i]",
        "v = y[2:5]; v[i] = x[i]; y[i] = y[i] + (1, x[0], N)[i % 3]",
        "for i in N, j in i if x[j] > 0, t in 2:\n  if x[i] < -1: break\n  y[i] += x[j]",
        "for i in N:\n  for j in N:\n    if x[i] == 7 and j > 1: return\n    y[j] += 1\n y[0] = 0",
        "def first(v):\n  for j in N:\n    if x[j] > v: return j\n  return -1\n y[i] = first(x[i])",
        (
            "def up(v):\n  while x[v] > 0: v += 1\n  return v\n"
            " def twice(v): return v * v + v\n y[i] = twice(up(i)) if i < 5 else 0"
        ),
        "inf, max, i8 = 2.0, 3, x[0]; y[i] = min(x[i] * inf + max + i8, float('inf'))",
        "z[i] = complex(x[i], 1) ** 2; y[i] = abs(z[i] / (1 + 2j))",
    ],
)
def test_the_text_means_the_same(body):
    op = kachel.compile(f"op f(x: f32[N], k: i32[N]) -> (y: f32[N]):\n {body}")
    expect_same_when_printed(op, {"x": X, "k": K})


def test_a_generic_op_is_printed_for_its_arguments():
    op = kachel.compile("""
        op f(x: T[*B, N], inf: T[N] = None, gain: T[N] = None) -> (y: T[*B]):
            T in (f32, f16)
            y[*b] = max(x[*b, j] * (1 if gain is None else gain[j]) for j in N)
    """)
    arguments = {"x": np.float16([[X, -X]]), "gain": np.float16(X)}
    text = expect_same_when_printed(op, arguments)
    assert text.startswith("op f(x: f16[B0, B1, N], *, gain: f16[N]) -> (y: f16[B0, B1]):")


@pytest.mark.parametrize(
    "step",
    ["v * v + v", "sum(v + j for j in 2) - v", "first(v) + first(v + 1)", "x[i64(v) % N] * v"],
)
def test_shared_values_are_named_and_not_repeated(step):
    def length(depth):
        source = f"""
        op f(x: f32[N]) -> (y: f32[N]):
            def first(v):
                for j in 1: v += x[j]
                return v
            def step(v): return {step}
            y[i] = {"step(" * depth}x[i]{")" * depth}
        """
        text = printed(source)
        assert parse_module(text).op().name == "f"
        return len(text)

    assert length(12) < 3 * length(6)


def test_a_long_sum_stays_within_the_limit_on_nesting():
    groups = (" + ".join(f"k[{10 * n + m}]" for m in range(10)) for n in range(25))
    op = kachel.compile(f"op f(k: i64[N]) -> (y: i64): y = k[({') + ('.join(groups)})]")
    expect_same_when_printed(op, {"k": np.arange(250) % 2})


def test_the_unparser_inverts_the_parser():
    def shape(tree):
        if isinstance(tree, syntax.Syntax):
            return type(tree), shape(tuple(vars(tree).values())[1:])
        return tuple(map(shape, tree)) if isinstance(tree, tuple) else tree

    source = """
    a = (-b) ** -c ** d - (e - f) * -(g + h) if (i if j else k) else (l < m) < n and not (o or p)
    a = (x[i] ?? -y[j] ?? 1) ** 2 + (x[i] ?? (1 + 2)) + (a | b) & c ^ d << (e >> f)
    a[*b, 1:, ::2, :c + 1] min= f(g, h=(1, 2))[0].real for *b in B, c in (C if D else E) if c
    """
    tree = parse(source)
    assert shape(parse(text := unparse(tree))) == shape(tree)
    assert not re.search(r"\(\(|\(a & b\)", text.replace("((-b)", ""))
