"""What `kachel.torch` adds to the library's own time, alone and among PyTorch's threaded ops."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from benchmarks.case import KACHEL, Case, Contender, Family, Setup, random_array
from benchmarks.peers import pytorch, tensor
from examples.sweeps import synthetic_sweep
from kachel import ops
from kachel.runtime.memory import Array

LIBRARY = "kachel.ops"

_ALLOWANCE = 1.1
_TURNS = 8
_THREADED_ELEMENTS = 1 << 17
"""PyTorch shares an elementwise op among its threads from 2^15 on."""

Call = Callable[[], Any]


class _Pair(NamedTuple):
    on_arrays: Call
    on_tensors: Callable[[Any], Call]
    """Given `kachel.torch`."""


def _conv(shape: tuple[int, ...], *, last: bool) -> _Pair:
    x = random_array(0, *((shape[0], *shape[2:], shape[1]) if last else shape))
    weight = random_array(1, shape[1], shape[1], 3, 3, terms=9 * shape[1])

    def on_arrays() -> Array:
        y = ops.conv(x, weight, padding=1, channels_last=last)
        return y.transpose(0, 3, 1, 2) if last else y

    image = x.transpose(0, 3, 1, 2) if last else x
    return _Pair(on_arrays, lambda kt: partial(kt.conv, tensor(image), tensor(weight), padding=1))


def _training(forward: Callable[..., Any], arrays: tuple[Array, ...], grad: Array) -> Call:
    torch, leaves, grad_y = pytorch(), [tensor(x).requires_grad_() for x in arrays], tensor(grad)

    def step() -> Any:
        with torch.enable_grad():
            return torch.autograd.grad(forward(*leaves), leaves, grad_y)[0]

    return step


def _deform(*, trains: bool) -> _Pair:
    x, offset = random_array(0, 1, 64, 64, 64), random_array(1, 1, 18, 64, 64)
    operands = x, offset, random_array(2, 64, 64, 3, 3, terms=576)
    forward = partial(ops.deform_conv2d, *operands, padding=1)
    if not trains:
        return _Pair(
            forward, lambda kt: partial(kt.deform_conv2d, *map(tensor, operands), padding=1)
        )
    return _Pair(
        lambda: (forward(), ops.deform_conv2d_grad(*operands, x, padding=1)[0])[1],
        lambda kt: _training(partial(kt.deform_conv2d, padding=1), operands, x),
    )


def _scatter(points: int) -> _Pair:
    rows, shape = np.random.default_rng(0).integers(0, 32_400, (points, 1)), (32_400, 80)
    updates = random_array(1, points, 80)
    return _Pair(
        partial(ops.scatter_nd, rows, updates, shape),
        lambda kt: partial(kt.scatter_nd, tensor(rows), tensor(updates), shape),
    )


def _sparse(channels: int, scale: int, mode: str) -> _Pair:
    coords, _, shape = synthetic_sweep().voxels(scale)
    x = random_array(0, len(coords), channels)
    weight = random_array(1, 3, 3, 3, channels, channels, terms=channels)
    search = partial(ops.sparse_rulebook, coords, shape, 3, submanifold=True)
    rules = search()

    def on_arrays() -> Array:
        y = ops.sparse_conv3d(x, weight, search() if mode == "module" else rules)
        return ops.sparse_conv3d_grad(x, weight, x, rules)[0] if mode == "training" else y

    def on_tensors(kt: Any) -> Call:
        if mode == "module":
            layer = kt.SubMConv3d(channels, channels, 3, bias=False)
            layer.load_state_dict({"weight": tensor(weight).movedim(-1, 0)})
            points = kt.SparseConvTensor(tensor(x), tensor(coords), shape, 1)
            return lambda: layer(points).features
        forward = partial(kt.sparse_conv3d, rules=kt.Rulebook.from_numpy(rules))
        if mode == "training":
            return _training(forward, (x, weight), x)
        return partial(forward, tensor(x), tensor(weight))

    return _Pair(on_arrays, on_tensors)


def _setup(make: Callable[[], _Pair], *, interleaved: bool) -> Setup:
    torch, pair = pytorch(), make()
    through, direct = pair.on_tensors(import_module("kachel.torch")), pair.on_arrays
    if interleaved:
        threaded = torch.zeros(_THREADED_ELEMENTS).relu_
        through = partial(_in_order, [threaded, through] * _TURNS)
        direct = partial(_in_order, [threaded] * _TURNS + [direct] * _TURNS)
    contenders = {KACHEL: through, LIBRARY: direct}
    return Setup({name: partial(Contender, call) for name, call in contenders.items()}, direct())


def _in_order(calls: list[Call]) -> Any:
    for call in calls[:-1]:
        call()
    return calls[-1]()


_PAIRS: dict[str, Callable[[], _Pair]] = {
    "conv 1x64x56x56": partial(_conv, (1, 64, 56, 56), last=False),
    "conv 8x256x14x14 nhwc": partial(_conv, (8, 256, 14, 14), last=True),
    "deform 1x64x64x64": partial(_deform, trains=False),
    "deform 1x64x64x64 training": partial(_deform, trains=True),
    "scatter 40000": partial(_scatter, 40_000),
    "scatter 400000": partial(_scatter, 400_000),
    **{
        f"sparse x{scale} {channels}>{channels} {mode}": partial(_sparse, channels, scale, mode)
        for channels, scale in [(32, 1), (128, 4)]
        for mode in ("forward", "training", "module")
    },
}

FAMILY = Family(
    f"Through kachel.torch, met within 10% of the same work on NumPy arrays. An interleaved case "
    f"alternates {_TURNS} calls with PyTorch's threaded relu_; its peer runs the two apart. A "
    f"module builds its rulebook.",
    (LIBRARY,),
    [
        Case(
            name + " interleaved" * mixed, partial(_setup, make, interleaved=mixed), 1 / _ALLOWANCE
        )
        for name, make in _PAIRS.items()
        for mixed in (False, True)
        if find_spec("torch")
    ],
)
