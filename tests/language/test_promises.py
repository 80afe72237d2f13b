"""The language's six promises, for the host and for AVX2."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import kachel
from kachel import hardware as descriptions
from tests.language import examples
from tests.language.harness import assert_matches, compiled, expect, fenced, integers, normal

GATHER = """
op gather(x: f32[N], rows: i64[P]) -> (y: f32[P]):
    y[p] = x[rows[p]]
"""

HISTOGRAM = """
op histogram(x: f32[P], bins: i32[P]) -> (y: f32[11], top: f32[11]):
    parallel p in P:
        y[bins[p]] += x[p]
        top[bins[p]] max= x[p]
"""

EXTREMES = """
op extremes(x: f32[M, N]) -> (high: f32[M], low: f32[N], best: i64[M], least: i64[N], top: f32):
    high[i] = max(x[i, j] for j in N)
    low[j] = min(-x[i, j] for i in M)
    best[i] = argmax(x[i, j] for j in N)
    least[j] = argmin(x[i, j] for i in M)
    top = max(x[i, j] for i in M, j in N)
"""


@pytest.fixture(params=["host", "avx2"])
def hardware(request):
    return request.param


@pytest.fixture
def build(hardware):
    return functools.partial(compiled, hardware=hardware)


def expect_error(op, inputs, kind, pattern, **attributes):
    for run in (op.reference, op):
        with pytest.raises(kind, match=pattern):
            run(*inputs, **attributes)


class TestNoStrayAccess:
    @pytest.mark.parametrize("bad", [-1, 19, 2**32 + 1, -(2**63), 2**63 - 1])
    @pytest.mark.parametrize("place", [0, 36])
    def test_a_bad_index_names_the_line_the_tensor_and_the_value(self, build, bad, place):
        rows = integers(0, 19, 37, dtype=np.int64)
        rows[place] = bad
        pattern = rf"(?s):3:\d+: index {bad} is out of range\(0, 19\) on axis 0 of x.*x\[rows"
        expect_error(build(GATHER), (fenced(normal(19)), rows), IndexError, pattern)

    def test_an_op_works_again_after_a_bad_index(self, build):
        x, rows = normal(19), integers(0, 19, 37, dtype=np.int64)
        expect_error(build(GATHER), (x, rows + 19), IndexError, "of x")
        expect(build(GATHER), (x, rows), x[rows], exact=True)

    def test_a_bad_index_is_not_written_to(self, build):
        ids = np.arange(9) % 5
        ids[7] = 5
        out = fenced(np.zeros((5, 21), np.float32))
        op = build(examples.SEGMENT_SUM)
        expect_error(op, (normal(9, 21), ids), IndexError, "index 5 .* of y", segments=5, out=out)

    def test_each_subscript_is_checked_by_itself(self, build):
        op = build("""
            op pick(x: f32[4, 5], at: i32[P, 2]) -> (y: f32[P]):
                y[p] = x[at[p, 0], at[p, 1]]
        """)
        inputs = normal(4, 5), np.array([[1, 1], [0, 7]], np.int32)
        expect_error(op, inputs, IndexError, "index 7 .* axis 1 of x")

    def test_a_range_from_data_is_checked(self, build):
        op = build("""
            op total(x: f32[N], ends: i32[2]) -> (y: f32):
                y = sum(x[i] for i in range(ends[0], ends[1]))
        """)
        x = fenced(normal(37))
        expect(op, (x, np.array([3, 37], np.int32)), x[3:].sum())
        expect(op, (x, np.array([99, 50], np.int32)), 0)
        expect_error(op, (x, np.array([3, 38], np.int32)), IndexError, "index 37 .* of x")

    @pytest.mark.parametrize("side", ["before", "after"])
    def test_tails_and_halos_stay_inside_their_arrays(self, build, side):
        fence = functools.partial(fenced, side=side)
        inputs = [fence(normal(37, 53)), fence(normal(53, 71)), fence(normal(71))]
        out = fence(normal(37, 71))
        assert_matches(build(examples.LINEAR)(*inputs, out=out), examples.linear(*inputs))
        x, w, out = fence(normal(23, 67)), fence(normal(3, 3)), fence(normal(14, 36))
        build(examples.BLUR)(x, w, stride=2, pad=3, out=out)
        assert_matches(out, examples.blur(x, w, 2, 3))
        x, rows = fence(normal(19)), fence(integers(0, 19, 37, dtype=np.int64))
        assert_matches(build(GATHER)(x, rows, out=fence(normal(37))), x[rows])
        x = fence(normal(21, 37))
        assert_matches(build(EXTREMES)(x).high, x.max(1))

    def test_what_a_conditional_skips_is_not_read(self, build):
        op = build("""
            op skip(x: f32[N], rows: i64[P]) -> (y: f32[P], z: bool[P]):
                y[p] = x[rows[p]] if rows[p] in range(0, N) else -1
                z[p] = rows[p] < 0 or rows[p] >= N or x[rows[p]] > 0
        """)
        x, rows = fenced(normal(19)), integers(-40, 60, 101, dtype=np.int64)
        rows[3] = 2**61
        inside, picked = (rows >= 0) & (rows < 19), x[rows % 19]
        expect(op, (x, rows), np.where(inside, picked, -1), ~inside | (picked > 0))


class TestNoRace:
    @pytest.mark.parametrize(
        "body",
        [
            "y[0] = x[i]",
            "y[ids[i]] = x[i]",
            "y[i // 2] = x[i]",
            "y[i] = x[i]; y[(i + 1) % N] = 1",
            "y[i] = y[N - 1 - i] + 1",
            "y[ids[i]] += x[i]; y[ids[i]] *= 2",
            "y[ids[i]] += y[0]",
        ],
    )
    def test_a_loop_that_could_race_does_not_compile(self, build, body):
        with pytest.raises(kachel.CompileError, match=r"\by\b"):
            build(f"op f(x: f32[N], ids: i32[N]) -> (y: f32[N]):\n parallel i in N:\n  {body}")

    def test_no_update_of_an_accumulated_tensor_is_lost(self, build):
        x, bins = integers(0, 9, 200_003, dtype=np.float32), integers(0, 11, 200_003, seed=1)
        expect(build(HISTOGRAM), (x, bins), np.bincount(bins, x), np.full(11, 8), exact=True)

    def test_iterations_own_their_blocks_and_their_scalars(self, build):
        op = build("""
            op pairs(x: i32[N]) -> (y: i32[2 * N]):
                parallel i in N:
                    kept = x[i]
                    for b in 2:
                        kept += b + 1
                        y[2 * i + b] = kept
        """)
        x = integers(-99, 99, 100_003)
        expect(op, (x,), np.stack([x + 1, x + 3], 1).ravel())


TOTAL = "op total(x: f32[N]) -> (y: f32):\n    y = sum(x[i] for i in N)"


@pytest.mark.parametrize(
    ("source", "inputs", "attributes"),
    [
        (TOTAL, lambda: [normal(1_000_003)], {}),
        (HISTOGRAM, lambda: [normal(200_003), integers(0, 11, 200_003)], {}),
        (examples.LINEAR, lambda: [normal(67, 1031), normal(1031, 131), normal(131)], {}),
        (
            examples.SEGMENT_SUM,
            lambda: [normal(20_011, 67), integers(0, 9, 20_011, dtype=np.int64)],
            {"segments": 9},
        ),
    ],
    ids=["sum", "histogram", "linear", "segment_sum"],
)
def test_the_bits_are_the_same_at_every_thread_count(hardware, source, inputs, attributes):
    op = compiled(source, replace(descriptions.load(hardware), cores=8))
    arrays, before, results = inputs(), kachel.get_num_threads(), set()
    try:
        for threads in (1, 2, 7, 7, 2):
            kachel.set_num_threads(threads)
            results.add(np.asarray(op(*arrays, **attributes)).tobytes())
    finally:
        kachel.set_num_threads(before)
    assert len(results) == 1
    op.check(*arrays, **attributes)


class TestNoUninitialisedMemory:
    def test_outputs_and_buffers_start_as_zeros_or_as_declared(self, build):
        op = build("""
            op sparse(x: f32[M, N]) -> (y: f32[M, N], z: f32[M, N]):
                y[i, j] = x[i, j] for i in M, j in N if x[i, j] > 0
                parallel i in M:
                    zeros: f32[N]
                    sevens: f32[N] = 7
                    zeros[j] = x[i, j] for j in N if x[i, j] > 0
                    sevens[j] = x[i, j] for j in range(0, i % N)
                    z[i, j] = zeros[j] + sevens[j]
        """)
        for x in (np.abs(normal(41, 37)), normal(41, 37)):
            y = np.maximum(x, 0)
            z = y + np.where(np.arange(37) < np.arange(41)[:, None] % 37, x, 7)
            dirty = np.full_like(x, np.nan), np.full_like(x, np.nan)
            assert_matches(op(x, out=dirty), (y, z), exact=True)
            expect(op, (x,), y, z, exact=True)

    def test_a_sum_does_not_start_from_what_out_held(self, build):
        inputs = normal(37, 53), normal(53, 71), normal(71)
        out = np.full((37, 71), np.nan, np.float32)
        assert_matches(build(examples.LINEAR)(*inputs, out=out), examples.linear(*inputs))

    def test_an_output_that_is_never_assigned_does_not_compile(self, build):
        with pytest.raises(kachel.CompileError, match="forgotten"):
            build("op f(x: f32[N]) -> (y: f32[N], forgotten: f32[N]):\n    y[i] = x[i]")

    def test_an_out_that_overlaps_an_input_is_refused(self, build):
        memory, rows = normal(60), integers(0, 19, 37, dtype=np.int64)
        build(GATHER)(memory[:19], rows, out=memory[19:56])
        with pytest.raises(ValueError, match="overlap"):
            build(GATHER)(memory[:19], rows, out=memory[18:55])


class TestTilingKeepsTheMeaning:
    def test_smaller_caches_change_the_tiles_and_not_the_result(self, hardware):
        usual = descriptions.load(hardware)
        levels = tuple(replace(level, capacity=level.capacity // 16) for level in usual.levels)
        inputs = normal(1, 131, 33), normal(1, 1031, 33, seed=1), normal(1, 1031, 35)
        ops = [compiled(examples.ATTENTION, h) for h in (usual, replace(usual, levels=levels))]
        for op in ops:
            assert_matches(op(*inputs, scale=0.2), examples.attention(*inputs, 0.2))
        one, other = (op.plan(*inputs, scale=0.2).to_dict()["tiles"] for op in ops)
        assert one != other

    def test_statements_that_cannot_be_fused_are_not(self, build):
        op = build("""
            op turn(x: f32[N, N]) -> (y: f32[N, N], z: f32[N, N]):
                y[i, j] = x[i, j] + 1
                z[i, j] = y[j, i] + (y[i + 1, j - 1] ?? 0)
                y[i, j] = y[i, j] * z[N - 1 - i, j]
        """)
        x = normal(301, 301)
        y = x + 1
        z = y.T + np.pad(y, 1)[2:, :-2]
        expect(op, (x,), y * z[::-1], z, exact=True)

    def test_check_finds_a_program_that_depends_on_its_tiles(self, build):
        op = build("""
            op centre(x: f32[N]) -> (y: f32[N]):
                parallel ns in tiles(N):
                    top = max(x[i] for i in ns)
                    y[i] = x[i] - top for i in ns
        """)
        with pytest.raises(AssertionError, match="depends on its tile sizes"):
            op.check(normal(50))


class TestIeeeArithmetic:
    @pytest.mark.parametrize("special", [-5.0, np.nan, -np.inf, np.inf])
    def test_extremes_of_negative_numbers_and_of_specials(self, build, special):
        x = -1 - np.abs(normal(21, 37))
        x[3, 36] = x[20, 0] = x[7, 9] = x[7, 25] = x[11] = special
        expected = x.max(1), (-x).min(0), x.argmax(1), x.argmin(0), x.max()
        expect(build(EXTREMES), (x,), *expected, exact=True)

    def test_each_operation_rounds_by_itself_and_keeps_specials(self, build):
        op = build("""
            op each(a: f32[N], b: f32[N]) -> (y: f32[8, N]):
                y[0, i] = max(a[i], b[i])
                y[1, i] = min(b[i], a[i])
                y[2, i] = max(a[i], 1) + min(-1, b[i])
                y[3, i] = a[i] / b[i]
                y[4, i] = a[i] / 3
                y[5, i] = a[i] * b[i] - a[i]
                y[6, i] = a[i] + b[i] - a[i]
                y[7, i] = a[i] * 0 + (b[i] - b[i])
        """)
        values = np.float32([np.nan, np.inf, -np.inf, 0, 1e-42, 3e38, *normal(13)])
        a, b = (grid.ravel() for grid in np.meshgrid(values, values))
        with np.errstate(all="ignore"):
            picks = [np.maximum(a, b), np.minimum(a, b), np.maximum(a, 1) + np.minimum(-1, b)]
            rows = [*picks, a / b, a / 3, a * b - a, a + b - a, a * 0 + (b - b)]
        expect(op, (a, b), rows, exact=True)

    def test_nan_and_infinity_reach_just_the_outputs_that_use_them(self, build):
        x, w, bias = normal(37, 53), normal(53, 71), normal(71)
        x[5, 52], x[36, 0], w[52, 70], w[0, 3] = np.nan, np.inf, np.nan, 0
        with np.errstate(invalid="ignore"):
            expected = np.maximum((x[:, :, None].astype(float) * w).sum(1) + bias, 0)
        expect(build(examples.LINEAR), (x, w, bias), expected)

    def test_padding_is_a_zero_that_infinity_turns_into_nan(self, build):
        x, w = normal(23, 67), normal(3, 3)
        w[0, 0] = np.inf
        with np.errstate(invalid="ignore"):
            expected = examples.blur(x, w, 2, 3)
        expect(build(examples.BLUR), (x, w), expected, stride=2, pad=3)

    def test_updates_are_not_regrouped(self, build):
        op = build("op running(x: f32[N]) -> (y: f32):\n    y += x[i] for i in N")
        x = normal(10_007)
        expect(op, (x,), np.cumsum(x)[-1], exact=True)
