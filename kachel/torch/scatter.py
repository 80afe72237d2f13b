"""ScatterNd. Scatter-add and gather are adjoint, so each is the other's gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kachel import ops
from kachel.torch.common import scripted_as, traced_sizes
from kachel.torch.operators import operator


def _scripted(
    indices: Tensor, updates: Tensor, shape: list[int], out_of_range: str = "raise"
) -> Tensor:
    return torch.ops.kachel.scatter_nd(indices, updates, shape, out_of_range)


@torch.jit.script_if_tracing
def _traced(indices: Tensor, updates: Tensor, sizes: Tensor, out_of_range: str) -> Tensor:
    shape: list[int] = sizes.tolist()
    return _scripted(indices, updates, shape, out_of_range)


@scripted_as(_scripted)
def scatter_nd(
    indices: Tensor, updates: Tensor, shape: Sequence[int], *, out_of_range: str = "raise"
) -> Tensor:
    """`ops.scatter_nd`, with a gradient for `updates`. That of a skipped update is zero."""
    if torch.jit.is_tracing():
        return _traced(indices, updates, traced_sizes(shape), out_of_range)
    return _scatter(indices, updates, shape, out_of_range)


@operator("scatter_nd")
def _scatter(indices: Tensor, updates: Tensor, shape: Sequence[int], out_of_range: str) -> Tensor:
    return ops.scatter_nd(indices, updates, shape, out_of_range=out_of_range)


@operator("scatter_nd_grad")
def _gather(indices: Tensor, grad: Tensor, out_of_range: str) -> Tensor:
    if out_of_range != "skip":
        return ops.gather_nd(grad, indices)
    if not grad.numel():
        return _gathered(indices, grad, out_of_range).zero_()
    extents = torch.tensor(grad.shape[: indices.shape[-1]])
    skipped = ((indices < 0) | (indices >= extents)).any(-1)
    picked: Tensor = ops.gather_nd(grad, indices.masked_fill(skipped[..., None], 0))
    picked[skipped] = 0
    return picked


@_scatter.custom.register_fake
def _scattered(indices: Tensor, updates: Tensor, shape: Sequence[int], out_of_range: str) -> Tensor:
    return updates.new_empty(shape)


@_gather.custom.register_fake
def _gathered(indices: Tensor, grad: Tensor, out_of_range: str) -> Tensor:
    return grad.new_empty((*indices.shape[:-1], *grad.shape[int(indices.shape[-1]) :]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.shape, ctx.out_of_range = inputs[1].shape, inputs[-1]


def _scatter_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return None, _gather(*ctx.saved_tensors, grad.contiguous(), ctx.out_of_range), None, None


def _gather_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return None, _scatter(*ctx.saved_tensors, grad.contiguous(), ctx.shape, ctx.out_of_range), None


_scatter.register_autograd(_scatter_backward, _save)
_gather.register_autograd(_gather_backward, _save)
