"""Convolution, for inference."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kachel import ops
from kachel.ops.arguments import Padding, PerAxis, per_axis
from kachel.ops.convolution.shapes import describe_layer
from kachel.torch.operators import in_f32, operator


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    algorithm: str = "auto",
) -> Tensor:
    """`ops.conv`, called like `torch.nn.functional.conv1d` to `conv3d`. It has no gradient.

    `input` is [N, C, *spatial]. If its channels are last in memory, so are those of the result.
    """
    axes = weight.ndim - 2
    mode, sides = (padding, []) if isinstance(padding, str) else (None, _sides(padding, axes))
    channels_last = input.ndim > 2 and input.stride(1) == 1 and not input.is_contiguous()
    window = per_axis(stride, axes), sides, mode, per_axis(dilation, axes)
    return _conv(input, weight, bias, *window, groups, activation, channels_last, algorithm)


def _sides(padding: Padding, axes: int) -> list[int]:
    pairs = [per_axis(entry, 2) for entry in per_axis(padding, axes)]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"padding must hold integers or (before, after) pairs, not {padding}")
    return [side for pair in pairs for side in pair]


def _padding(sides: Sequence[int], mode: str | None) -> Padding:
    return tuple(zip(sides[::2], sides[1::2], strict=True)) if mode is None else mode


@operator("conv")
def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    sides: Sequence[int],
    mode: str | None,
    dilation: Sequence[int],
    groups: int,
    activation: str | None,
    channels_last: bool,
    algorithm: str,
) -> Tensor:
    y: Tensor = ops.conv(
        x.movedim(1, -1) if channels_last else x,
        weight,
        bias,
        stride=stride,
        padding=_padding(sides, mode),
        dilation=dilation,
        groups=groups,
        activation=activation,
        channels_last=channels_last,
        algorithm=algorithm,
    )
    # Autograd refuses in-place changes to a result that is a view. `.data` does not count as one.
    return y.movedim(-1, 1).data if channels_last else y


@_conv.custom.register_fake
def _result(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    stride, sides, mode, dilation, _, _, channels_last, _ = options
    stride, sides, dilation = ([int(n) for n in each] for each in (stride, sides, dilation))
    taps = np.empty((0, 0, *map(int, weight.shape[2:])), np.float32)
    layer = describe_layer(taps, None, stride, _padding(sides, mode), dilation)
    spatial = layer.output_spatial(x.shape[2:])
    shape = x.shape[0], weight.shape[0], *spatial
    order = (0, *range(2, x.ndim), 1) if channels_last else tuple(range(x.ndim))
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


@operator("conv_grad")
def _refuse(grad: Tensor, shape: Sequence[int]) -> Tensor:
    """An operator, so that it raises when a backward pass runs, and not when one is compiled."""
    raise RuntimeError("kachel.torch.conv has no gradient: call it under torch.no_grad()")


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shapes = [x.shape if isinstance(x, Tensor) else None for x in inputs]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(None if shape is None else _refuse(grad, shape) for shape in ctx.shapes)


_refuse.custom.register_fake(lambda grad, shape: grad.new_empty(shape))
_conv.register_autograd(_backward, _save)
_conv.register_autocast(in_f32)
