"""Convolution, in both layouts. Every contender takes and gives the case's layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from benchmarks.case import KACHEL, Case, Contender, Family, Setup, Work, random_array
from benchmarks.layers import BIRDS_EYE, CORE, NETWORKS, Layer
from benchmarks.peers import ONNX_RUNTIME, PYTORCH, Node, onnx_runtime, pytorch, tensor
from kachel import ops
from kachel.ir.types import Type
from kachel.runtime import empty
from kachel.runtime.memory import Array

_OCCUPIED = 0.04
"""The share of a bird's-eye map's pixels that are not zero."""
_CLUSTER_PIXELS = 40


def _relu(x: Array) -> None:
    np.maximum(x, 0, out=x)


def _birds_eye(x: Array) -> None:
    """Keep activations in small clusters of pixels, as a lidar sees objects. The rest is zero."""
    rng, spatial = np.random.default_rng(3), x.shape[2:]
    clusters = round(_OCCUPIED * math.prod(spatial) / _CLUSTER_PIXELS)
    for image in x:
        centres = rng.uniform(0, spatial, (clusters, 1, len(spatial)))
        points = rng.normal(centres, 3, (clusters, _CLUSTER_PIXELS, len(spatial)))
        is_occupied = np.zeros(spatial, bool)
        is_occupied[*(points.astype(int) % spatial).T] = True
        image[:, ~is_occupied] = 0
    _relu(x)


@dataclass(frozen=True)
class _Mode:
    peers: tuple[str, ...] = (PYTORCH, ONNX_RUNTIME)
    type: Type = Type.F32
    algorithm: str = "auto"
    prepared: bool = True
    channels_last: bool = False
    edit_input: Callable[[Array], None] | None = None
    """Changes the normally distributed input in place."""


def _options(layer: Layer) -> dict[str, Any]:
    return {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}


@lru_cache(maxsize=1)  # The two layouts of a layer follow each other.
def _data(
    layer: Layer, type: Type, edit_input: Callable[[Array], None] | None
) -> tuple[Array, Array, Array, Array]:
    x = random_array(0, *layer.x, type=type)
    if edit_input:
        edit_input(x)
    weight = random_array(1, *layer.weight, type=type, terms=math.prod(layer.weight[1:]))
    bias = random_array(2, layer.outputs, type=type)
    return x, weight, bias, ops.reference.conv(x, weight, bias, **_options(layer))


def _with_kachel(layer: Layer, mode: _Mode, x: Array, weight: Array, bias: Array) -> Contender:
    options = {**_options(layer), "channels_last": mode.channels_last, "algorithm": mode.algorithm}
    if mode.prepared:
        return Contender(partial(ops.prepare_conv(weight, bias, **options), x))
    return Contender(partial(ops.conv, x, weight, bias, **options))


def _with_pytorch(layer: Layer, mode: _Mode, *operands: Array) -> Contender:
    torch, (x, weight, bias), options = pytorch(), map(tensor, operands), _options(layer)
    if not mode.channels_last:
        function = getattr(torch.nn.functional, f"conv{layer.rank}d")
        return Contender(partial(function, x, weight, bias, **options), lambda y: y.float().numpy())

    if layer.rank == 1:  # PyTorch has no channels-last form of conv1d, so it gets one row.
        x, weight, options["padding"] = x[:, None], weight[:, :, None], (0, layer.padding)
    order = torch.channels_last_3d if layer.rank == 3 else torch.channels_last
    function = torch.nn.functional.conv3d if layer.rank == 3 else torch.nn.functional.conv2d
    x, weight = x.movedim(-1, 1), weight.clone(memory_format=order)

    def to_numpy(y: Any) -> Array:
        moved: Array = np.moveaxis(y.float().numpy(), 1, -1)
        return moved[:, 0] if layer.rank == 1 else moved

    return Contender(
        lambda: function(x, weight, bias, **options).contiguous(memory_format=order), to_numpy
    )


def _with_onnx(layer: Layer, mode: _Mode, x: Array, weight: Array, bias: Array) -> Contender:
    rank = layer.rank
    attributes = {
        "strides": [layer.stride] * rank,
        "pads": [layer.padding] * 2 * rank,
        "dilations": [layer.dilation] * rank,
        "group": layer.groups,
    }
    chain: list[Node] = [("Conv", ["weight", "bias"], attributes)]
    if mode.channels_last:
        chain.insert(0, ("Transpose", [], {"perm": [0, rank + 1, *range(1, rank + 1)]}))
        chain.append(("Transpose", [], {"perm": [0, *range(2, rank + 2), 1]}))
    return onnx_runtime(chain, x, {"weight": weight, "bias": bias})


def _saving(layer: Layer, mode: _Mode) -> int:
    """Winograd's F(4, 3) halves the multiplications on each of up to two axes."""
    suits = (layer.kernel, layer.stride, layer.dilation, layer.groups) == (3, 1, 1, 1)
    allowed = mode.algorithm != "direct" and mode.type is Type.F32
    return 1 << min(layer.rank, 2) if suits and allowed else 1


def _setup(layer: Layer, mode: _Mode) -> Setup:
    x, weight, bias, expected = _data(layer, mode.type, mode.edit_input)
    if mode.channels_last:
        moved, expected = np.moveaxis(x, 1, -1), np.moveaxis(expected, 1, -1)
        x = empty(moved.shape, moved.dtype)
        x[...] = moved
    makers: dict[str, Callable[..., Contender]]
    makers = {KACHEL: _with_kachel, PYTORCH: _with_pytorch, ONNX_RUNTIME: _with_onnx}
    flops = 2 * expected.size * weight[0].size
    touched = int(x.nbytes * min(1, layer.kernel / layer.stride) ** layer.rank)
    return Setup(
        {key: partial(makers[key], layer, mode, x, weight, bias) for key in (KACHEL, *mode.peers)},
        expected,
        Work(flops, touched + weight.nbytes, expected.nbytes, mode.type, _saving(layer, mode)),
        tolerance=2**-7 if mode.type is Type.BF16 else 2e-5,
    )


def _family(summary: str, layers: Sequence[Layer], mode: _Mode) -> Family:
    cases = [
        Case(f"{layer} {layout}", partial(_setup, layer, replace(mode, channels_last=last)))
        for layer in layers
        for layout, last in [("nchw", False), ("nhwc", True)]
    ]
    legend = "A name gives the input, outputs, kernel, stride, groups, dilation and layout."
    return Family(f"{summary} {legend}", mode.peers, cases)


FAMILIES = {
    "conv": _family("prepare_conv in f32.", CORE, _Mode()),
    "conv-direct": _family(
        "prepare_conv in f32, with the direct algorithm.",
        [layer for layer in CORE if layer.rank == 2 and layer.groups == 1],
        _Mode(algorithm="direct"),
    ),
    "conv-plain": _family(
        "ops.conv in f32, with nothing prepared.", CORE, _Mode((PYTORCH,), prepared=False)
    ),
    "conv-bf16": _family("prepare_conv in bf16.", CORE, _Mode((PYTORCH,), Type.BF16)),
    "conv-nets": _family("prepare_conv in f32, on layers of networks.", NETWORKS, _Mode()),
    "conv-relu": _family(
        "prepare_conv in f32, on the output of a ReLU.",
        [layer for layer in CORE if layer.kernel == 3 and layer.groups == 1],
        _Mode(edit_input=_relu),
    ),
    "conv-bev": _family(
        "prepare_conv in f32, on mostly empty bird's-eye maps.",
        BIRDS_EYE,
        _Mode(edit_input=_birds_eye),
    ),
}
