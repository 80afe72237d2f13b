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
from kachel.dsl.types import Type
from kachel.runtime import Op
from kachel.runtime.results import result_type
from kachel.runtime.tensors import as_tensor
from kachel.torch.common import per_axis
from kachel.torch.operators import Operator
from kachel.torch.shapes import DTYPES, empty_outputs

_IN_SCHEMA = {Type.INDEX: "SymInt", Type.F64: "float", Type.BOOL: "bool"}

_uses: Counter[str] = Counter()


def register(op: Op, backward: Op | None = None, *, name: str | None = None) -> Function:
    """Make `op` an operator that autograd and `torch.compile` know, and return its function.

    `backward` takes, by name, any of the op's arguments and outputs, and `grad_y` for an output
    `y`. It gives `grad_x` for an input `x`. `name` is `namespace::operator`.
    """
    for each in (op,) if backward is None else (op, backward):
        if not isinstance(each, Op):
            raise TypeError(f"register takes ops, not {type(each).__name__}")
        if each.__signature__ != each.definition.signature:
            raise ValueError(f"{each.name} has bound arguments: register the op that has none")
    if backward is not None:
        _check_names(op.definition, backward.definition)
    return _function(op, backward, name)


class Function:
    """Takes the op's arguments. Its `operator` needs them all, by position, inputs as tensors."""

    def __init__(self, op: Op, backward: Op | None, name: str | None) -> None:
        self._made_from = op, backward, name
        self.name = name or _unique_name(op, backward)
        self.definition, program = op.definition, op.definition.program()
        self.parameters = tuple(op.definition.signature.parameters)
        self._lists = {x.name: len(x.params) for x in program.attributes if x.is_list}
        self._scalars = {x.name: DTYPES[x.type] for x in program.inputs if not x.shape}
        self._variables = dict(
            zip(self.definition.input_names, self.definition.input_type_variables, strict=True)
        )
        self._outputs: Any = result_type(program)
        self._call = _define(self.name, op)
        self.operator = self._call.custom
        if backward is not None:
            _differentiate(self, Function(backward, None, f"{self.name}_grad"))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = name_arguments(self.definition, args, kwargs)
        for name, length in self._lists.items():
            given[name] = per_axis(given[name], length)
        for name in self._scalars:
            if not isinstance(given[name], Tensor):
                given[name] = self._scalar(name, given)
        result = self._call(*[given[name] for name in self.parameters])
        return self._outputs(*result) if self._outputs else result

    def _scalar(self, name: str, given: dict[str, Any]) -> Tensor:
        """A number has the type of the tensors that share its type variable."""
        variable, dtype = self._variables[name], self._scalars[name]
        for other, its_variable in self._variables.items():
            if variable and its_variable == variable and isinstance(given[other], Tensor):
                dtype = given[other].dtype
        if isinstance(given[name], float) and not dtype.is_floating_point:
            raise TypeError(f"{self.definition.name}: {name} must be an integer, not float")
        return torch.tensor(given[name], dtype=dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return _function, self._made_from

    def __deepcopy__(self, memo: object) -> Function:
        return self

    def __repr__(self) -> str:
        return f"<kachel.torch function {self.name}{self.definition.signature}>"


@cache
def _function(op: Op, backward: Op | None, name: str | None) -> Function:
    """PyTorch never forgets an operator, so each is made once."""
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
    kinds = {x.name: _IN_SCHEMA[x.params[0].type] + "[]" * x.is_list for x in program.attributes}
    takes = ", ".join(f"{kinds.get(word, 'Tensor')} {_ascii(word)}" for word in words)
    gives = ", ".join(["Tensor"] * len(program.outputs))

    def run(*args: Any) -> Any:
        values = [tuple(value) if isinstance(value, list) else value for value in args]
        result = op(**dict(zip(words, values, strict=True)))
        if not program.inputs:  # No tensor told the op to give tensors.
            result = _as_tensors(result)
        return tuple(result) if isinstance(result, tuple) else result

    def pretend(*args: Any) -> Any:
        outputs = empty_outputs(definition, dict(zip(words, args, strict=True)))
        return outputs if len(outputs) > 1 else outputs[0]

    defined = Operator(name, run, f"({takes}) -> ({gives})")
    defined.custom.register_fake(pretend)
    return defined


def _as_tensors(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_as_tensors, result))
    return as_tensor(np.asarray(result))


def _check_names(forward: Definition, backward: Definition) -> None:
    known = [*forward.signature.parameters, *forward.output_names]
    known += [f"grad_{name}" for name in forward.output_names]
    for name in backward.signature.parameters:
        if name not in known and name not in backward.defaults:
            raise ValueError(
                f"{backward.name} takes '{name}', but {forward.name} offers {', '.join(known)}"
            )
    wanted = [f"grad_{name}" for name in forward.input_names]
    for name in backward.output_names:
        if name not in wanted:
            raise ValueError(
                f"{backward.name} gives '{name}', but {forward.name} needs {', '.join(wanted)}"
            )


def _differentiate(forward: Function, backward: Function) -> None:
    outputs = forward.definition.output_names

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        values = *inputs, *(output if len(outputs) > 1 else [output])
        named = zip((*forward.parameters, *outputs), values, strict=True)
        used = {name: value for name, value in named if name in backward.parameters}
        ctx.tensors = [name for name, value in used.items() if isinstance(value, Tensor)]
        ctx.save_for_backward(*map(used.pop, ctx.tensors))
        ctx.attributes = used

    def gradients(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        given = ctx.attributes | dict(zip(ctx.tensors, ctx.saved_tensors, strict=True))
        for name, grad in zip(outputs, grads, strict=True):
            if f"grad_{name}" in backward.parameters:
                given[f"grad_{name}"] = grad.contiguous()
        result, names = backward(**given), backward.definition.output_names
        found = dict(zip(names, result if len(names) > 1 else [result], strict=True))
        needs = dict(zip(forward.parameters, ctx.needs_input_grad, strict=True))
        for name in forward.definition.input_names:
            if needs[name] and f"grad_{name}" not in found:
                raise RuntimeError(
                    f"{name} requires a gradient, but {backward.definition.name} "
                    f"has no output grad_{name}"
                )
        return tuple(found.get(f"grad_{name}") for name in forward.parameters)

    forward.operator.register_autograd(gradients, setup_context=save)
