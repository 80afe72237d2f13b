"""spconv's interface beyond the 3-D convolutions, against dense PyTorch and against spconv."""

import copy
import math
import pickle
import sys
from unittest import mock

import numpy as np
import pytest

from kachel import ops

torch = pytest.importorskip("torch")

import kachel.torch as kt  # noqa: E402
from tests.torch.support import compiled, leaves, opcheck, torch_threads  # noqa: E402
from tests.torch.test_sparse_layers import SHAPE, cloud, gradients  # noqa: E402

F = torch.nn.functional
PLANE = [18, 19]


def plane(library=kt):
    cells = np.random.default_rng(0).choice(3 * math.prod(PLANE), 150, replace=False)
    indices = torch.tensor(np.column_stack(np.unravel_index(cells, (3, *PLANE)))).int()
    return library.SparseConvTensor(*leaves((150, 3)), indices.contiguous(), PLANE, 3)


def assert_same(layer, x, expected):
    torch.testing.assert_close(gradients(layer(x).dense(), x, layer), gradients(expected, x, layer))


def occupied(x):
    return x.replace_feature(torch.ones_like(x.features)).dense()


def test_a_transposed_layer_is_a_dense_one_whose_size_ignores_the_dilation():
    x, layer = plane(), kt.SparseConvTranspose2d(3, 3, 3, 2, 1, (1, 2), bias=False).double()
    weight = layer.weight.permute(3, 0, 1, 2)
    dense = F.conv_transpose2d(x.dense(), weight, stride=2, padding=1, dilation=(1, 2))
    assert_same(layer, x, dense[..., :-2])


def test_a_submanifold_layer_has_groups_and_ignores_its_stride():
    x = plane()
    layer = kt.SubMConv2d(3, 3, 3, stride=2, groups=3, dtype=torch.float64)
    dense = F.conv2d(x.dense(), layer.weight.movedim(-1, 1), layer.bias, 1, "same", groups=3)
    assert_same(layer, x, dense * occupied(x))


def test_average_pooling_counts_only_points():
    x = cloud()
    sums, counts = (F.avg_pool3d(each, 3, 2, 1) for each in (x.dense(), occupied(x)))
    assert_same(kt.SparseAvgPool3d(3, 2, 1), x, sums / counts.clamp(min=1e-9))


@pytest.mark.parametrize("algo", [None, kt.ConvAlgo.MaskImplicitGemm])
def test_max_pooling_includes_zero_only_in_spconvs_native_algorithm(algo):
    x = cloud()
    top = F.max_pool3d(x.dense().where(occupied(x) > 0, -math.inf), 3, 2, 1)
    expected = top.where(top > -math.inf, 0) if algo else top.relu()
    assert_same(kt.SparseMaxPool3d(3, 2, 1, algo=algo), x, expected)


def test_global_pooling_gives_zeros_for_a_batch_with_no_points():
    x = cloud()
    x.batch_size = 4
    for layer, reduce in (
        (kt.SparseGlobalMaxPool(), torch.amax),
        (kt.SparseGlobalAvgPool(), torch.mean),
    ):
        own = [x.features[x.indices[:, 0] == batch] for batch in range(3)]
        expected = F.pad(torch.stack([reduce(rows, 0) for rows in own]), (0, 0, 0, 1))
        torch.testing.assert_close(gradients(layer(x), x, layer), gradients(expected, x, layer))


@pytest.mark.parametrize("reduce", ["max", "mean"])
def test_pooling_passes_opcheck_and_gradcheck(reduce):
    x = cloud()
    rules = kt.sparse_rulebook(x.indices, SHAPE, 3, stride=2, padding=1)
    sizes = rules.num_inputs, rules.num_outputs, *rules.kernel_size
    opcheck(torch.ops.kachel.sparse_pool, x.features, rules.pairs, sizes, False, reduce, -math.inf)
    for check in torch.autograd.gradcheck, torch.autograd.gradgradcheck:
        assert check(lambda x: kt.sparse_pool(x, rules, reduce), [x.features], fast_mode=True)


def test_tensors_with_different_points_add_up():
    x, other = cloud(), cloud(160)
    total = kt.functional.sparse_add(x, other, x)
    assert len(total.indices) == len(torch.cat([x.indices, other.indices]).unique(dim=0))
    expected = gradients(2 * x.dense() + other.dense(), x, kt.Identity())
    torch.testing.assert_close(
        gradients(kt.AddTableMisaligned()([x, other, x]).dense(), x, kt.Identity()), expected
    )
    with pytest.raises(ValueError, match="one batch_size and spatial_shape"):
        kt.sparse_add(x, plane())


def test_tables_and_dense_modules():
    x, net = cloud(), kt.SparseSequential()
    net.add(kt.ConcatTable().add(kt.SparseReLU()).add(kt.Identity()))
    net.add(kt.JoinTable(), "join")
    net.add(kt.ToDense())
    assert list(dict(net.named_children())) == ["0", "join", "2"]
    assert torch.equal(net(x), torch.cat([x.dense().relu(), x.dense()], 1))
    assert not kt.AddTable()([x, x.minus()]).features.any()
    norms = kt.SparseBatchNorm(3).double(), torch.nn.BatchNorm1d(3).double()
    assert torch.equal(norms[0](x).features, norms[1](x.features))


def network(sp):
    torch.manual_seed(0)
    return sp.SparseSequential(
        sp.SubMConv2d(3, 3, 3, 2, indice_key="top", fp32_accum=True, name="first"),
        sp.SparseMaxPool2d(3, 2, 1, indice_key="pool", record_voxel_count=True),
        sp.SparseConvTranspose2d(
            3, 3, 3, 2, 1, (1, 2), indice_key="up", large_kernel_fast_algo=True
        ),
        sp.SparseInverseConv2d(3, 3, 3, "up", algo=sp.ConvAlgo.Native),
        sp.SparseInverseConv2d(3, 3, 3, "pool"),
    ).double()


@pytest.mark.filterwarnings("ignore")
def test_spconvs_weights_give_spconvs_results(monkeypatch):
    spconv = pytest.importorskip("spconv.pytorch")
    monkeypatch.setattr(spconv.ops, "get_current_stream", lambda: 0)
    monkeypatch.setattr(spconv.ops, "maximum_value_int_", lambda most, n: most.clamp_(min=n))
    theirs, own = network(spconv), network(kt)
    own.load_state_dict(theirs.state_dict())
    results = []
    for model, x in ((own, plane()), (theirs, plane(spconv))):
        with torch_threads(1):
            y = model(x)
            results.append((len(y.indices), *gradients(y.dense(), x, model), model.state_dict()))
    torch.testing.assert_close(*results)
    theirs.load_state_dict(own.state_dict())


class OnTensors(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network(kt)
        self.net[1].record_voxel_count = False

    def forward(self, features, indices):
        y = self.net(kt.SparseConvTensor(features, indices, PLANE, 3))
        return kt.SparseGlobalAvgPool()(y)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:")
def test_a_network_compiles_traces_and_pickles():
    model, x = OnTensors(), plane()
    traced = torch.jit.trace(model, (x.features.detach()[:140], x.indices[:140]))
    expected = gradients(model(x.features, x.indices), x, model)
    with compiled(model) as function:
        for same in (function, traced):
            torch.testing.assert_close(gradients(same(x.features, x.indices), x, model), expected)
    for same in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(same(x.features, x.indices), expected[0])


def test_no_points_give_no_rows():
    x = cloud().select_by_index(slice(0))
    y = kt.SparseAvgPool3d(3, 2, 1)(kt.SparseMaxPool3d(3, 2, 1)(x))
    assert (y.features.shape, y.spatial_shape) == ((0, 3), [2, 2, 2])
    assert torch.autograd.grad(y.features.sum(), x.features)[0].shape == (0, 3)


@pytest.mark.parametrize(
    "shape",
    [torch.tensor(SHAPE), list(torch.tensor(SHAPE)), np.array(SHAPE), np.array(SHAPE, "f4")],
)
def test_sizes_may_be_tensors_or_arrays(shape):
    x = cloud()
    y = kt.SparseConvTensor(x.features, x.indices, shape, x.indices[:, 0].max() + 1)
    assert [*map(type, (*y.spatial_shape, y.batch_size))] == [int] * 4
    assert (y.spatial_shape, y.spatial_size, y.batch_size) == (SHAPE, 336, 3)


def test_an_inverse_layer_takes_a_copy_of_its_points():
    x = cloud()
    y = kt.SparseConv3d(3, 3, 3, 2, 1, indice_key="down").double()(x)
    assert y.find_indice_pair("down").num_outputs == len(y.indices)
    y.indices = y.indices.clone()
    assert kt.SparseInverseConv3d(3, 3, 3, "down").double()(y).indices is x.indices


def test_the_voxel_generators(rng):
    grid, cloud = (
        ((0.5, 0.25, 1), (-2, 0, -1, 2, 1.5, 2)),
        rng.uniform(-2, 2, (900, 4)).astype("f4"),
    )
    expected = ops.reference.voxelise(cloud, *grid, max_points=2, max_voxels=50)
    generator = kt.utils.Point2VoxelCPU3d(*grid, 4, max_num_points_per_voxel=2, max_num_voxels=50)
    got = generator.generate_voxel_with_id(torch.from_numpy(cloud))
    torch.testing.assert_close(got, tuple(map(torch.from_numpy, expected)))
    torch.testing.assert_close(generator.point_to_voxel(cloud), got[:3])
    per_point = kt.gather_features_by_pc_voxel_id(torch.arange(50), got[3], -1)
    assert torch.equal(per_point, got[3])
    with pytest.raises(ValueError, match="num_point_features=5 columns, not 4"):
        kt.PointToVoxel(*grid, 5, 50, 2)(cloud)

    theirs = pytest.importorskip("spconv.pytorch.utils").PointToVoxel(*grid, 4, 50, 2)
    torch.testing.assert_close(got, theirs.generate_voxel_with_id(torch.from_numpy(cloud)))
    for name in ("vsize", "grid_size", "coors_range"):
        assert getattr(generator, name) == getattr(theirs, name)
    tensor = pytest.importorskip("cumm.tensorview").from_numpy(cloud)
    torch.testing.assert_close(generator.point_to_voxel(tensor), got[:3])


def test_spconvs_paths_lead_to_the_same_names(monkeypatch):
    from kachel.torch.spconv.core import ConvAlgo
    from kachel.torch.spconv.pytorch.conv import SparseConvolution

    for spconv in (kt, kt.spconv):
        assert float(spconv.__version__[2:]) >= 2.2
        monkeypatch.setattr(spconv.constants, "SPCONV_USE_DIRECT_TABLE", False)
        assert spconv.conv.SparseConvolution is SparseConvolution
        assert isinstance(
            spconv.pytorch.SubMConv4d(1, 1, 3, algo=ConvAlgo.Native), SparseConvolution
        )

    with mock.patch.dict(sys.modules):
        sys.modules["spconv"] = math
        with pytest.raises(RuntimeError, match="spconv is already imported"):
            kt.spconv.install()
        for name in ("spconv", "cumm"):
            sys.modules.pop(name, None)
        kt.spconv.install()
        import cumm.tensorview as tv
        from spconv.pytorch.utils import PointToVoxel
    assert (PointToVoxel, tv.from_numpy) == (kt.PointToVoxel, torch.from_numpy)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="features must have 4 channels, not 3"):
        kt.SubMConv3d(4, 3, 1)(cloud())
    with pytest.raises(ValueError, match="with a batch below 2"):
        kt.SparseGlobalMaxPool()(kt.SparseConvTensor(cloud().features, cloud().indices, SHAPE, 2))
    with pytest.raises(ValueError, match="SubMConv2d must have 2 spatial axes"):
        kt.SubMConv2d(3, 3, 1)(cloud())
    with pytest.raises(TypeError, match="input must be a SparseConvTensor, not Tensor"):
        kt.SparseMaxPool2d(2)(torch.ones(1))
    with pytest.raises(ValueError, match="groups=2 does not divide the 3 in_channels"):
        kt.SparseConv2d(3, 4, 3, groups=2)
    with pytest.raises(ValueError, match="stride must be one integer or one for each of 2"):
        kt.SparseAvgPool2d(3, (1, 1, 1))
    with pytest.raises(ValueError, match="at most one of subm, transposed and inverse"):
        kt.SparseConvolution(2, 3, 3, subm=True, inverse=True)
