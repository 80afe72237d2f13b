"""Checking the arguments of a call. `host.py` and `gpu.py` run it."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kachel.dsl.binding import bind_call, refuse_masked
from kachel.dsl.definition import Definition
from kachel.ir.program import Buffer, Call, Role
from kachel.runtime.memory import Array
from kachel.runtime.specialise import VariantSpec, spec_of
from kachel.runtime.strides import copy_of, is_usable, may_overlap, may_overlap_itself
from kachel.runtime.tensors.views import Args, Kwargs
from kachel.runtime.variants import Compiler


class Request(NamedTuple):
    """The checked arguments of a call."""

    call: Call
    outs: list[Array | None]
    inputs: list[Array]
    outputs: list[Array | None]
    """With `inputs`, what compiled code can take. None is an output to allocate."""
    spec: VariantSpec
    params: list[int]


class Caller(ABC):
    """Calls a definition with some arguments bound."""

    def __init__(self, definition: Definition, compiler: Compiler, bound: Kwargs) -> None:
        self.definition, self.compiler, self.bound = definition, compiler, bound
        free = [each for name, each in definition.signature.parameters.items() if name not in bound]
        self.signature = inspect.Signature(free)
        self._positional = [each.name for each in free if each.kind != each.KEYWORD_ONLY]
        self._bound_inputs = frozenset(
            x for x in definition.input_names if bound.get(x) is not None
        )

    @abstractmethod
    def function(self) -> Callable[..., Any]:
        """What a call of the op runs. It takes tensors, and replays calls that it has seen."""

    def checked(self, args: Args, kwargs: Kwargs) -> tuple[Call, list[Array | None]]:
        """The call, and the array that `out=` gives for each output."""
        definition = self.definition
        if len(args) > len(self._positional):
            takes = f"it takes {len(self._positional)} by position ({', '.join(self._positional)})"
            raise TypeError(f"{definition.name}: too many arguments: {takes}, not {len(args)}")
        named = {**self.bound, **dict(zip(self._positional, args, strict=False))}
        for name in named.keys() & kwargs.keys():
            reason = "is already bound" if name in self.bound else "is given twice"
            raise TypeError(f"{definition.name}: the argument {name!r} {reason}")
        named.update(kwargs)
        out = None if "out" in definition.signature.parameters else named.pop("out", None)
        call = bind_call(definition, (), named)
        outs = _checked_outs(call, out)
        if definition.updated_names or out is not None:
            _refuse_overlaps(call, outs, named)
        return call, outs

    def named(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        """The arguments of a call by name. Nothing is checked."""
        return dict(zip(self._positional, args, strict=False), **kwargs)

    def updated(self, args: Args, kwargs: Kwargs) -> list[Any]:
        """What a call passes for the `inout` inputs."""
        if not (names := self.definition.updated_names):
            return []
        return [value for name, value in self.named(args, kwargs).items() if name in names]

    def request(self, args: Args, kwargs: Kwargs) -> Request:
        return self._request_for(*self.checked(args, kwargs))

    def _request_for(
        self,
        call: Call,
        outs: list[Array | None],
        needs_no_copy: Callable[[Array], bool] = is_usable,
    ) -> Request:
        inputs = [array if needs_no_copy(array) else copy_of(array) for array in call.arrays]
        outputs = [out if out is not None and needs_no_copy(out) else None for out in outs]
        spec, params = spec_of(call, [*inputs, *outputs], self._bound_inputs)
        return Request(call, outs, inputs, outputs, spec, params)


def _checked_outs(call: Call, out: Any) -> list[Array | None]:
    """For each output, the array that `out=` gives for it, if any."""
    outputs = call.program.outputs
    if out is None:
        return [None] * len(outputs)
    outs = list(out) if isinstance(out, tuple) else [out]
    if len(outs) != len(outputs):
        if not outputs:
            raise TypeError(f"{call.program.name} has no outputs, so it takes no out=")
        names = ", ".join(output.label for output in outputs)
        raise TypeError(f"out= must be a tuple with an array or None for each of: {names}")
    for buffer, shape, array in zip(outputs, call.output_shapes, outs, strict=True):
        if array is None:
            continue
        subject, dtype = f"out= for {buffer.label}", buffer.type.dtype
        if not isinstance(array, np.ndarray):
            raise TypeError(f"{subject} must be a NumPy array, not {type(array).__name__}")
        refuse_masked(subject, array)
        if array.dtype not in (dtype, dtype.newbyteorder()):
            raise TypeError(f"{subject} must have type {dtype}, not {array.dtype}")
        if array.shape != shape:
            raise ValueError(f"{subject} must have shape {shape}, not {array.shape}")
        if not array.flags.writeable:
            raise ValueError(f"{subject} is read-only")
    return outs


def _refuse_overlaps(call: Call, outs: Sequence[Array | None], named: Kwargs) -> None:
    """An array that is written shares no byte with another argument, nor between its elements."""
    program = call.program
    inputs = [
        (buffer, given if isinstance(given := named.get(buffer.name), np.ndarray) else converted)
        for buffer, converted in zip(program.inputs, call.arrays, strict=True)
    ]
    earlier: list[tuple[Buffer, Array]] = []
    pairs = [*inputs, *zip(program.outputs, outs, strict=True)]
    for buffer, array in sorted(pairs, key=lambda pair: pair[0].role is not Role.INPUT):
        if array is None:
            continue
        if buffer.role is not Role.INPUT:
            is_out = buffer.role is Role.OUTPUT
            subject = f"out= for {buffer.label}" if is_out else f"{program.name}: {buffer.label}"
            if may_overlap_itself(array):
                raise ValueError(f"{subject} may overlap itself: its strides are {array.strides}")
            for other, other_array in earlier:
                if may_overlap(array, other_array):
                    way_out = "" if is_out else ", and is inout; pass a copy of one of them"
                    raise ValueError(f"{subject} overlaps {other.label}{way_out}")
        earlier.append((buffer, array))
