"""Convolution over 1 to 3 axes: the function, its gradients, and PyTorch's modules."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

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
    """`ops.conv`, called like `torch.nn.functional.conv1d` to `conv3d`.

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
    return _empty(x, (x.shape[0], weight.shape[0], *spatial), channels_last)


def _empty(x: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    order = (0, *range(2, x.ndim), 1) if channels_last else tuple(range(x.ndim))
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


@operator("conv_grad")
def _gradient(
    x: Tensor,
    weight: Tensor,
    grad: Tensor,
    of_weight: bool,
    stride: Sequence[int],
    sides: Sequence[int],
    mode: str | None,
    dilation: Sequence[int],
    groups: int,
    channels_last: bool,
    algorithm: str,
) -> Tensor:
    """That of `weight`, or else of `x`. It uses only the shape of that one."""
    if channels_last:
        x, grad = x.movedim(1, -1), grad.movedim(1, -1)
    result: Tensor = ops.conv_grad(
        x,
        weight,
        grad.contiguous(),
        stride=stride,
        padding=_padding(sides, mode),
        dilation=dilation,
        groups=groups,
        channels_last=channels_last,
        algorithm=algorithm,
        only="weight" if of_weight else "x",
    )[of_weight]
    return result.movedim(-1, 1).data if channels_last and not of_weight else result


@_gradient.custom.register_fake
def _gradient_result(
    x: Tensor, weight: Tensor, _: Tensor, of_weight: bool, *options: Any
) -> Tensor:
    return weight.new_empty(weight.shape) if of_weight else _empty(x, x.shape, options[-2])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, *window, activation, channels_last, algorithm = inputs
    ctx.save_for_backward(x, weight, output if activation else None)
    ctx.options = *window, channels_last, algorithm


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, rectified = ctx.saved_tensors
    if rectified is not None:
        grad = torch.ops.aten.threshold_backward(grad, rectified, 0)
    needs = ctx.needs_input_grad
    pair = [_gradient(x, weight, grad, bool(n), *ctx.options) if needs[n] else None for n in (0, 1)]
    of_bias = grad.sum((0, *range(2, grad.ndim))) if needs[2] else None
    return *pair, of_bias, *[None] * (len(needs) - 3)


def _save_for_second(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.of_weight, *ctx.options = inputs[3:]


def _second_backward(ctx: Any, change: Tensor) -> tuple[Tensor | None, ...]:
    """`sum(grad * conv(x, weight))` is linear in all three, and the operators are its slopes."""
    *pair, grad = ctx.saved_tensors
    *window, channels_last, algorithm = ctx.options
    own, other, needs = int(ctx.of_weight), int(not ctx.of_weight), ctx.needs_input_grad
    pair[own] = change
    found: list[Tensor | None] = [None] * len(needs)
    if needs[other]:
        found[other] = _gradient(*pair, grad, bool(other), *ctx.options)
    if needs[2]:
        found[2] = _conv(*pair, None, *window, None, channels_last, algorithm)
    return tuple(found)


_conv.register_autograd(_backward, _save)
_conv.register_autocast(in_f32)
_gradient.register_autograd(_second_backward, _save_for_second)


class _Convolution(nn.modules.conv._ConvNd):
    """PyTorch's own module gives the arguments, the initial values and the state dict."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if input.ndim == weight.ndim - 1:
            return self._conv_forward(input[None], weight, bias)[0]
        padding: Padding = self.padding
        if self.padding_mode != "zeros":
            sides = self._reversed_padding_repeated_twice
            input, padding = nn.functional.pad(input, sides, mode=self.padding_mode), 0
        return conv(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Convolution, nn.Conv1d):
    """`torch.nn.Conv1d`, computed by `conv`."""


class Conv2d(_Convolution, nn.Conv2d):
    """`torch.nn.Conv2d`, computed by `conv`."""


class Conv3d(_Convolution, nn.Conv3d):
    """`torch.nn.Conv3d`, computed by `conv`."""
