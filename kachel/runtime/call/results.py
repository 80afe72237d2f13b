"""What a call returns: an array, a NumPy scalar, a named tuple of these, or None."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Sequence
from functools import cache
from typing import Any

from kachel.ir.program import Call, Program, Role
from kachel.runtime.memory import Array


def result_type(program: Program) -> type[tuple[Any, ...]] | None:
    """None unless there are several outputs."""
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
    return tuple.__new__(kind, results) if kind else next(iter(results), None)


def write_back(call: Call, inputs: Sequence[Array]) -> None:
    """Update each `inout` array of which `inputs` has a copy."""
    for buffer, given, used in zip(call.program.inputs, call.arrays, inputs, strict=True):
        if buffer.role is Role.INOUT and used is not given:
            given[...] = used


def as_tuple(result: Any) -> tuple[Any, ...]:
    """The outputs in a result, even if there is only one, or none."""
    if result is None:
        return ()
    return result if isinstance(result, tuple) else (result,)


@cache
def _named_tuple(names: tuple[str, ...]) -> type[tuple[Any, ...]]:
    """Pickle cannot find such a class by its name, so it is told how to make it again."""
    members = {"__slots__": (), "__reduce__": lambda self: (_unpickle, (names, tuple(self)))}
    return type("Outputs", (namedtuple("Outputs", names, rename=True),), members)


def _unpickle(names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return tuple.__new__(_named_tuple(names), values)
