"""`kachel export` for a GPU, its loader, and the bundle."""

import ast
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import kachel
from benchmarks import gpu as benchmark
from kachel.cli import main
from kachel.runtime.export.gpu import export
from kachel.runtime.gpu import loader
from tests.gpu import replay
from tests.gpu.bundle import bundle
from tests.gpu.cases import CASES
from tests.language.harness import assert_matches, normal

SOURCE = """
op steps(x: f32[2 * N + 1, C], *, scale: float = 1, skip: int = 2) -> (y: f32[(N - skip) // 2, C]):
    dynamic N, skip
    require N > 3 * skip, "too short {here}"
    y[i, c] = scale * x[2 * i + skip, c]
"""


def test_an_exported_op_takes_other_sizes_of_the_same_magnitude(driver, tmp_path, capsys):
    (tmp_path / "steps.tile").write_text(SOURCE)
    words = f"export {tmp_path}/steps.tile --size N=20 --size C=3 --hardware h100 --to {tmp_path}"
    with pytest.raises(SystemExit, match="0"):
        main(words.split())
    assert "kachel_steps.ptx" in capsys.readouterr().out
    assert (tmp_path / "kachel_loader.py").read_text() == Path(loader.__file__).read_text()

    op, x = loader.load(tmp_path / "kachel_steps.json"), normal(3, 75).T
    assert_matches(op(x, scale=0.5, skip=4), 0.5 * x[4:36:2], exact=True)
    for arrays, attributes, error, message in [
        ([normal(201, 3)], {}, ValueError, "N was exported for 10 to 99, not 100"),
        ([normal(42, 3)], {}, ValueError, r"x must have shape \(41, 3\), not \(42, 3\)"),
        ([normal(41, 4)], {}, ValueError, r"x must have shape \(41, 3\)"),
        ([normal(41)], {}, ValueError, "x must have 2 axes"),
        ([normal(41, 3)], {"skip": 9}, ValueError, r"steps.tile:4:\d+: too short \{here\}"),
        ([normal(41, 3)], {"other": 1}, TypeError, "no attribute other"),
        ([normal(41, 3, dtype="f8")], {}, TypeError, "x must be float32, not float64"),
        ([], {}, TypeError, "takes 1 arrays, not 0"),
    ]:
        with pytest.raises(error, match=message):
            op(*arrays, **attributes)


def test_a_value_that_the_loader_cannot_compute_with_is_pinned(driver):
    source = """
op f(x: f32[N], *, by: float) -> (y: f32[N]):
    require by > 0, "by must be positive"
    y[i] = by * x[i]
"""
    op = export(kachel.compile(source, hardware="h100"), [normal(4)], {"by": 2.0})
    assert_matches(op(normal(4)), 2 * normal(4), exact=True)
    with pytest.raises(ValueError, match=r"by was exported for 2\.0 to 2\.0, not -1\.0"):
        op(normal(4), by=-1)


@pytest.mark.parametrize("module", [loader, replay, benchmark])
def test_what_a_bundle_runs_imports_nothing_of_kachel_or_mlir(module):
    nodes = list(ast.walk(ast.parse(Path(module.__file__).read_text())))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    outside = {name.partition(".")[0] for name in names} - sys.stdlib_module_names
    assert outside <= {"numpy", "cuda", "ml_dtypes"}


@pytest.fixture
def folder(driver, tmp_path, monkeypatch):
    """A small bundle. Its copy of the loader is the module that the driver's mock is reset in."""
    monkeypatch.setattr(benchmark, "LAYERS", {"deform": ((1, 2, 3, 4), 2)})
    monkeypatch.setattr(benchmark, "SCATTERS", {"scatter": (20, 7, 3)})
    monkeypatch.setitem(sys.modules, "kachel_loader", loader)
    names = ("conv_in_groups_with_channels_last", "bad_index")
    bundle(tmp_path, {name: CASES[name] for name in names})
    return tmp_path


def test_a_bundle_checks_results_and_exceptions_and_times_the_peers(
    folder, driver, capsys, monkeypatch
):
    assert not replay.main(folder / "calls")
    path = folder / "calls" / "conv_in_groups_with_channels_last_0.npz"
    arrays = dict(np.load(path))
    np.savez(path, **{**arrays, "output0": arrays["output0"] + 1})
    assert replay.main(folder / "calls")
    assert "1 of 2 calls passed" in capsys.readouterr().out

    torch = pytest.importorskip("torch")
    pytest.importorskip("torchvision")

    def data_ptr(tensor, real=torch.Tensor.data_ptr):
        kept.append(driver.adopt(tensor.numpy()))
        return real(tensor)

    kept = []
    monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr)
    monkeypatch.setattr(torch, "use_deterministic_algorithms", kept.append)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: driver.wait(0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a mock")
    benchmark.Bench(folder / "layers", "cpu").run(rounds=1, repeats=1)
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]] == [
        "deform",
        "scatter",
    ]
