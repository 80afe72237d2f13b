"""Derived gradients: their values, their conventions, their source and their refusals."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import kachel
from examples.gallery import SOURCE, inputs
from tests.fuzz import gradients
from tests.fuzz.gradients import check_gradient

LINEAR = """
op linear(x: T[*B, K], w: T[K, N], bias: T[N] = None, *, gain: float = 1) -> (y: T[*B, N]):
    T in (f32, f16, f64)
    y[*b, n] = gain * tanh(sum(x[*b, k] * w[k, n] for k in K) + (bias[n] ?? 0))
"""
SCAN = """
op scan(a: f64[B, L, D], x: f64[B, L, D]) -> (y: f64[B, L, D]):
    parallel b in B:
        h: f64[D]
        for t in L:
            h[d] = tanh(a[b, t, d] * h[d] + x[b, t, d])
            y[b, t, d] = h[d]
"""


def slopes(body, *arrays, compiled=False):
    """The gradients of the sum of `y`."""
    parameters = ", ".join(f"{name}: f64[N]" for name in "xw"[: len(arrays)])
    back = kachel.compile(f"op f({parameters}) -> (y: f64[N]):\n    {body}").grad()
    arrays = [np.array(each, np.float64) for each in arrays]
    return np.array(
        (back if compiled else back.reference)(*arrays, np.ones(len(arrays[0])))
    ).tolist()


@pytest.mark.parametrize("seed", [0, 2, 7, 40, 49, 62, 146, 742, 1484, 1717, 3467])
def test_a_random_program_agrees_with_differences(seed):
    with np.errstate(all="ignore"):
        try:
            assert "passed" in gradients.run(seed)
        except gradients.UnsuitedError:
            pytest.fail("choose a seed whose program has a gradient")


def test_the_backward_op_takes_the_arguments_and_gives_the_chosen_gradients(rng):
    op = kachel.compile(LINEAR)
    x, w, grad_y = (rng.standard_normal(shape) for shape in [(2, 3, 4), (4, 5), (2, 3, 5)])
    slope = 2 * grad_y / np.cosh(x @ w) ** 2
    back = op.grad("w", "x")
    assert list(back.__signature__.parameters) == ["x", "w", "bias", "grad_y", "gain"]
    found = back(x=x, w=w, grad_y=grad_y, gain=2)
    assert found._fields == ("grad_w", "grad_x")
    np.testing.assert_allclose(found.grad_x, slope @ w.T)
    np.testing.assert_allclose(found.grad_w, np.tensordot(x, slope, [(0, 1), (0, 1)]))
    assert op.grad().reference(x, w, grad_y=grad_y).grad_bias.size == 0
    for other in pickle.loads(pickle.dumps(back)), kachel.compile(back.source):
        np.testing.assert_allclose(other.reference(x, w, grad_y=grad_y, gain=2)[0], found.grad_w)
    bound = op.bind(w=w, bias=None, gain=2).grad()
    np.testing.assert_allclose(bound.reference(x, grad_y=grad_y), found.grad_x)


def test_a_half_type_is_summed_in_f32_and_rounded_once():
    source = "op f(x: f16[M], v: f16[N]) -> (y: f16[N]):\n    for i in N: y[i] = x[0] * v[i]"
    ones = np.ones(4096, np.float16)
    assert kachel.compile(source).grad("x")(ones[:1], ones, ones) == [4096]


@pytest.mark.parametrize(
    ("body", "arrays", "expected"),
    [
        ("y[i] = max(x[i], 0)", [[-1, 0, 1]], [0, 0, 1]),
        ("y[i] = clamp(x[i], 0, 1)", [[0, 0.5, 1]], [0, 1, 0]),
        ("y[i] = abs(x[i])", [[-1, 0, 1]], [-1, 0, 1]),
        ("y[i] = min(x[i], w[i])", [[1, 2], [1, 3]], [[0.5, 1], [0.5, 0]]),
        ("y[0] = max(x[i] for i in N)", [[3, 1, 3, 3, 3]], [0.25, 0, 0.25, 0.25, 0.25]),
        ("y[0] max= x[i] for i in N", [[0, -1, 0, 0]], [0.25, 0, 0.25, 0.25]),
        ("y[0] = x[i] for i in N", [[1, 2, 3]], [0, 0, 1]),
        ("y[0] = prod(x[i] for i in N)", [[2, 0, 3]], [0, 6, 0]),
        ("y[i] = x[i] ** w[i]", [[0, 0], [0, 2]], [[0, 0], [0, 0]]),
        ("y[i] = sigmoid(x[i]) + softplus(w[i])", [[0], [0]], [[0.25], [0.5]]),
        ("y[i] = abs(complex(x[i], w[i]))", [[0], [0]], [[0], [0]]),
        ("y[i] = exp(complex(x[i], w[i])).imag", [[np.log(2)], [0]], [[0], [2]]),
        ("y[i] = (1 / complex(x[i], w[i])).imag", [[2], [0]], [[0], [-0.25]]),
        ("y[i] = sqrt(complex(x[i], w[i])).imag", [[4, 0], [0, 2]], [[0, -0.25], [0.25, 0.25]]),
    ],
)
def test_ties_and_kinks(body, arrays, expected):
    np.testing.assert_allclose(slopes(body, *arrays), expected, atol=1e-15)


@pytest.mark.parametrize(
    "body",
    [
        "y[i] = sqrt(x[i]) if x[i] > 0 else 0",
        "t[i] = sqrt(x[i]); y[i] = t[i] if x[i] > 0 else 0",
        "t[i] = log(x[i]) / 2; u[i] = exp(t[i]); y[i] = u[i] for i in N if x[i] > 0",
        "y[i] = sum(sqrt(x[i]) for j in int(x[i] > 0))",
        "for i in N:\n        t = sqrt(x[i])\n        if x[i] > 0: y[i] = t",
    ],
)
def test_a_branch_that_is_not_taken_contributes_nothing(body):
    np.testing.assert_allclose(slopes(body, [-1, 0, np.nan, 4], compiled=True), [0, 0, 0, 0.25])


def test_a_second_derivative_is_right_where_the_first_is_zero():
    op = kachel.compile("op f(x: f64) -> (y: f64):\n    t = x * x\n    y = t * t if x > -1 else 0")
    second = op.grad().grad()
    assert second.definition.output_names == ("grad_x", "grad_grad_y")
    assert second.reference(x=2, grad_y=0, grad_grad_x=1) == (0, 32)
    assert second.grad("x").reference(2, 1, 1, 1, 0) == 48


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_has_a_convolution_for_its_gradient(stride, rng):
    op = kachel.compile("""
    op f(x: f64[H, C], w: f64[R, C, O], *, stride: int) -> (y: f64[(H + 2 - R) // stride + 1, O]):
        y[p, o] = sum((x[p * stride + r - 1, c] ?? 0) * w[r, c, o] for r in R, c in C)
    """)
    arguments = {"x": rng.standard_normal((9, 2)), "w": rng.standard_normal((3, 2, 4))}
    back, _ = check_gradient(op, arguments | {"stride": stride}, rng)
    assert "+=" not in back.source
    assert "// stride, o] ?? 0) * w[r, c, o]" in back.source


def test_a_reshape_is_derived_for_each_shape(rng):
    op = kachel.compile("""
    op f(x: f64[A, B, C], *, P: int) -> (y: f64[P]):
        rows = reshape(x, P, -1)
        y[p] = sum(rows[p, q] ** 2 for q in rows.shape[1])
    """)
    for shape, count in ((2, 3, 4), 6), ((2, 3, 4), 4), ((4, 3, 2), 4):
        x, grad_y = rng.standard_normal(shape), rng.standard_normal(count)
        expected = (2 * x.reshape(count, -1) * grad_y[:, None]).reshape(shape)
        np.testing.assert_allclose(op.grad()(x, grad_y, P=count), expected)


def test_the_state_of_a_loop_is_kept_for_one_iteration_at_a_time(rng):
    op = kachel.compile(SCAN)
    back, _ = check_gradient(
        op, dict(zip("ax", rng.standard_normal((2, 2, 5, 3)), strict=True)), rng
    )
    large = np.empty((256, 1000, 64))
    assert back.on("avx2").plan(large, large, large).workspace_bytes < large.nbytes / 8


def test_attention_stores_no_matrix_and_sends_nothing_through_its_maximum():
    back = kachel.load(SOURCE, "attention", "avx2").grad()
    large = np.empty((1, 8192, 64), np.float32)
    assert back.plan(*[large] * 4).workspace_bytes < 8192**2 * 4 / 8
    assert "grad_top" not in back.source


def test_a_maximum_that_does_not_cancel_has_its_gradient(rng):
    source = "op f(x: f64[N]) -> (y: f64):\n    t = max(x[i] for i in N)\n    y = "
    for value in "sum(exp(x[i] - t) for i in N)", "2 * t + log(sum(exp(x[i] - t) for i in N))":
        check_gradient(kachel.compile(source + value), {"x": rng.standard_normal(5)}, rng)


def test_a_saved_output_is_not_computed_again():
    op = kachel.load(Path(__file__).parents[2] / "benchmarks" / "linear.tile")
    assert op.grad("x").source.count("sum(") == 2
    assert op.grad("x", saved=["y"]).source.count("sum(") == 1


@pytest.mark.parametrize("name", ["layer_norm", "max_pool", "edges", "roi_align", "forces"])
def test_a_backward_op_runs_and_is_planned_like_any_other(name, rng):
    op = kachel.load(SOURCE, name)
    sizes = {"max_pool": (1, 2, 9), "roi_align": (3, 12, 2), "forces": (21, 3)}.get(name, (9, 13))
    arrays = inputs(name, sizes)
    grad_y = rng.standard_normal(op.reference(*arrays).shape, np.float32)
    assert op.grad().check(*arrays, grad_y) < 1e-4
    assert op.on("h100").grad().plan(*arrays, grad_y).launches


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = x\n    while y > 1:\n        y /= 2", ":3:5: this `while` has no bound"),
        (
            "n = bitcast(x, i64)\n    y = bitcast(n + 1, f64)",
            ":3:5: this makes a float from the bits",
        ),
    ],
)
def test_what_cannot_be_derived_is_an_error_at_its_line(body, message):
    with pytest.raises(kachel.CompileError, match=message):
        kachel.compile(f"op f(x: f64) -> (y: f64):\n    {body}").grad()


def test_a_while_that_counts_or_that_carries_no_gradient_is_derived():
    counted = (
        "n = 0\n    y[i] = x[i]\n    while n < 9 and y[0] < 100:\n        y[i] *= x[i]; n += 1"
    )
    assert slopes(counted, [3]) == [5 * 3**4]
    search = "n = N\n    while n > 1: n //= 2\n    y[i] = x[i] * (n + 1)"
    assert slopes(search, [1, 2, 3]) == [2, 2, 2]


def test_a_bad_request_names_its_cause():
    op = kachel.compile(
        "op f(x: f32[N], ids: i32[N], *, k: float) -> (y: f32[N]): y[i] = x[ids[i]] * k"
    )
    for names, message in [
        (["z"], "f has no input 'z'"),
        (["ids"], "ids is not a float"),
        (["k"], "k is an attribute"),
        (["x", "x"], "named twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            op.grad(*names)
    with pytest.raises(ValueError, match="no float output 'x'"):
        op.grad(saved=["x"])
    with pytest.raises(kachel.CompileError, match="updates x in place"):
        kachel.compile("op f(inout x: f32[N]): x[i] *= 2").grad()
    with pytest.raises(kachel.CompileError, match="no float output"):
        kachel.load(SOURCE, "nearest").grad()


def test_a_test_inside_a_sum_still_protects_the_subscripts_of_a_gather():
    body = "y[i] = sum(x[int(w[i])] for k in N if k < w[i])"
    assert slopes(body, [1, 2, 3], [2, -7, 1])[0] == [0, 1, 2]


def test_a_loss_that_sums_its_rows_runs_forward_only_once(rng):
    op = kachel.compile("""
    op f(x: f64[N, D], c: f64[K, D]) -> (loss: f64):
        near[n, k] = -sum((x[n, d] - c[k, d]) ** 2 for d in D)
        loss = sum(log(sum(exp(near[n, k]) for k in K)) for n in N) / N
    """)
    arguments = {"x": rng.standard_normal((7, 2)), "c": rng.standard_normal((3, 2))}
    back, _ = check_gradient(op, arguments, rng, compiled=True)
    assert back.source.count("** 2") == 1
    assert "in tiles(N)" in back.source


@pytest.mark.parametrize(
    "body",
    [
        "y[i] = sum(x[i] * w[j] / i for j in i)",
        "y[i] = sum(x[i] * w[j] * (i // i) / i for j in N if j < i)",
        "t[i] = x[i] * w[i] * i / i; y[i] = t[i] if i > 0 else 0",
    ],
)
def test_a_factor_of_no_term_is_not_evaluated(body):
    assert slopes(body, [1, 1, 1], [1, 1, 1])[0] == [0, 1, 1]


def test_an_overwritten_element_is_restored_where_it_was():
    loop = "for t in N: y[t] = sum(x[i] * free[i] for i in N); free[k] = 0; k += 1"
    assert slopes(f"free: f64[N] = 1; k = 0\n    {loop}", [1, 1, 1]) == [1, 2, 3]


def test_a_statement_with_one_axis_is_not_cut_along_two(rng):
    op = kachel.compile("""
    op f(x: f64[N, D]) -> (norm: f64[N], y: f64[N, N]):
        norm[i] += sum(x[i, d] ** 2 for d in D)
        s[i, j, d] = x[i, d] - x[j, d]
        y[i, j] = sum(s[i, j, d] ** 2 for d in D)
    """)
    check_gradient(op, {"x": rng.standard_normal((100, 3))}, rng, compiled=True)


@pytest.mark.parametrize("factor", ["(2 if T == f32 else 3)", "len(x.shape)"])
def test_a_source_that_holds_for_one_instance_says_so(factor):
    body = f"T in (f32, f64)\n    y[*b] = x[*b] * {factor}"
    op = kachel.compile(f"op f(x: T[*B]) -> (y: T[*B]):\n    {body}")
    assert op.grad().source.startswith("# For the first types and ranks alone.")


def test_the_products_of_a_recurrence_are_kept_and_not_computed_again(rng):
    op = kachel.compile("""
    op f(x: f64[L, B, D], w: f64[D, D]) -> (h: f64[B, D]):
        for t in L:
            z[b, j] = sum(h[b, k] * w[j, k] for k in D) + x[t, b, j]
            h[b, j] = sin(z[b, j])
    """)
    arguments = {"x": rng.standard_normal((4, 2, 3)), "w": rng.standard_normal((3, 3))}
    back, _ = check_gradient(op, arguments, rng)
    assert back.source.count("sum(") == 3


def test_a_read_under_an_empty_range_is_not_evaluated():
    body = "y[i] = sum(x[int(w[i])] ** 2 * x[i] * x[k] for k in int(w[i]))"
    assert slopes(body, [1, 2, 3], [-7, 1, -7])[0] == [8, 12, 0]
