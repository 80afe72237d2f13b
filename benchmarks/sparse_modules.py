"""The modules of `kachel.torch.spconv` beside spconv's own. A call also builds the rulebook."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from benchmarks.case import KACHEL, Case, Contender, Setup, random_array
from benchmarks.peers import pytorch, tensor
from examples.sweeps import Sweep, synthetic_sweep
from kachel import ops
from kachel.dsl.sizes import Shape
from kachel.runtime.memory import Array

SPCONV = "spconv"

_PACKAGES = {KACHEL: "kachel.torch.spconv", SPCONV: "spconv"}


class _Layer(NamedTuple):
    name: str
    axes: int
    channels: int
    make: Callable[[Any], Any]
    """Given `spconv.pytorch`, or Kachel's module in its place."""
    groups: int = 1
    trains: bool = False


def _down_and_up(sp: Any) -> Any:
    down = sp.SparseConv2d(32, 32, 3, 2, 1, bias=False, indice_key="down")
    return sp.SparseSequential(down, sp.SparseInverseConv2d(32, 32, 3, "down", bias=False))


def _grouped(groups: int) -> _Layer:
    """spconv has no groups, so it gets a block-diagonal weight."""

    def make(sp: Any) -> Any:
        own = groups if sp.__name__ == _PACKAGES[KACHEL] else 1
        return sp.SubMConv3d(64, 64, 3, groups=own, bias=False)

    return _Layer(f"SubMConv3d 64>64 g{groups}", 3, 64, make, groups)


_LAYERS = [
    _Layer("SubMConv1d 32>32", 1, 32, lambda sp: sp.SubMConv1d(32, 32, 3, bias=False)),
    _Layer("SubMConv2d 64>64", 2, 64, lambda sp: sp.SubMConv2d(64, 64, 3, bias=False)),
    _Layer("SubMConv4d 16>16", 4, 16, lambda sp: sp.SubMConv4d(16, 16, 3, bias=False)),
    _Layer("SparseConv2d and inverse 32>32", 2, 32, _down_and_up),
    _Layer(
        "SparseConvTranspose3d 32>16",
        3,
        32,
        lambda sp: sp.SparseConvTranspose3d(32, 16, 2, 2, bias=False),
    ),
    *map(_grouped, (4, 16, 64)),
    _Layer("SparseMaxPool3d k2 32", 3, 32, lambda sp: sp.SparseMaxPool3d(2)),
    _Layer("SparseMaxPool3d k3 64", 3, 64, lambda sp: sp.SparseMaxPool3d(3, 2, 1)),
    _Layer(
        "SparseMaxPool3d k3 64 training", 3, 64, lambda sp: sp.SparseMaxPool3d(3, 2, 1), 1, True
    ),
]


def _indices(sweep: Sweep, axes: int, copies: int) -> tuple[Array, Shape]:
    """The voxels in 3-D. Pillars in 2-D, and those in one line in 1-D. In 4-D, a copy is a step."""
    coords, _, shape = sweep.voxels()
    cells = coords[:, 1:]
    if axes < 3:
        cells, shape = cells[np.sort(np.unique(cells[:, 1:], True, axis=0)[1]), 1:], shape[1:]
    if axes == 1:
        cells, shape = cells[:, :1] * shape[1] + cells[:, 1:], (shape[0] * shape[1],)
    numbers = np.arange(copies).repeat(len(cells))
    leading = [0 * numbers, numbers] if axes == 4 else [numbers]
    indices = np.column_stack([*leading, np.tile(cells, (copies, 1))]).astype(np.int32)
    return indices, (copies, *shape) if axes == 4 else shape


def _layer_contender(package: str, layer: _Layer, indices: Array, shape: Shape) -> Contender:
    torch, sp = pytorch(), import_module(f"{package}.pytorch")
    if package == SPCONV:  # Its backward pass asks for a CUDA stream on any device.
        sp.ops.get_current_stream = lambda: 0
    module = layer.make(sp)
    for weight in module.parameters():
        inputs = layer.channels // layer.groups
        values = tensor(random_array(1, *weight.shape[:-1], inputs, terms=inputs))
        if inputs < weight.shape[-1]:
            blocks = torch.block_diag(*torch.ones(layer.groups, inputs, inputs))
            values = values.tile(layer.groups) * blocks[:, None, None, None]
        weight.data = values
    features = tensor(random_array(0, len(indices), layer.channels)).requires_grad_(layer.trains)
    x = sp.SparseConvTensor(features, tensor(indices), shape, int(indices[-1, 0]) + 1)

    def training() -> Any:
        with torch.enable_grad():
            y = module(x).features
            return torch.autograd.grad(y, features, y.detach())[0]

    call = training if layer.trains else partial(module, x)

    def on_one_thread(_: Any) -> Array:
        """With more threads, spconv's scatter races. Its rows come in an order of its own."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        y = call()
        torch.set_num_threads(threads)
        rows = y if torch.is_tensor(y) else y.features[np.lexsort(y.indices.numpy().T[::-1])]
        return np.asarray(rows.detach())

    return Contender(call, on_one_thread)


def _layer_setup(sweep: Sweep | None, layer: _Layer, copies: int) -> Setup:
    points = _indices(sweep or synthetic_sweep(), layer.axes, copies)
    contenders = {
        name: partial(_layer_contender, package, layer, *points)
        for name, package in _PACKAGES.items()
    }
    return Setup(contenders, contenders[SPCONV]().to_numpy(None))


def _voxel_setup(sweep: Sweep | None, pillars: bool, copies: int) -> Setup:
    """With OpenPCDet's limits. The copies are shifted, like the sweeps of a moving car."""
    sweep = sweep or synthetic_sweep()
    shifts = np.arange(copies, dtype=np.float32)[:, None, None] * np.array([0.37, 0.11, 0, 0], "f4")
    points, grid = (sweep.points + shifts).reshape(-1, 4), sweep.grid
    size = (0.2, 0.2, grid.high[2] - grid.low[2]) if pillars else grid.voxel
    bounds, kept = (*grid.low, *grid.high), 32 if pillars else 5
    limit = 40_000 if copies == 1 or pillars else 160_000

    def contender(package: str) -> Contender:
        voxelise = import_module(f"{package}.pytorch.utils").PointToVoxel(
            size, bounds, 4, limit, kept
        )
        return Contender(partial(voxelise, tensor(points)), lambda result: result[0].numpy())

    expected = ops.reference.voxelise(points, size, bounds, max_points=kept, max_voxels=limit)[0]
    return Setup({name: partial(contender, each) for name, each in _PACKAGES.items()}, expected)


def module_cases(sweep: Sweep | None) -> list[Case]:
    """There are none without spconv, which gives the layers' expected results."""
    if not find_spec(SPCONV):
        return []
    setups = {layer.name: partial(_layer_setup, sweep, layer) for layer in _LAYERS}
    setups["PointToVoxel voxels"] = partial(_voxel_setup, sweep, False)
    setups["PointToVoxel pillars"] = partial(_voxel_setup, sweep, True)
    return [
        Case(f"{name} on {sweeps}", partial(setup, copies))
        for sweeps, copies in (("one sweep", 1), ("ten sweeps", 10))
        for name, setup in setups.items()
    ]
