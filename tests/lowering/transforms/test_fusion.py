"""Statements that do not meet point by point still share loops."""

from dataclasses import replace

import pytest

from kachel.ir.kernel import Alloc
from kachel.ir.program import Parallel
from tests.language.harness import compiled, normal
from tests.lowering.support import TWO_CORES, after

SMALL_CACHES = replace(
    TWO_CORES, levels=tuple(replace(level, capacity=2048) for level in TWO_CORES.levels)
)
FIRST = "op f(x: f32[M, N]) -> (y: f32[M, N]):\n    t: f32[M, N]\n    t[i, j] = x[i, j] * 2\n    "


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
        ("y[i, j] = (t[i + 1, j] ?? 0) + t[0, 0]", False),
        ("y[i, j] = (t[i + 1, j + 1] ?? 0) + (t[i64(x[i, j] * 9), i64(x[i, j])] ?? 0)", False),
        ("y[i, j] = t[i + 1, j] ?? t[i, j]\ny[0, 0] = t[5, 5]", False),
    ],
)
def test_a_chain_of_stencils_is_fused_if_each_tile_needs_only_a_halo(rest, is_fused):
    assert fused("fuse-halos", rest) == is_fused
