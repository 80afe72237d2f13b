"""Connects a registered op to its backward op, which the user gives or which is derived."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from itertools import compress
from typing import Any, Protocol

import torch
from torch import Tensor

from kachel.dsl.definition import Definition
from kachel.errors import CompileError
from kachel.torch.operators import Operator, operator

_Names = tuple[str, ...]


class Backward(Protocol):
    definition: Definition

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def with_all(self, *args: Any) -> Any: ...


def check_names(forward: Definition, backward: Definition) -> None:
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


class _Wiring:
    """Where a backward op's arguments come from and its results go. It is worked out once."""

    def __init__(self, forward: Definition, backward: Backward, needed: Sequence[str]) -> None:
        self.backward, definition = backward, backward.definition
        offered = (*forward.signature.parameters, *forward.output_names)
        takes, name_of = definition.signature.parameters, definition.gradient_name
        self.saved = [(at, word) for at, word in enumerate(offered) if word in takes]
        self.seeds = [name_of(y) if name_of(y) in takes else None for y in forward.output_names]
        self.missing = [x for x in needed if name_of(x) not in definition.output_names]
        self.results = [
            definition.output_names.index(name_of(x)) if x in {*needed} - {*self.missing} else None
            for x in forward.signature.parameters
        ]

    def call(self, given: dict[str, Any]) -> Sequence[Tensor]:
        backward, words = self.backward, self.backward.definition.signature.parameters
        if backward.definition.origin.gradients and len(given) == len(words):
            # A derived op takes exactly the types that the forward pass had.
            is_cast = torch.is_autocast_enabled("cpu")
            with torch.autocast("cpu", enabled=False) if is_cast else nullcontext():
                result = backward.with_all(*[given[word] for word in words])
        else:
            result = backward(**given)
        return result if isinstance(result, tuple) else [result]


def register_backward(
    call: Operator, forward: Definition, backward_for: Callable[[_Names, _Names], Backward]
) -> None:
    """`backward_for` is given the inputs that need a gradient, and the outputs that have one."""
    every = (True,) * len(forward.output_names)

    @cache
    def wiring_for(needs: tuple[bool, ...], used: tuple[bool, ...] = every) -> _Wiring:
        needed = tuple(compress(forward.signature.parameters, needs))
        return _Wiring(
            forward, backward_for(needed, tuple(compress(forward.output_names, used))), needed
        )

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        results = output if isinstance(output, tuple) else (output,)
        ctx.set_materialize_grads(False)  # An output that the loss does not use gets None.
        ctx.outputs = [(y.shape, y.dtype, y.device) for y in results]
        try:
            saved = wiring_for(ctx.needs_input_grad).saved if any(ctx.needs_input_grad) else ()
        except CompileError:
            return  # It cannot be derived, which matters only if there is a backward pass.
        values = (*inputs, *results)
        ctx.attributes = {word: values[at] for at, word in saved}
        ctx.tensors = [word for at, word in saved if isinstance(values[at], Tensor)]
        ctx.save_for_backward(*map(ctx.attributes.pop, ctx.tensors))

    def gradients(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        wiring = wiring_for(ctx.needs_input_grad, tuple([grad is not None for grad in grads]))
        name = wiring.backward.definition.name
        for x in wiring.missing:
            raise RuntimeError(f"{x} requires a gradient, but {name} has no output grad_{x}")
        given = ctx.attributes | dict(zip(ctx.tensors, ctx.saved_tensors, strict=True))
        unaccepted = {}
        for y, word, grad, like in zip(
            forward.output_names, wiring.seeds, grads, ctx.outputs, strict=True
        ):
            if word and grad is None:
                given[word] = torch.zeros(like[0], dtype=like[1], device=like[2])
            elif word and grad is not None:
                given[word] = grad.contiguous()
            elif grad is not None and (grad.is_floating_point() or grad.is_complex()):
                unaccepted[y] = grad
        found = wiring.call(given)
        for y, grad in unaccepted.items():
            message = f"{y} has a gradient, but {name} takes no grad_{y}"
            found = [_unless_nonzero(value, grad, message) for value in found]
        return tuple([None if at is None else found[at] for at in wiring.results])

    call.register_autograd(gradients, save)


@operator("unless_nonzero")
def _unless_nonzero(value: Tensor, grad: Tensor, message: str) -> Tensor:
    """A copy of `value`, or an error if `grad` is not all zeros.

    A compiled graph passes zeros for an output that the loss does not use, so the values
    must be tested. The result is used, so that dead-code elimination keeps this check.
    """
    if grad.any():
        raise RuntimeError(message)
    return value.clone()


_unless_nonzero.custom.register_fake(lambda value, *_: torch.empty_like(value))
