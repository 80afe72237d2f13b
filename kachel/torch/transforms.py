"""What `torch.func` needs of an operator: a rule for `vmap`, and a gradient that it can nest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def loop_over_batch(
    function: Callable[..., Any], info: Any, in_dims: Any, *args: Any
) -> tuple[Any, Any]:
    """A `vmap` rule that calls `function` on each item, and stacks the results on axis 0."""

    def item(value: Any, axis: Any, at: int) -> Any:
        if not isinstance(value, Tensor) or axis is None:
            return value
        if info.batch_size:
            return value.select(axis, at)
        return value.sum(axis, dtype=value.dtype)  # Zeros, only to find the results' shapes.

    def stacked(parts: Any) -> Tensor:
        return torch.stack(parts) if info.batch_size else torch.stack(parts)[:0]

    results = [
        function(*(item(value, axis, at) for value, axis in zip(args, in_dims, strict=True)))
        for at in range(max(info.batch_size, 1))
    ]
    if results[0] is None:
        return None, None
    if isinstance(results[0], Tensor):
        return stacked(results), 0
    return type(results[0])(map(stacked, zip(*results, strict=True))), 0


def is_functionalizing() -> bool:
    """Whether this is inside `torch.func.functionalize`, which takes no `autograd.Function`."""
    functorch = torch._C._functorch
    kinds = [transform.key() for transform in functorch.get_interpreter_stack() or ()]
    return functorch.TransformType.Functionalize in kinds


def transformable(
    name: str,
    custom: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    save: Callable[..., None] | None = None,
) -> Callable[..., Any]:
    """A custom operator as an `autograd.Function`, since `torch.func` refuses PyTorch's own."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(*args: Any) -> Any:
            result = custom(*args)
            return tuple(result) if isinstance(result, list) else result

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            if save:
                save(ctx, inputs, output)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Any:
            if backward is None:
                raise RuntimeError(f"{name} has no autograd formula")
            return backward(ctx, *grads)

        @staticmethod
        def vmap(info: Any, in_dims: Any, *args: Any) -> tuple[Any, Any]:
            return loop_over_batch(Function.apply, info, in_dims, *args)

    def apply(*args: Any) -> Any:
        return Function.apply(*args)

    return apply


def recorded(
    name: str,
    run: Callable[..., Any],
    backward: Callable[..., Any],
    save: Callable[..., None] | None,
) -> Callable[..., Any]:
    """The cheapest kind of `autograd.Function`, for eager calls. It skips the dispatcher."""

    def forward(ctx: Any, *args: Any) -> Any:
        result = run(*args)
        if save:
            save(ctx, args, result)
        return tuple(result) if isinstance(result, list) else result

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name.rpartition(":")[2], (torch.autograd.Function,), methods)
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply
