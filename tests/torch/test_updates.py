"""Ops with `inout`, optional and any-rank inputs, called directly and as custom operators."""

import pytest

import kachel

torch = pytest.importorskip("torch")

import kachel.torch as kt  # noqa: E402
from tests.torch.support import compiled, leaves, normal, opcheck  # noqa: E402

SOURCE = """
op axpy(inout y: T[*B], x: T[*B], inout calls: i64 = None, *, by: float = 2):
    T in (f64, f32, bf16)
    y[*b] += by * x[*b]
    if calls is not None:
        calls += 1

op turn(inout z: c64[N], by: c64) -> (power: f32):
    z[i] = z[i] * by
    power = sum(abs(z[i]) for i in N)

op shift(x: f64[*B, N], bias: f64[N] = None) -> (y: f64[*B, N]):
    dynamic B
    y[*b, j] = 2 * x[*b, j] + (0 if bias is None else bias[j])

op shift_grad(grad_y: f64[*B, N]) -> (grad_x: f64[*B, N], grad_bias: f64[N]):
    grad_x[*b, j] = 2 * grad_y[*b, j]
    grad_bias[j] = sum(grad_y[*b, j] for *b in B)
"""
AXPY, TURN, SHIFT, SHIFT_GRAD = (
    kachel.compile(SOURCE, name) for name in ("axpy", "turn", "shift", "shift_grad")
)
axpy, turn, shift = kt.register(AXPY), kt.register(TURN), kt.register(SHIFT, SHIFT_GRAD)


@pytest.mark.parametrize("run", [AXPY, AXPY.reference, axpy], ids=["op", "reference", "operator"])
def test_a_tensor_is_updated_and_autograd_notices(run):
    y, x = normal((2, 3), (2, 3))
    (w,), expected = leaves((2, 3)), y + 4 * x
    run(y, x)
    loss = (y * w).sum()
    assert run(x=x, y=y) is None
    torch.testing.assert_close(y, expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("run", [AXPY, axpy], ids=["op", "operator"])
def test_a_parameter_is_updated_only_without_gradients(run):
    (w,), (x,) = leaves((2, 3)), normal((2, 3))
    before = w.detach().clone()
    for arguments in (w, x), (w * 1, x), (x, w):
        with pytest.raises((TypeError, RuntimeError), match=r"torch\.no_grad"):
            run(*arguments)
    with torch.no_grad():
        run(w, x)
    torch.testing.assert_close(w, before + 2 * x)


def test_what_cannot_be_updated_is_refused():
    with torch.inference_mode():
        frozen = torch.ones(3)
    for y, error, message in [
        (frozen, TypeError, "inference tensor"),
        (torch.ones(1).expand(3), ValueError, "overlap itself"),
        (torch.ones(3, dtype=torch.complex64).conj().imag, TypeError, "negated view"),
    ]:
        with pytest.raises(error, match=message):
            AXPY(y, torch.ones(3))
    with pytest.raises(TypeError, match="calls must be a tensor, not int"):
        axpy(torch.ones(3), torch.ones(3), 0)
    with pytest.raises(ValueError, match="axpy updates y, calls in place, which autograd cannot"):
        kt.register(AXPY, SHIFT_GRAD)


def test_the_schema_declares_mutation():
    y, x, calls = *normal((2, 3), (2, 3)), torch.tensor(0)
    opcheck(axpy.operator, y, x, calls, 2.0)
    opcheck(turn.operator, torch.full((3,), 1 + 2j), torch.tensor(1j))

    def step(y, x, calls):
        axpy(y, x, calls)
        axpy(y, y * 0.5)
        return y.sum()

    expected = 2 * (y + 2 * x)
    with compiled(step) as function:
        torch.testing.assert_close(function(y, x, calls), expected.sum())
    torch.testing.assert_close((y, calls.item()), (expected, 1))


def test_vmap_updates_each_item_and_refuses_a_shared_target():
    y, x = normal((4, 2, 3), (2, 3))
    expected = y + 2 * x
    torch.vmap(lambda item: axpy(item, x) or item)(y)
    torch.testing.assert_close(y, expected)
    with pytest.raises(RuntimeError, match="updates y, so it must be batched too"):
        torch.vmap(lambda item: axpy(x, item) or item)(y)
    with pytest.raises(RuntimeError, match="has no gradient"):
        torch.func.grad(lambda x: axpy(y[0], x) or x.sum())(x)


def test_autocast_leaves_an_updated_tensor_its_type():
    y = torch.ones(3, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        axpy(y, torch.ones(3))
    assert y.tolist() == [3] * 3


def test_any_rank_and_an_optional_input_have_gradients_and_symbolic_shapes():
    x, bias = leaves((2, 2, 3), (3,))
    assert torch.autograd.gradcheck(shift, (x, bias))
    opcheck(shift.operator, x, None)
    assert shift(x[0, 0].to("meta")).shape == (3,)
    with pytest.raises(ValueError, match="x must have at least 1 axis"):
        shift(x[0, 0, 0].to("meta"))
