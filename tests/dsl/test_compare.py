"""The comparison passes honest rounding and catches small real faults."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from kachel.dsl.compare import check_outputs
from tests.dsl.test_evaluator import call_of
from tests.language import examples
from tests.language.harness import integers, normal

pytestmark = pytest.mark.filterwarnings("error")

TOTAL = "op total(x: f32[N]) -> (y: f32):\n y = sum(x[i] for i in N)"
COPY = "op copy(x: T[N]) -> (y: T[N]):\n T in (f32, i64, bool)\n y[i] = x[i]"
MATMUL = """
op matmul(a: T[M, K], b: T[K, N]) -> (y: T[M, N]):
    T in (f16, bf16, f32, f64)
    y[m, n] = sum(a[m, k] * b[k, n] for k in K)
"""


def sum_in_order(terms):
    """The least accurate grouping, which keeps the promise only if there are few terms."""
    return np.cumsum(terms, 0)[-1]


@pytest.mark.parametrize(
    "x",
    [
        normal(100_000) - normal(100_000).mean(),
        np.sort(normal(100_000)),
        np.concatenate([normal(999) * 1e6, -normal(999) * 1e6]),
        np.full(100_000, 0.1, np.float32),
        normal(1000) * np.float32(1e-42),
    ],
    ids=["centred", "sorted", "cancelling", "constant", "denormal"],
)
def test_a_sum_is_held_to_the_promised_bound(x):
    call, exact = call_of(TOTAL, x), x.sum(dtype=np.float64)
    assert check_outputs(call, [x.sum()]) >= 0
    if x.size > 1677:
        mass = np.abs(x).sum(dtype=np.float64)
        check_outputs(call, [np.float32(exact - 0.99e-4 * mass)])
        with pytest.raises(AssertionError):
            check_outputs(call, [np.float32(exact + 1.02e-4 * mass)])


@pytest.mark.parametrize(
    "body",
    [
        "y = sum(x[i] for i in N if x[i] > 0) / N if N > 0 else 0",
        "y = sum(x[i] * x[i] for i in N) / N / x[0]",
        "parallel i in N:\n  y += x[i] / N",
    ],
)
def test_a_long_sum_in_one_chain_fails(body):
    x = np.full(50_000, 0.1, np.float32)
    call = call_of(f"op f(x: f32[N]) -> (y: f32):\n {body}", x)
    check_outputs(call, [x[0]])
    with pytest.raises(AssertionError):
        check_outputs(call, [sum_in_order(x) / np.float32(x.size)])


def test_an_update_is_held_to_its_order_however_it_rounds():
    x = np.full(200_000, 0.1, np.float32)
    call = call_of("op f(x: f32[N]) -> (y: f32):\n y += x[i] for i in N", x)
    assert check_outputs(call, [sum_in_order(x)]) == 0
    with pytest.raises(AssertionError):
        check_outputs(call, [x.sum()])


def test_short_sums_may_all_round_the_same_way():
    source = "op f(x: f32[M, N]) -> (y: f64):\n y += f64(sum(x[i, j] for j in N)) for i in M"
    x = np.full((400, 1000), 5.9e-8, np.float32)
    x[:, 0] = 1
    assert check_outputs(call_of(source, x), [np.float64(400)]) > 5e-5


def test_a_small_sum_is_not_hidden_by_large_ones():
    source = "op f(x: f32[M, N]) -> (y: f32[M]):\n y[i] = sum(x[i, j] for j in N)"
    x = np.ones((5, 3000), np.float32) * np.float32([1e6, 1e6, 1, 1e6, 1e6])[:, None]
    with pytest.raises(AssertionError, match=r"y\[2\] is 3001"):
        check_outputs(call_of(source, x), [x.sum(1) + 1])


@pytest.mark.parametrize("x", [normal(3000), 1 + np.abs(normal(1000))], ids=["mixed", "positive"])
def test_a_dropped_term_fails(x):
    x[-1] = 1
    with pytest.raises(AssertionError, match="total differs from its NumPy reference\n  y is"):
        check_outputs(call_of(TOTAL, x), [x[:-1].sum()])


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
def test_the_tolerance_fits_the_type(dtype):
    a, b = normal(33, 500, dtype=dtype), normal(500, 35, dtype=dtype)
    wide = np.float64 if dtype is np.float64 else np.float32
    terms = a.T[:, :, None].astype(wide) * b[:, None].astype(wide)
    call, honest = call_of(MATMUL, a, b), sum_in_order(terms).astype(dtype)
    assert check_outputs(call, [honest]) < 0.01
    honest[:, -1] = sum_in_order(terms[:-1, :, -1])
    with pytest.raises(AssertionError, match=r"y\[\d+, 34\] is"):
        check_outputs(call, [honest])


def test_f64_is_not_let_off_with_the_accuracy_of_f32():
    a, b = normal(5, 50, dtype=np.float64), normal(50, 7, dtype=np.float64)
    with pytest.raises(AssertionError):
        check_outputs(call_of(MATMUL, a, b), [(a @ b).astype(np.float32).astype(np.float64)])


def test_a_narrow_buffer_widens_the_tolerance_of_what_is_computed_from_it():
    source = """
        op f(x: f32[M, N]) -> (y: f32[M]):
            partial: f16[M]
            for ns in tiles(N):
                partial[i] += sum(x[i, j] for j in ns)
            y[i] = partial[i]
    """
    x = normal(200, 300)
    assert 1e-5 < check_outputs(call_of(source, x), [x.sum(1)]) < 1e-3


def test_functions_may_be_off_by_ulps_that_cancellation_then_magnifies():
    source = "op f(x: f32[N]) -> (y: f32[N]):\n y[i] = exp(x[i]) - 1"
    x = normal(5000) * np.float32(1e-3)
    assert check_outputs(call_of(source, x), [np.nextafter(np.exp(x), np.float32(2)) - 1]) > 1e-5


def test_accumulation_across_iterations_may_be_regrouped():
    source = """
        op f(x: f32[P], bins: i32[P]) -> (y: f32[3]):
            parallel p in P:
                y[bins[p]] += x[p]
    """
    x, bins, y = np.sort(normal(3000)), integers(0, 3, 3000), np.zeros(3, np.float32)
    np.add.at(y, bins, x)
    assert check_outputs(call_of(source, x, bins), [y]) > 0
    y[bins[-1]] -= x[-1]
    with pytest.raises(AssertionError):
        check_outputs(call_of(source, x, bins), [y])


def test_the_start_of_an_accumulation_counts_as_a_term():
    source = "op f(x: f32[N]) -> (y: f32[2] = 1e6):\n parallel i in N:\n  y[1] += x[i]"
    x = np.full(1000, 0.1, np.float32)
    assert check_outputs(call_of(source, x), [np.float32([1e6, 1_000_125])]) > 0


def test_a_loop_that_waits_for_its_values_to_settle_is_still_judged():
    source = """
        op f(x: f32[1]) -> (y: f32):
            while abs(y - cos(y)) > 1e-4:
                y = cos(y)
    """
    with pytest.raises(AssertionError, match=r"y is 0\.5, not 0\.739"):
        check_outputs(call_of(source, normal(1)), [np.float32(0.5)])


def test_a_small_element_is_not_hidden_by_large_ones():
    x = np.float32([1e6, 1, 1e-6])
    with pytest.raises(AssertionError, match=r"y\[2\] is 0.0, not 1e-06 .* wrong: 1 of 3"):
        check_outputs(call_of(COPY, x), [np.float32([1e6, 1, 0])])


@pytest.mark.parametrize(
    ("place", "wrong"), [(0, 0), (0, np.inf), (1, -np.inf), (1, 3e38), (2, np.nan), (2, np.inf)]
)
def test_nan_and_infinity_must_be_in_the_same_places(place, wrong):
    x = np.float32([np.nan, np.inf, 1])
    got = x.copy()
    assert check_outputs(call_of(COPY, x), [got]) == 0
    got[place] = wrong
    with pytest.raises(AssertionError, match=rf"y\[{place}\] is"):
        check_outputs(call_of(COPY, x), [got])


@pytest.mark.parametrize(
    ("x", "got"), [([5, 2**62], [5, 2**62 + 1]), ([True, True], [True, False])]
)
def test_integers_and_bools_must_be_equal(x, got):
    with pytest.raises(AssertionError, match=rf"y\[1\] is {got[1]}, not {x[1]};"):
        check_outputs(call_of(COPY, np.array(x)), [np.array(got)])


def test_a_wrong_shape_or_type_fails():
    x = normal(3)
    for got in (x[:2], x.astype(np.float64)):
        with pytest.raises(AssertionError, match=r"not float32\[3\]"):
            check_outputs(call_of(COPY, x), [got])


def test_a_deeply_nested_expression_is_judged():
    source = f"op f(x: f32[N]) -> (y: f32[N]):\n y[i] = {'sin(' * 150}x[i]{')' * 150}"
    with pytest.raises(AssertionError, match="differs from its NumPy reference"):
        check_outputs(call_of(source, normal(3)), [normal(3)])


def test_empty_outputs_pass():
    assert check_outputs(call_of(COPY, normal(0)), [normal(0)]) == 0


def test_a_program_that_is_right_for_every_tile_passes():
    inputs = normal(2, 9, 5), normal(2, 31, 5), normal(2, 31, 3)
    got = examples.attention(*inputs, 0.5).astype(np.float32)
    assert check_outputs(call_of(examples.ATTENTION, *inputs, scale=0.5), [got]) < 1e-6


@pytest.mark.parametrize("value", ["x[ns.start]", "x[len(ns) - N]"])
def test_a_program_that_depends_on_its_tiles_is_told_so(value):
    source = f"""
        op f(x: f32[N]) -> (y: f32[N]):
            parallel ns in tiles(N):
                y[i] = {value} for i in ns
    """
    x = normal(9)
    with pytest.raises(AssertionError, match="depends on its tile sizes: ns = 2 against ns = 9"):
        check_outputs(call_of(source, x), [np.full(9, x[0])])


def test_rounding_may_move_the_argmax_of_nearly_equal_sums_but_no_other():
    source = """
    op best(x: f32[B, K, D]) -> (y: i64[B]):
        y[b] = argmax(sum(x[b, k, d] for d in D) for k in K)
    """
    x = np.random.default_rng(0).permuted(np.tile(normal(50, 1, 300), (1, 4, 1)), axis=2)
    got = sum_in_order(x.transpose(2, 0, 1)).argmax(1)
    assert got.any()
    check_outputs(call_of(source, x), [got])
    x[7, (got[7] + 1) % 4] += 1
    with pytest.raises(AssertionError, match=r"y\[7\] is .* 1 of 50"):
        check_outputs(call_of(source, x), [got])
