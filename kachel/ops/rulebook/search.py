"""Finds the pairs of a sparse convolution, by sorting and merging 64-bit keys."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from kachel.dsl.sizes import Shape
from kachel.hardware import Hardware
from kachel.ir.expr import ceil_div
from kachel.ops.arguments import MAX_OPTION
from kachel.ops.sources import library_op
from kachel.runtime import Op
from kachel.runtime.memory import Array

MAX_AXES = 4
_MAX_CELLS = 2**63 - 1
_CELLS_PER_TASK = 1 << 13
"""About how many cells one task of the neighbour search probes: its points times the taps."""
_MAX_TASKS_PER_CALL = 99
"""Bounds the output buffer of a call, which must hold a pair for every cell probed."""


def rules_op(name: str, hardware: str | Hardware) -> Op:
    return library_op("rulebook/sparse_rules.tile", name, hardware)


@dataclass(frozen=True)
class Search:
    """The grid and the window of one rulebook."""

    shape: Shape
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    hardware: str | Hardware
    output_padding: Shape | None = None
    """None unless the convolution is transposed."""

    @property
    def out_shape(self) -> Shape:
        if self.output_padding is not None:
            window = self.kernel, self.dilation, self.stride, self.padding, self.output_padding
            return tuple(
                (size - 1) * step + gap * (taps - 1) + 1 - 2 * pad + extra
                for size, taps, gap, step, pad, extra in zip(self.shape, *window, strict=True)
            )
        axes = zip(self._padded, self.kernel, self.dilation, self.stride, strict=True)
        return tuple((size - gap * (taps - 1) - 1) // step + 1 for size, taps, gap, step in axes)

    @property
    def _padded(self) -> Shape:
        return tuple(size + 2 * pad for size, pad in zip(self.shape, self.padding, strict=True))

    def submanifold(self, coords: Array) -> Array:
        """The pairs whose outputs are the points themselves."""
        keys, rows = self._sorted_keys(coords)
        rows = rows.astype(np.int32)
        *lines, taps = self.kernel
        units = _key_strides(self._padded)[1:]
        positions = np.indices((*lines, 1), np.int64).reshape(len(units), -1).T
        distances = (positions[: len(positions) // 2 + 1] * self.dilation - self.padding) @ units
        run = ceil_div(_CELLS_PER_TASK, math.prod(self.kernel))
        runs = min(ceil_div(len(keys), run), _MAX_TASKS_PER_CALL)
        find = rules_op("find_neighbours", self.hardware)
        options = {"RUNS": runs, "run": run, "taps": taps, "dilation": self.dilation[-1]}
        found = [np.empty((0, 3), np.int32)]
        for start in range(0, len(keys), run * _MAX_TASKS_PER_CALL):
            pairs, counts = find(keys, rows, distances, start, **options)
            used = zip(pairs, counts.tolist(), strict=True)
            found.append(np.concatenate([own[:count] for own, count in used]))
        return found[1] if len(found) == 2 else np.concatenate(found)

    def regular(self, coords: Array, allow_duplicates: bool) -> tuple[Array, Array]:
        """The pairs of every window that holds a point, and the outputs' coordinates."""
        (self._keys if allow_duplicates else self._sorted_keys)(coords)
        transposed = self.output_padding is not None
        window = {
            name: _four_axes(getattr(self, name)) for name in ("kernel", "stride", "dilation")
        }
        # The taps that reach an output from one point are evenly spaced.
        axes = zip(self.kernel, self.stride, self.dilation, strict=True)
        most = math.prod(
            taps if transposed else ceil_div(taps * math.gcd(step, gap), step)
            for taps, step, gap in axes
        )
        padding, shape = _vector(*_four_axes(self.padding, 0)), _four_axes(self.out_shape)
        grid = _vector(*shape), _key_strides(shape)
        keys, ids, count = rules_op("reached_cells", self.hardware)(
            coords, padding, *grid, **window, transposed=transposed, most=most
        )
        keys, ids = _sort(keys[:count], ids[:count])
        number = rules_op("number_outputs", self.hardware)
        pairs, samples, count = number(keys, ids, K=math.prod(self.kernel))
        _check_rows("outputs", count)
        locate = rules_op("output_coords", self.hardware)
        return pairs, locate(coords, samples[:count], padding, **window, transposed=transposed)

    def _keys(self, coords: Array) -> Array:
        """The points' keys in the padded grid."""
        _check_rows("inputs", len(coords))
        largest = max(self._padded, self.out_shape, key=math.prod)
        batches = _MAX_CELLS // math.prod(largest)
        if not batches:
            raise ValueError(
                f"spatial_shape must have under 2^63 cells with its padding, not {largest}"
            )
        keys: Array = rules_op("point_keys", self.hardware)(
            coords,
            _vector(batches, *self.shape),
            _vector(0, *self.padding),
            _key_strides(self._padded),
        )
        if keys.min(initial=0) < 0:
            row = keys.argmin()
            raise ValueError(
                f"row {row} of coords, {coords[row].tolist()}, is outside the grid: it must have "
                f"a batch from 0 to {batches - 1} and lie within spatial_shape {self.shape}"
            )
        return keys

    def _sorted_keys(self, coords: Array) -> tuple[Array, Array]:
        """The keys in ascending order, and the row of each."""
        keys, rows = self._keys(coords), np.arange(len(coords), dtype=np.int64)
        if (keys[1:] > keys[:-1]).all():
            return keys, rows
        keys, rows = _sort(keys, rows)
        if (repeats := keys[1:] == keys[:-1]).any():
            first, second = rows[repeats.argmax() :][:2]
            raise ValueError(
                f"row {second} of coords, {coords[second].tolist()}, duplicates row {first}"
            )
        return keys, rows


def _sort(keys: Array, values: Array) -> tuple[Array, Array]:
    """A stable key-value sort, in place. The values must ascend, and nothing may be negative.

    It packs each key and value into one word if they fit, which is much faster than `argsort`.
    """
    if not len(keys):
        return keys, values
    bits = int(values[-1]).bit_length()
    if int(keys.max()).bit_length() + bits > 63:
        order = keys.argsort(kind="stable")
        return keys[order], values[order]
    keys <<= bits
    keys |= values
    keys.sort()
    np.bitwise_and(keys, (1 << bits) - 1, out=values)
    keys >>= bits
    return keys, values


def _four_axes(values: Shape, fill: int = 1) -> Shape:
    return (fill,) * (MAX_AXES - len(values)) + values


def _vector(*values: int) -> Array:
    return np.array(values, np.int64)


def _key_strides(shape: Shape) -> Array:
    """The row-major strides of the batch and of the spatial axes, which linearise a cell."""
    return _vector(*(math.prod(shape[axis:]) for axis in range(len(shape) + 1)))


def _check_rows(side: str, count: int) -> None:
    if count > MAX_OPTION:
        raise ValueError(f"a rulebook must have at most {MAX_OPTION} {side}, not {count}")
