"""The operators in plain NumPy, to check against. They share no code with the compiled ones."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray


def conv(
    x: NDArray[Any],
    weight: NDArray[Any],
    bias: NDArray[Any] | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: str | None = None,
    channels_last: bool = False,
    algorithm: str = "auto",
) -> NDArray[Any]:
    """Computes in f64, whatever the `algorithm`, and rounds to the type of `x` at the end."""
    if channels_last:
        x = np.moveaxis(x, -1, 1)
    rank = x.ndim - 2
    stride, dilation = np.broadcast_to(stride, rank), np.broadcast_to(dilation, rank)
    window = dilation * (np.array(weight.shape[2:]) - 1) + 1
    pads = _pads(padding, np.array(x.shape[2:]), window, stride)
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


def _pads(padding: Any, size: Any, window: Any, stride: Any) -> list[Any]:
    if isinstance(padding, str):
        needed = (-(-size // stride) - 1) * stride + window - size
        total = {"same": np.maximum(needed, 0), "valid": 0 * size}[padding]
        return list(zip(total // 2, (total + 1) // 2, strict=True))
    entries = [padding] * len(size) if np.isscalar(padding) else padding
    return [np.broadcast_to(entry, 2) for entry in entries]


def to_nc1hwc0(x: NDArray[Any], groups: int = 1) -> NDArray[Any]:
    each, block = x.shape[1] // groups, 32 // x.itemsize
    blocks = math.ceil(each / block)
    shape = (len(x), *x.shape[2:-2], groups * blocks, *x.shape[-2:], block)
    y = np.zeros(shape, x.dtype.newbyteorder("="))
    for group, channel in np.ndindex(groups, each):
        c1, c0 = divmod(channel, block)
        y[..., group * blocks + c1, :, :, c0] = x[:, group * each + channel]
    return y


def from_nc1hwc0(x: NDArray[Any], channels: int, groups: int = 1) -> NDArray[Any]:
    each, blocks = channels // groups, x.shape[-4] // groups
    y = np.zeros((len(x), channels, *x.shape[1:-4], *x.shape[-3:-1]), x.dtype.newbyteorder("="))
    for group, channel in np.ndindex(groups, each):
        c1, c0 = divmod(channel, x.shape[-1])
        y[:, group * each + channel] = x[..., group * blocks + c1, :, :, c0]
    return y


def to_fractal_z(weight: NDArray[Any], groups: int = 1) -> NDArray[Any]:
    if weight.ndim == 4:
        weight = weight[:, :, None]
    outputs, channels, depth, height, width = weight.shape
    each, block = outputs // groups, 32 // weight.itemsize
    blocks = math.ceil(channels / block)
    shape = (groups * depth * blocks * height * width, math.ceil(each / 16), 16, block)
    y = np.zeros(shape, weight.dtype.newbyteorder("="))
    o, c, t, i, j = np.indices((each, *weight.shape[1:]), sparse=True)
    for group in range(groups):
        row = (((group * depth + t) * blocks + c // block) * height + i) * width + j
        y[row, o // 16, o % 16, c % block] = weight[group * each : (group + 1) * each]
    return y
