"""From the Python arguments of a call to its types, sizes and attributes."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from kachel.dsl import limits, sizes
from kachel.dsl.deep_stack import on_deep_stack
from kachel.dsl.definition import Definition, Instance, Types, type_for_number
from kachel.errors import counted, suggestion
from kachel.ir.nodes import deep_recursion
from kachel.ir.program import Attribute, Buffer, Call, Program, Role
from kachel.ir.scalars import Number, convert
from kachel.ir.types import Type

_NUMBERS = (bool, int, float, complex, np.generic)


def bind_call(definition: Definition, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    """Raises TypeError for a wrong or missing argument, and ValueError for a wrong shape."""
    given = name_arguments(definition, args, kwargs)
    inputs = {name: _input(definition, name, given[name]) for name in definition.input_names}

    def solve(equations: sizes.Equations) -> Call:
        program = equations.program
        arrays = tuple([checked_input(program, x, inputs[x.name]) for x in program.inputs])
        return call_of(equations, arrays, attribute_values(program, given))

    return decided(definition, instance_of(definition, inputs), solve)


def instance_of(definition: Definition, inputs: Mapping[str, Any]) -> Instance:
    """The types and ranks of a call. Each input is an array, a number, or None if it is absent.

    The first array with a type variable or a pack decides it. Numbers count only where none does.
    """
    types: dict[str, Type] = {}
    ranks: dict[str, int] = {}
    absent = tuple([name for name in definition.input_names if inputs[name] is None])
    declared = definition.input_names, definition.input_type_variables, definition.input_packs
    present = [each for each in zip(*declared, strict=True) if each[0] not in absent]
    for name, word, pack in sorted(present, key=lambda x: not isinstance(inputs[x[0]], np.ndarray)):
        subject, value = f"{definition.name}: {name}", inputs[name]
        if word and word not in types:
            types[word] = _choose_type(subject, value, definition.type_choices[word])
        if pack and pack[0] not in ranks:
            ranks[pack[0]] = _pack_rank(subject, value, pack[1])
    return definition.instance(types, dict.fromkeys(definition.packs, 0) | ranks, absent)


def decided(
    definition: Definition, instance: Instance, solve: Callable[[sizes.Equations], Call]
) -> Call:
    """Solve a call, and check the op again for as long as a recursion waits for its values."""
    while (call := solve(definition.equations(instance))).program.undecided:
        found = {param.name: int(call.values[param]) for param in call.program.undecided}
        instance = instance.with_constants(found)
    return call


def call_of(equations: sizes.Equations, arrays: tuple[Any, ...], values: sizes.Values) -> Call:
    """For inputs of the right types and ranks. It adds the sizes to the attributes in `values`."""
    solve = on_deep_stack(deep_recursion()(_solve)) if equations.is_deep else _solve
    return Call(equations.program, arrays, values, solve(equations, arrays, values))


def _solve(
    equations: sizes.Equations, arrays: tuple[Any, ...], values: sizes.Values
) -> tuple[sizes.Shape, ...]:
    equations.solve([array.shape for array in arrays], values)
    return tuple([sizes.shape_of(output, values) for output in equations.program.outputs])


def name_arguments(
    definition: Definition, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Every argument by its name, defaults included."""
    known, op = definition.signature.parameters, definition.name
    positional = [name for name, x in known.items() if x.kind is not x.KEYWORD_ONLY]
    if len(args) > len(positional):
        expected = f"{len(positional)} by position ({', '.join(positional)})"
        raise TypeError(f"{op}: too many arguments: it takes {expected}, not {len(args)}")
    given = dict(zip(positional, args, strict=False))
    for name in kwargs:
        if name not in known:
            raise TypeError(f"{op}: unknown argument '{name}'{suggestion(name, known)}")
        if name in given:
            raise TypeError(f"{op}: the argument '{name}' is given twice")
    given = {**definition.defaults, **given, **kwargs}
    if len(given) < len(known):
        missing = ", ".join(f"'{name}'" for name in known if name not in given)
        raise TypeError(f"{op}: missing argument {missing}")
    return given


type_of = cache(Type.of_dtype)


def refuse_masked(subject: str, value: Any) -> None:
    """An op would read the data under the mask, or leave its result hidden by one."""
    # Whoever has such an array has imported its module.
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())
    if isinstance(value, masked) and np.count_nonzero(value.mask):
        raise TypeError(
            f"{subject} has masked elements, which an op cannot skip; use its .filled(value)"
        )


def _input(definition: Definition, name: str, value: Any) -> Any:
    """An array, a number, or None for an optional input that is absent."""
    if value is None and definition.defaults.get(name, 0) is None:
        return None
    if name in definition.updated_names:
        _require_updatable(f"{definition.name}: {name}", value)
    if isinstance(value, _NUMBERS):
        return value
    if isinstance(value, np.ndarray) or hasattr(value, "__array__"):
        convert_array: Any = np.asanyarray
    elif hasattr(value, "__dlpack__"):
        convert_array = np.from_dlpack
    else:
        came = type(value).__name__
        raise TypeError(f"{definition.name}: {name} must be a NumPy array, not {came}")
    try:
        array = convert_array(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise TypeError(f"{definition.name}: {name} cannot be a NumPy array: {error}") from error
    refuse_masked(f"{definition.name}: {name}", array)
    return np.asarray(array)


def _require_updatable(subject: str, value: Any) -> None:
    """What is converted to an array may be copied, and its update would then be lost."""
    if isinstance(value, _NUMBERS):
        raise TypeError(
            f"{subject} is inout, and a number cannot be updated; "
            "pass an array, such as np.array(value), and read the result from that"
        )
    if not isinstance(value, np.ndarray):
        raise TypeError(
            f"{subject} is inout, so it must be a NumPy array or a tensor, not "
            f"{type(value).__name__}; convert it first, and read the result from that array"
        )
    if not value.flags.writeable:
        raise ValueError(f"{subject} is inout, but the array is read-only; pass a copy")


def _choose_type(subject: str, value: Any, choices: Types) -> Type:
    dtype = np.asarray(value).dtype
    if (type := type_of(dtype)) and type in choices:
        return type
    if isinstance(value, np.ndarray):
        raise TypeError(f"{subject} must be {' or '.join(choices)}, not {_describe(dtype)}")
    return type_for_number(type or Type.I64, choices)


def _pack_rank(subject: str, value: Any, other_axes: int) -> int:
    if isinstance(value, np.ndarray) and value.ndim < other_axes:
        raise ValueError(
            f"{subject} must have at least {counted(other_axes, 'axis', 'axes')},"
            f" not {value.ndim}: its shape is {value.shape}"
        )
    if np.ndim(value) > limits.RANK:
        raise ValueError(f"{subject} can have at most {limits.RANK} axes, not {value.ndim}")
    return max(0, int(np.ndim(value)) - other_axes)


def _describe(dtype: np.dtype[Any]) -> str:
    type = type_of(dtype)
    return f"{type} ({dtype.name})" if type and type != dtype.name else dtype.name


def checked_input(program: Program, buffer: Buffer, value: Any) -> np.ndarray[Any, Any]:
    """An argument as an array of its input's type and rank.

    It is in this machine's byte order, unless it is `inout`: then it is the caller's own memory.
    """
    if not isinstance(value, np.ndarray):
        if buffer.shape:
            came = type(value).__name__
            raise TypeError(f"{program.name}: {buffer.name} must be a NumPy array, not {came}")
        if buffer.type.is_complex:
            return _complex(program, buffer, value)
        number = _number(program, buffer.name, buffer.type, value)
        return np.array(convert(number, buffer.type), buffer.type.dtype)
    if type_of(value.dtype) is not buffer.type:
        expected, came = _describe(buffer.type.dtype), _describe(value.dtype)
        raise TypeError(f"{program.name}: {buffer.name} must be {expected}, not {came}")
    if value.ndim != len(buffer.shape):
        axes = counted(len(buffer.shape), "axis", "axes")
        raise ValueError(
            f"{program.name}: {buffer.name} must have {axes}, not {value.ndim}:"
            f" its shape is {value.shape}"
        )
    is_kept = value.dtype.isnative or buffer.role is Role.INOUT
    return value if is_kept else value.astype(buffer.type.dtype)


def _complex(program: Program, buffer: Buffer, value: Any) -> np.ndarray[Any, Any]:
    type = buffer.type.part
    parts = [_number(program, buffer.name, type, part) for part in (value.real, value.imag)]
    return np.array(complex(*[convert(part, type) for part in parts]), buffer.type.dtype)


def attribute_values(program: Program, given: Mapping[str, Any]) -> sizes.Values:
    values: sizes.Values = {}
    for attribute in program.attributes:
        if attribute.name not in given:
            raise TypeError(f"{program.name}: missing argument '{attribute.name}'")
        items = _items(program, attribute, given[attribute.name])
        for param, item in zip(attribute.params, items, strict=True):
            values[param] = _number(program, attribute.name, param.type, item)
    return values


def _items(program: Program, attribute: Attribute, value: Any) -> Sequence[Any]:
    count = len(attribute.params)
    is_list = isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) == 1
    if not (attribute.is_list and is_list):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{program.name}: {attribute.name} needs {count} values, not {len(value)}")
    return list(value)


def _number(program: Program, name: str, type: Type, value: Any) -> Number:
    """A Python or NumPy number, as the Python number of this type's kind."""
    if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0:
        refuse_masked(f"{program.name}: {name}", value)
        value = value.item()
    if isinstance(value, int) and not type.is_float:
        low, high = type.limits
        if low <= value <= high:
            return bool(value) if type is Type.BOOL else int(value)
        came = value if value.bit_length() < 200 else "a number this large"
        raise ValueError(f"{program.name}: {name} must be between {low} and {high}, not {came}")
    if type.is_float and isinstance(value, (float, int, numbers.Real)):
        try:
            return float(value)
        except OverflowError:
            raise ValueError(f"{program.name}: {name} is too large for a float") from None
    expected = "a bool" if type is Type.BOOL else "a number" if type.is_float else "an integer"
    if type.is_float and isinstance(value, complex):
        expected = "a real number"
    raise TypeError(f"{program.name}: {name} must be {expected}, not {value.__class__.__name__}")
