"""The blocked layouts, by their index formulas."""

from __future__ import annotations

import math

import numpy as np

from kachel.runtime.memory import Array


def to_nc1hwc0(x: Array, groups: int = 1) -> Array:
    each, block = x.shape[1] // groups, 32 // x.itemsize
    blocks = math.ceil(each / block)
    shape = (len(x), *x.shape[2:-2], groups * blocks, *x.shape[-2:], block)
    y = np.zeros(shape, x.dtype.newbyteorder("="))
    for group, channel in np.ndindex(groups, each):
        c1, c0 = divmod(channel, block)
        y[..., group * blocks + c1, :, :, c0] = x[:, group * each + channel]
    return y


def from_nc1hwc0(x: Array, channels: int, groups: int = 1) -> Array:
    each, blocks = channels // groups, x.shape[-4] // groups
    y = np.zeros((len(x), channels, *x.shape[1:-4], *x.shape[-3:-1]), x.dtype.newbyteorder("="))
    for group, channel in np.ndindex(groups, each):
        c1, c0 = divmod(channel, x.shape[-1])
        y[:, group * each + channel] = x[..., group * blocks + c1, :, :, c0]
    return y


def to_fractal_z(weight: Array, groups: int = 1) -> Array:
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
