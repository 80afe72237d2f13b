"""Ranges, reductions, updates, control flow, functions and attributes."""

import itertools

import numpy as np
import pytest

import kachel
from tests.language.harness import compiled, expect, integers, normal

REDUCTIONS = """
op reductions(x: f32[M, N]) -> (y: f32[4, M], at: i64[2, M], test: bool[2, M]):
    y[0, i] = sum(x[i, j] for j in N if x[i, j] > 0)
    y[1, i] = prod(x[i, j] for j in N if x[i, j] > 0)
    y[2, i] = max(x[i, j] for j in N if x[i, j] > 0)
    y[3, i] = min(x[i, j] for j in N if x[i, j] > 0)
    at[0, i] = argmax(x[i, j] for j in N if x[i, j] > 0)
    at[1, i] = argmin(x[i, j] for j in range(2, N))
    test[0, i] = any(x[i, j] > 1 for j in N)
    test[1, i] = all(x[i, j] > -2 for j in N)
"""


def row_offsets(rows):
    return np.cumsum([3, *integers(0, 41, rows) * (np.arange(rows) % 5 > 0)]).astype(np.int32)


def test_reductions_with_filters_and_ties():
    x = integers(-2, 3, 7, 37, dtype=np.float32)
    x[2], x[4] = -1, np.minimum(x[4], 1)
    kept = x > 0
    y = [
        x.sum(1, where=kept),
        x.prod(1, where=kept),
        x.max(1, where=kept, initial=-np.inf),
        x.min(1, where=kept, initial=np.inf),
    ]
    at = [np.where(kept.any(1), x.argmax(1), -1), x[:, 2:].argmin(1) + 2]
    expect(REDUCTIONS, (x,), y, at, [(x > 1).any(1), (x > -2).all(1)], exact=True)


def test_empty_reductions_give_their_identities():
    y = [[0], [1], [-np.inf], [np.inf]]
    expect(REDUCTIONS, (normal(1, 0),), y, [[-1], [-1]], [[False], [True]], exact=True)


def test_nested_reductions():
    source = """
        op variance(x: f32[M, N]) -> (y: f32[M]):
            y[i] = sum((x[i, j] - sum(x[i, k] for k in N) / N) ** 2 for j in N) / N
    """
    x = normal(19, 45)
    expect(source, (x,), x.var(1))


def test_a_range_that_depends_on_another_axis():
    source = """
        op lower(a: f32[N, N], x: f32[N]) -> (y: f32[N], t: f32[N, N], total: f32):
            y[i] = sum(a[i, j] * x[j] for j in range(0, i + 1))
            t[i, j] = a[i, j] for i in N, j in range(i, N)
            total = sum(a[i, j] for i in N, j in range(0, i))
    """
    a, x = normal(37, 37), normal(37)
    expect(source, (a, x), np.tril(a) @ x, np.triu(a), np.tril(a, -1).sum())


def test_ranges_from_data_and_a_shape_that_is_an_expression():
    source = """
        op sparse(starts: i32[M + 1], columns: i32[P], values: f32[P], x: f32[N, C]) -> (
            y: f32[M], z: f32[M, C]
        ):
            y[m] = sum(values[p] * x[columns[p], 0] for p in range(starts[m], starts[m + 1]))
            parallel m in M:
                for ps in tiles(range(starts[m], starts[m + 1])):
                    rows: f32[ps, C]
                    rows[p, c] = x[columns[p], c]
                    z[m, c] += sum(values[p] * rows[p, c] for p in ps)
    """
    starts = row_offsets(23)
    columns, values, x = integers(0, 11, starts[-1]), normal(starts[-1]), normal(11, 19)
    z = np.array([values[a:b] @ x[columns[a:b]] for a, b in itertools.pairwise(starts)])
    expect(source, (starts, columns, values, x), z[:, 0], z)
    compiled(source).check(starts, columns, values, x)


def test_tiles_take_a_size_or_an_alignment_and_know_their_ends():
    source = """
        op ends(x: i32[N]) -> (y: i64[3, N], aligned: bool[N]):
            parallel ns in tiles(range(2, N), size=5):
                y[0, i] = ns.start for i in ns
                y[1, i] = ns.stop for i in ns
                y[2, i] = len(ns) if i + 1 in ns else 0 for i in ns
            for ms in tiles(N, align=8):
                aligned[i] = ms.start % 8 == 0 for i in ms
    """
    i = np.arange(2, 20)
    start = (i - 2) // 5 * 5 + 2
    stop = np.minimum(start + 5, 20)
    y = np.pad([start, stop, np.where(i + 1 < stop, stop - start, 0)], ((0, 0), (2, 0)))
    expect(source, (integers(0, 1, 20),), y, np.ones(20, bool))


def test_tiles_of_tiles_and_a_halo():
    source = """
        op smooth(x: f32[N]) -> (y: f32[N]):
            parallel outer in tiles(N):
                halo: f32[span(i + d - 2 for i in outer, d in 5)]
                halo[v] = x[v] ?? 1
                for inner in tiles(outer):
                    y[i] = sum(halo[i + d - 2] for d in 5) for i in inner
    """
    x = normal(1031)
    expect(source, (x,), np.convolve(np.pad(x, 2, constant_values=1), np.ones(5), "valid"))
    compiled(source).check(x)


def test_duplicate_indices_run_in_order():
    source = """
        op scatter(x: f32[P], ids: i32[P]) -> (y: f32[5, 9]):
            y[0, ids[p]] = x[p] for p in P
            y[1, ids[p]] += x[p] for p in P
            y[2, j] = 1
            y[2, ids[p]] *= x[p] for p in P
            y[3, ids[p]] max= x[p] for p in P
            y[4, ids[p]] min= x[p] for p in P
    """
    x, ids = normal(101), integers(0, 8, 101)
    y = np.zeros((5, 9), np.float32)
    y[2] = 1
    for value, at in zip(x, ids, strict=True):
        _, total, product, high, low = y[:, at]
        y[:, at] = value, total + value, product * value, max(high, value), min(low, value)
    expect(source, (x, ids), y, exact=True)


def test_a_statement_reads_what_an_earlier_duplicate_wrote():
    source = """
        op decay(x: f32[P], ids: i32[P]) -> (y: f32[9]):
            y[ids[p]] = x[p] - y[ids[p]] / 2 for p in P
    """
    x, ids, y = normal(101), integers(0, 8, 101), np.zeros(9, np.float32)
    for value, at in zip(x, ids, strict=True):
        y[at] = value - y[at] / 2
    expect(source, (x, ids), y, exact=True)


def test_overlapping_windows_are_updated_in_order():
    source = """
        op spread(x: f32[N], w: f32[S]) -> (y: f32[N + S - 1], last: f32[N + S - 1]):
            y[i + s] += x[i] + w[s] for i in N, s in S
            last[i + s] = x[i] + w[s] for s in S, i in N
    """
    x, w = normal(37), normal(5)
    y = np.zeros(41, np.float32)
    np.add.at(y, np.add.outer(np.arange(37), np.arange(5)), np.add.outer(x, w))
    expect(source, (x, w), y, np.concatenate([x[0] + w[:4], x + w[4]]), exact=True)


def test_a_default_guards_only_its_own_subscript():
    op = compiled("""
        op shifted(x: f32[N], rows: i32[P], *, shift: int) -> (y: f32[P]):
            dynamic shift
            y[p] = 2 * x[rows[p + shift]] ?? x[0] + 1
    """)
    x, rows = normal(7), integers(-3, 11, 37)
    inside = (rows >= 0) & (rows < 7)
    expect(op, (x, rows), 2 * np.where(inside, x[rows % 7], x[0]) + 1, shift=0)
    for run in (op.reference, op):
        with pytest.raises(IndexError, match=r"index 37 .* of rows"):
            run(x, rows, shift=1)


def test_branches_and_loops_that_differ_between_iterations():
    source = """
        op collatz(x: i32[N]) -> (steps: i32[N]):
            parallel i in N:
                value, count = x[i], i32(0)
                while value != 1:
                    if count == 50:
                        count = -1
                        break
                    elif value % 2 == 0:
                        value //= 2
                    else:
                        value = 3 * value + 1
                    count += 1
                steps[i] = count
    """

    def steps(value):
        for count in range(51):
            if value == 1:
                return count
            value = 3 * value + 1 if value % 2 else value // 2
        return -1

    expect(source, (np.arange(1, 102, dtype=np.int32),), list(map(steps, range(1, 102))))


def test_tuple_assignment_reads_before_it_writes():
    source = """
        op fibonacci(n: i32[N]) -> (y: i64[N]):
            parallel i in N:
                a, b = i64(0), i64(1)
                for k in range(0, n[i]):
                    a, b = b, a + b
                y[i] = a
    """
    n = integers(-1, 11, 37)
    expect(source, (n,), np.array([0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55])[np.maximum(n, 0)])


def test_a_buffer_in_each_iteration_of_a_loop_over_scalars():
    source = """
        op median(x: f32[N, 5]) -> (y: f32[N]):
            parallel i in N:
                kept: f32[5]
                for k in 5:
                    at = i64(k)
                    while at > 0 and kept[at - 1] > x[i, k]:
                        kept[at] = kept[at - 1]
                        at -= 1
                    kept[at] = x[i, k]
                y[i] = kept[2]
    """
    x = normal(37, 5)
    expect(source, (x,), np.median(x, 1), exact=True)


def test_a_sequential_loop_with_a_filter_and_a_scalar_output():
    source = """
        op positive(x: f32[N]) -> (keep: i64[N], count: i64):
            for i in N if x[i] > 0:
                keep[count] = i
                count += 1
    """
    x = normal(101)
    kept = np.flatnonzero(x > 0)
    expect(source, (x,), np.pad(kept, (0, 101 - len(kept))), len(kept))


def test_a_loop_carries_values_from_row_to_row():
    source = """
        op scan(x: f32[T, C]) -> (y: f32[T, C]):
            for t in T, c in C:
                y[t, c] = (y[t - 1, c] ?? 0) + x[t, c]
    """
    x = normal(19, 21)
    expect(source, (x,), x.cumsum(0), exact=True)


def test_functions_are_inlined():
    source = """
        def order(a, b):
            if a > b:
                return b, a
            return a, b

        def gcd(a, b):
            while b != 0:
                a, b = b, a % b
            return a

        def gap(a, b):
            low, high = order(a, b)
            return high - low

        op both(a: i32[N], b: i32[N]) -> (y: i32[N], z: i32[N]):
            y[i] = gcd(a[i], b[i])
            z[i] = gap(a[i], b[i])
    """
    a, b = integers(0, 999, 37), integers(0, 99, 37, seed=1)
    expect(source, (a, b), np.gcd(a, b), np.abs(a - b))


def test_import_between_files(tmp_path):
    (tmp_path / "shapes.tile").write_text("def cube(v):\n    return v * v * v\n")
    (tmp_path / "main.tile").write_text(
        "import shapes\nfrom shapes import cube\n"
        "op f(x: f32[N]) -> (y: f32[N]):\n    y[i] = cube(x[i]) + shapes.cube(x[i] + 1)\n"
    )
    x = normal(19)
    expect(kachel.load(tmp_path / "main.tile"), (x,), x**3 + (x + 1) ** 3)


def test_a_sum_skips_the_zeros_of_a_constant_table():
    source = """
        B = [[1, 0, -1, 0], [0, 1, 1, 0], [0, -0.5, 0.5, 0]]
        op transform(x: f32[4, N], pick: i32[N]) -> (y: f32[3, N], z: f32[N]):
            y[a, n] = sum(B[a, k] * x[k, n] for k in 4)
            z[n] = B[2, pick[n]]
    """
    x, pick = normal(4, 37), integers(0, 4, 37)
    x[3], x[0, 5] = np.nan, np.inf
    y = [x[0] - x[2], x[1] + x[2], (x[2] - x[1]) / 2]
    expect(source, (x, pick), y, np.array([0, -0.5, 0.5, 0])[pick])
    compiled(source).check(x, pick)


@pytest.mark.parametrize("flip", [False, True])
def test_list_and_bool_attributes(flip):
    source = """
        op sample(x: f32[H, W], *, step: int[2] = (2, 3), flip: bool = False) -> (y: f32[A, B]):
            A, B = H // step[0], W // step[1]
            y[i, j] = x[i * step[0], W - 1 - j * step[1] if flip else j * step[1]]
    """
    x = normal(12, 74)
    expect(source, (x,), x[::3, :: -2 if flip else 2], exact=True, step=(3, 2), flip=flip)


def test_require_over_data():
    op = compiled("""
        op lengths(starts: i32[M + 1]) -> (y: i32[M]):
            require all(starts[m] <= starts[m + 1] for m in M), "the offsets decrease"
            parallel m in M:
                y[m] = starts[m + 1] - starts[m]
                require y[m] < 100, "a row is too long"
    """)
    starts = row_offsets(23)
    expect(op, (starts,), np.diff(starts))
    for run in (op.reference, op):
        with pytest.raises(ValueError, match="the offsets decrease"):
            run(-starts)
        with pytest.raises(ValueError, match="a row is too long"):
            run(starts * 50)


def test_subscripts_that_divide_reverse_and_repeat():
    source = """
        op shuffle(x: f32[N, N]) -> (flat: f32[N * N], diagonal: f32[N], back: f32[N, N]):
            flat[k] = x[k % N, k // N]
            diagonal[i] = x[i, i]
            back[N - 1 - i, j] = x[i, N - 1 - j] for i in N
    """
    x = normal(19, 19)
    expect(source, (x,), x.T.ravel(), x.diagonal(), x[::-1, ::-1], exact=True)


def test_one_op_serves_both_layouts_through_views():
    source = """
        op scale(x: f32[C, H, W], by: f32[C]) -> (y: f32[C, H, W], mean: f32[C]):
            y[c, h, w] = x[c, h, w] * by[c]
            mean[c] = sum(x[c, h, w] for h in H, w in W) / (H * W)
    """
    by = normal(19)
    for x in (normal(19, 5, 21), normal(5, 21, 19).transpose(2, 0, 1)):
        expect(source, (x, by), x * by[:, None, None], x.mean((1, 2)))


def test_a_loop_header_may_be_in_parentheses():
    source = """
    op f(x: f32[M, N]) -> (y: f32[M, N]):
        parallel (
            m in M,
            n in N,
        ):
            for (k in 3, j in 2 if j < k):
                y[m, n] += x[m, n]
    """
    expect(source, (normal(3, 4),), normal(3, 4) * 3)


def test_an_output_may_be_assigned_only_in_a_branch_that_is_never_taken():
    source = """
    DEBUG = False
    op f(x: f32[N]) -> (y: f32[N]):
        if DEBUG:
            y[i] = x[i]
    """
    expect(source, (normal(3),), np.zeros(3))
