"""An op's tiling function, and running the op on the host with the numbers that it gives."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from kachel.dsl.definition import Definition
from kachel.errors import NoTilingFunctionError
from kachel.hardware import Hardware
from kachel.ir.expr import Index, Param
from kachel.ir.nodes import cached_property, find, names_in
from kachel.ir.program import Buffer, Call, Program
from kachel.ir.scalars import Number
from kachel.ir.types import Type
from kachel.runtime import cache
from kachel.runtime.call.caller import Caller, Request
from kachel.runtime.call.host import HostCaller
from kachel.runtime.jit.code import compiles
from kachel.runtime.memory import Array, empty
from kachel.runtime.specialise import ArraySpec, Limits, Stride, VariantSpec, params_of, spec_of
from kachel.runtime.strides import axis_order
from kachel.runtime.variants import Compiler, lower

if TYPE_CHECKING:
    from kachel.lowering.pipeline import Lowering
    from kachel.plan import Plan

Data = Mapping[str, Number] | bytes | ctypes.Structure

LARGEST = 2**40 - 1
"""The limit of a dynamic value that an extent depends on."""
_C_TYPES = {"uint64_t": ctypes.c_uint64, "int64_t": ctypes.c_int64, "double": ctypes.c_double}


class TilingFunction:
    """For the calls of an op that differ from one example only in their dynamic values."""

    @compiles
    def __init__(
        self,
        caller: Caller,
        request: Request,
        dynamic: Sequence[str] | None,
        op_with: Callable[[Caller], Any],
    ) -> None:
        self._caller, self._example, self._op_with = caller, request.call, op_with
        self._program = program = _opened(request.call, dynamic, caller.definition)
        arrays = request.inputs + request.outputs
        self._orders = [
            range(len(buffer.shape)) if x is None or x.flags.c_contiguous else axis_order(x)
            for buffer, x in zip(program.inputs + program.outputs, arrays, strict=True)
        ]
        specs = tuple(map(_dense_spec, self._orders))
        self._spec = self._values_of(request.call)[0]._replace(arrays=specs)
        self._lowering = lower(program, self._spec, caller.compiler.hardware)
        self._tilings = self._lowering.tilings(request.call.values)
        self.parameters = tuple(param.name for param in program.dynamic)
        """The names of the values that the C function takes, in order."""

    @property
    @compiles
    def header(self) -> str:
        """C99 text: the struct, its constant for the example, and the function."""
        return self._tilings.header()

    @cached_property
    @compiles
    def struct(self) -> type[ctypes.Structure]:
        """The header's struct, for `ctypes`."""
        members = [(name, _C_TYPES[each.type]) for name, each in self._tilings.fields.items()]
        return type(f"{self._program.name}_tiling_data", (ctypes.Structure,), {"_fields_": members})

    @compiles
    def validate(self, data: Data) -> None:
        """Raise a `ValueError` unless a struct's numbers agree, keep the chip's rules and fit."""
        self._tilings.solution(self._numbers(data))

    @compiles
    def plan(self, data: Data) -> Plan:
        """The plan that a struct describes, with its predicted time."""
        lowering, values = self._lowered(self._numbers(data))
        return lowering.plan(self._values_of(replace(self._example, values=values))[1])

    @compiles
    def op(self, data: Data) -> Any:
        """The op with a struct's tiles, shares and offsets. It takes the shapes in that alone."""
        lowering, values = self._lowered(numbers := self._numbers(data))
        compiler = _Tiled(self, lowering, values, sorted(numbers.items()))
        return self._op_with(_TiledCaller(self._caller.definition, compiler, self._caller.bound))

    def _lowered(self, numbers: Mapping[str, Number]) -> tuple[Lowering, dict[Param, Number]]:
        lowering = self._lowering.with_schedule(self._tilings.schedule(numbers))
        sizes = {p.name: size for p, size in lowering.scheduled[1].tile_sizes.sizes.items()}
        return lowering, {p: sizes.get(p.name, x) for p, x in self._example.values.items()}

    def _values_of(self, call: Call) -> tuple[VariantSpec, list[int]]:
        return spec_of(replace(call, program=self._program), (), frozenset())

    def _numbers(self, data: Data) -> dict[str, Number]:
        names = self._tilings.fields
        if not isinstance(data, Mapping):
            if (size := memoryview(data).nbytes) != 8 * len(names):
                raise ValueError(f"the tiling data must have {8 * len(names)} bytes, not {size}")
            struct = self.struct.from_buffer_copy(data)
            return {name: getattr(struct, name) for name in names}
        for name in sorted(names.keys() ^ data.keys()):
            raise ValueError(
                f"the tiling data {'lacks' if name in names else 'cannot have'} {name}"
            )
        for name, value in data.items():
            if not isinstance(value, float if names[name].type == "double" else int):
                raise TypeError(f"{name} must be a number of type {names[name].type}: {value!r}")
        return dict(data)


def _opened(call: Call, names: Sequence[str] | None, definition: Definition) -> Program:
    """With these values dynamic, each over the whole of its range."""
    program = call.program
    # The op was checked for one value of each size that ends a recursion.
    instance = next(key for key, each in definition.checked.items() if each.program is program)
    integers = (param for param in params_of(program) if param.type is Type.INDEX)
    params = [param for param in integers if param.name not in dict(instance.constants)]
    for name in names or ():
        if name not in (known := dict.fromkeys(param.label for param in params)):
            raise ValueError(f"{name} cannot be dynamic in {program.name}; {', '.join(known)} can")
    given = (p for name in dict.fromkeys(names or ()) for p in params if p.label == name)
    if not (dynamic := program.dynamic if names is None else tuple(given)):
        raise NoTilingFunctionError(f"{program.name} has no dynamic value")
    arguments = program.inputs + program.outputs
    in_extents = names_in([*arguments, *find(program.body, Index), *find(program.body, Buffer)])

    def limits(param: Param) -> Limits:
        low, high = program.ranges.get(param, Type.INDEX.limits)
        is_size = param in program.sizes or any(param in x.shape for x in arguments)
        if is_size or param in in_extents:
            return max(low, 0 if is_size else -LARGEST), min(high, LARGEST)
        return low, high

    ranges = {param: limits(param) for param in dynamic}
    for param, (low, high) in ranges.items():
        if not low <= call.values[param] <= high:
            raise NoTilingFunctionError(f"{param.name} is beyond {LARGEST:,}")
    return replace(program, dynamic=dynamic, ranges=ranges)


class _Tiled(Compiler):
    """Has one variant: that for the `values` in a struct, with its `numbers`."""

    def __init__(
        self, function: TilingFunction, only: Lowering, values: dict[Param, Number], numbers: object
    ) -> None:
        super().__init__(function._caller.definition.origin, only.hardware, warn=False)
        self.function, self.values, self._only, self._numbers = function, values, only, numbers

    def cache_key(self, program: Program, spec: VariantSpec, hardware: Hardware) -> cache.Key:
        return *super().cache_key(program, spec, hardware), self._numbers

    def _lowering(self, program: Program, spec: VariantSpec, hardware: Hardware) -> Lowering:
        return self._only


class _TiledCaller(HostCaller):
    """Every call takes the slow path, on dense arrays with the example's order of axes."""

    compiler: _Tiled

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._check_and_run(args, kwargs, None)

    def _request_for(
        self, call: Call, outs: list[Array | None], needs_no_copy: object = None
    ) -> Request:
        tiling, program = self.compiler.function, call.program
        if program is not tiling._example.program:
            raise TypeError(f"the tiling data is for other types or ranks of {program.name}")
        for param, value in self.compiler.values.items():
            if repr(given := call.values[param]) != repr(value):
                raise ValueError(f"the tiling data is for {param.name} = {value}, not {given}")
        shapes = [*(array.shape for array in call.arrays), *call.output_shapes]
        arrays = list(map(_dense, program.inputs + program.outputs, shapes, tiling._orders))
        inputs, outputs = arrays[: len(call.arrays)], arrays[len(call.arrays) :]
        for copy, array in zip(inputs, call.arrays, strict=True):
            copy[...] = array
        return Request(call, outs, inputs, [*outputs], tiling._spec, tiling._values_of(call)[1])


def _dense_spec(order: Sequence[int]) -> ArraySpec:
    inner = dict(pairwise(order))
    return ArraySpec(tuple(Stride(dense_on=inner.get(axis)) for axis in sorted(order)), ())


def _dense(buffer: Buffer, shape: Sequence[int], order: Sequence[int]) -> Array:
    """Even an empty array has one element along each axis, where a bad subscript is sent."""
    block = empty([max(1, shape[axis]) for axis in order], buffer.type.dtype)
    part: Any = (*map(slice, shape), ...)
    view: Array = block.transpose(np.argsort(order))[part]
    return view
