"""Ops that call ops, optional inputs, any rank, and recursion."""

import numpy as np
import pytest
import scipy.special

import kachel
from tests.dsl.checker.support import K, X, op, refused, run
from tests.language.harness import expect, normal
from tests.language.test_undeclared import SOFTMAX

LAYERS = f"""{SOFTMAX}
op linear(x: f32[*B, K], w: f32[K, N], bias: f32[N] = None) -> (y: f32[*B, N]):
    y[*b, n] = sum(x[*b, k] * w[k, n] for k in K) + (0 if bias is None else bias[n])

op block(x: f32[M, K], w: f32[K, N], bias: f32[N] = None) -> (y: f32[M, N]):
    h = linear(x, w, bias)
    y = softmax(h)

op by_hand(x: f32[M, K], w: f32[K, N], bias: f32[N]) -> (y: f32[M, N]):
    h: f32[M, N]; top: f32[M]; e: f32[M, N]
    h[m, n] = sum(x[m, k] * w[k, n] for k in K) + bias[n]
    top[m] = max(h[m, j] for j in N)
    e[m, j] = exp(h[m, j] - top[m])
    y[m, j] = e[m, j] / sum(e[m, k] for k in N)
"""
BLOCK = kachel.compile(LAYERS, "block")


@pytest.mark.parametrize(("m", "k", "n"), [(0, 3, 2), (1, 0, 1), (13, 9, 21)])
def test_a_block_of_calls(m, k, n):
    x, w, bias = normal(m, k), normal(k, n), normal(n)
    expect(BLOCK, [x, w, bias], scipy.special.softmax(x @ w + bias, axis=1))
    np.testing.assert_allclose(BLOCK.reference(x, w), scipy.special.softmax(x @ w, 1), rtol=1e-4)


def test_calls_are_planned_like_the_statements_written_out():
    arrays = normal(300, 64), normal(64, 200), normal(200)
    assert BLOCK.cycles(*arrays) == kachel.compile(LAYERS, "by_hand").cycles(*arrays)


HELPERS = """
op scaled(x: T[*B], gain: T = 2, *, shift: float = 0) -> (y: T[*B]):
    T in (f32, i32)
    y[*b] = x[*b] * gain + T(shift)
op flipped(x: f32[N]) -> (y: f32[N]):
    y[i] = x[N - 1 - i]
op pairs(x: f32[2 * N]) -> (y: f32[N]):
    y[i] = x[2 * i] + x[2 * i + 1]
op first(x: f32[N], *, count: int) -> (y: f32[count] = 7, total: f32):
    require count > 1, "too few"
    y[0] = x[0]
    total = sum(x[i] for i in count)
op add_to(inout y: f32[N], x: f32[N]):
    for i in N:
        y[i] += x[N - 1 - i]
op count(inout n: i64):
    n += 1
op tiled(x: f32[N], *, taps: int[2] = (1, 2)) -> (y: f32[N], total: f32):
    parallel rows in tiles(N, size=2):
        t: f32[rows] = 1
        y[i] = sum(taps[s] * (x[i + s] ?? 0) for s in 2) * t[i] for i in rows
        total += x[i] for i in rows
op early(x: f32[N]) -> (y: f32[N]):
    if x[0] > 0:
        return
    y = x
def twice(t):
    return scaled(scaled(t))
"""


def y_of(body, **attributes):
    return kachel.compile(op(body, before=HELPERS), "f").reference(X, K, **attributes).tolist()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = scaled(x)", 2 * X),
        ("y = scaled(flipped(x), x[0], shift=a)", 3 * X[::-1] + 2),
        ("t = scaled(k); y[i] = f32(t[i])", 2 * K),
        ("y[0] = scaled(x[1])", [-2, 0, 0, 0, 0]),
        ("y = x; y = flipped(y)", X[::-1]),
        ("y = x; y[1:3] = pairs(x[1:])", [3, 3, -3.5, 1.5, -5]),
        ("y[::-1] = twice(x)", 4 * X[::-1]),
        ("h = scaled(x[:4]); h = pairs(h); h = pairs(h); y[:1] = h", [15, 0, 0, 0, 0]),
        ("h = scaled(x); v = h[:]; h = flipped(h); y = v", 2 * X[::-1]),
        ("h = x\nfor n in 3:\n    h = scaled(h)\ny = h", 8 * X),
        ("d[i] = x[i - 1] + x[i + 1]; y[:3] = flipped(d)", [-1, 0.5, 7, 0, 0]),
        ("t[i] = i for i in N; y = flipped(t)", [4, 3, 2, 1, 0]),
        ("y[:3] = flipped((1, 2, 3))", [3, 2, 1, 0, 0]),
        ("y[:3], y[4] = first(x, count=3)", [3, 7, 7, 0, 6]),
        ("t, s = first(x, count=k[4]); y[:4] = t; y[4] = s", [3, 7, 7, 7, 7.5]),
        ("y = x; add_to(y, y)", X + X[::-1]),
        ("y = x; add_to(y[:2], y[3:])", [-2, 0.5, 4, 1.5, -5]),
        ("n: i64; count(n); count(n); y[n] = 1", [0, 0, 1, 0, 0]),
        ("y, s = tiled(x); y[0] = s", [2.5, 7, 7, -8.5, -5]),
        ("parallel i in 2:\n    y[2 * i : 2 * i + 2] = flipped(x[i : i + 2])", [-1, 3, 4, -1, 0]),
        ("y = x; y[i] += flipped(y)[i] * scaled(x[0])", X + 6 * X[::-1]),
        ("t[i] = twice(x)[i + 1] - x[i]; y[:4] = reshape(scaled(t), 4)", [-14, 34, 4, -43, 0]),
        ("p = first(x, count=5); t = p[0]; t[:] = 0; y = p[0]", [3, 7, 7, 7, 7]),
        ("t = x; add_to(t, x); y = t", X + X[::-1]),
        ("y = early(x); y[1] = 1", [0, 1, 0, 0, 0]),
    ],
)
def test_calls(body, expected):
    assert y_of(body) == list(expected)


def test_what_a_callee_requires_holds():
    with pytest.raises(ValueError, match="too few"):
        y_of("t, y[0] = first(x, count=a)", a=1)
    with pytest.raises(ValueError, match="axis 0 of 'x' does not fit 'pairs'"):
        y_of("y[:2] = pairs(x)")
    with pytest.raises(ValueError, match="needs equal shapes"):
        y_of("y = pairs(x[1:])")
    with pytest.raises(ValueError, match="this argument reaches outside 'x'"):
        y_of("y, s = tiled(x[a : N + a])")
    assert y_of("if a > 1:\n    t, y[0] = first(x, count=a)", a=1) == [0] * 5


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[i] = scaled(x[i])", "make the call a statement"),
        ("y[0] = scaled(x[0]) if k[0] else 1", "make the call a statement"),
        ("while scaled(y[0]) < 1:\n    y[0] += 1", "make the call a statement"),
        ("y = flipped(k)", "'x' is f32, but its argument is i32"),
        ("y = flipped(reshape(x, N, 1))", "slice it, or use reshape"),
        ("y = flipped(None)", "cannot be None"),
        ("y = flipped()", "needs the argument 'x'"),
        ("add_to(x, y)", "this argument cannot be written"),
        ("y = f(x, k)", "the op 'f' calls itself"),
    ],
)
def test_refusals_name_the_way_out(body, message):
    with pytest.raises(kachel.CompileError) as error:
        y_of(body)
    assert message in str(error.value)


@pytest.mark.parametrize("shape", [(), (5,), (2, 0, 3), (2, 3, 1, 5)])
def test_clauses_over_any_rank(shape):
    source = """
    def mean(t: T[*S]):
        return sum(t[*s] for *s in S) / max(prod(S), 1)

    op f(x: f32[*B], mask: bool[*B] = None) -> (y: f32[2, *B], z: f32[*B], rank: i64):
        dynamic *B
        flat = reshape(x, prod(B))
        y[c, *b] = x[*b] - c * mean(x) + sum(v for v in flat)
        parallel *b in B:
            if mask is not None and mask[*b]:
                continue
            z[*b] = x[*b]
        rank = len(B)
    """
    x = normal(*shape)
    y = np.stack([x, x - (x.mean() if x.size else 0)]) + x.sum()
    expect(source, [x, x > 0], y, np.minimum(x, 0), len(shape))


def test_shapes_that_do_not_give_their_sizes():
    refused("op f(x: f32[*A], w: f32[*B]) -> (y: f32[*A, *B]): pass", "at most one '*'")
    with pytest.raises(kachel.CompileError, match="an optional input that is None gives no sizes"):
        run("op f(x: f32[N], b: f32[K] = None) -> (y: f32[K]): y[:] = 1", X)


def test_names_outlive_a_test_for_none():
    source = """
    op f(x: f32[N], gain: f32 = None, bias: f32[N] = None) -> (y: f32[N]):
        if gain is None:
            t = x
        else:
            t[i] = x[i] * gain
        y[i] = t[i] + (bias[i] ?? 1)
    """
    assert run(source, X).tolist() == [*X + 1]
    assert run(source, X, 2, X).tolist() == [*3 * X]
    with pytest.raises(kachel.CompileError, match="as in 'if bias is not None:'"):
        run(source.replace(" ?? 1", ""), X)


PYRAMID = """
def detail(x, levels):
    if levels == 0 or len(x) < 2:
        return x
    small[i] = (x[2 * i] + x[2 * i + 1]) / 2
    coarse = detail(small, levels - 1)
    fine[i] = x[i] + (coarse[i // 2] ?? 0)
    return fine

op pyramid(x: f32[N], *, levels: int) -> (y: f32[N]):
    y = detail(x, levels)
"""


@pytest.mark.parametrize(("size", "levels"), [(0, 2), (1, 3), (37, 0), (37, 3), (37, 9)])
def test_a_pyramid_by_recursion(size, levels):
    def detail(x, levels):
        if levels == 0 or len(x) < 2:
            return x
        coarse = detail(x[: len(x) // 2 * 2].reshape(-1, 2).mean(1), levels - 1)
        return x + np.pad(coarse.repeat(2), (0, len(x) % 2))

    x = normal(size)
    expect(PYRAMID, [x], detail(x, levels), levels=levels)


def test_recursion_in_an_expression():
    before = """
    def is_even(n): return True if n == 0 else is_odd(n - 1)
    def is_odd(n): return False if n == 0 else is_even(n - 1)
    def power(v, n):
        if n == 0:
            return 1
        return v * power(v, n - 1)
    """
    assert run(op("y[i] = power(x[i], a) + is_even(4)", before=before), X, K).tolist() == [
        *X**2 + 1
    ]
    refused(op("y[i] = power(x[i], k[i])", before=before), "a test of constants")
    refused(op("dynamic a; y[i] = power(x[i], a)", before=before), "that are not dynamic")


def test_new_words_are_not_reserved():
    source = """
    def clamp(v, low, high): return v
    op f(inout: f32[u16], reshape: f32[c64], *, print: int = 1) -> (complex: f32[u16]):
        is = 2
        conj[sign] = inout[sign] * is
        complex[i] = clamp(conj[i], 0, 1) + reshape[print]
    """
    assert run(source, X, X).tolist() == [*2 * X - 1]


def test_updates_after_a_tile_loop_that_faults_do_not_run():
    op = kachel.compile("""
op f(x: f32[M, N], ids: i64[M], inout counts: f32[N], inout y: f32[M, N]):
    t: f32[M, N]
    parallel ms in tiles(M):
        t[m, n] = x[ids[m], n] for m in ms
    counts[n] += 1
    y[m, n] = t[m, n] * 2
""")
    counts, y = np.zeros(8, "f4"), np.zeros((4, 8), "f4")
    with pytest.raises(IndexError):
        op(np.ones((4, 8), "f4"), np.array([0, 1, 2, 9]), counts, y)
    assert not counts.any()
    assert not y.any()
