"""Operators with the rest of PyTorch: `torch.func`, autocast, TorchScript and `torch.compile`."""

import io

import pytest

import kachel

torch = pytest.importorskip("torch")

import kachel.torch as kt  # noqa: E402
from tests.torch.support import compiled, leaves, normal  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:")

SOURCE = """
op pair(x: T[N], gain: T = 1) -> (a: T[N], b: T[N]):
    T in (f32, f64)
    a[i] = 2 * gain * x[i] ** 2
    b[i] = 3 * x[i]

op of_both(x: T[N], gain: T, grad_a: T[N], grad_b: T[N]) -> (grad_x: T[N]):
    T in (f32, f64)
    grad_x[i] = 4 * gain * x[i] * grad_a[i] + 3 * grad_b[i]

op of_a(x: T[N], gain: T, grad_a: T[N]) -> (grad_x: T[N]):
    T in (f32, f64)
    grad_x[i] = 4 * gain * x[i] * grad_a[i]

op mixed(x: T[N], y: T[N], z: f32[N]) -> (out: T[N]):
    T in (f32, bf16)
    out[i] = x[i] + y[i] + z[i]
"""
PAIR, OF_BOTH, OF_A, MIXED = (
    kachel.compile(SOURCE, x) for x in ("pair", "of_both", "of_a", "mixed")
)
pair, half_known, mixed = kt.register(PAIR, OF_BOTH), kt.register(PAIR, OF_A), kt.register(MIXED)
POINTS = torch.tensor([[0, 1, 1, 1], [0, 1, 1, 2], [0, 1, 2, 2], [0, 3, 3, 3]], dtype=torch.int32)
OFFSET, WEIGHT, BIAS, TAPS = normal((1, 2, 2, 2), (2, 3, 1, 1), (2,), (3, 3, 3, 3, 3))


def registered(x):
    return pair(x.flatten(), 0.5).a


def deform(x):
    return kt.deform_conv2d(x.reshape(1, 3, 2, 2), OFFSET, WEIGHT, BIAS)


def scatter(x):
    return kt.scatter_nd(torch.tensor([[1], [9], [1], [0]]), x, (2, 3), out_of_range="skip")


def sparse(x):
    rules = kt.sparse_rulebook(POINTS, 4, 3, submanifold=True)
    return kt.sparse_conv3d(x, TAPS, rules)


FUNCTIONS = [registered, deform, scatter, sparse]


def test_a_gradient_that_the_backward_op_does_not_take_is_an_error():
    (x,) = leaves((12,))
    with compiled(half_known) as in_graph:
        for function in half_known, in_graph:
            torch.testing.assert_close(torch.autograd.grad(function(x).a.sum(), x)[0], 4 * x)
            with pytest.raises(RuntimeError, match="b has a gradient, but of_a takes no grad_b"):
                sum(function(x)).sum().backward()
    with pytest.raises(RuntimeError, match="takes no grad_b"):
        torch.func.grad(lambda x: half_known(x).b.sum())(x)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_torch_func_agrees_with_autograd(function):
    x, batch = normal((4, 3), (4, 2, 3))
    jacobian = torch.autograd.functional.jacobian(function, x)
    torch.testing.assert_close(torch.func.jacrev(function)(x), jacobian)
    y, pull_back = torch.func.vjp(function, x)
    torch.testing.assert_close(pull_back(y)[0], torch.tensordot(y, jacobian, y.ndim))
    slope = torch.func.grad(lambda x: function(x).square().sum())
    for each in function, slope:
        expected = torch.stack([each(item) for item in batch.unbind(1)])
        torch.testing.assert_close(torch.vmap(each, 1)(batch), expected)
    assert torch.vmap(function, 1)(batch[:, :0]).shape == (0, *y.shape)
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(function, (x,), (x,))


def test_torch_func_works_in_a_compiled_function():
    slopes = torch.vmap(torch.func.grad(lambda x: registered(x).sum()))
    (x,) = normal((2, 12))
    with compiled(slopes) as function:
        torch.testing.assert_close(function(x), 2 * x)


def test_other_transforms_work_or_say_what_to_use():
    (x,) = normal((4, 3))
    torch.testing.assert_close(torch.func.functionalize(registered)(x), registered(x))
    jacobian = torch.autograd.functional.jacobian(registered, x, vectorize=True)
    torch.testing.assert_close(jacobian, torch.func.jacrev(registered)(x))
    rules = kachel.ops.sparse_rulebook(POINTS, 4, 3, submanifold=True)
    functions = sparse, lambda x: kt.sparse_conv3d(x, TAPS, rules)
    torch.testing.assert_close(*(torch.func.jacrev(function)(x) for function in functions))
    with pytest.raises(TypeError, match=r"use kachel\.torch"):
        torch.vmap(PAIR)(x)


def test_a_second_derivative_is_derived_from_a_backward_op_that_was_given():
    slope, (x,) = torch.func.grad(lambda x: registered(x).sum()), normal((12,))
    change = (slope(x + 1e-6) - slope(x - 1e-6)) / 2e-6
    torch.testing.assert_close(
        torch.func.grad(lambda x: slope(x).sum())(x), change, atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_result_can_be_changed_in_place(function):
    (x,) = leaves((4, 3))
    got, expected = function(x).relu_(), function(x).relu()
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, expected)))


def test_a_result_with_its_channels_last_or_in_bf16_can_be_changed_in_place():
    x, weight = normal((1, 2, 3, 3), (2, 2, 1, 1))
    x, weight = x.contiguous(memory_format=torch.channels_last), torch.nn.Parameter(weight)

    def layer(x):
        return kt.conv(x, weight).relu_()

    with compiled(layer) as in_graph:
        for function in layer, in_graph:
            torch.testing.assert_close(function(x), torch.conv2d(x, weight).relu())
            losses = function(x).sum(), torch.conv2d(x, weight).relu().sum()
            torch.testing.assert_close(*(torch.autograd.grad(loss, weight) for loss in losses))
    with torch.no_grad():
        y = kt.conv(x, weight)
    assert y.mul_(weight.sum()).requires_grad
    low = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    assert mixed(low, low, torch.ones(3)).mul_(2).tolist() == [6, 6, 6]


def test_a_registered_op_runs_after_a_linear_layer_under_autocast():
    linear, x = torch.nn.Linear(12, 12), torch.randn(12)

    def model(x):
        with torch.autocast("cpu"):
            hidden = linear(x)
            return hidden, pair(hidden, 0.1).a

    with compiled(model) as in_graph:
        for function in model, in_graph:
            hidden, y = function(x)
            torch.testing.assert_close(y, 0.2 * hidden.float() ** 2)
            (grad,) = torch.autograd.grad(y.sum(), linear.bias)
            torch.testing.assert_close(grad, 0.4 * hidden.float(), rtol=0.01, atol=0)


def test_autocast_keeps_the_types_that_an_op_takes():
    low, full = torch.ones(3, dtype=torch.bfloat16), torch.ones(3)
    with torch.autocast("cpu"):
        assert mixed(low, low, low).dtype == torch.bfloat16
        assert mixed.operator(low, full, low).dtype == torch.float32
        assert pair(*normal((12,))).a.dtype == torch.float64
    with pytest.raises(TypeError):
        mixed(low, low, low)


def test_torch_func_works_under_autocast():
    x, offset, weight = (each.float() for each in normal((1, 3, 2, 2), (1, 2, 2, 2), (2, 3, 1, 1)))
    slope = torch.func.grad(lambda x: kt.deform_conv2d(x, offset, weight).sum())
    with torch.autocast("cpu"):
        got = slope(x.bfloat16())
    torch.testing.assert_close(got, slope(x).bfloat16())


class Deformed(torch.nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.layer = kt.DeformConv2d(3, 2, 1, bias=bias)

    def forward(self, x, offset):
        y = self.layer(x, offset) + kt.deform_conv2d(x, offset, self.layer.weight, stride=(1, 1))
        return kt.scatter_nd(torch.ones(1, 1).long(), y, [2, 2, 2, 2])


@pytest.mark.parametrize("bias", [False, True])
def test_a_deformable_layer_can_be_scripted_traced_and_saved(bias):
    model, (x, offset) = Deformed(bias).double(), leaves((1, 3, 2, 2), (1, 2, 2, 2))
    for module in torch.jit.script(model), torch.jit.trace(model, (-x.detach(), -offset.detach())):
        torch.jit.save(module, file := io.BytesIO())
        results = torch.jit.load(io.BytesIO(file.getvalue()))(x, offset), model(x, offset)
        torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), offset)) for y in results))
