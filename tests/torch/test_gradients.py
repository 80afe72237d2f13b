"""Derived gradients through autograd."""

import pytest

torch = pytest.importorskip("torch")

import kachel  # noqa: E402
import kachel.torch as kt  # noqa: E402
from examples.gallery import SOURCE  # noqa: E402
from tests.torch.support import compiled, leaves, normal, opcheck  # noqa: E402

LAYER = kt.register(
    kachel.compile("""
    op layer(x: T[*B, K], w: T[K, N], bias: T[N] = None) -> (y: T[*B, N], best: i64[*B]):
        T in (f32, f64)
        y[*b, n] = tanh(sum(x[*b, k] * w[k, n] for k in K) + (bias[n] ?? 0))
        best[*b] = argmax(y[*b, n] for n in N)
    """)
)


def test_a_registered_op_has_derivatives_of_any_order():
    x, w, bias = leaves((3, 4), (4, 2), (2,))
    assert torch.autograd.gradcheck(lambda *args: LAYER(*args).y, (x, w, bias))
    assert torch.autograd.gradgradcheck(lambda *args: LAYER(*args).y, (x, w, bias))
    opcheck(LAYER.operator, x, w, bias)


def test_a_derived_gradient_works_in_transforms_and_graphs():
    x, w = normal((3, 4), (4, 2))
    expected = torch.func.grad(lambda w: (x @ w).tanh().sum())(w)
    torch.testing.assert_close(torch.func.grad(lambda w: LAYER(x, w).y.sum())(w), expected)
    with compiled(lambda w: LAYER(x, w).y.sum()) as function:
        (found,) = torch.autograd.grad(function(w.requires_grad_()), w)
    torch.testing.assert_close(found, expected)


def test_a_complex_gradient_is_the_conjugate_one():
    op = kachel.compile("op f(z: c128[N], a: f64[N]) -> (y: c128[N]): y[i] = z[i] ** 2 * a[i]")
    real, imag, a = normal((3,), (3,), (3,))
    arguments = torch.complex(real, imag).requires_grad_(), a.requires_grad_()
    assert torch.autograd.gradcheck(kt.register(op), arguments)


def test_attention_has_pytorchs_gradients():
    operands = [x.float().requires_grad_() for x in normal((2, 19, 8), (2, 21, 8), (2, 21, 5))]
    functions = (
        kt.register(kachel.load(SOURCE, "attention")),
        torch.nn.functional.scaled_dot_product_attention,
    )
    found = (torch.autograd.grad(each(*operands).square().sum(), operands) for each in functions)
    torch.testing.assert_close(*found)


def test_an_op_that_cannot_be_derived_raises_only_in_a_backward_pass():
    op = kachel.compile("op f(x: f64) -> (y: f64):\n    y = x\n    while y > 1: y /= 2")
    y = kt.register(op)(torch.tensor(3.0, dtype=torch.float64, requires_grad=True))
    assert y == 0.75
    with pytest.raises(kachel.CompileError, match="has no bound"):
        y.backward()


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("Conv1d", (4, 9), {"stride": 2, "padding": 2, "padding_mode": "reflect", "groups": 2}),
        ("Conv2d", (2, 8, 6, 5), {"padding": "same"}),
        ("Conv3d", (1, 2, 5, 6, 5), {"dilation": (1, 2, 1), "stride": (2, 1, 2), "bias": False}),
    ],
)
def test_a_convolution_module_loads_pytorchs_state_and_has_its_gradients(name, shape, options):
    (x,) = leaves(shape)
    arguments = shape[name != "Conv1d"], 8, 3
    theirs, ours = (getattr(nn, name)(*arguments, **options).double() for nn in (torch.nn, kt))
    ours.load_state_dict(theirs.state_dict())
    found = (
        torch.autograd.grad(layer(x).sin().sum(), [x, *layer.parameters()])
        for layer in (ours, theirs)
    )
    torch.testing.assert_close(*found)


def test_convolution_has_second_derivatives():
    def layer(x, weight, bias):
        x = x.contiguous(memory_format=torch.channels_last)
        return kt.conv(x, weight, bias, stride=(2, 1), padding=1, activation="relu")

    assert torch.autograd.gradgradcheck(layer, leaves((1, 2, 4, 3), (2, 2, 2, 2), (2,)))


def test_an_output_that_the_loss_does_not_use_contributes_nothing():
    op = kachel.compile(
        "op f(x: f64[N]) -> (y: f64[N], z: f64[N]): y[i], z[i] = 3 * x[i], sqrt(x[i])"
    )
    x = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    kt.register(op)(x).y.sum().backward()
    assert x.grad.tolist() == [3, 3]
