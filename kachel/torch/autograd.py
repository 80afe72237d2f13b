"""Connects a registered op to its backward op, which the user gives or which is derived."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from kachel.dsl.definition import Definition
from kachel.errors import CompileError
from kachel.torch.operators import Operator, operator


class Backward(Protocol):
    definition: Definition

    def __call__(self, /, **arguments: Any) -> Any: ...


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


def register_backward(
    call: Operator, forward: Definition, backward_for: Callable[[tuple[str, ...]], Backward]
) -> None:
    """`backward_for` is given the inputs that need a gradient."""
    parameters, outputs = tuple(forward.signature.parameters), forward.output_names

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        results = output if len(outputs) > 1 else [output]
        ctx.set_materialize_grads(False)  # An output that the loss does not use gets None.
        ctx.needed = tuple(
            x for x, needs in zip(parameters, ctx.needs_input_grad, strict=True) if needs
        )
        try:
            ctx.function = backward_for(ctx.needed) if ctx.needed else None
        except CompileError:
            ctx.function = None  # The backward pass raises it, if there is one.
        taken = ctx.function.definition.signature.parameters if ctx.function else ()
        named = zip((*parameters, *outputs), (*inputs, *results), strict=True)
        used = {name: value for name, value in named if name in taken}
        ctx.tensors = [name for name, value in used.items() if isinstance(value, Tensor)]
        ctx.save_for_backward(*map(used.pop, ctx.tensors))
        ctx.attributes = used
        ctx.outputs = [(y.shape, y.dtype, y.device) for y in results]

    def gradients(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        backward = ctx.function or backward_for(ctx.needed)
        definition = backward.definition
        given = ctx.attributes | dict(zip(ctx.tensors, ctx.saved_tensors, strict=True))
        unaccepted = {}
        for name, grad, (shape, dtype, device) in zip(outputs, grads, ctx.outputs, strict=True):
            if (word := definition.gradient_name(name)) not in definition.signature.parameters:
                if grad is not None and (dtype.is_floating_point or dtype.is_complex):
                    unaccepted[name] = grad
            elif grad is None:
                given[word] = torch.zeros(shape, dtype=dtype, device=device)
            else:
                given[word] = grad.resolve_conj().resolve_neg().contiguous()
        result, names = _without_autocast(backward, given), definition.output_names
        found = dict(zip(names, result if len(names) > 1 else [result], strict=True))
        for name, grad in unaccepted.items():
            message = f"{name} has a gradient, but {definition.name} takes no grad_{name}"
            found = {key: _unless_nonzero(value, grad, message) for key, value in found.items()}
        for name in ctx.needed:
            if definition.gradient_name(name) not in found:
                raise RuntimeError(
                    f"{name} requires a gradient, but {definition.name} has no output grad_{name}"
                )
        return tuple(
            found[definition.gradient_name(name)] if name in ctx.needed else None
            for name in parameters
        )

    call.register_autograd(gradients, save)


def _without_autocast(backward: Backward, arguments: dict[str, Any]) -> Any:
    """A derived op takes exactly the types that the forward pass had."""
    if not (backward.definition.origin.gradients and torch.is_autocast_enabled("cpu")):
        return backward(**arguments)
    with torch.autocast("cpu", enabled=False):
        return backward(**arguments)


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
