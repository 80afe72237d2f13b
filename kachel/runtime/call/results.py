"""What a call returns: an array, a NumPy scalar, or a named tuple of these."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Sequence
from functools import cache
from typing import Any

from kachel.ir.program import Program
from kachel.runtime.memory import Array


def result_type(program: Program) -> type[tuple[Any, ...]] | None:
    """None if the result is the one output."""
    if len(program.outputs) < 2:
        return None
    return _named_tuple(tuple([output.label for output in program.outputs]))


def deliver(program: Program, outputs: Sequence[Array], outs: Sequence[Array | None]) -> Any:
    """The result, after copying each output that was not computed in its `out=` array."""
    arrays = list(outputs)
    for number, out in enumerate(outs):
        if out is not None and out is not arrays[number]:
            out[...] = arrays[number]
            arrays[number] = out
    results = [array if array.ndim else array[()] for array in arrays]
    kind = result_type(program)
    return tuple.__new__(kind, results) if kind else results[0]


def as_tuple(result: Any) -> tuple[Any, ...]:
    """The outputs in a result, even if there is only one."""
    return result if isinstance(result, tuple) else (result,)


@cache
def _named_tuple(names: tuple[str, ...]) -> type[tuple[Any, ...]]:
    """Pickle cannot find such a class by its name, so it is told how to make it again."""
    members = {"__slots__": (), "__reduce__": lambda self: (_unpickle, (names, tuple(self)))}
    return type("Outputs", (namedtuple("Outputs", names, rename=True),), members)


def _unpickle(names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return tuple.__new__(_named_tuple(names), values)
