"""From the Python arguments of a call to its types, sizes and attributes."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from kachel.dsl import sizes
from kachel.dsl.deep_stack import on_deep_stack
from kachel.dsl.definition import Definition
from kachel.errors import counted, suggestion
from kachel.ir.nodes import deep_recursion
from kachel.ir.program import Attribute, Buffer, Call, Program
from kachel.ir.scalars import Number, convert
from kachel.ir.types import Type

_NUMBERS = (bool, int, float, np.generic)


def bind_call(definition: Definition, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    """Raises TypeError for a wrong or missing argument, and ValueError for a wrong shape."""
    given = name_arguments(definition, args, kwargs)
    inputs = [_array_or_number(definition, name, given[name]) for name in definition.input_names]
    equations = definition.equations(_infer_types(definition, inputs))
    program = equations.program
    arrays = tuple(map(partial(checked_input, program), program.inputs, inputs))
    return call_of(equations, arrays, attribute_values(program, given))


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


@cache
def type_of(dtype: np.dtype[Any]) -> Type | None:
    """The type of a dtype in either byte order, or None if the language has none for it."""
    name = {"bool": "bool", "bfloat16": "bf16"}.get(dtype.name, f"{dtype.kind}{8 * dtype.itemsize}")
    return next((type for type in Type if type == name), None)


def refuse_masked(subject: str, value: Any) -> None:
    """An op would read the data under the mask, or leave its result hidden by one."""
    # Whoever has such an array has imported its module.
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())
    if isinstance(value, masked) and np.count_nonzero(value.mask):
        raise TypeError(
            f"{subject} has masked elements, which an op cannot skip; use its .filled(value)"
        )


def _array_or_number(definition: Definition, name: str, value: Any) -> Any:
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


def _infer_types(definition: Definition, inputs: list[Any]) -> dict[str, Type]:
    """Each type variable is the type of its first array. Numbers count only where it has none."""
    types: dict[str, Type] = {}
    if not definition.type_choices:
        return types
    triples = zip(definition.input_type_variables, definition.input_names, inputs, strict=True)
    for word, name, value in sorted(triples, key=lambda x: not isinstance(x[2], np.ndarray)):
        if word is None or word in types:
            continue
        choices = definition.type_choices[word]
        dtype = np.asarray(value).dtype
        type = type_of(dtype)
        if type not in choices and not isinstance(value, np.ndarray):
            alike = [x for x in choices if x.is_float == isinstance(value, float)]
            type = max(alike or choices, key=lambda choice: choice.bytes)
        if type is None or type not in choices:
            expected = " or ".join(choices)
            raise TypeError(f"{definition.name}: {name} must be {expected}, not {_describe(dtype)}")
        types[word] = type
    return types


def _describe(dtype: np.dtype[Any]) -> str:
    type = type_of(dtype)
    return f"{type} ({dtype.name})" if type and type != dtype.name else dtype.name


def checked_input(program: Program, buffer: Buffer, value: Any) -> np.ndarray[Any, Any]:
    """An argument as an array of its input's type and rank, in this machine's byte order."""
    if not isinstance(value, np.ndarray):
        if buffer.shape:
            came = type(value).__name__
            raise TypeError(f"{program.name}: {buffer.name} must be a NumPy array, not {came}")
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
    return value if value.dtype.isnative else value.astype(buffer.type.dtype)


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
    raise TypeError(f"{program.name}: {name} must be {expected}, not {value.__class__.__name__}")
