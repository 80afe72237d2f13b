"""Sparse 3-D convolution, one tap at a time. It finds its pairs by comparing coordinates."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Rulebook:
    inputs: NDArray[Any]
    taps: NDArray[Any]
    outputs: NDArray[Any]
    """With `inputs` and `taps`, one entry for each pair."""
    num_inputs: int
    num_outputs: int
    in_coords: NDArray[Any] | None = None
    out_coords: NDArray[Any] | None = None
    in_shape: tuple[int, ...] | None = None
    out_shape: tuple[int, ...] | None = None

    def inverse(self) -> Rulebook:
        return Rulebook(
            self.outputs,
            self.taps,
            self.inputs,
            self.num_outputs,
            self.num_inputs,
            self.out_coords,
            self.in_coords,
            self.out_shape,
            self.in_shape,
        )

    @classmethod
    def from_sorted_pairs(
        cls,
        former_sorted_indices: NDArray[Any],
        indices_offset: NDArray[Any],
        *,
        num_inputs: int,
        kernel_size: Any,
    ) -> Rulebook:
        offsets = indices_offset.astype(np.int64)
        ids = former_sorted_indices[offsets[0] : offsets[-1]].astype(np.int64)
        inputs, taps = np.divmod(ids, np.broadcast_to(kernel_size, 3).prod())
        outputs = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        return cls(inputs, taps, outputs, num_inputs, len(offsets) - 1)


def sparse_rulebook(
    coords: NDArray[Any],
    spatial_shape: Any,
    kernel_size: Any,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    submanifold: bool = False,
) -> Rulebook:
    coords = coords.astype(np.int64)
    shape, kernel = np.broadcast_to(spatial_shape, 3), np.broadcast_to(kernel_size, 3)
    window = np.multiply(dilation, kernel - 1) + 1
    padding = window // 2 if submanifold else np.asarray(padding)
    out_shape = (shape + 2 * padding - window) // stride + 1

    reached = []
    for tap, position in enumerate(np.ndindex(*kernel)):
        cells, rest = np.divmod(coords[:, 1:] + padding - np.multiply(position, dilation), stride)
        (rows,) = np.nonzero(((rest == 0) & (cells >= 0) & (cells < out_shape)).all(axis=1))
        reached.append(
            np.column_stack([rows, np.full_like(rows, tap), coords[rows, 0], cells[rows]])
        )
    table = np.concatenate(reached)
    inputs, taps, wanted = table[:, 0], table[:, 1], table[:, 2:]

    if submanifold:
        cells, numbers = _distinct_rows(np.concatenate([coords, wanted]))
        row_of_cell = np.full(len(cells), -1)
        row_of_cell[numbers[: len(coords)]] = np.arange(len(coords))
        out_coords, outputs = coords, row_of_cell[numbers[len(coords) :]]
    else:
        out_coords, outputs = _distinct_rows(wanted)
    kept = outputs >= 0
    return Rulebook(
        inputs[kept],
        taps[kept],
        outputs[kept],
        len(coords),
        len(out_coords),
        coords,
        out_coords,
        tuple(shape.tolist()),
        tuple(out_shape.tolist()),
    )


def _distinct_rows(rows: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """In ascending order, with the number of each row among them. `np.unique` is much slower."""
    order = np.lexsort(rows.T[::-1])
    is_new = np.diff(rows[order], axis=0, prepend=-1).any(axis=1)
    numbers = np.empty_like(order)
    numbers[order] = np.cumsum(is_new) - 1
    return rows[order[is_new]], numbers


def sparse_conv3d(
    features: NDArray[Any], weight: NDArray[Any], rules: Rulebook, bias: NDArray[Any] | None = None
) -> NDArray[Any]:
    """Computes in f64, and rounds to the type of `features` at the end."""
    y = np.zeros((rules.num_outputs, weight.shape[4]))
    with np.errstate(invalid="ignore", over="ignore"):
        for matrix, inputs, outputs in _by_tap(weight, rules):
            _add_rows(y, outputs, features[inputs].astype(np.float64) @ matrix)
        if bias is not None:
            y += bias.astype(np.float64)
        return y.astype(features.dtype.newbyteorder("="))


def sparse_conv3d_grad(
    features: NDArray[Any], weight: NDArray[Any], grad_out: NDArray[Any], rules: Rulebook
) -> tuple[NDArray[Any], NDArray[Any]]:
    dtype = features.dtype.newbyteorder("=")
    grad_features, grad_weight = np.zeros(features.shape), []
    with np.errstate(invalid="ignore", over="ignore"):
        for matrix, inputs, outputs in _by_tap(weight, rules):
            grads = grad_out[outputs].astype(np.float64)
            _add_rows(grad_features, inputs, grads @ matrix.T)
            grad_weight.append(features[inputs].astype(np.float64).T @ grads)
        return grad_features.astype(dtype), np.reshape(grad_weight, weight.shape).astype(dtype)


def _by_tap(weight: NDArray[Any], rules: Rulebook) -> Iterator[tuple[NDArray[Any], ...]]:
    matrices = weight.astype(np.float64).reshape(math.prod(weight.shape[:3]), *weight.shape[3:])
    for tap, matrix in enumerate(matrices):
        own = rules.taps == tap
        yield matrix, rules.inputs[own], rules.outputs[own]


def _add_rows(total: NDArray[Any], rows: NDArray[Any], values: NDArray[Any]) -> None:
    if np.bincount(rows).max(initial=0) > 1:
        np.add.at(total, rows, values)
    else:
        total[rows] += values
