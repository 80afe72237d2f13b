"""What a call returns: an array, a NumPy scalar, or a named tuple of these."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

from kachel.dsl.program import Program
from kachel.runtime.memory import Array


def finisher(program: Program) -> Callable[..., Any] | None:
    """The function from the output arrays to the result, unless the result is the one array."""
    outputs = program.outputs
    if len(outputs) == 1:
        return None if outputs[0].shape else itemgetter(())
    kind = _named_tuple(tuple(output.label for output in outputs))
    if all(output.shape for output in outputs):
        return lambda *arrays: tuple.__new__(kind, arrays)
    return lambda *arrays: tuple.__new__(kind, [x if x.ndim else x[()] for x in arrays])


def deliver(program: Program, outputs: Sequence[Array], outs: Sequence[Array | None]) -> Any:
    """The result, after copying each output that was not computed in its `out=` array."""
    arrays = list(outputs)
    for number, out in enumerate(outs):
        if out is not None and out is not arrays[number]:
            out[...] = arrays[number]
            arrays[number] = out
    finish = finisher(program)
    return finish(*arrays) if finish else arrays[0]


@cache
def _named_tuple(names: tuple[str, ...]) -> type[tuple[Any, ...]]:
    """Pickle cannot find such a class by its name, so it is told how to make it again."""
    members = {"__slots__": (), "__reduce__": lambda self: (_unpickle, (names, tuple(self)))}
    return type("Outputs", (namedtuple("Outputs", names, rename=True),), members)


def _unpickle(names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return tuple.__new__(_named_tuple(names), values)
