"""Convolution, a tap at a time."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from kachel.runtime.memory import Array


def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: str | None = None,
    channels_last: bool = False,
    algorithm: str = "auto",
) -> Array:
    """Computes in f64, whatever the `algorithm`, and rounds to the type of `x` at the end."""
    if channels_last:
        x = np.moveaxis(x, -1, 1)
    rank = x.ndim - 2
    stride, dilation = np.broadcast_to(stride, rank), np.broadcast_to(dilation, rank)
    window = dilation * (np.array(weight.shape[2:]) - 1) + 1
    pads = pads_of(padding, np.array(x.shape[2:]), window, stride)
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *pads])
    out = (np.array(padded.shape[2:]) - window) // stride + 1
    if (out < 1).any():
        raise ValueError("the kernel of weight is larger than the padded x")

    outputs, channels = weight.shape[:2]
    matrices = weight.astype(np.float64).reshape(groups, outputs // groups, *weight.shape[1:])
    y = np.zeros((len(x), outputs, *out))
    product = np.multiply if channels == 1 else np.matmul  # BLAS is slow at sums of one term.
    with np.errstate(invalid="ignore", over="ignore"):
        for image, sums in zip(padded, y, strict=True):
            for tap in np.ndindex(weight.shape[2:]):
                first = dilation * tap
                seen = image[:, *map(slice, first, first + (out - 1) * stride + 1, stride)]
                columns = seen.reshape(groups, channels, out.prod())
                sums[...] += product(matrices[..., *tap].copy(), columns).reshape(sums.shape)
        if bias is not None:
            y += bias.astype(np.float64).reshape(outputs, *[1] * rank)
        if activation == "relu":
            y = np.maximum(y, 0)
        y = np.moveaxis(y, 1, -1) if channels_last else y
        return y.astype(x.dtype.newbyteorder("="), order="C")


def conv_grad(
    x: Array,
    weight: Array,
    grad_y: Array,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    channels_last: bool = False,
    algorithm: str = "auto",
    only: str | None = None,
) -> tuple[Array | None, Array | None]:
    """Each tap sends the gradient back to the pixels that it saw, and takes its own from them."""
    if channels_last:
        x, grad_y = np.moveaxis(x, -1, 1), np.moveaxis(grad_y, -1, 1)
    rank, size, out = x.ndim - 2, np.array(x.shape[2:]), np.array(grad_y.shape[2:])
    stride, dilation = np.broadcast_to(stride, rank), np.broadcast_to(dilation, rank)
    pads = pads_of(padding, size, dilation * (np.array(weight.shape[2:]) - 1) + 1, stride)
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *pads])
    matrices = weight.astype(np.float64).reshape(groups, len(weight) // groups, *weight.shape[1:])
    grads = grad_y.astype(np.float64).reshape(len(x), *matrices.shape[:2], out.prod())
    of_x, of_weight = np.zeros_like(padded), np.zeros_like(matrices)
    for tap in np.ndindex(weight.shape[2:]):
        first = dilation * tap
        seen: Any = ..., *map(slice, first, first + (out - 1) * stride + 1, stride)
        columns = padded[seen].reshape(len(x), groups, weight.shape[1], out.prod())
        of_weight[..., *tap] = (grads @ columns.swapaxes(2, 3)).sum(0)
        of_x[seen] += (matrices[..., *tap].swapaxes(1, 2) @ grads).reshape(of_x[seen].shape)
    inside: Any = ..., *(slice(low, low + n) for (low, _), n in zip(pads, size, strict=True))
    of_x = of_x[inside]
    of_x, dtype = np.moveaxis(of_x, 1, -1) if channels_last else of_x, x.dtype.newbyteorder("=")
    return (
        None if only == "weight" else of_x.astype(dtype, order="C"),
        None if only == "x" else of_weight.reshape(weight.shape).astype(dtype),
    )


def prepare_conv(
    weight: Array, bias: Array | None = None, *, dynamic: bool = False, **options: Any
) -> Callable[[Array], Array]:
    return partial(conv, weight=weight.copy(), bias=copy(bias), **options)


def pads_of(padding: Any, size: Any, window: Any, stride: Any) -> list[Any]:
    if isinstance(padding, str):
        needed = (-(-size // stride) - 1) * stride + window - size
        total = {"same": np.maximum(needed, 0), "valid": 0 * size}[padding]
        return list(zip(total // 2, (total + 1) // 2, strict=True))
    entries = [padding] * len(size) if np.isscalar(padding) else padding
    return [np.broadcast_to(entry, 2) for entry in entries]
