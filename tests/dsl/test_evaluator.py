"""The evaluator by itself. tests/language also runs it on every feature of the language."""

import textwrap
import tracemalloc

import numpy as np
import pytest

from kachel.dsl.binding import bind_call
from kachel.dsl.evaluator import chunks, evaluate, reductions
from kachel.dsl.evaluator.sizes import large_tiles, small_tiles
from kachel.dsl.module import parse_module
from tests.language import examples
from tests.language.harness import assert_matches, integers, normal

pytestmark = pytest.mark.filterwarnings("error")


def call_of(source, *inputs, **attributes):
    return bind_call(parse_module(textwrap.dedent(source)).op(None), inputs, attributes)


def run(source, *inputs, **attributes):
    outputs = evaluate(call_of(source, *inputs, **attributes))
    return outputs if len(outputs) > 1 else outputs[0]


def by_label(sizes):
    return {size.label: value for size, value in sizes.items()}


@pytest.fixture(params=["whole", "einsum", "chunks", "einsum in chunks", "one by one"])
def _every_way(request, monkeypatch):
    """Make small inputs take the paths that large ones do."""
    if "einsum" in request.param:
        monkeypatch.setattr(reductions, "_MIN_EINSUM_TERMS", 0)
    if "chunks" in request.param:
        monkeypatch.setattr(chunks, "_MAX_LIVE_ELEMENTS", 300)
    if request.param == "one by one":
        monkeypatch.setattr(chunks, "_MAX_LIVE_ELEMENTS", 0)


@pytest.mark.usefixtures("_every_way")
class TestEveryWay:
    def test_windows(self):
        x, w = normal(7, 9), normal(3, 2)
        assert_matches(run(examples.BLUR, x, w, stride=2, pad=2), examples.blur(x, w, 2, 2))

    def test_buffers_over_uneven_tiles(self):
        inputs = normal(2, 5, 2), normal(2, 7, 2), normal(2, 7, 3)
        call = call_of(examples.ATTENTION, *inputs, scale=0.5)
        assert_matches(evaluate(call, small_tiles(call))[0], examples.attention(*inputs, 0.5))

    def test_a_halo_that_starts_before_its_axis(self):
        inputs = normal(3, 7, dtype=np.float16), normal(3, 3, 2, dtype=np.float16)
        call = call_of(examples.CONV1D_STAGED, *inputs)
        tiles = dict.fromkeys(large_tiles(call), 2)
        assert_matches(evaluate(call, tiles)[0], examples.conv1d(*inputs))

    def test_points_that_read_what_they_write_run_in_rounds(self):
        source = """
            op f(at: i32[N]) -> (y: i64[K]):
                K = N // 2
                y[at[i]] = 3 * y[at[i]] + i for i in N if i % 5 > 0
        """
        at, expected = integers(0, 50_000, 100_000), np.zeros(50_000, "i8")
        for i, place in enumerate(at):
            expected[place] = 3 * expected[place] + i if i % 5 else expected[place]
        np.testing.assert_array_equal(run(source, at), expected)

    def test_ragged_updates_run_in_order(self):
        source = """
            op f(x: f32[N, N], ids: i32[N]) -> (y: f32[3], last: f32[3]):
                y[ids[j]] += x[i, j] for i in N, j in range(0, i)
                last[ids[j]] = x[i, j] for i in N, j in range(0, N - i)
        """
        x, ids = normal(17, 17) * 1000, integers(0, 3, 17)
        y, last = np.zeros((2, 3), np.float32)
        for i, j in np.ndindex(17, 17):
            y[ids[j]] += x[i, j] if j < i else 0
            last[ids[j]] = x[i, j] if j < 17 - i else last[ids[j]]
        assert_matches(run(source, x, ids), (y, last), exact=True)

    def test_terms_that_are_left_out_may_be_nan_or_out_of_range(self):
        source = """
            op f(x: f32[N, C], rows: i32[P, K], w: f32[K, C]) -> (y: f32[P]):
                y[p] = sum(x[rows[p, k], c] * w[k, c] for k in K, c in C if rows[p, k] > 0)
        """
        x, rows, w = normal(5, 3), integers(-3, 5, 7, 4), normal(4, 3)
        expected = np.einsum("pkc,pk,kc->p", x[rows], rows > 0, w)
        assert_matches(run(source, x, rows, w), expected)
        x[0] = np.nan
        assert_matches(run(source, x, rows, w), expected)
        rows[6, 3] = 5
        with pytest.raises(IndexError, match="index 5 "):
            run(source, x, rows, w)

    def test_infinity_is_not_factored_out_of_a_sum(self):
        source = "op f(a: f32[N], b: f32[1]) -> (y: f32):\n y = sum(a[i] * b[0] for i in N)"
        assert np.isnan(run(source, np.float32([2, -1]), np.float32([np.inf])))

    def test_an_axis_that_no_factor_uses(self):
        source = "op f(a: f32[N]) -> (y: f32):\n y = sum(a[i] * a[i] for i in N, j in 7)"
        assert run(source, np.float32([1, 2, 3])) == 98

    @pytest.mark.parametrize("top", [9, 2**31])
    def test_integer_products_wrap(self, top):
        source = """
            op f(a: i32[M, K], b: i32[K]) -> (y: i32[M]):
                y[m] = sum(a[m, k] * b[k] for k in K)
        """
        a, b = integers(-top, top, 5, 33), integers(-top, top, 33)
        assert_matches(run(source, a, b), a @ b)

    def test_zeros_of_tables_are_skipped(self):
        source = """
            B = [[1.0, 0.0], [2.0, 3.0]]
            op f(x: f32[2, 2]) -> (y: f32[2, 2]):
                y[a, b] = sum(B[a, i] * x[i, j] * B[b, j] for i in 2, j in 2)
        """
        assert run(source, np.float32([[1, 2], [3, np.inf]])).tolist() == [[1, 8], [11, np.inf]]
        assert run(source, np.float32([[1, 2], [3, 4]])).tolist() == [[1, 8], [11, 70]]

    def test_argmax_takes_the_first_best_and_nan_is_best(self):
        source = """
            op f(x: f32[M, N]) -> (y: i64[M]):
                y[i] = argmax(x[i, j] for j in N if j != 0)
        """
        x = integers(0, 4, 4, 61, dtype=np.float32)
        x[1], x[2, [30, 50]], x[3, [45, 59]] = -np.inf, np.nan, 9
        assert_matches(run(source, x), x[:, 1:].argmax(1) + 1)

    def test_a_loop_is_not_entered_in_lanes_that_skip_it(self):
        source = """
            def halvings(v):
                count = i32(0)
                while v != 1:
                    v, count = v // 2, count + 1
                return count
            op f(x: i32[N]) -> (y: i32[N]):
                y[i] = halvings(x[i]) if x[i] > 0 else -1
        """
        assert run(source, np.int32([8, 0, 1, -5, 100])).tolist() == [3, -1, 0, -1, 6]

    def test_a_read_that_one_branch_skips_still_fails_in_another(self):
        source = """
            op f(x: f32[N], at: i32[P]) -> (y: f32[P]):
                y[p] = (x[at[p]] if at[p] < N else 0) + (x[at[p]] if p > 0 else 0)
        """
        assert run(source, np.float32([1, 2]), np.int32([7, 1, 0])).tolist() == [0, 4, 2]
        with pytest.raises(IndexError, match="index 7 "):
            run(source, np.float32([1, 2]), np.int32([1, 7, 0]))

    def test_a_statement_sees_what_its_earlier_points_wrote(self):
        source = "op f(x: i32[N]) -> (y: i32):\n y = y * 2 + x[i] for i in N"
        assert run(source, np.int32([1, 0, 1, 1])) == 0b1011


def test_sums_are_computed_in_f64():
    source = "op f(x: f32[N]) -> (y: f32):\n y = sum(x[i] for i in N)"
    assert run(source, np.float32([2**30, 1, -(2**30)])) == 1


def test_a_value_used_twice_is_computed_once():
    source = f"""
        def step(v, c):
            return (v if c > 0 else 0) + (v if c < 2 else 0)
        op f(x: f32[N], c: i32[N]) -> (y: f32[N]):
            y[i] = {"step(" * 20}x[i]{", c[i])" * 20}
    """
    assert run(source, np.float32([1, 1, 1]), np.int32([0, 1, 2])).tolist() == [1, 2**20, 1]


@pytest.mark.parametrize(
    "body",
    [
        "y[i] = max(abs(x[i] - x[j]) for j in N)",
        "y[i] = sum((x[i + j] ?? 0) * x[j] for j in N)",
        "parallel ns in tiles(N):\n  b: f32[ns, N]\n  y[i] = b[i, i] for i in ns",
        "parallel i in N:\n  b: f64[N]\n  y[i] = f32(b[i])",
    ],
)
def test_memory_does_not_follow_the_number_of_points(body):
    call = call_of(f"op f(x: f32[N]) -> (y: f32[N]):\n {body}", normal(8000))
    tracemalloc.start()
    evaluate(call)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 200e6


def test_tile_sizes_keep_to_what_the_source_asks():
    source = """
        op f(x: f32[N]) -> (y: f32[N]):
            for free in tiles(N), aligned in tiles(N, align=16), pinned in tiles(N, size=5):
                y[0] += 1
    """
    call = call_of(source, normal(100))
    assert by_label(large_tiles(call)) == {"free": 100, "aligned": 112, "pinned": 5}
    small = by_label(small_tiles(call))
    assert small["pinned"] == 5
    assert small["aligned"] in (16, 32)
    assert small["free"] < 34
    assert 100 % small["free"]
