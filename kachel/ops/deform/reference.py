"""Deformable convolution, a tap at a time. It computes in f64 and rounds at the end."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kachel.ops.convolution.reference import pads_of
from kachel.runtime.memory import Array


class _Corner(NamedTuple):
    """One neighbour of a tap's samples, each field for all of [N, DG, OH, OW]."""

    at: tuple[Any, ...]
    """Subscripts into [N, DG, H, W, C/DG]."""
    values: Array
    """With the channels last. Those that do not count are zeros."""
    slope_values: Array
    """The same, but with those of samples at exactly -1, which are zero and yet have a slope."""
    counts: Array
    weight: Array
    slopes: tuple[Array, Array]
    """The weight's derivatives by dy and by dx."""


@np.errstate(invalid="ignore", over="ignore")
def deform_conv2d(
    x: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    mask: Array | None = None,
) -> Array:
    matrices = _matrices(weight, x)
    groups, outputs, channels, _ = matrices.shape
    batch, _, height, width = offset.shape
    y = np.zeros((batch, groups, outputs, height * width))
    for tap, scale, corners in _taps(x, offset, mask, weight.shape[-2:], stride, padding, dilation):
        columns = np.moveaxis(_samples(corners) * scale[..., None], -1, 2)
        y += matrices[..., tap].copy() @ columns.reshape(batch, groups, channels, height * width)
    if bias is not None:
        y += bias.astype(np.float64).reshape(groups, outputs, 1)
    return _like(x, y, (batch, groups * outputs, height, width))


@np.errstate(invalid="ignore", over="ignore")
def deform_conv2d_grad(
    x: Array,
    offset: Array,
    weight: Array,
    grad_out: Array,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    mask: Array | None = None,
) -> tuple[Array, Array, Array, Array | None]:
    matrices = _matrices(weight, x)
    groups, outputs, channels, taps = matrices.shape
    batch, _, height, width = offset.shape
    parts = offset.shape[1] // (2 * taps)
    each = x.shape[1] // parts
    grad_y = grad_out.astype(np.float64).reshape(batch, groups, outputs, height * width)
    of_x, of_weight = np.zeros((batch, parts, *x.shape[2:], each)), np.zeros(matrices.shape)
    of_offset = np.zeros((batch, parts, taps, 2, height, width))
    of_mask = np.zeros((batch, parts, taps, height, width))
    for tap, scale, corners in _taps(x, offset, mask, weight.shape[-2:], stride, padding, dilation):
        samples = _samples(corners)
        columns = np.moveaxis(samples * scale[..., None], -1, 2)
        columns = columns.reshape(batch, groups, channels, height * width)
        of_weight[..., tap] = (grad_y @ columns.swapaxes(2, 3)).sum(0)
        of_columns = matrices[..., tap].swapaxes(1, 2).copy() @ grad_y
        of_columns = np.moveaxis(of_columns.reshape(batch, parts, each, height, width), 2, -1)
        of_mask[:, :, tap] = (of_columns * samples).sum(-1)
        for corner in corners:
            at = tuple(axis[corner.counts] for axis in corner.at)
            np.add.at(of_x, at, (of_columns * (scale * corner.weight)[..., None])[corner.counts])
            of_corner = (of_columns * corner.slope_values).sum(-1)
            for axis, slope in enumerate(corner.slopes):
                of_offset[:, :, tap, axis] += scale * slope * of_corner
    return (
        _like(x, np.moveaxis(of_x, -1, 2), x.shape),
        _like(x, of_offset, offset.shape),
        _like(x, of_weight, weight.shape),
        None if mask is None else _like(x, of_mask, mask.shape),
    )


def _matrices(weight: Array, x: Array) -> Array:
    """[G, O/G, C/G, taps]."""
    *outer, channels, height, width = weight.shape
    groups = x.shape[1] // channels if channels else 1
    shape = (groups, int(np.prod(outer)) // groups, channels, height * width)
    return weight.astype(np.float64).reshape(shape)


def _taps(
    x: Array, offset: Array, mask: Array | None, kernel: Any, stride: Any, pad: Any, dilation: Any
) -> Iterator[tuple[int, Array, list[_Corner]]]:
    """Each tap's number, mask and four corners."""
    batch, channels, *size = x.shape
    stride, dilation = np.broadcast_to(stride, 2), np.broadcast_to(dilation, 2)
    pads = pads_of(pad, np.array(size), dilation * (np.array(kernel) - 1) + 1, stride)
    taps, output = kernel[0] * kernel[1], offset.shape[2:]
    parts = offset.shape[1] // (2 * taps)
    image = np.moveaxis(x.astype(np.float64).reshape(batch, parts, channels // parts, *size), 2, -1)
    moves = offset.astype(np.float64).reshape(batch, parts, taps, 2, *output)
    scales = np.ones(moves[:, :, :, 0].shape) if mask is None else mask.astype(np.float64)
    scales = scales.reshape(batch, parts, taps, *output)
    n, part, *pixel = np.indices((batch, parts, *output))
    for tap, place in enumerate(np.ndindex(kernel)):
        row, column = (
            pixel[a] * stride[a] - pads[a][0] + place[a] * dilation[a] + moves[:, :, tap, a]
            for a in (0, 1)
        )
        inside = (row >= -1) & (row < size[0]) & (column >= -1) & (column < size[1])
        on_edge = (row == -1) | (column == -1)
        row, column = np.where(inside, row, 0), np.where(inside, column, 0)
        corners = []
        for down, right in np.ndindex(2, 2):
            i, j = np.floor(row).astype(int) + down, np.floor(column).astype(int) + right
            counts = inside & (i >= 0) & (i < size[0]) & (j >= 0) & (j < size[1])
            values = np.zeros((*counts.shape, channels // parts))
            values[counts] = image[n[counts], part[counts], i[counts], j[counts]]
            tall, wide = 1 - abs(row - i), 1 - abs(column - j)
            slopes = (2 * down - 1) * wide, (2 * right - 1) * tall
            counts &= ~on_edge
            counted = np.where(counts[..., None], values, 0)
            corners.append(_Corner((n, part, i, j), counted, values, counts, tall * wide, slopes))
        yield tap, scales[:, :, tap], corners


def _samples(corners: list[_Corner]) -> Array:
    total: Array = np.add.reduce([corner.weight[..., None] * corner.values for corner in corners])
    return total


def _like(x: Array, values: Array, shape: tuple[int, ...]) -> Array:
    return values.reshape(shape).astype(x.dtype.newbyteorder("="), order="C")
