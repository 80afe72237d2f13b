import gc
import pickle
import weakref
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from kachel import ops

torch = pytest.importorskip("torch")

import kachel.torch as kt  # noqa: E402
from kachel.torch import rulebook  # noqa: E402
from tests.torch.support import compiled, leaves, normal, opcheck, torch_threads  # noqa: E402

SHAPE = [6, 7, 8]


def cloud(count=150, library=kt):
    """Up to 200 points keep every count within one order of magnitude."""
    cells = np.random.default_rng(count).choice(3 * 6 * 7 * 8, count, replace=False)
    indices = torch.tensor(np.column_stack(np.unravel_index(cells, (3, *SHAPE)))).int()
    return library.SparseConvTensor(*leaves((count, 3)), indices, SHAPE, 3)


def unet(library):
    torch.manual_seed(0)
    return library.SparseSequential(
        library.SubMConv3d(3, 3, 3, indice_key="top"),
        torch.nn.Tanh(),
        library.SparseConv3d(3, 3, 3, 2, 1, indice_key="down"),
        torch.nn.BatchNorm1d(3),
        library.SparseConv3d(3, 5, 1),
        library.SubMConv3d(5, 3, 1),
        library.SparseInverseConv3d(3, 3, 3, "down"),
        last=library.SubMConv3d(3, 3, 3, bias=False, indice_key="top"),
    ).double()


def gradients(y, x, model):
    return y, *torch.autograd.grad(y.square().sum(), [x.features, *model.parameters()])


@pytest.mark.parametrize("kind", ["submanifold", "regular", "inverse"])
def test_opcheck_and_gradcheck(kind):
    indices, stride = cloud().indices, 1 if kind == "submanifold" else 2
    rules = kt.sparse_rulebook(indices, SHAPE, 3, stride=stride, padding=1, submanifold=stride == 1)
    if kind == "inverse":
        rules = rules.inverse()
    else:
        window = [3] * 3, [stride] * 3, [1] * 3, [1] * 3
        opcheck(torch.ops.kachel.sparse_rulebook, indices, SHAPE, *window, stride == 1)
    arguments = leaves((rules.num_inputs, 3), (3, 3, 3, 3, 3), (3,))
    sizes = rules.num_inputs, rules.num_outputs, rules.kernel_size
    opcheck(torch.ops.kachel.sparse_conv3d, *arguments, rules.pairs, *sizes, rules.is_inverse)
    for check in torch.autograd.gradcheck, torch.autograd.gradgradcheck:
        assert check(lambda x, w, b: kt.sparse_conv3d(x, w, rules, b), arguments, fast_mode=True)


def test_a_layer_is_a_dense_convolution_with_spconvs_layout():
    x, layer = cloud(), kt.SparseConv3d(3, 3, 3, 2, 1, bias=False).double()
    expected = torch.conv3d(x.dense(), layer.weight.movedim(-1, 1), None, 2, 1)
    got = gradients(layer(x).dense(), x, layer)
    torch.testing.assert_close(got, gradients(expected, x, layer))
    again = kt.SparseConvTensor.from_dense(x.dense(channels_first=False))
    torch.testing.assert_close((again + again).dense(), 2 * x.dense())


@pytest.mark.filterwarnings("ignore")
def test_spconvs_weights_give_spconvs_results(monkeypatch):
    spconv = pytest.importorskip("spconv.pytorch")
    # On a CPU, its threads race and its backward pass asks for a CUDA stream.
    monkeypatch.setattr(spconv.ops, "get_current_stream", lambda: 0)
    theirs, own = unet(spconv), unet(kt)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    own.load_state_dict(theirs.state_dict())
    results = []
    for model, x in ((own, cloud()), (theirs, cloud(library=spconv))):
        with torch_threads(1):
            results.append((model[2](x).dense(), *gradients(model(x).features, x, model)))
    torch.testing.assert_close(*results)


def test_a_network_compiles_once_for_any_number_of_points():
    model = unet(kt)
    with compiled(model, graphs=2) as function:
        for count in (150, 160, 170):
            x = cloud(count)
            got, expected = (gradients(f(x).dense(), x, model) for f in (function, model))
            torch.testing.assert_close(got, expected)


def test_a_model_with_deformable_and_sparse_layers_trains():
    x, backbone = cloud(), unet(kt)
    head = kt.DeformConv2d(4, 2, 2, (2, 1), (1, 0), (1, 2), groups=2).double()
    offsets = torch.nn.Conv2d(4, 16, 2, (2, 1), (1, 0), (1, 2)).double()
    mask, target = normal((3, 8, 3, 3), (3, 2, 3, 3))
    model = torch.nn.ModuleList([backbone, head, offsets])
    before = [parameter.detach().clone() for parameter in model.parameters()]
    optimiser, losses = torch.optim.Adam(model.parameters(), 0.03), []
    for _ in range(100):
        image = backbone(x).dense()[:, :2, :, :4, :5].reshape(3, 4, 3, 4, 5).sum(2)
        loss = (head(image, offsets(image), mask) - target).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10
    assert not any(map(torch.equal, before, model.parameters()))


def test_pairs_are_found_and_sorted_once_and_then_freed():
    x, model = cloud(), unet(kt)
    with (
        mock.patch.object(ops, "sparse_rulebook", side_effect=ops.sparse_rulebook) as search,
        mock.patch.object(ops.Rulebook, "from_pairs") as sort_again,
    ):
        y = model(x)
        y.features.sum().backward()
    assert (search.call_count, sort_again.call_count) == (2, 0)
    kept = weakref.ref(rulebook._sorted[y.indice_dict["down"].pairs.untyped_storage()][1])
    del y
    gc.collect()
    assert kept() is None


def test_every_form_of_a_rulebook_gives_the_same_result():
    indices = cloud().indices
    rules = kt.sparse_rulebook(indices, SHAPE, 3, stride=2, padding=1).inverse()
    plain = ops.sparse_rulebook(indices, SHAPE, 3, stride=2, padding=1).inverse()
    assert torch.equal(plain.out_coords, indices)
    x, weight = normal((rules.num_inputs, 3), (3, 3, 3, 3, 3))
    expected = ops.sparse_conv3d(x, weight, plain)
    for same in (rules, plain, pickle.loads(pickle.dumps(rules))):
        assert torch.equal(kt.sparse_conv3d(x, weight, same), expected)
    with compiled(kt.sparse_conv3d) as function:
        assert torch.equal(function(x, weight, kt.Rulebook.from_numpy(plain)), expected)


def test_rulebooks_that_share_a_storage_stay_apart():
    rules = kt.sparse_rulebook(cloud().indices, SHAPE, 3, submanifold=True)
    x, weight = normal((150, 3), (3, 3, 3, 3, 3))
    both = torch.stack([rules.pairs, rules.pairs[:, [1, 0, 2]]])
    for pairs, same in zip(both, (rules, rules.inverse()), strict=True):
        y = kt.sparse_conv3d(x, weight, replace(rules, pairs=pairs))
        torch.testing.assert_close(y, kt.sparse_conv3d(x, weight, same))


def test_a_shared_key_does_not_outlive_its_points():
    x, layer = cloud(), kt.SubMConv3d(3, 3, 3, indice_key="key").double()
    y = layer(x)
    y.indices = y.indices.flip(0)
    fresh = kt.SparseConvTensor(y.features, y.indices, SHAPE, 3)
    assert torch.equal(layer(y).features, layer(fresh).features)


def spread(indices, through):
    """Double the last coordinate, which parts the points that were neighbours along it."""
    {"tensor": indices, "data": indices.data, "numpy": indices.numpy()}[through][:, 3] *= 2


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("through", ["tensor", "data", "numpy"])
@pytest.mark.parametrize("key", [None, "key"])
def test_a_rulebook_follows_indices_that_are_changed_in_place(mode, through, key):
    layer, shape = kt.SubMConv3d(3, 3, 3, indice_key=key).double(), [6, 7, 16]
    with mode():
        x = cloud()
        y = layer(kt.SparseConvTensor(x.features, x.indices, shape, 3))
        spread(y.indices, through)
        fresh = kt.SparseConvTensor(y.features, y.indices.clone(), shape, 3)
        assert torch.equal(layer(layer(y)).features, layer(layer(fresh)).features)


def test_a_compiled_graph_follows_indices_that_are_changed_in_place():
    layer = kt.SubMConv3d(3, 3, 3).double()

    def model(features, indices, renew=False):
        y = layer(kt.SparseConvTensor(features, indices.clone(), [6, 7, 16], 3))
        y.indices[:, 3] *= 2
        y.indice_dict = {} if renew else y.indice_dict
        return layer(y).features

    x = cloud()
    with compiled(model) as function:
        assert torch.equal(function(x.features, x.indices), model(x.features, x.indices, True))


def test_an_inverse_layer_refuses_changed_points():
    y = kt.SparseConv3d(3, 3, 3, 2, 1, indice_key="down").double()(cloud())
    y.indices.copy_(y.indices.flip(0))
    with pytest.raises(ValueError, match="must come, unchanged, from a SparseConv3d"):
        kt.SparseInverseConv3d(3, 3, 3, "down").double()(y)


def test_pairs_that_are_changed_in_place_are_sorted_again():
    rules = kt.sparse_rulebook(cloud().indices, SHAPE, 3, submanifold=True)
    x, weight = normal((150, 3), (3, 3, 3, 3, 3))
    expected = kt.sparse_conv3d(x, weight.flip(0, 1, 2), rules)
    rules.pairs[:, 2] = 26 - rules.pairs[:, 2]
    torch.testing.assert_close(kt.sparse_conv3d(x, weight, rules), expected)


class OnTensors(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = unet(kt).eval()

    def forward(self, features, indices):
        return self.net(kt.SparseConvTensor(features, indices, SHAPE, 3)).dense()


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:")
def test_a_traced_network_takes_any_points():
    model, x, other = OnTensors(), cloud(), cloud(170)
    traced = torch.jit.trace(model, (x.features, x.indices))
    torch.testing.assert_close(*(f(other.features, other.indices) for f in (traced, model)))
    with pytest.raises(RuntimeError, match=r"use torch\.jit\.trace"):
        torch.jit.script(model)


def test_torch_func_differentiates_a_network():
    model, x = OnTensors(), cloud()

    def loss(parameters):
        return torch.func.functional_call(model, parameters, (x.features, x.indices)).square().sum()

    parameters = dict(model.named_parameters())
    expected = torch.autograd.grad(loss(parameters), list(parameters.values()))
    torch.testing.assert_close(tuple(torch.func.grad(loss)(parameters).values()), expected)


def test_no_points_give_no_rows():
    x, model = cloud(0), unet(kt)
    y, _, *of_weights = gradients(model(x).features, x, model)
    assert y.shape == (0, 3)
    assert not any(gradient.any() for gradient in of_weights)


def test_mistakes_are_named():
    x = cloud()
    with pytest.raises(ValueError, match="SparseConv3d with indice_key='down'"):
        kt.SparseInverseConv3d(3, 3, 3, "down")(x)
    with pytest.raises(ValueError, match=r"features must have shape \(150, 4\)"):
        kt.SubMConv3d(4, 3, 3).double()(x)
    with pytest.raises(TypeError, match=r"coords must be torch\.int32, not torch\.int16"):
        kt.sparse_rulebook(x.indices.short(), SHAPE, 3, submanifold=True)
    with pytest.raises(TypeError, match="rules must be a Rulebook, not NoneType"):
        kt.sparse_conv3d(x.features, x.features, None)
