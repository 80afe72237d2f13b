"""Solves and factorisations are blocked where dependences allow, however they are spelt."""

import textwrap
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from kachel.ir.kernel import Generic, Load, is_in_range
from kachel.ir.nodes import find
from kachel.ir.program import If, Parallel
from tests.fuzz.plans import with_random_plans
from tests.language.harness import compiled, normal
from tests.lowering.support import TWO_CORES, after, statements

SIDE = 70
RIGHT_LOOKING = """
    for k in N:
        a[i, k] /= a[k, k] for i in range(k + 1, N)
        {}
        a[i, j] -= a[i, k] * a[k, j] for i in range(k + 1, N), j in range(k + 1, N)"""
BY_ROWS = """
    for i in N:
        for j in i:
            for k in j:
                a[i, j] -= a[i, k] * a[j, k]
            a[i, j] /= a[j, j]
            {}
        a[i, i] = sqrt(a[i, i] - sum(a[i, k] ** 2 for k in i))"""
BACKWARDS = """
    for i in reversed(range(N)):
        a[i, c] = (a[i, c] - sum(x[i, k] * a[k, c] for k in range(i + 1, N))) / x[i, i]
        {}"""


def in_place(loop, stray="", machine=TWO_CORES):
    body = textwrap.indent(textwrap.dedent(loop.format(stray)), "    ")
    head = "op f(x: f64[N, N]) -> (a: f64[N, N]):\n    a[i, j] = x[i, j]"
    return compiled(head + body, machine)


def definite():
    x = normal(SIDE, SIDE).astype(np.float64)
    return x @ x.T + SIDE * np.eye(SIDE)


def has_product(op, x):
    generics = statements(after("block-factorisations", op, x), Generic)
    return any(len(each.axes) == 3 for each in generics)


@pytest.mark.parametrize(
    ("loop", "undo"),
    [
        (RIGHT_LOOKING, lambda a, _: (np.tril(a, -1) + np.eye(SIDE)) @ np.triu(a)),
        (BY_ROWS, lambda a, _: np.tril(a) @ np.tril(a).T),
        (BACKWARDS, lambda a, x: np.triu(x) @ a),
    ],
    ids=["lu", "cholesky", "substitution"],
)
def test_most_of_the_work_becomes_a_product(loop, undo):
    op, x = in_place(loop), definite()
    assert has_product(op, x)
    np.testing.assert_allclose(undo(op(x), x), x, atol=1e-10)


@pytest.mark.parametrize(
    ("loop", "stray"),
    [
        (RIGHT_LOOKING, "a[k, k] += a[N - 1, N - 1]"),
        (BY_ROWS, "a[i, j] += a[i - 1, i - 1]"),
        (BACKWARDS, "a[N - 1, 0] += 1"),
    ],
    ids=["lu", "cholesky", "substitution"],
)
def test_nothing_moves_past_an_access_that_would_notice(loop, stray):
    assert not has_product(in_place(loop, stray), definite())


@pytest.mark.parametrize("seed", [3, 7, 13])
def test_no_row_beyond_the_last_is_packed(seed):
    source = """
    op f(x: u8[N, N], b: i32[N, C]) -> (y: i32[N, C] = 1):
        for k in N:
            y[k, c] += b[k, c]
            y[i, c] -= x[i, k] * y[k, c] for i in range(k + 1, N)
    """
    op = compiled(source, with_random_plans(TWO_CORES, seed))
    kernel = after("tile", op, np.ones((12, 12), "u1"), np.ones((12, 21), "i4"))
    ahead = [s for s in kernel.body if isinstance(s, Generic | Parallel) and not find(s, If)]
    assert all(is_in_range(x) for x in find(ahead, Load) if x.buffer.name == "x")


SMALL_CACHES = replace(
    TWO_CORES, levels=tuple(replace(x, capacity=x.capacity // 64) for x in TWO_CORES.levels)
)
GAUSS_JORDAN = """
    for k in N:
        pivot = a[k, k]
        a[k, j] /= pivot
        {}
        for i in N if i != k:
            factor = a[i, k]
            a[i, j] = a[i, j] - factor * a[k, j]"""
SHORTEST_PATHS = """
    for k in N:
        {}
        for i in N, j in N:
            a[i, j] = min(a[i, j] + 0.01, a[i, k] + a[k, j])"""


def eliminated(a):
    for k in range(len(a)):
        a[k] /= a[k, k]
        others = np.arange(len(a)) != k
        a[others] -= np.outer(a[others, k], a[k])
    return a


def relaxed(a):
    for k, rows, columns in product(range(len(a)), range(3), range(3)):
        i, j = (np.s_[:k, k : k + 1, k + 1 :][part] for part in (rows, columns))
        a[i, j] = np.minimum(a[i, j] + 0.01, a[i, k, None] + a[k, j])
    return a


@pytest.mark.parametrize(("loop", "steps"), [(GAUSS_JORDAN, eliminated), (SHORTEST_PATHS, relaxed)])
def test_updates_away_from_the_pivots_wait_and_keep_their_bits(loop, steps):
    op, x = in_place(loop, machine=SMALL_CACHES), np.abs(definite())
    assert has_product(op, x)
    np.testing.assert_array_equal(op(x), steps(x.copy()))
    assert not has_product(in_place(loop, "a[k, k] += a[0, N - 1]", SMALL_CACHES), x)
