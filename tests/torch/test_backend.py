"""`torch.compile(backend="kachel")` against eager PyTorch."""

import copy
import importlib.metadata
import threading
import tomllib
from pathlib import Path

import pytest

import kachel
from kachel.runtime import variants

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

from torch import nn  # noqa: E402
from torch._dynamo.utils import counters  # noqa: E402
from torch.nn import functional  # noqa: E402

import kachel.torch as kt  # noqa: E402
from kachel.torch.backend import backend, region  # noqa: E402
from tests.torch import graphs, opinfo  # noqa: E402


@pytest.fixture(autouse=True)
def _seeded(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    torch.manual_seed(0)


def compiled(function, **options):
    return torch.compile(
        function, backend=backend, fullgraph=True, isolate_recompiles=True, **options
    )


def agrees(function, *args, fast=None, tolerance=1e-4):
    fast = compiled(function) if fast is None else fast
    with torch.no_grad():
        found, expected = fast(*args), function(*args)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_stride=True)


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(channels)
        for values in (self.norm.running_mean, self.norm.running_var, *self.norm.parameters()):
            nn.init.uniform_(values, 0.5, 2)

    def forward(self, x):
        return functional.hardswish(self.norm(self.conv(x)) + x)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project, self.merge = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        parts = self.project(self.norm(x)).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(*parts, is_causal=True)
        return x + functional.gelu(self.merge(y.transpose(1, 2).flatten(2)))


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["kachel"]
    assert (
        importlib.metadata.EntryPoint("kachel", target, "torch_dynamo_backends").load() is backend
    )


def test_a_norm_and_a_residual_sum_are_fused_into_winograd_and_equal_layers_share_code():
    model, x = nn.Sequential(*[Residual(32) for _ in range(4)]).eval(), torch.randn(1, 32, 16, 16)
    with torch.no_grad():
        explanation = kt.explain(model, x)
    assert not explanation.fallbacks
    assert explanation.sources.total() == 4
    assert len(explanation.sources) < 4
    assert all("winograd_conv" in source for source in explanation.sources)
    agrees(model[0], x.contiguous(memory_format=torch.channels_last))


def test_explain_gives_sources_that_compile_and_says_what_is_left():
    def function(x):
        return torch.sort(x * 2 + 1).values.exp()

    explanation = kt.explain(function, x := torch.randn(3, 5))
    first, _ = explanation.sources
    torch.testing.assert_close(kachel.compile(first)(x), x * 2 + 1)
    assert "1 x aten.sort.default: no rule" in str(explanation)
    assert first.rstrip() in str(explanation)
    agrees(function, x)


def test_dynamic_sizes_share_code(monkeypatch):
    model = Attention().eval()
    fast = compiled(model, dynamic=True)
    agrees(model, torch.randn(3, 11, 8), fast=fast)
    monkeypatch.setattr(variants, "lower", None)
    agrees(model, torch.randn(5, 13, 8), fast=fast)


@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_fused_transformer_layers_are_taken_apart(norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(
        8, 2, 8, 0, activation, batch_first=True, norm_first=norm_first
    )
    padding, future = torch.arange(5) >= torch.tensor([[5], [3]]), torch.ones(5, 5).triu(1).bool()

    def function(x):
        if norm_first:
            return layer(x, src_key_padding_mask=padding)
        return layer(x), *layer.self_attn(x, x, x, attn_mask=future)

    layer.eval()
    x = torch.randn(2, 5, 8)
    with torch.no_grad():
        assert not kt.explain(function, x).fallbacks
    agrees(function, x)


def test_a_dynamic_size_is_split_only_where_it_is_a_multiple():
    def function(x):
        return torch.cat([x, x[:, :1]], 1).unsqueeze(0).repeat(1, 1, 2)[..., 1::2] * 2

    def gradient(x):
        grad = torch.ones_like(functional.avg_pool2d(x[:, 1:].unsqueeze(0), 2))
        return torch.ops.aten.avg_pool2d_backward(
            grad, x[:, 1:].unsqueeze(0), [2, 2], [], [0, 0], False, True, None
        )

    for each in (function, gradient):
        fast = compiled(each, dynamic=True)
        for length in (14, 17):
            agrees(each, torch.randn(4, length), fast=fast)


def test_training_gives_the_gradients_and_the_running_statistics():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
    twin, x = copy.deepcopy(model), torch.randn(2, 3, 8, 8)
    for each in (model, compiled(twin)):
        each(x).square().sum().backward()
    torch.testing.assert_close(twin.state_dict(), model.state_dict())
    grads = [[p.grad for p in each.parameters()] for each in (twin, model)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


def test_winograd_gives_a_weights_gradient():
    x, grad, shape = torch.randn(2, 32, 15, 18), torch.randn(2, 48, 15, 18), (48, 32, 3, 3)

    def function(x, grad):
        return nn.grad.conv2d_weight(x, shape, grad, padding=1)

    assert "winograd_weight_grad" in str(kt.explain(function, x, grad))
    agrees(function, x, grad, fast=(fast := compiled(function)), tolerance=2e-3)
    x[..., 10:], grad[..., 9:] = -1e9, 0  # A masked region, which no gradient sees.
    agrees(function, x, grad, fast=fast, tolerance=2e-3)


def _through_numpy(weight):
    weight.detach().numpy()[0, 0] += 1


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.mul_(2),
        lambda w: w.data[3, 5].add_(1),
        lambda w: setattr(w, "data", w.data * 3),
        _through_numpy,
    ],
)
@torch.no_grad()
def test_a_weight_that_changes_is_noticed(change):
    model, x = nn.Linear(64, 64), torch.randn(32, 64)
    first, second = compiled(model), compiled(lambda x: model(x))  # noqa: PLW0108
    for _ in range(2):
        agrees(model, x, fast=first)
        agrees(model, x, fast=second)
        change(model.weight)


@torch.no_grad()
def test_a_weight_that_an_array_shares_is_read_at_each_call():
    model, x = nn.Linear(64, 64), torch.randn(32, 64)
    array, fast = model.weight.detach().numpy(), compiled(model)
    for _ in range(2):
        agrees(model, x, fast=fast)
        array *= 2


@torch.no_grad()
def test_weights_are_packed_once_even_from_a_mapped_checkpoint(tmp_path, monkeypatch):
    model, x = nn.Linear(64, 64), torch.randn(32, 64)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    packings, prepared = [], region.prepared
    monkeypatch.setattr(region, "prepared", lambda *args: packings.append(1) or prepared(*args))
    fast = compiled(model)
    assert torch.equal(fast(x), fast(x))
    assert len(packings) == 1
    model.weight.data.neg_()
    agrees(model, x, fast=fast)


@torch.no_grad()
def test_instances_that_share_a_graph_keep_their_own_weights():
    models, x = [nn.Linear(64, 64) for _ in range(2)], torch.randn(32, 64)
    fast = compiled(lambda model, x: model(x))
    for model in models * 2:
        torch.testing.assert_close(fast(model, x), model(x))


def test_views_mutation_and_aliasing_keep_their_meaning():
    def function(x):
        x[1:].mul_(2)
        y = x.t() + 1
        return y, y[1], x[0], y.as_strided((2, 2), (1, 2), 1) * 3

    x = torch.randn(4, 3)
    expected = function(twin := x.clone())
    y, row, first, _ = found = compiled(function)(x)
    torch.testing.assert_close((x, found), (twin, expected), check_stride=True)
    y.zero_(), first.fill_(7)
    assert not row.any()
    assert x[0, 0] == 7


def test_autocast():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.SiLU())
    with torch.autocast("cpu"):
        agrees(model, torch.randn(5, 8), tolerance=2e-2)


def test_a_bad_index_raises_and_the_model_still_works():
    model = nn.Embedding(4, 3)
    fast = compiled(model)
    with torch.no_grad(), pytest.raises(IndexError):
        fast(torch.tensor([1, 4]))
    agrees(model, torch.tensor([1, 3]), fast=fast)


def test_misaligned_empty_and_complex_tensors():
    x = torch.frombuffer(
        bytearray(b"?" + torch.randn(6).numpy().tobytes()), dtype=torch.float32, offset=1
    )
    agrees(lambda x: (x * 2, x[:0].sum(), (x * 1j).abs() + 1), x)


def test_numbers_at_the_edges_of_their_types():
    def function(pixels, halves, scale, x):
        gelu = (
            functional.gelu(x),
            functional.gelu(x, approximate="tanh"),
            functional.silu(x),
            x.sigmoid(),
        )
        return (
            pixels < 300,
            pixels * 3 + 200,
            halves * scale,
            gelu,
            x.softmax(0),
            x.to(torch.int32)[:3],
        )

    pixels, halves = torch.tensor([1, 45, 200], dtype=torch.uint8), torch.tensor([1e-3, 0.0]).half()
    x = torch.tensor([-2.5, 0.0, 7.9, -1e30, 1e30, -6.0, -88.5, -torch.inf])
    with torch.no_grad():
        found = compiled(function)(*(arguments := (pixels, halves, torch.tensor(1e5), x)))
    torch.testing.assert_close(found, function(*arguments), equal_nan=True)


def test_gelu_is_as_accurate_as_its_documentation_says():
    x = torch.linspace(-9, 9, 100_001)
    error = compiled(lambda x: functional.gelu(x))(x) - functional.gelu(x.double())  # noqa: PLW0108
    assert (error.abs() <= 4e-7 * x.abs()).all()


def test_random_numbers_are_pytorchs():
    def function(x):
        return functional.dropout(x * 2, 0.5) + torch.rand_like(x)

    results, x = [], torch.randn(4, 6)
    for each in (function, compiled(function)):
        torch.manual_seed(1)
        results.append(each(x))
    torch.testing.assert_close(*results)


def test_threads_may_call_one_model_at_once():
    model, xs = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), torch.randn(4, 32, 64)
    fast, errors = torch.no_grad()(compiled(model).__call__), []
    fast(xs[0])

    def work(x):
        errors.append(max((fast(x) - model(x)).abs().max().item() for _ in range(20)))

    threads = [threading.Thread(target=work, args=(x,)) for x in xs]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert len(errors) == 4
    assert max(errors) < 1e-5


def test_a_second_compilation_comes_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KACHEL_CACHE_BYTES", "")
    monkeypatch.setenv("KACHEL_CACHE_DIR", str(tmp_path))
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    hits = counters["aot_autograd"]["autograd_cache_hit"]
    functions = compiled(model), compiled(model), model
    grads = [torch.autograd.grad(each(x).sum(), model.weight) for each in functions]
    assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1
    torch.testing.assert_close(grads[:2], grads[1:])


SAMPLED = """cat constant_pad_nd cumsum gather index_put max.reduction_with_dim repeat unfold
    nn.functional.avg_pool2d nn.functional.conv_transpose2d nn.functional.cross_entropy baddbmm
    nn.functional.scaled_dot_product_attention __getitem__ slice_scatter var_mean"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SAMPLED.split())
def test_pytorchs_samples(name):
    (info,) = opinfo.operators([name])
    used = [
        opinfo.check(*opinfo.as_function(info, sample), evaluates=True)
        for _, sample in opinfo.samples_of(info, 2)
    ]
    assert any(used)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(seed):
    assert graphs.trial(seed, evaluates=seed > 0)
