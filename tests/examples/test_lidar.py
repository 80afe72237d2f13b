import importlib
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

from examples import sweeps


@pytest.fixture
def backbone(monkeypatch):
    """The example with one layer where it has thirteen, as each takes a second to compile."""
    monkeypatch.syspath_prepend(Path(sweeps.__file__).parent)
    module = importlib.import_module("lidar_backbone")
    pooling = {"kernel_size": (1, 8, 8), "stride": (1, 8, 8)}
    monkeypatch.setattr(module, "STAGES", [("subm1", pooling, [2])])
    return module


def test_voxels_are_the_means_of_their_points():
    sweep = sweeps.synthetic_sweep()
    sweep.points[:2, 0] = np.nan, np.inf
    coords, features, shape = sweep.voxels(2)
    low, size = np.float32(sweep.grid.low), 2 * np.float32(sweep.grid.voxel)
    cells = np.floor((sweep.points[:, :3] - low) / size)[:, ::-1]
    inside = ((cells >= 0) & (cells < shape)).all(axis=1)
    distinct, first, rows = np.unique(cells[inside], True, True, axis=0)
    sums = np.column_stack([np.bincount(rows.ravel(), c) for c in sweep.points[inside].T])
    order = first.argsort()
    assert shape == (20, 512, 512)
    np.testing.assert_array_equal(coords, np.insert(distinct[order], 0, 0, axis=1))
    np.testing.assert_allclose(
        features, (sums / np.bincount(rows.ravel())[:, None])[order], 1e-5, 1e-5
    )


def test_both_file_formats_are_read(tmp_path):
    path, points = tmp_path / "sweep.bin", sweeps.synthetic_sweep().points[:1000]
    points.astype("<f4").tofile(path)
    assert sweeps.read_sweep(path).grid is sweeps.KITTI
    np.column_stack([points, np.arange(1000) % 32]).astype("<f4").tofile(path)
    assert sweeps.read_sweep(path).grid is sweeps.NUSCENES
    np.testing.assert_array_equal(sweeps.read_sweep(path).points[:, :3], points[:, :3])
    path.write_bytes(b"not a sweep")
    with pytest.raises(ValueError, match="not 11 bytes"):
        sweeps.read_sweep(path)


@pytest.mark.parametrize("count", [999, 1000, 1002])
@pytest.mark.parametrize(("columns", "brightest"), [(3, 0), (6, 1), (6, 255), (7, 255)])
def test_other_columns_are_refused(tmp_path, rng, count, columns, brightest):
    colours = rng.integers(0, 256, (count, columns - 3)) * brightest / 255
    np.column_stack([rng.uniform(0, 8, (count, 3)), colours]).astype("<f4").tofile(tmp_path / "a")
    with pytest.raises(ValueError, match="four or five"):
        sweeps.read_sweep(tmp_path / "a")


@pytest.mark.parametrize("grid", [sweeps.KITTI, sweeps.NUSCENES])
def test_every_height_reaches_an_output(monkeypatch, grid):
    monkeypatch.syspath_prepend(Path(sweeps.__file__).parent)
    depth = sweeps.Sweep(np.zeros((1, 4), np.float32), grid).voxels()[2][0]
    for _, options, _ in importlib.import_module("lidar_backbone").STAGES:
        if not options.get("submanifold"):
            kernel, stride, padding = (
                np.ravel(options.get(key, 0))[0] for key in ("kernel_size", "stride", "padding")
            )
            outputs = (depth + 2 * padding - kernel) // stride + 1
            assert (outputs - 1) * stride + kernel - padding >= depth
            depth = outputs


def test_the_picture_does_not_replace_a_sweep(backbone, tmp_path, monkeypatch):
    (tmp_path / "a.bin").write_bytes(b"points")
    monkeypatch.setattr(sys, "argv", ["example", "--picture", str(tmp_path / "a.bin")])
    with pytest.raises(SystemExit):
        backbone.main()
    assert (tmp_path / "a.bin").read_bytes() == b"points"


def test_the_example_prints_times_and_draws_both_classes(backbone, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", "--picture", str(tmp_path / "top.png")])
    backbone.main()
    assert "subm1.0       4 > 2" in capsys.readouterr().out
    data = (tmp_path / "top.png").read_bytes()
    rows = zlib.decompressobj().decompress(data.partition(b"IDAT")[2])
    image = np.frombuffer(rows, np.uint8).reshape(1024, -1)[:, 1:].reshape(-1, 3).astype(int)
    red, green, _ = image.T
    assert (red - green).max() > 100
    assert (green - red).max() > 100


def test_the_gradient_is_that_of_the_loss(backbone):
    sweep = sweeps.synthetic_sweep()
    voxels = sweep.voxels()
    heatmap, weight = (
        backbone.target_heatmap(sweep, voxels[2]),
        backbone.random_weights(4)["subm1.0"],
    )

    def step(scale):
        def untimed(layer, step, function, *args, **kwargs):
            return function(*args, **kwargs)

        return backbone.training_step(*voxels, {"subm1.0": scale * weight}, heatmap, untimed)

    slope = (step(1.01)[0] - step(0.99)[0]) / 0.02
    assert np.vdot(step(1)[1]["subm1.0"], weight) == pytest.approx(slope, rel=1e-2)
