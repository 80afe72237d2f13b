"""The dense operators of `kachel.torch`, and the library called with tensors."""

import inspect

import numpy as np
import pytest

import kachel
from kachel import ops

torch = pytest.importorskip("torch")

import kachel.torch as kt  # noqa: E402
from tests.torch.support import compiled, leaves, normal, opcheck, torch_threads  # noqa: E402

WINDOW = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
INDICES = [[0, 1], [2, 0], [0, 1], [1, 1]]


def deform_arguments(batch=2):
    """Input, offset, weight, bias and mask, with two groups of each kind."""
    return leaves((batch, 4, 4, 5), (batch, 16, 3, 3), (2, 2, 2, 2), (2,), (batch, 8, 3, 3))


def deform(x, offset, weight, bias=None, mask=None, function=kt.deform_conv2d):
    return function(x, offset, weight, bias, **WINDOW, mask=mask)


def with_gradients(function, arguments):
    y = function(*arguments)
    return y, *torch.autograd.grad(y.square().sum(), arguments)


def parameters(function):
    return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]


def test_deform_passes_opcheck_and_gradcheck():
    x, offset, weight, bias, mask = arguments = deform_arguments()
    opcheck(torch.ops.kachel.deform_conv2d, *arguments, *WINDOW.values())
    assert torch.autograd.gradcheck(deform, arguments, fast_mode=True)
    assert torch.autograd.gradcheck(deform, (x, offset, weight), fast_mode=True)
    operands = [each.detach() for each in (x, offset, weight, mask, deform(*arguments))]
    opcheck(torch.ops.kachel.deform_conv2d_grad, *operands, *WINDOW.values())
    assert bias.grad is None


def test_deform_is_torchvisions():
    vision = pytest.importorskip("torchvision.ops")
    for name in ("deform_conv2d", "DeformConv2d"):
        assert parameters(getattr(kt, name)) == parameters(getattr(vision, name))
    arguments = deform_arguments()
    expected = with_gradients(lambda *a: deform(*a, function=vision.deform_conv2d), arguments)
    torch.testing.assert_close(with_gradients(deform, arguments), expected)

    own, theirs = (m.DeformConv2d(4, 2, 2, **WINDOW, groups=2).double() for m in (kt, vision))
    own.load_state_dict(theirs.state_dict())
    x, offset, *_, mask = arguments
    torch.testing.assert_close(own(x, offset, mask), theirs(x, offset, mask))


def test_whole_offsets_get_torchvisions_gradients():
    vision = pytest.importorskip("torchvision.ops")
    x, offset, *others = deform_arguments()
    for scale in 0, 2:
        arguments = x, (scale * offset.detach()).round().requires_grad_(), *others
        expected = with_gradients(lambda *a: deform(*a, function=vision.deform_conv2d), arguments)
        torch.testing.assert_close(with_gradients(deform, arguments), expected)


def test_deform_compiles_for_any_batch():
    with compiled(deform, dynamic=True) as function:
        for batch in (6, 7):
            arguments = deform_arguments(batch)
            expected = with_gradients(deform, arguments)
            torch.testing.assert_close(with_gradients(function, arguments), expected)


def test_autocast_runs_deform_in_f32():
    x, offset, weight, *_ = (each.detach().float() for each in deform_arguments())
    with torch.autocast("cpu"):
        y = deform(x.bfloat16(), offset.bfloat16(), weight)
    torch.testing.assert_close(y, deform(x.bfloat16().float(), offset.bfloat16().float(), weight))


def test_deformable_convolution_has_second_derivatives():
    assert torch.autograd.gradgradcheck(deform, deform_arguments(), fast_mode=True)


def test_a_forward_mode_gradient_is_refused():
    x, *others = deform_arguments()
    forward = torch.autograd.forward_ad
    with forward.dual_level(), pytest.raises(TypeError, match="forward-mode"):
        deform(forward.make_dual(x.detach(), x.detach()), *(each.detach() for each in others))


@pytest.mark.parametrize(("more", "mode"), [([], "raise"), ([[-1, 0], [0, 2]], "skip")])
def test_scatter_passes_opcheck_and_gradcheck(more, mode):
    indices = torch.tensor(INDICES + more)
    (updates,) = leaves((len(indices), 5))

    def scatter(updates):
        return kt.scatter_nd(indices, updates, (3, 2, 5), out_of_range=mode)

    expected = updates.new_zeros(3, 2, 5).index_put(indices[:4].unbind(1), updates[:4], True)
    torch.testing.assert_close(scatter(updates), expected)
    opcheck(torch.ops.kachel.scatter_nd, indices, updates, (3, 2, 5), mode)
    assert torch.autograd.gradcheck(scatter, updates)
    assert torch.autograd.gradgradcheck(scatter, updates)
    with compiled(scatter) as function:
        torch.testing.assert_close(*(with_gradients(f, [updates]) for f in (function, scatter)))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_whatever_watches_a_call_sees_the_operator():
    from torch.fx.experimental.proxy_tensor import make_fx

    indices, (updates, both) = torch.tensor(INDICES), normal((4, 5), (2, 4, 5))

    def scatter(updates):
        return kt.scatter_nd(indices, updates, (3, 2, 5))

    for traced in (torch.jit.trace(scatter, updates), make_fx(scatter)(updates)):
        torch.testing.assert_close(traced(-updates), -scatter(updates))
    torch.testing.assert_close(torch.vmap(scatter)(both)[1], scatter(both[1]))
    with torch.profiler.profile() as profile:
        scatter(updates)
    assert "kachel::scatter_nd" in [event.name for event in profile.events()]
    assert kt.scatter_nd(indices.to("meta"), updates.to("meta"), (3, 2, 5)).is_meta


def test_operators_take_pytorchs_number_of_threads():
    with torch_threads(3):
        kt.scatter_nd(torch.tensor(INDICES), *normal((4, 5)), (3, 2, 5))
        assert kachel.get_num_threads() == 3


def test_updates_that_go_nowhere_have_no_gradient():
    indices, (updates,) = torch.tensor(INDICES), leaves((4, 5))
    kt.scatter_nd(indices, updates, (0, 2, 5), out_of_range="skip").sum().backward()
    torch.testing.assert_close(updates.grad, torch.zeros_like(updates))
    with pytest.raises(IndexError, match=r"indices\[1\] is \(2, 0\)"):
        kt.scatter_nd(indices, updates, (2, 2, 5))


@pytest.mark.parametrize(
    ("shape", "kernel", "options", "last"),
    [
        ((2, 4, 9), (3,), {"padding": "same"}, False),
        ((2, 4, 7, 8), (3, 2), WINDOW, False),
        ((2, 4, 7, 8), (3, 2), WINDOW, True),
        ((2, 4, 3, 4, 5), (2, 2, 2), {"padding": 1}, True),
    ],
)
def test_conv_is_pytorchs_and_keeps_the_layout(shape, kernel, options, last):
    x, weight, bias = normal(shape, (6, 2, *kernel), (6,))
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x

    def conv(x):
        return kt.conv(x, weight, bias, **options, groups=2, activation="relu", algorithm="direct")

    expected = getattr(torch, f"conv{len(kernel)}d")(x, weight, bias, **options, groups=2).relu()
    with compiled(conv, dynamic=True) as function:
        for y in (conv(x), function(x)):
            torch.testing.assert_close(y, expected)
            assert (y.movedim(1, -1) if last else y).is_contiguous()


def test_conv_passes_opcheck():
    x, weight, bias = normal((2, 4, 7, 8), (6, 2, 3, 2), (6,))
    x = x.contiguous(memory_format=torch.channels_last)
    options = (2, 1), (1, 1, 0, 0), None, (1, 2), 2, "relu", True, "direct"
    opcheck(torch.ops.kachel.conv, x.requires_grad_(), weight.requires_grad_(), bias, *options)
    with pytest.raises(ValueError, match="padding must hold integers or"):
        kt.conv(x, weight, padding=((1, 2, 3), (4,)))


def test_the_library_gives_tensors_for_tensors():
    x, weight = normal((2, 4, 9), (6, 4, 3))
    y = ops.prepare_conv(weight)(x)
    torch.testing.assert_close(y, torch.conv1d(x, weight))
    torch.testing.assert_close(ops.from_nc1hwc0(ops.to_nc1hwc0(x[None]), 2), x[None])
    grid = {"voxel_size": (1, 1), "range_min": (0, 0), "map_size": (8, 4)}
    boxes = torch.tensor([[6.5, 1.5, 0, 1, 1, 1, 0]])
    center, radius, mask, ind, _ = ops.gaussian_targets(
        boxes, stride=1, overlap=0.1, min_radius=2, **grid
    )
    heatmap = ops.draw_heatmap(center, radius, 0 * ind, mask, num_classes=1, map_size=(8, 4))
    assert torch.equal(heatmap.argmax()[None], ind)
    with pytest.raises(TypeError, match="requires a gradient"):
        ops.conv(x, weight.requires_grad_())
    assert type(ops.gather_nd(np.arange(3), np.array([[1]]))) is np.ndarray
