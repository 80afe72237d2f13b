"""Ops, rulebooks and prepared convolutions in the worker processes of PyTorch and of Dask."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import kachel
from examples import sweeps
from kachel import ops

SQUARE = "op square(x: f32[N]) -> (y: f32[N]):\n    y[i] = x[i] * x[i]"
COORDS = np.argwhere(np.arange(3 * 6 * 7 * 8).reshape(3, 6, 7, 8) % 7 == 0).astype(np.int32)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_loaders_workers_run_ops_and_send_back_rulebooks():
    torch = pytest.importorskip("torch")
    import kachel.torch as kt

    square, x = kachel.compile(SQUARE), torch.arange(1e6)
    features, weight = torch.ones(len(COORDS), 3).double(), torch.ones([3] * 5).double()

    def load(number):
        coords = torch.from_numpy(COORDS)
        rules = [
            library.sparse_rulebook(coords, (6, 7, 8), 3, stride=2, padding=1)
            for library in (kt, ops)
        ]
        return square(x + number), rules

    x.relu_()  # Both libraries have used their threads before the fork.
    expected = kt.sparse_conv3d(features, weight, load(0)[1][0])
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    items = list(torch.utils.data.DataLoader(range(3), None, collate_fn=load, **options))
    assert len(items) == 3
    for number, (y, rulebooks) in enumerate(items):
        assert torch.equal(y, (x + number).square())
        for rules in rulebooks:
            assert torch.equal(kt.sparse_conv3d(features, weight, rules), expected)


def test_a_cluster_runs_the_example_and_whatever_is_sent_to_it(tmp_path, monkeypatch, capsys):
    distributed = pytest.importorskip("distributed")
    monkeypatch.syspath_prepend(Path(sweeps.__file__).parent)
    example = importlib.import_module("sweeps_on_dask")
    sweeps.synthetic_sweep().points[:500].astype("<f4").tofile(tmp_path / "good.bin")
    (tmp_path / "bad.bin").write_bytes(b"not a sweep")
    x = np.arange(6, dtype=np.float32).reshape(1, 1, 6)
    layer = ops.prepare_conv(np.ones((1, 1, 2), np.float32))
    rules = ops.sparse_rulebook(COORDS, (6, 7, 8), 3, stride=2, padding=1)
    operands = np.ones((len(COORDS), 3)), np.ones([3] * 5), rules

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(n_workers=1, threads_per_worker=2, **local) as client:
        assert example.spread(client, sorted(tmp_path.glob("*.bin"))) == 1
        assert client.submit(layer, x).result().tolist() == [[[1, 3, 5, 7, 9]]]
        y = client.submit(ops.sparse_conv3d, *operands).result()
    np.testing.assert_array_equal(y, ops.sparse_conv3d(*operands))
    bad, good = capsys.readouterr().out.splitlines()
    assert "not 11 bytes" in bad
    voxels = len(sweeps.read_sweep(tmp_path / "good.bin").voxels()[0])
    assert good.startswith(f"good.bin: {voxels} voxels")
