"""Tensors as values: copies, swaps, slices and reshapes."""

import numpy as np
import pytest

from tests.dsl.checker.support import K, X, op, refused, run
from tests.language.harness import compiled, expect, normal


@pytest.mark.parametrize(("rows", "columns"), [(0, 2), (1, 2), (7, 38)])
def test_slices_and_reshapes(rows, columns):
    source = """
    op f(x: f32[M, N], *, lo: int) -> (
        column: f32[M], turned: f32[M, (N + 1) // 2], flat: f32[M * N], heads: f32[2, M, N // 2],
        edited: f32[M, N], tail: f32[M],
    ):
        column = x[:, 1]
        turned = x[::-1, ::2]
        flat = reshape(x, -1)
        split = reshape(x, M, 2, N // 2)
        heads[h, m, d] = split[m, h, d]
        edited = x
        edited[:, 0] = 5
        edited[1:] = edited[: M - 1]
        edited[:, lo:] += x[:, : N - lo]
        tail[m] = sum(x[m, lo:][n] ?? 100 for n in range(-1, N))
    """
    x = normal(rows, columns)
    edited = x.copy()
    edited[:, 0] = 5
    edited[1:] = edited[:-1]
    edited[:, 1:] += x[:, :-1]
    heads = x.reshape(rows, 2, columns // 2).transpose(1, 0, 2)
    outputs = x[:, 1], x[::-1, ::2], x.ravel(), heads, edited, x[:, 1:].sum(1) + 200
    expect(source, [x], *outputs, lo=1)


def test_a_view_has_its_own_bounds():
    source = "op f(x: f32[N], at: i64) -> (y: f32[N]):\n  v = y[1:3]\n  v[at] = x[:2][at]"
    for call in compiled(source), compiled(source).reference:
        assert call(X, 1).tolist() == [0, 0, -1, 0, 0]
        with pytest.raises(
            IndexError, match=r"index 2 is out of range\(0, 2\) on axis 0 of a view"
        ):
            call(X, 2)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("t: f32[N] = x; t[0] = 9; y = t", [9, -1, 4, 1.5, -5]),
        ("t = x; t[0] = 9; y[i] = t[i] - x[i]", [6, 0, 0, 0, 0]),
        ("y = x; old = y; y[0] = 9; y[1] = old[0]", [9, 3, 4, 1.5, -5]),
        ("y = x; v = y[2:]; v[0] = 9", [3, -1, 9, 1.5, -5]),
        ("y = x; y = y[::-1]", [-5, 1.5, 4, -1, 3]),
        ("y = x; y[:2], y[3:] = y[3:], y[:2]", [1.5, -5, 4, 3, -1]),
        ("y[k[0] : k[4]] = x[:2]", [0, 0, 3, -1, 0]),
        ("n: i64 = 1; v = x[n:]; n += 1; y[:4] = v", [-1, 4, 1.5, -5, 0]),
        ("y[::a] = 1", [1, 0, 1, 0, 1]),
        ("y = x; y[1:3] = y[2], y[1]", [3, 4, -1, 1.5, -5]),
        ("t = reshape(y[:4], 2, 2); t[i] = x[i], i", [3, 0, -1, 1, 0]),
        ("y = x; y, t = x[::-1], y; y[0] = t[0]", [3, 1.5, 4, -1, 3]),
        ("t = x; v = t[1:]; v[0] = 9; y[i] = t[i] - x[i]", [0, 10, 0, 0, 0]),
        ("y = x; y[:] = y[1] + y[2]", [3] * 5),
        ("y[:3] = (1, 2, 3)", [1, 2, 3, 0, 0]),
        ("t = x[:2]; y[0] = sum(v for v in t) + len(t)", [4, 0, 0, 0, 0]),
        ("reshape(y[:4], 2, 2)[i, j] = x[i] * j", [0, 3, 0, -1, 0]),
        ("y[:4] = reshape(reshape(x[:4], (2, 2))[:, ::-1], 4)", [-1, 3, 1.5, 4, 0]),
        ("t: f32[N] = 1; y = x; y, t = t, y; y[0] = t[2]", [4, 1, 1, 1, 1]),
    ],
)
def test_copies_are_apart_and_views_are_not(body, expected):
    assert run(op(body), X, K).tolist() == expected


@pytest.mark.parametrize(("size", "steps"), [(0, 1), (1, 0), (45, 4), (45, 5)])
def test_swaps(size, steps):
    source = """
    op wave(x: f32[N], *, steps: int) -> (now: f32[N], last: f32[N]):
        dynamic steps
        now = x
        before: f32[N] = x
        for t in steps:
            next[i] = now[i] + 0.25 * (now[i - 1] ?? 0) - before[i]
            before, now, next = now, next, before
        a: f32[range(1, N + 1)] = 1
        b: f32[N] = before
        if steps % 2:
            a, b = b, a
        last[i] = a[i + 1] - 2 * b[i]
    """
    before = now = x = normal(size)
    for _ in range(steps):
        before, now = now, now + 0.25 * np.pad(now, (1, 0))[:-1] - before
    expect(source, [x], now, before - 2 if steps % 2 else 1 - 2 * before, steps=steps)


def test_a_swap_that_never_runs_may_have_unequal_shapes():
    source = """
    op f(x: f32[N], flag: i32) -> (y: f32[N + 2]):
        short: f32[N] = x
        long: f32[N + 2] = 1
        if flag:
            short, long = long, short
        y = long
    """
    expect(source, [X, 0], np.ones(7))


def test_a_swap_copies_nothing():
    source = """
    op f(x: f32[N]) -> (y: f32):
        a = x; a[0] = 1
        b: f32[N]
        for t in 9:
            b[i] = a[N - 1 - i] * 2
            a, b = b, a
        y = a[0]
    """
    text = compiled(source).ir(normal(100), stage="tile")
    assert text[text.index("scf.for") :].count("linalg.generic") == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[:2] = x[:3]", "a copy from 'x' to 'y' needs equal shapes"),
        ("y = reshape(x, N, 1)", "slice one of them, or use reshape"),
        ("y = x[1:-1]", "write the length too, as in x[: len(x) - 1]"),
        ("y = x[::0]", "the step of a range cannot be 0"),
        ("y = x[:, 0]", "'x' has 1 axis, but is given 2 subscripts"),
        ("y = x + 1", "arithmetic is on elements, as in y[i] = x[i] + 1"),
        ("y = k", "convert it with f32(...)"),
        ("v = x[1:]; v[0] = 1", "mark it 'inout' to update it in place, or copy it"),
        ("y = reshape(x[:4], 3, 2)[0]", "as many elements as 'x'"),
        ("y[i] = reshape(x, i, N)[0, 0]", "use a 'for' loop"),
        ("t: f32[N]\nparallel i in 2:\n    y, t = t, y", "race"),
    ],
)
def test_refusals_name_the_way_out(body, message):
    refused(op(body), message)


@pytest.mark.parametrize(
    "body",
    ["y[:a] = x[:3]", "y[0] = reshape(x, a, a)[0, 0]", "y[0] = reshape(x, -a - 3, -1)[0, 0]"],
)
def test_shapes_that_differ_at_run_time(body):
    with pytest.raises(ValueError, match=r"equal shapes|as many elements"):
        run(op(body), X, K)
