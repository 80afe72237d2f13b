"""Modulated deformable convolution with 3 x 3 taps, and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.case import KACHEL, Case, Contender, Family, Setup, Work, random_array
from benchmarks.peers import ONNX_RUNTIME, onnx_node, pytorch, tensor
from kachel import ops
from kachel.runtime.memory import Array

TORCHVISION = "torchvision"


@dataclass(frozen=True)
class Layer:
    x: tuple[int, int, int, int]
    outputs: int
    parts: int = 1
    """The deformable groups."""
    groups: int = 1
    stride: int = 1

    def __str__(self) -> str:
        extras = {"dg": self.parts, "g": self.groups, "s": self.stride}
        named = [f"{key}{value}" for key, value in extras.items() if value > 1]
        return " ".join(["x".join(map(str, self.x)), f"o{self.outputs}", *named])

    def options(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": 1}

    def data(self) -> tuple[Array, Array, Array, Array]:
        """`x`, `offset`, `weight` and `mask`."""
        batch, channels, *image = self.x
        output, each = [(size - 1) // self.stride + 1 for size in image], channels // self.groups
        offset = random_array(1, batch, 18 * self.parts, *output)
        offset *= 2
        weight = random_array(2, self.outputs, each, 3, 3, terms=9 * each)
        return (
            random_array(0, *self.x),
            offset,
            weight,
            random_array(3, batch, 9 * self.parts, *output),
        )

    def smooth_data(self) -> tuple[Array, Array, Array, Array]:
        """A peer may round a position to a whole pixel, where the slope jumps. None is near one."""
        x, offset, weight, mask = self.data()
        offset[...] = np.floor(offset) + np.clip(offset % 1, 0.001, 0.999)
        return x, offset, weight, mask


LAYERS = [
    Layer((1, 64, 128, 128), 64),
    Layer((1, 64, 128, 128), 64, parts=4),
    Layer((1, 64, 128, 128), 64, parts=8),
    Layer((2, 256, 29, 50), 256),
    Layer((2, 256, 29, 50), 256, parts=4),
    Layer((1, 128, 100, 168), 128, stride=2),
    Layer((1, 256, 50, 84), 256, groups=8),
    Layer((3, 51, 37, 43), 45, parts=3),
]


def _forward(layer: Layer) -> Setup:
    x, offset, weight, mask = layer.data()
    bias, options = random_array(4, layer.outputs), layer.options()

    def with_torchvision() -> Contender:
        from torchvision.ops import deform_conv2d

        operands = map(tensor, (x, offset, weight, bias))
        return Contender(partial(deform_conv2d, *operands, **options, mask=tensor(mask)))

    def with_onnx() -> Contender:
        return onnx_node(
            "DeformConv",
            {"x": x, "weight": weight, "offset": offset, "bias": bias, "mask": mask},
            constant=("weight", "bias"),
            strides=[layer.stride] * 2,
            pads=[1] * 4,
            group=layer.groups,
            offset_group=layer.parts,
        )

    own = partial(ops.deform_conv2d, x, offset, weight, bias, **options, mask=mask)
    expected = ops.reference.deform_conv2d(x, offset, weight, bias, **options, mask=mask)
    read = sum(array.nbytes for array in (x, offset, weight, mask))
    return Setup(
        {KACHEL: partial(Contender, own), TORCHVISION: with_torchvision, ONNX_RUNTIME: with_onnx},
        expected,
        Work(2 * expected.size * weight[0].size, read, expected.nbytes),
    )


def _backward(layer: Layer) -> Setup:
    x, offset, weight, mask = layer.smooth_data()
    grad_out = random_array(4, len(x), layer.outputs, *mask.shape[2:])
    options = layer.options()

    def with_torchvision() -> Contender:
        from torchvision.ops import deform_conv2d

        torch = pytorch()
        *operands, scale = inputs = [tensor(a).requires_grad_() for a in (x, offset, weight, mask)]
        with torch.enable_grad():
            y = deform_conv2d(*operands, **options, mask=scale)
        call = partial(torch.autograd.grad, y, inputs, tensor(grad_out), retain_graph=True)
        return Contender(call, joined)

    operands = x, offset, weight, grad_out
    expected: Any = ops.reference.deform_conv2d_grad(*operands, **options, mask=mask)

    def joined(gradients: Sequence[Any]) -> Array:
        pairs = zip(gradients, expected, strict=True)
        return np.concatenate([np.asarray(got).ravel() / abs(right).max() for got, right in pairs])

    own = partial(ops.deform_conv2d_grad, *operands, **options, mask=mask)
    size = sum(gradient.nbytes for gradient in expected)
    return Setup(
        {KACHEL: partial(Contender, own, joined), TORCHVISION: with_torchvision},
        joined(expected),
        Work(4 * grad_out.size * weight[0].size, size + grad_out.nbytes, size),
    )


_LEGEND = "A name gives the input, outputs, deformable groups, groups and stride."

FAMILIES = {
    "deform": Family(
        f"deform_conv2d in f32, with a mask and offsets of deviation 2. {_LEGEND}",
        (TORCHVISION, ONNX_RUNTIME),
        [Case(str(layer), partial(_forward, layer)) for layer in LAYERS],
        shows_memory=True,
    ),
    "deform-grad": Family(
        f"deform_conv2d_grad in f32, met at 10 times the peer. {_LEGEND}",
        (TORCHVISION,),
        [Case(str(layer), partial(_backward, layer), target=10) for layer in LAYERS],
        shows_memory=True,
    ),
}
