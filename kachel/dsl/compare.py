"""Judge an op's outputs against its NumPy reference.

Floats must have NaN and infinity in the same places, and each may otherwise be off by a few ulps,
plus what `rounding.py` shows that the errors which the language allows can do to it. Integers and
bools must be equal, unless such errors move them too, as they do the `argmax` of nearly equal sums.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, starmap

import numpy as np

from kachel.dsl.evaluator import evaluate
from kachel.dsl.evaluator.arithmetic import Array
from kachel.dsl.evaluator.sizes import large_tiles, small_tiles
from kachel.dsl.printing import silenced
from kachel.dsl.rounding import MARGIN, disturb, float_limits, has_jumps
from kachel.ir.expr import Param
from kachel.ir.nodes import deep_recursion
from kachel.ir.program import Buffer, Call
from kachel.ir.types import Type

Reference = tuple[Mapping[Param, int], Sequence[Array]]
"""Tile sizes, and the outputs that they give."""

_MAX_DISTURBED_RUNS = 16
_PIECE = 2**13
_RUN_TIME_FAULTS = (IndexError, ValueError, ZeroDivisionError)


def check_outputs(call: Call, got: Sequence[Array]) -> float:
    """`got` has the outputs, then the updated arrays. `call` has those as they were before."""
    return Judge(call).check(got)


@silenced()
def _results(call: Call, tiles: Mapping[Param, int]) -> list[Array]:
    """What is compared: the outputs, and then updated copies of the `inout` arrays."""
    inputs = dict(zip(call.program.inputs, call.arrays, strict=True))
    copies = {buffer: np.array(inputs[buffer]) for buffer in call.program.updated}
    outputs = evaluate(replace(call, arrays=tuple((inputs | copies).values())), tiles)
    return list(map(_parts, [*outputs, *copies.values()]))


def _parts(array: Array) -> Array:
    """In this machine's byte order, with complex numbers as floats along a last axis of 2."""
    array = np.asarray(array)
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


class Judge:
    """Evaluates the reference of a call once, for any number of results.

    Raises AssertionError if the reference gives something else with small, uneven tiles.
    """

    @deep_recursion()
    def __init__(self, call: Call) -> None:
        large, small = large_tiles(call), small_tiles(call)
        self._program, self._expected = call.program, _results(call, large)
        references: list[Reference] = [(large, self._expected)]
        self._complaint = partial(_complaint, jumps=has_jumps(call.program.body))
        self._runs = _spreads(call, references)
        self._spreads = next(self._runs)
        if small == large:
            return
        sizes = f"{_show(small)} against {_show(large)}"
        heading = f"the result of {call.program.name} depends on its tile sizes: {sizes}"
        try:
            references.insert(0, (small, _results(call, small)))
        except _RUN_TIME_FAULTS as error:
            raise AssertionError(f"{heading}\n{error}") from error
        self._require(heading, references[0][1])

    @deep_recursion()
    def check(self, got: Sequence[Array]) -> float:
        """The largest error, relative to the largest element of its output.

        Raises AssertionError, with the worst element, if `got` is not what the reference gives.
        """
        self._require(f"{self._program.name} differs from its NumPy reference", got)
        with np.errstate(all="ignore"):
            return max(map(relative_error, got, self._expected), default=0.0)

    @np.errstate(all="ignore")
    def _require(self, heading: str, got: Sequence[Array]) -> None:
        outputs = [buffer.parts for buffer in (*self._program.outputs, *self._program.updated)]
        arrays = list(map(_parts, got))
        while True:
            each = zip(outputs, arrays, self._expected, self._spreads, strict=True)
            complaint = next(filter(None, starmap(self._complaint, each)), None)
            if complaint is None:
                return
            if next(self._runs, None) is None:
                raise AssertionError(f"{heading}\n  {complaint}")


def _show(tiles: Mapping[Param, int]) -> str:
    return ", ".join(f"{size.label} = {value}" for size, value in tiles.items())


def _spreads(call: Call, references: Sequence[Reference]) -> Iterator[list[Array]]:
    """How far rounding has been seen to move each element: at first not at all, then after runs."""
    spreads = [np.zeros(array.shape) for array in references[0][1]]
    yield spreads
    for seed, (tiles, clean) in zip(range(_MAX_DISTURBED_RUNS), cycle(references)):
        body = disturb(call.program.body, seed)
        if body == call.program.body:
            return
        try:
            disturbed = _results(replace(call, program=replace(call.program, body=body)), tiles)
        except _RUN_TIME_FAULTS:
            continue
        for arrays in zip(spreads, disturbed, clean, strict=True):
            for spread, one, other in _pieces(*arrays):
                np.maximum(spread, _finite(_distance(one, other)), out=spread)
        yield spreads


def _complaint(
    output: Buffer, got: Array, expected: Array, spread: Array, *, jumps: bool
) -> str | None:
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return (
            f"{output.label} is {got.dtype}{list(got.shape)}, "
            f"not {expected.dtype}{list(expected.shape)}"
        )
    # A few runs can miss an element's jump, so each is then allowed the usual spread as well.
    moved = spread[spread > 0] if jumps else np.empty(0)
    usual = float(np.median(moved, overwrite_input=True)) if moved.size else 0

    def tolerance(value: Array, spread: Array) -> Array:
        return np.asarray(_few_ulps(output.type, value) + MARGIN * spread + usual)

    def excess(one: Array, other: Array, spread: Array) -> Array:
        """Over 1 for an element that is wrong, and greater the worse it is."""
        if output.type.is_float:
            return np.asarray(_distance(one, other) / tolerance(other, spread))
        distance = _distance(one, other)
        is_wrong = (one != other) & ((spread == 0) | (distance > MARGIN * spread + usual))
        return np.asarray(is_wrong * (2 + distance))

    if all(excess(*piece).max() <= 1 for piece in _pieces(got, expected, spread)):
        return None
    excesses = np.concatenate([excess(*piece) for piece in _pieces(got, expected, spread)])
    worst = np.unravel_index(excesses.argmax(), got.shape)
    element = output.label + (str(list(map(int, worst))) if worst else "")
    claim = f"{element} is {got[worst]!s}, not {expected[worst]!s}"
    if output.type.is_float:
        claim += f" to within {tolerance(expected[worst], spread[worst]):.2g}"
    return f"{claim}; elements wrong: {(excesses > 1).sum():,} of {got.size:,}"


def _few_ulps(type: Type, value: Array) -> Array:
    """One of a narrow type and four of another, plus room for products that underflow."""
    spacing, least = float_limits(type)
    wide_spacing, wide_least = float_limits(type.wide)
    magnitude = _finite(np.abs(value.astype(np.float64))) + least
    return np.asarray((spacing + 3 * wide_spacing) * magnitude + wide_least)


def _pieces(*arrays: Array) -> Iterator[list[Array]]:
    """Short runs of the elements of arrays of one shape. They are views of those in C order."""
    flats = [array.reshape(-1) for array in map(np.asarray, arrays)]
    for start in range(0, flats[0].size, _PIECE):
        yield [flat[start : start + _PIECE] for flat in flats]


def _distance(one: Array, other: Array) -> Array:
    """Nothing between equal infinities or two NaNs; infinite between a NaN and anything else."""
    one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
    is_same = (one == other) | (np.isnan(one) & np.isnan(other))
    distance = np.abs(one - other)
    return np.where(is_same, 0, np.where(np.isnan(distance), np.inf, distance))


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)


def relative_error(got: Array, expected: Array) -> float:
    error = largest = 0.0
    for one, other in _pieces(_parts(got), _parts(expected)):
        error = max(error, _distance(one, other).max())
        largest = max(largest, np.abs(_finite(other.astype(np.float64))).max())
    return float(error / (largest or 1))
