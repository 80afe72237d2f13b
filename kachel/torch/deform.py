"""Deformable convolution, with torchvision's interface."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from kachel import ops
from kachel.ops.arguments import PerAxis, integer, per_axis, per_group
from kachel.ops.sources import library_op
from kachel.torch.common import WeightedModule, scripted_as
from kachel.torch.custom import Function, register
from kachel.torch.operators import in_f32, operator


def _scripted(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    return torch.ops.kachel.deform_conv2d(
        input, offset, weight, bias, mask, stride, padding, dilation
    )


@scripted_as(_scripted)
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = (1, 1),
    padding: PerAxis = (0, 0),
    dilation: PerAxis = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """`torchvision.ops.deform_conv2d`. Every tensor has a gradient."""
    window = per_axis(stride, 2), per_axis(padding, 2), per_axis(dilation, 2)
    return _forward(input, offset, weight, bias, mask, *window)


class DeformConv2d(WeightedModule):
    """`torchvision.ops.DeformConv2d`, with the same state dict."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        each = per_group("in_channels", in_channels, integer("groups", groups, 1))
        per_group("out_channels", out_channels, groups)
        kernel = per_axis(kernel_size, 2)
        super().__init__((out_channels, each, *kernel), bias)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride = kernel, per_axis(stride, 2)
        self.padding, self.dilation = per_axis(padding, 2), per_axis(dilation, 2)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        stride, padding, dilation = self.stride, self.padding, self.dilation
        return deform_conv2d(input, offset, self.weight, self.bias, stride, padding, dilation, mask)

    def extra_repr(self) -> str:
        return self.describe("kernel_size", "stride", "padding", "dilation", "groups")


@operator("deform_conv2d")
def _forward(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    return ops.deform_conv2d(
        x, offset, weight, bias, stride=stride, padding=padding, dilation=dilation, mask=mask
    )


@operator("deform_conv2d_grad")
def _gradients(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    grad: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[Tensor]:
    """Those of the first three arguments, and of the mask if there is one."""
    gradients = ops.deform_conv2d_grad(
        x, offset, weight, grad, stride=stride, padding=padding, dilation=dilation, mask=mask
    )
    return [gradient for gradient in gradients if gradient is not None]


@_forward.custom.register_fake
def _result(x: Tensor, offset: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[:-3].numel(), *offset.shape[2:])


@_gradients.custom.register_fake
def _gradient_results(*arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in arguments[:4] if tensor is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, offset, weight, _, mask, *ctx.window = inputs
    ctx.save_for_backward(x, offset, weight, mask)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    of_x, of_offset, of_weight, *of_mask = _gradients(
        *ctx.saved_tensors, grad.contiguous(), *ctx.window
    )
    of_bias = grad.sum((0, 2, 3)) if ctx.needs_input_grad[3] else None
    return of_x, of_offset, of_weight, of_bias, *(of_mask or [None]), None, None, None


@cache
def _second_gradients() -> Function:
    """Derived from the gradients' own kernel, in its form for whole images."""
    first = library_op("__init__.tile", "deform_conv2d_grad", "host")
    return register(first.grad(), name="kachel::deform_conv2d_grad_grad")


def _save_for_second(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.window = dict(zip(("stride", "padding", "dilation"), inputs[5:], strict=True))


def _second_backward(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
    x, offset, weight, mask, grad = ctx.saved_tensors
    # PyTorch passes the gradients of a list of results as a list, or one by one.
    for_x, for_offset, for_weight, *for_mask = given[0] if isinstance(given[0], list) else given
    of_x, of_offset, of_weight, of_grad, of_mask = _second_gradients()(
        *(x, offset, weight.flatten(0, -4), grad),
        grad_grad_x=for_x,
        grad_grad_offset=for_offset,
        grad_grad_weight=for_weight.flatten(0, -4),
        grad_grad_mask=for_mask[0] if for_mask else torch.zeros_like(offset[:, ::2]),
        mask=mask,
        whole=True,
        **ctx.window,
    )
    of_mask = None if mask is None else of_mask
    return of_x, of_offset, of_weight.view_as(weight), of_mask, of_grad, None, None, None


_gradients.register_autograd(_second_backward, _save_for_second)
_forward.register_autograd(_backward, _save)
_forward.register_autocast(in_f32)
