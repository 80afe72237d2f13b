"""Sparse convolution beside spconv: on LiDAR sweeps, at DrivingSDK's sizes and on many points."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.case import KACHEL, Case, Contender, Family, Setup, Work, random_array
from benchmarks.peers import pytorch, tensor
from benchmarks.sparse_modules import SPCONV, module_cases
from examples.sweeps import Sweep, read_sweep, synthetic_sweep
from kachel import ops
from kachel.dsl.sizes import Shape
from kachel.ir.types import Type
from kachel.runtime import empty
from kachel.runtime.memory import Array

_WHOLE, _FORWARD, _GRADIENTS = _MODES = ("rules+forward", "forward", "gradients")

Points = Callable[[], tuple[Array, Shape]]


@dataclass(frozen=True)
class _Layer:
    points: Points
    inputs: int
    outputs: int
    stride: int = 1
    """At 1, the layer is submanifold."""
    kernel: Shape = (3, 3, 3)
    padding: int = 1
    type: Type = Type.F32
    copies: int = 1
    """Of the points and their features, each in a batch of its own."""

    @property
    def options(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.padding, "submanifold": self.stride == 1}


@dataclass(frozen=True)
class _Operands:
    coords: Array
    shape: Shape
    features: Array
    weight: Array
    grad_out: Array


def _setup(layer: _Layer, mode: str) -> Setup:
    coords, shape = layer.points()
    rules = ops.reference.sparse_rulebook(coords, shape, layer.kernel, **layer.options)
    features = random_array(0, len(coords), layer.inputs, type=layer.type)
    weight = random_array(
        1, *layer.kernel, layer.inputs, layer.outputs, type=layer.type, terms=layer.inputs
    )
    grad_out = random_array(2, rules.num_outputs, layer.outputs, type=layer.type)
    if mode == _GRADIENTS:
        by_row, by_tap = ops.reference.sparse_conv3d_grad(features, weight, grad_out, rules)
        expected = [_repeated(by_row, layer.copies), by_tap.astype(np.float32) * layer.copies]
    else:
        expected = [_repeated(ops.reference.sparse_conv3d(features, weight, rules), layer.copies)]
    scales = [float(np.abs(part).max()) for part in expected]

    def joined(results: Sequence[Array]) -> Array:
        """Each result relative to its own size, so that one tolerance suits them all."""
        parts = zip(results, scales, strict=True)
        return np.concatenate([np.divide(a.ravel(), scale, dtype=np.float32) for a, scale in parts])

    coords = _repeated(coords, layer.copies)
    coords[:, 0] += np.arange(layer.copies, dtype=np.int32).repeat(rules.num_inputs)
    features, grad_out = _repeated(features, layer.copies), _repeated(grad_out, layer.copies)
    operands = _Operands(coords, shape, features, weight, grad_out)
    passes, pairs = 1 + (mode == _GRADIENTS), len(rules.taps) * layer.copies
    return Setup(
        {
            KACHEL: partial(_with_kachel, layer, mode, operands, joined),
            SPCONV: partial(_with_spconv, layer, mode, operands, joined),
        },
        joined(expected),
        Work(
            2 * passes * pairs * layer.inputs * layer.outputs,
            features.nbytes + weight.nbytes + grad_out.nbytes * (mode == _GRADIENTS),
            features.nbytes + weight.nbytes if mode == _GRADIENTS else grad_out.nbytes,
        ),
        tolerance=2e-5 if layer.type is Type.F32 else 2e-3,
    )


def _repeated(rows: Array, copies: int) -> Array:
    result = empty((copies, *rows.shape), rows.dtype)
    result[...] = rows
    return result.reshape(-1, rows.shape[1])


def _with_kachel(
    layer: _Layer, mode: str, operands: _Operands, joined: Callable[[Any], Array]
) -> Contender:
    build = partial(
        ops.sparse_rulebook, operands.coords, operands.shape, layer.kernel, **layer.options
    )
    features, weight, rules = operands.features, operands.weight, build()
    calls: dict[str, Callable[[], Any]] = {
        _WHOLE: lambda: [ops.sparse_conv3d(features, weight, build())],
        _FORWARD: lambda: [ops.sparse_conv3d(features, weight, rules)],
        _GRADIENTS: lambda: ops.sparse_conv3d_grad(features, weight, operands.grad_out, rules),
    }
    return Contender(calls[mode], joined)


def _with_spconv(
    layer: _Layer, mode: str, operands: _Operands, joined: Callable[[Any], Array]
) -> Contender:
    """Through the functions under its modules, which spares it their overhead."""
    torch = pytorch()
    from spconv.core import ConvAlgo
    from spconv.pytorch import ops as spconv

    spconv.get_current_stream = lambda: 0  # Its backward pass asks for a CUDA stream on any device.
    coords, batches = tensor(operands.coords), int(operands.coords[:, 0].max()) + 1
    window = [list(layer.kernel), [layer.stride] * 3, [layer.padding] * 3, [1] * 3, [0] * 3]
    grid, submanifold = [batches, list(operands.shape)], layer.stride == 1
    build = partial(spconv.get_indice_pairs, coords, *grid, ConvAlgo.Native, *window, submanifold)
    rules = build()
    # Its outputs come in the order that it meets them.
    order = np.arange(len(coords)) if submanifold else np.lexsort(rules[0].numpy().T[::-1])
    features = tensor(operands.features).float()
    weight = tensor(operands.weight).float().permute(4, 0, 1, 2, 3).contiguous()
    grad_out = tensor(operands.grad_out[order.argsort()]).float()

    def forward(rules: Any) -> Any:
        return spconv.indice_conv(features, weight, *rules[1:], len(rules[0]), False, submanifold)

    def gradients() -> Any:
        arguments = features, weight, grad_out, *rules[1:]
        return spconv.indice_conv_backward(*arguments, False, submanifold)

    calls: dict[str, Callable[[], Any]] = {
        _WHOLE: lambda: forward(build()),
        _FORWARD: lambda: forward(rules),
    }
    call = calls.get(mode, gradients)

    def on_one_thread(_: Any) -> Array:
        """With more threads its scatter races, so its numbers are checked with one."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        result = call()
        torch.set_num_threads(threads)
        if mode == _GRADIENTS:
            return joined([result[0].numpy(), result[1].permute(1, 2, 3, 4, 0).numpy()])
        return joined([result.numpy()[order]])

    return Contender(call, on_one_thread)


def _voxels(sweep: Sweep | None, scale: int) -> tuple[Array, Shape]:
    coords, _, shape = (sweep or synthetic_sweep()).voxels(scale)
    return coords, shape


def _scattered(count: int, shape: Shape) -> tuple[Array, Shape]:
    cells = np.random.default_rng(0).choice(4 * math.prod(shape), count, replace=False)
    return np.column_stack(np.unravel_index(np.sort(cells), (4, *shape))).astype(np.int32), shape


def _cases(name: str, layer: _Layer) -> list[Case]:
    kind = "subm" if layer.stride == 1 else f"s{layer.stride}"
    title = f"{name} {kind} {layer.inputs}>{layer.outputs}"
    return [Case(f"{title} {mode}", partial(_setup, layer, mode)) for mode in _MODES]


_SWEEP_LAYERS = [  # The voxels' scale, the channels and the stride.
    (1, 4, 4, 1),
    (1, 5, 16, 1),
    (1, 16, 16, 1),
    (1, 32, 32, 1),
    (1, 32, 64, 2),
    (2, 43, 77, 1),
    (2, 64, 64, 1),
    (4, 128, 128, 1),
    (4, 128, 256, 2),
    (4, 256, 256, 1),
]
_SDK_LAYERS = [
    (390_558, (1439, 1439, 41), 16, 32, (3, 3, 3)),
    (256_723, (719, 719, 21), 32, 64, (3, 3, 3)),
    (56_535, (180, 180, 5), 128, 128, (1, 1, 3)),
    (56_535, (180, 180, 5), 1024, 1024, (1, 1, 3)),
    (56_535, (180, 180, 5), 16, 32, (5, 5, 5)),
]


def families(path: Path | None = None) -> dict[str, Family]:
    """On the sweep in a file, or else on a synthetic one."""
    source = path.name if path else "a synthetic sweep"
    sweep = read_sweep(path) if path else None
    single, sdk, large = [], [], []
    for scale, inputs, outputs, stride in _SWEEP_LAYERS:
        layer = _Layer(partial(_voxels, sweep, scale), inputs, outputs, stride)
        single += _cases(f"x{scale}", layer)
    for count, shape, inputs, outputs, kernel in _SDK_LAYERS:
        for type in (Type.F32, Type.F16):
            layer = _Layer(partial(_scattered, count, shape), inputs, outputs, 2, kernel, 0, type)
            sdk += _cases(f"{type} {count} k{'x'.join(map(str, kernel))}", layer)
    for copies in (16, 256):
        for stride in (1, 2):
            layer = _Layer(partial(_voxels, sweep, 1), 16, 16, stride, copies=copies)
            large += _cases(f"batch {copies}", layer)
    return {
        "sparse": Family(
            f"3x3x3 layers in f32 on {source}, with voxels of 1, 2 and 4 times the usual size.",
            (SPCONV,),
            single,
        ),
        "sparse-modules": Family(
            f"spconv's modules with their rulebooks, and voxelising, on {source} and on copies.",
            (SPCONV,),
            module_cases(sweep),
        ),
        "sparse-sdk": Family(
            "DrivingSDK's test sizes, on random points in 4 batches. spconv always runs in f32.",
            (SPCONV,),
            sdk,
        ),
        "sparse-large": Family(
            f"Batches of copies of {source}.", (SPCONV,), large, shows_memory=True
        ),
    }
