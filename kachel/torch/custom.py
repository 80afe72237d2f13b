"""A user's op as a PyTorch custom operator."""

from __future__ import annotations

import zlib
from collections import Counter
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kachel.dsl.binding import name_arguments
from kachel.dsl.definition import Definition
from kachel.ir.program import Role
from kachel.ir.types import Type
from kachel.ops.arguments import per_axis
from kachel.runtime import Op
from kachel.runtime.call.results import result_type
from kachel.runtime.definitions import worth_saving
from kachel.runtime.tensors.views import as_tensor
from kachel.torch.autograd import check_names, register_backward
from kachel.torch.operators import Args, Operator, is_castable
from kachel.torch.shapes import DTYPES, empty_outputs

_IN_SCHEMA = {Type.INDEX: "SymInt", Type.F64: "float", Type.BOOL: "bool"}

_uses: Counter[str] = Counter()


def register(op: Op, backward: Op | None = None, *, name: str | None = None) -> Function:
    """Make `op` an operator that autograd and `torch.compile` know, and return its function.

    `backward` takes, by name, any of the op's arguments and outputs, and `grad_y` for an output
    `y`. It gives `grad_x` for an input `x`, and by default it is derived from `op`.
    `name` is `namespace::operator`.
    """
    for each in (op,) if backward is None else (op, backward):
        if not isinstance(each, Op):
            raise TypeError(f"register takes ops, not {type(each).__name__}")
        if each.__signature__ != each.definition.signature:
            raise ValueError(f"{each.name} has bound arguments: register the op that has none")
        if backward is not None and (updated := each.definition.updated_names):
            raise ValueError(
                f"{each.name} updates {', '.join(updated)} in place, which autograd cannot follow: "
                "make that an output, or register the op with no backward"
            )
    if backward is not None:
        check_names(op.definition, backward.definition)
    return _function(op, backward, name)


class Function:
    """Takes the op's arguments. Its `operator` needs them all, by position, inputs as tensors."""

    def __init__(self, op: Op, backward: Op | None, name: str | None) -> None:
        self._made_from = op, backward, name
        self.name = name or _unique_name(op, backward)
        self.definition, program = op.definition, op.definition.program()
        self.parameters = tuple(op.definition.signature.parameters)
        self._lists = {x.name: len(x.params) for x in program.attributes if x.is_list}
        self._scalars = {
            x.name: DTYPES[x.type]
            for x, pack in zip(program.inputs, op.definition.input_packs, strict=True)
            if len(x.shape) == bool(pack) and x.role is Role.INPUT
        }
        """The inputs that take a number. With `f32[*B]`, it is a tensor of no axes."""
        self._is_plain = not (self._scalars or program.attributes or program.updated) and all(
            x.kind is not x.KEYWORD_ONLY for x in op.definition.signature.parameters.values()
        )
        """Whether its arguments are all tensors, which need no conversion."""
        self._variables = dict(
            zip(self.definition.input_names, self.definition.input_type_variables, strict=True)
        )
        self._float_inputs = _float_inputs(op.definition)
        self._outputs: Any = result_type(program)
        self._call = _define(self.name, op)
        self._call.register_autocast(self._autocast)
        self.operator = self._call.custom
        self._backwards: dict[str, Function] = {}
        if backward is not None:
            given = Function(backward, None, f"{self.name}_grad")
            register_backward(self._call, self.definition, lambda *_: given)
        elif not self.definition.updated_names:
            register_backward(self._call, self.definition, self._derived)

    def _derived(self, inputs: tuple[str, ...], used: tuple[str, ...]) -> Function:
        """For the inputs that need a gradient, and the outputs that have one."""
        op, definition = self._made_from[0], self.definition
        outputs = [y for y in used if y in definition.float_outputs]
        words = (*self.parameters, *definition.output_names)
        name = "_".join([self.name, "grad", *(str(words.index(x)) for x in (*inputs, *outputs))])
        if name not in self._backwards:
            back = op.grad(*inputs, saved=worth_saving(definition, inputs), outputs=outputs)
            self._backwards[name] = Function(back, None, name)
        return self._backwards[name]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_complete = self._is_plain and not kwargs and len(args) == len(self.parameters)
        if is_complete and not torch.is_autocast_enabled("cpu"):
            return self.with_all(*args)
        given = name_arguments(self.definition, args, kwargs)
        for name in self.definition.updated_names:
            if not isinstance(given[name], Tensor | None):
                came = type(given[name]).__name__
                raise TypeError(f"{self.definition.name}: {name} must be a tensor, not {came}")
        for name, length in self._lists.items():
            given[name] = per_axis(given[name], length)
        if torch.is_autocast_enabled("cpu"):  # Now, or a number would be rounded to `bf16`.
            values = self._autocast(tuple(given[name] for name in self.parameters))
            given = dict(zip(self.parameters, values, strict=True))
        for name in self._scalars:
            if not isinstance(given[name], Tensor | None):
                given[name] = self._scalar(name, given)
        return self.with_all(*[given[name] for name in self.parameters])

    def with_all(self, *args: Any) -> Any:
        """Call it with every argument in order, in the form that its operator takes."""
        result = self._call(*args)
        return self._outputs(*result) if self._outputs else result

    def _autocast(self, args: Args) -> Args:
        """Cast the float tensors whose types the op would refuse. An `inout` keeps its own."""
        cast, updated = list(args), list(map(self.parameters.index, self.definition.updated_names))
        for positions, allowed in self._float_inputs:
            dtypes = {at: args[at].dtype for at in positions if isinstance(args[at], Tensor)}
            given = list(dtypes.values())
            is_agreed = given and given[0] in allowed and all(x == given[0] for x in given)
            if given and not is_agreed:
                kept = (dtypes[at] for at in updated if at in dtypes)
                dtype = next(kept, None) or _common_type(given, allowed)
                for at in dtypes.keys() - updated:
                    cast[at] = args[at].to(dtype) if is_castable(args[at]) else args[at]
        return tuple(cast)

    def _scalar(self, name: str, given: dict[str, Any]) -> Tensor:
        """A number has the type of the tensors that share its type variable."""
        variable, dtype = self._variables[name], self._scalars[name]
        for other, its_variable in self._variables.items():
            if variable and its_variable == variable and isinstance(given[other], Tensor):
                dtype = given[other].dtype
        if isinstance(given[name], float) and not (dtype.is_floating_point or dtype.is_complex):
            raise TypeError(f"{self.definition.name}: {name} must be an integer, not float")
        return torch.tensor(given[name], dtype=dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return _function, self._made_from

    def __deepcopy__(self, memo: object) -> Function:
        return self

    def __repr__(self) -> str:
        return f"<kachel.torch function {self.name}{self.definition.signature}>"


def _float_inputs(definition: Definition) -> list[tuple[list[int], list[Any]]]:
    """Each group of arguments of one type: their positions, and the float types allowed."""
    positions = list(definition.signature.parameters)
    groups: dict[object, tuple[list[int], list[Any]]] = {}
    for x, variable in zip(
        definition.program().inputs, definition.input_type_variables, strict=True
    ):
        types = definition.type_choices[variable] if variable else (x.type,)
        if floats := [DTYPES[type] for type in types if type.is_float]:
            group = groups.setdefault(variable or x, ([], floats))
            group[0].append(positions.index(x.name))
    return list(groups.values())


def _common_type(given: list[Any], allowed: list[Any]) -> Any:
    """A type that holds all the given ones exactly if there is one, or else a given one."""
    exact = [torch.float64] if torch.float64 in given else [torch.float32, torch.float64]
    return next(dtype for dtype in (*exact, *given, *allowed) if dtype in allowed)


@cache
def _function(op: Op, backward: Op | None, name: str | None) -> Function:
    """Cached, since a PyTorch operator cannot be unregistered."""
    return Function(op, backward, name)


def _unique_name(op: Op, backward: Op | None) -> str:
    """PyTorch keeps compiled graphs on disk, so a name must always mean the same interface."""
    interfaces = [
        (str(each.__signature__), [x.digest for x in (*program.inputs, *program.outputs)])
        for each in (op, backward or op)
        for program in [each.definition.program()]
    ]
    name = f"{_ascii(op.name)}_{zlib.crc32(repr(interfaces).encode()):08x}"
    _uses[name] += 1
    return f"kachel_user::{name}_{_uses[name]}"


def _ascii(name: str) -> str:
    return name.encode("ascii", "backslashreplace").decode().replace("\\", "_")


def _define(name: str, op: Op) -> Operator:
    definition, program = op.definition, op.definition.program()
    words = tuple(definition.signature.parameters)
    positional = sum(x.kind is not x.KEYWORD_ONLY for x in definition.signature.parameters.values())
    kinds = {x.name: _IN_SCHEMA[x.params[0].type] + "[]" * x.is_list for x in program.attributes}
    mutated = {_ascii(word): words.index(word) for word in definition.updated_names}
    for number, word in enumerate(definition.input_names):
        is_optional = definition.defaults.get(word, 0) is None
        kinds[word] = "Tensor" + f"(a{number}!)" * (_ascii(word) in mutated) + "?" * is_optional
    takes = ", ".join(f"{kinds[word]} {_ascii(word)}" for word in words)
    gives = ", ".join(["Tensor"] * len(program.outputs))

    def run(*args: Any) -> Any:
        if len(args) == positional and not program.attributes:
            return _as_tensors(op(*args))
        values = [tuple(value) if isinstance(value, list) else value for value in args]
        named = dict(zip(words[positional:], values[positional:], strict=True))
        result = op(*values[:positional], **named)
        return _as_tensors(result)

    def fake(*args: Any) -> Any:
        outputs = empty_outputs(definition, dict(zip(words, args, strict=True)))
        return outputs if len(outputs) > 1 else next(iter(outputs), None)

    defined = Operator(name, run, f"({takes}) -> ({gives})", mutated)
    defined.custom.register_fake(fake)
    return defined


def _as_tensors(result: Any) -> Any:
    """An op gives arrays if it was given no tensor."""
    if isinstance(result, tuple):
        return tuple(map(_as_tensors, result))
    return result if isinstance(result, Tensor | None) else as_tensor(np.asarray(result))
