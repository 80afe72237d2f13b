"""Statements that do not meet point by point still share loops."""

from dataclasses import replace

import pytest

from kachel.ir.expr import index
from kachel.ir.kernel import Alloc, loaded
from kachel.ir.program import If, Parallel
from tests.language.harness import compiled, integers, normal
from tests.lowering.support import TWO_CORES, after, statements

SMALL_CACHES = replace(
    TWO_CORES, levels=tuple(replace(level, capacity=2048) for level in TWO_CORES.levels)
)
FIRST = "op f(x: f32[M, N]) -> (y: f32[M, N]):\n    t: f32[M, N]\n    t[i, j] = tanh(x[i, j])\n    "


def fused(name, rest):
    """Whether one loop holds all buffers and statements. The result must be right either way."""
    op, x = compiled(FIRST + rest.replace("\n", "\n    "), SMALL_CACHES), normal(67, 45)
    op.check(x)
    body = after(name, op, x).body
    return any(isinstance(s, Parallel) for s in body) and not any(
        isinstance(s, Alloc) for s in body
    )


@pytest.mark.parametrize(
    ("rest", "is_fused"),
    [
        ("y[i, j] = t[i, j] - max(t[i, k] for k in N)", True),
        ("y[i, j] = t[i, j] - t[M - 1 - i, N - 1 - j]", False),
    ],
)
def test_statements_on_the_same_rows_are_fused(rest, is_fused):
    assert fused("fuse-rows", rest) == is_fused


@pytest.mark.parametrize(("first", "is_fused"), [("k + 1", True), ("k", False)])
def test_rows_that_change_are_fused_unless_all_read_one_of_them(first, is_fused):
    source = f"""
    op f(x: i32[M, N]) -> (y: i32[M, N]):
        y = x
        for k in M:
            r[i] = sum(y[k, n] ^ y[i, n] for n in N) for i in range({first}, M)
            y[i, n] -= r[i] & n for i in range({first}, M), n in N
    """
    op, x = compiled(source, SMALL_CACHES), integers(0, 99, 67, 45)
    op.check(x)
    assert bool(statements(after("fuse-rows", op, x), Parallel)) == is_fused


@pytest.mark.parametrize(
    ("rest", "is_fused"),
    [
        ("y[i, j] = sum(t[i + r - 1, j + s - 1] ?? 1 for r in 3, s in 3)", True),
        ("y[i, j] = (t[2 * i + 3, j] ?? 0) - (t[2 * i + 1, N - 1 - j] ?? 0)", True),
        (
            (
                "u: f32[M, N]\nu[i, j] = (t[i - 1, j] ?? 0) + t[i, j]\n"
                "y[i, j] = (u[i + 2, j - 1] ?? 0) * t[i, j]"
            ),
            True,
        ),
        ("y[i, j] = sum(t[max(i - r, 0), min(j + r, N - 1)] for r in 3)", True),
        ("y[i, j] = t[abs(i - 2), j] + t[i + 1 if i + 1 < M else M - 2, j]", True),
        ("y[i, j] = t[(i + 1) // 2, j // 4] - t[i // 2, (j + 3) // 4]", True),
        ("y[i, j] = t[i, j] + (t[i + min(max(i64(x[i, j]), -1), 1), j] ?? 0)", True),
        ("y[i, j] = t[i - 1, j] + t[i + 1, j] for i in range(1, M - 1)", True),
        (
            (
                "for d in 3:\n    u: f32[M, N]\n    u[i, j] = exp(t[i + d, j] ?? 0)\n"
                "    y[i, j] += u[i, j] * (u[i - 1, j + 1] ?? 0)"
            ),
            True,
        ),
        ("y[i, j] = t[(i + 1) % M, (j + 1) % N]", False),
        ("y[i, j] = (t[i + 1, j] ?? 0) + t[0, 0]", False),
        ("y[i, j] = (t[i + 1, j + 1] ?? 0) + (t[i64(x[i, j] * 9), i64(x[i, j])] ?? 0)", False),
        ("y[i, j] = t[i + 1, j] ?? t[i, j]\ny[0, 0] = t[5, 5]", False),
    ],
)
def test_a_chain_of_stencils_is_fused_if_each_tile_needs_only_a_halo(rest, is_fused):
    assert fused("fuse-halos", rest) == is_fused


def test_a_window_slides_where_halos_would_be_most_of_a_tile():
    rest = "y[i, j] = sum(t[min(max(i + r - 2, 0), M - 1), j] for r in 5)"
    op, x = compiled(FIRST + rest, SMALL_CACHES), normal(67, 45)
    op.check(x)
    (slide,) = statements(after("fuse-halos", op, x), If)
    assert [carry.axes[0].stop for carry in slide.then] == [index(4)]


def test_a_sum_down_the_columns_shares_the_rows_of_what_comes_before():
    source = """
    op f(a: f32[M, N], x: f32[N]) -> (y: f32[N]):
        t: f32[M]
        t[i] = sum(a[i, j] * x[j] for j in N)
        y[j] = sum(t[i] * a[i, j] for i in M)
    """
    op, inputs = compiled(source, SMALL_CACHES), (normal(67, 45), normal(45))
    op.check(*inputs)
    kernel = after("fuse-halos", op, *inputs)
    (loop,) = statements(kernel, Parallel)
    assert loop.accumulated
    assert kernel.arguments[0] not in loaded([s for s in kernel.body if s is not loop])
