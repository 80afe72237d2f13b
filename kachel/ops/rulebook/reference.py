"""Rulebooks, found one tap at a time by comparing coordinates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from kachel.runtime.memory import Array


@dataclass(frozen=True)
class Rulebook:
    inputs: Array
    taps: Array
    outputs: Array
    """With `inputs` and `taps`, one entry for each pair."""
    num_inputs: int
    num_outputs: int
    in_coords: Array | None = None
    out_coords: Array | None = None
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
        former_sorted_indices: Array,
        indices_offset: Array,
        *,
        num_inputs: int,
        kernel_size: Any,
    ) -> Rulebook:
        offsets = indices_offset.astype(np.int64)
        ids = former_sorted_indices[offsets[0] : offsets[-1]].astype(np.int64)
        inputs, taps = np.divmod(ids, np.prod(kernel_size) ** (1 if np.ndim(kernel_size) else 3))
        outputs = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        return cls(inputs, taps, outputs, num_inputs, len(offsets) - 1)


def sparse_rulebook(
    coords: Array,
    spatial_shape: Any,
    kernel_size: Any,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    submanifold: bool = False,
    transposed: bool = False,
    output_padding: Any = 0,
    allow_duplicates: bool = False,
) -> Rulebook:
    coords = coords.astype(np.int64)
    axes = coords.shape[1] - 1
    shape, kernel = np.broadcast_to(spatial_shape, axes), np.broadcast_to(kernel_size, axes)
    window = np.multiply(dilation, kernel - 1) + 1
    padding = window // 2 if submanifold else np.asarray(padding)
    if transposed:
        out_shape = (shape - 1) * stride - 2 * padding + window + output_padding
    else:
        out_shape = (shape + 2 * padding - window) // stride + 1

    reached = []
    for tap, position in enumerate(np.ndindex(*kernel)):
        shift = np.multiply(position, dilation) - padding
        if transposed:
            cells, rest = coords[:, 1:] * stride + shift, 0
        else:
            cells, rest = np.divmod(coords[:, 1:] - shift, stride)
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


def _distinct_rows(rows: Array) -> tuple[Array, Array]:
    """In ascending order, with the number of each row among them. `np.unique` is much slower."""
    order = np.lexsort(rows.T[::-1])
    is_new = np.diff(rows[order], axis=0, prepend=-1).any(axis=1)
    numbers = np.empty_like(order)
    numbers[order] = np.cumsum(is_new) - 1
    return rows[order[is_new]], numbers
