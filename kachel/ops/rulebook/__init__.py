"""Rulebooks: which input row meets which output row of a sparse convolution, at which tap."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kachel.dsl.sizes import Shape
from kachel.hardware import Hardware
from kachel.ops.arguments import MAX_OPTION, PerAxis, array, choice, integer
from kachel.ops.rulebook.options import checked_kernel, checked_search
from kachel.ops.rulebook.search import MAX_AXES, rules_op
from kachel.ops.sources import hardware_key
from kachel.runtime.memory import Array
from kachel.runtime.op import Target
from kachel.runtime.tensors import takes_tensors
from kachel.runtime.tensors.replay import Constant
from kachel.runtime.tensors.views import Views, as_tensor

BLOCK = 512
"""Output rows in one task. A larger block reuses each tap's weights more, but gives fewer tasks."""


class Groups(NamedTuple):
    """The pairs in CSR form, bucketed by tap and then by the block of their target row."""

    starts: Array
    sources: Array
    targets: Array


@dataclass(frozen=True, eq=False)
class _Side:
    """The inputs or the outputs of some pairs."""

    pairs: Array
    """An input, an output and a tap in each row."""
    column: int
    taps: int
    hardware: str | Hardware
    count: int
    coords: Array | None = None
    shape: Shape | None = None

    @cached_property
    def groups(self) -> Groups:
        """The pairs bucketed for a convolution that writes this side."""
        group = rules_op("group_pairs", self.hardware)
        return Groups(*group(self.pairs, side=self.column, M=self.count, K=self.taps, block=BLOCK))

    @cached_property
    def segments(self) -> Groups:
        """The pairs bucketed by row, for a pooling that writes this side."""
        group = rules_op("group_pairs", self.hardware)
        return Groups(*group(self.pairs, side=self.column, M=self.count, K=1, block=1))


@dataclass(frozen=True, eq=False, repr=False)
class Rulebook(Constant):
    """Made by `sparse_rulebook` or from pairs, for any number of layers and gradients."""

    kernel_size: Shape
    _inputs: _Side
    _outputs: _Side

    @property
    def num_inputs(self) -> int:
        return self._inputs.count

    @property
    def num_outputs(self) -> int:
        return self._outputs.count

    @property
    def num_pairs(self) -> int:
        return len(self._outputs.pairs)

    @property
    def out_coords(self) -> Array | None:
        """A row for each output. Like `out_shape`, it is None in a rulebook made from pairs."""
        return self._outputs.coords

    @property
    def out_shape(self) -> Shape | None:
        return self._outputs.shape

    @property
    def pairs(self) -> Array:
        """i32 [num_pairs, 3]: an input, an output and a tap in each row. Do not change it."""
        pairs = self._inputs.pairs
        return pairs[:, [1, 0, 2]] if self._inputs.column else pairs

    @property
    def groups(self) -> Groups:
        """The pairs as the kernels take them, from inputs to outputs. They are sorted once."""
        return self._outputs.groups

    @property
    def segments(self) -> Groups:
        """The pairs with one bucket for each output, whatever their taps."""
        return self._outputs.segments

    def inverse(self) -> Rulebook:
        """The same pairs at the same taps, with the inputs and the outputs swapped."""
        return Rulebook(self.kernel_size, self._outputs, self._inputs)

    def __repr__(self) -> str:
        return (
            f"<Rulebook: kernel {self.kernel_size}, {self.num_inputs} inputs, "
            f"{self.num_outputs} outputs, {self.num_pairs} pairs>"
        )

    @classmethod
    @takes_tensors
    def from_pairs(
        cls,
        pairs: Array,
        *,
        num_inputs: int,
        num_outputs: int,
        kernel_size: PerAxis,
        hardware: Target = "host",
    ) -> Rulebook:
        """From a copy of `pairs`, which has an input, an output and a tap in each row."""
        kernel, pairs = checked_kernel(kernel_size), _integers("pairs", pairs, 2)
        counts = integer("num_inputs", num_inputs, 0), integer("num_outputs", num_outputs, 0)
        if pairs.shape[1] != 3:
            raise ValueError(f"pairs must have shape [P, 3], not {pairs.shape}")
        limits = *counts, math.prod(kernel)
        if (is_bad := (pairs < 0) | (pairs >= limits)).any():
            row = int(is_bad.argmax()) // 3
            raise ValueError(
                f"row {row} of pairs, {pairs[row].tolist()}, must hold an input, an output and a "
                f"tap below {limits} and not negative"
            )
        return cls._without_coords(pairs.astype(np.int32, order="C"), *counts, kernel, hardware)

    @classmethod
    @takes_tensors
    def from_sorted_pairs(
        cls,
        former_sorted_indices: Array,
        indices_offset: Array,
        *,
        num_inputs: int,
        kernel_size: PerAxis,
        hardware: Target = "host",
    ) -> Rulebook:
        """From DrivingSDK's arrays, where a pair's id is `input * taps + tap`.

        Output `j` has the ids `former_sorted_indices[indices_offset[j] : indices_offset[j + 1]]`.
        """
        kernel, key = checked_kernel(kernel_size), hardware_key(hardware)
        inputs, taps = integer("num_inputs", num_inputs, 0), math.prod(kernel)
        ids = _integers("former_sorted_indices", former_sorted_indices, 1)
        offsets = _integers("indices_offset", indices_offset, 1)
        _check_offsets(offsets, len(ids))
        used = ids[offsets[0] : offsets[-1]]
        if len(used) and not 0 <= int(used.min()) <= int(used.max()) < inputs * taps:
            at = int(offsets[0]) + int(np.argmax((used < 0) | (used >= inputs * taps)))
            raise ValueError(
                f"former_sorted_indices[{at}] must be an id below {inputs * taps} "
                f"({inputs} inputs at {taps} taps) and not negative, not {ids[at]}"
            )
        pairs = rules_op("unpack_ids", key)(used.astype(np.int64), offsets.astype(np.int64), K=taps)
        return cls._without_coords(pairs, inputs, len(offsets) - 1, kernel, key)

    @classmethod
    def _without_coords(
        cls, pairs: Array, inputs: int, outputs: int, kernel: Shape, hardware: Target
    ) -> Rulebook:
        taps, key = math.prod(kernel), hardware_key(hardware)
        return cls(kernel, _Side(pairs, 0, taps, key, inputs), _Side(pairs, 1, taps, key, outputs))


def sparse_rulebook(
    coords: Array,
    spatial_shape: PerAxis,
    kernel_size: PerAxis,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    submanifold: bool = False,
    transposed: bool = False,
    output_padding: PerAxis = 0,
    allow_duplicates: bool = False,
    hardware: Target = "host",
) -> Rulebook:
    """The pairs with `input = output * stride - padding + tap * dilation` among some points.

    A row of `coords` is a batch and one to four coordinates. The outputs are the cells that some
    point reaches, in ascending order. With `submanifold` they are the points themselves, in their
    own order, and the kernel is centred whatever the `padding`. With `transposed`, the input and
    the output change places in the formula.
    """
    views = Views("sparse_rulebook")
    coords = _integers("coords", views.of(coords, "coords"), 2)
    axes = coords.shape[1] - 1
    if not 1 <= axes <= MAX_AXES:
        raise ValueError(
            f"coords must have a batch and 1 to {MAX_AXES} coordinates in each row, "
            f"not shape {coords.shape}"
        )
    window = spatial_shape, kernel_size, stride, padding, dilation
    kind = submanifold, transposed, output_padding
    search = checked_search(axes, *window, *kind, hardware_key(hardware))
    choice("allow_duplicates", allow_duplicates, (False,) if submanifold else (False, True))
    fits = np.can_cast(coords.dtype, np.int32) and max(search.out_shape) <= MAX_OPTION
    coords = coords.astype(np.int32 if fits else np.int64, order="C")
    if submanifold:
        pairs, out_coords = search.submanifold(coords), coords
    else:
        pairs, out_coords = search.regular(coords, allow_duplicates)
    if views.saw_torch:
        coords, out_coords = as_tensor(coords), as_tensor(out_coords)
    taps, key = math.prod(search.kernel), search.hardware
    return Rulebook(
        search.kernel,
        _Side(pairs, 0, taps, key, len(coords), coords, search.shape),
        _Side(pairs, 1, taps, key, len(out_coords), out_coords, search.out_shape),
    )


def _integers(name: str, value: object, rank: int) -> Array:
    result = array(name, value)
    if result.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {result.dtype.name}")
    if result.ndim != rank:
        expected = "one axis" if rank == 1 else f"{rank} axes"
        raise ValueError(f"{name} must have {expected}, not shape {result.shape}")
    return result


def _check_offsets(offsets: Array, ids: int) -> None:
    if not 1 <= len(offsets) <= MAX_OPTION:
        raise ValueError(
            f"indices_offset must have an entry for each output and one more, from 1 to "
            f"{MAX_OPTION} in all, not {len(offsets)}"
        )
    if (falls := offsets[1:] < offsets[:-1]).any():
        at = int(falls.argmax()) + 1
        raise ValueError(
            f"indices_offset must not decrease, but entry {at} is {offsets[at]}, "
            f"after {offsets[at - 1]}"
        )
    if offsets[0] < 0 or int(offsets[-1]) > ids:
        raise ValueError(
            f"indices_offset must lie between 0 and {ids}, the length of former_sorted_indices, "
            f"not between {offsets[0]} and {offsets[-1]}"
        )
