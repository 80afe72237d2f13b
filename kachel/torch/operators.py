"""Custom operators with an eager fast path that bypasses PyTorch's dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kachel.runtime.jit import threads
from kachel.torch.transforms import is_functionalizing, loop_over_batch, recorded, transformable

_PLAIN = (Tensor, torch.nn.Parameter)
_is_batched = torch._C._functorch.is_legacy_batchedtensor
"""True of the gradients in `autograd.grad(is_grads_batched=True)`."""

Args = tuple[Any, ...]


class Operator:
    """A function of tensors. `custom` is PyTorch's handle on it.

    `mutated` has the position of each argument that it changes, by its name in the schema.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        schema: str | None = None,
        mutated: Mapping[str, int] | None = None,
    ) -> None:
        self._name, self._function, self._mutated = name, function, mutated or {}
        schema = schema or torch.library.infer_schema(function, mutates_args=())
        self.custom = torch.library.custom_op(
            name, self._run, mutates_args=tuple(self._mutated), schema=schema
        )
        self.custom.register_vmap(self._over_batch)
        self._cast: Callable[[Args], Args] = tuple
        self._recorded: Callable[..., Any] = self.custom
        self._transformable = self.custom if mutated else transformable(name, self.custom)
        if mutated:
            torch.library.impl(name, "AutogradCPU", self._without_gradients)

    def register_autograd(
        self, backward: Callable[..., Any], save: Callable[..., None] | None = None
    ) -> None:
        """Give it a gradient, for autograd and for `torch.func`. `save` is a `setup_context`."""
        self.custom.register_autograd(backward, setup_context=save)
        self._transformable = transformable(self._name, self.custom, backward, save)
        self._recorded = recorded(self._name, self._run, backward, save)

    def register_autocast(self, cast: Callable[[Args], Args]) -> None:
        """Under autocast, the arguments pass through `cast`."""

        def run(*args: Any) -> Any:
            args = cast(args)
            with torch.autocast("cpu", enabled=False):
                return self.custom(*args)

        self._cast = cast
        torch.library.impl(self._name, "AutocastCPU", run)

    def __call__(self, *args: Any) -> Any:
        # With cold caches the dispatcher takes 40 us, which is a tenth of a small layer.
        if is_eager(args):
            is_recorded = torch.is_grad_enabled() and any(map(_requires_grad, args))
            return self._recorded(*args) if is_recorded else self._run(*args)
        if torch._C._are_functorch_transforms_active():
            return self._call_in_transform(args)
        return self.custom(*args)

    def _call_in_transform(self, args: Args) -> Any:
        # Cast first, so that the backward pass gets the tensors that the forward pass used.
        args = self._cast(args) if torch.is_autocast_enabled("cpu") else args
        if torch.compiler.is_dynamo_compiling():  # Its own tracing would lose the vmap rule.
            return torch._dynamo.nonstrict_trace(self._transformable)(*args)
        return self.custom(*args) if is_functionalizing() else self._transformable(*args)

    def _over_batch(self, info: Any, in_dims: Any, *args: Any) -> tuple[Any, Any]:
        for name, position in self._mutated.items():
            if in_dims[position] is None and args[position] is not None:
                raise RuntimeError(f"vmap: {self._name} updates {name}, so it must be batched too")
        return loop_over_batch(self.custom, info, in_dims, *args)

    def _without_gradients(self, *args: Any) -> Any:
        """PyTorch would leave the update out of the graph, and so give wrong gradients."""
        if torch.is_grad_enabled() and any(map(_requires_grad, args)):
            raise RuntimeError(
                f"{self._name} updates {', '.join(self._mutated)} in place and has no gradient, "
                "but an argument requires one; call it under torch.no_grad(), or detach that"
            )
        with torch._C._AutoDispatchBelowAutograd():
            return self.custom(*args)

    def _run(self, *args: Any) -> Any:
        threads.follow(torch.get_num_threads())
        return self._function(*args)


def _requires_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def in_f32(args: Args) -> Args:
    """The autocast rule of the convolutions."""
    return tuple(x.float() if is_castable(x) else x for x in args)


def is_castable(value: Any) -> bool:
    """Whether autocast may change its type: as in PyTorch, that of any float tensor but `f64`."""
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64


def operator(name: str) -> Callable[[Callable[..., Any]], Operator]:
    return partial(Operator, f"kachel::{name}")


def is_eager(args: Args) -> bool:
    """Whether nothing but autograd records, transforms or watches a call with these arguments."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    for value in args:
        if isinstance(value, Tensor) and (
            type(value) not in _PLAIN or not value.is_cpu or _is_batched(value)
        ):
            return False
    return not (
        torch.is_autocast_enabled("cpu")
        or torch.overrides.has_torch_function(args)
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch.autograd._profiler_enabled()
    )
