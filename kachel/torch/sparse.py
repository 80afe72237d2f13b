"""Sparse convolution over a rulebook."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kachel import ops
from kachel.torch.common import traced_sizes
from kachel.torch.operators import in_f32, operator
from kachel.torch.rulebook import Rulebook, sorted_rules


def sparse_conv(
    features: Tensor,
    weight: Tensor,
    rules: Rulebook | ops.Rulebook,
    bias: Tensor | None = None,
    *,
    groups: int = 1,
) -> Tensor:
    """`ops.sparse_conv`, with `weight` as [*kernel, Ci / groups, Co]. All three have gradients."""
    if not isinstance(rules, Rulebook):
        rules = Rulebook.from_numpy(rules)
    sizes = rules.num_inputs, rules.num_outputs, rules.kernel_size
    if torch.jit.is_tracing():
        traced = traced_sizes((*sizes[:2], *rules.kernel_size))
        return _traced(features, weight, bias, rules.pairs, traced, rules.is_inverse, groups)
    return _forward(features, weight, bias, rules.pairs, *sizes, rules.is_inverse, groups)


@torch.jit.script_if_tracing
def _traced(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    pairs: Tensor,
    sizes: Tensor,
    is_inverse: bool,
    groups: int,
) -> Tensor:
    n: list[int] = sizes.tolist()
    return torch.ops.kachel.sparse_conv3d(
        features, weight, bias, pairs, n[0], n[1], n[2:], is_inverse, groups
    )


@operator("sparse_conv3d")
def _forward(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    pairs: Tensor,
    inputs: int,
    outputs: int,
    kernel_size: Sequence[int],
    is_inverse: bool,
    groups: int = 1,
) -> Tensor:
    rules = sorted_rules(pairs, inputs, outputs, kernel_size, is_inverse)
    return ops.sparse_conv(features, weight, rules, bias, groups=groups)


@operator("sparse_conv3d_grad")
def _gradients(
    features: Tensor, weight: Tensor, pairs: Tensor, grad: Tensor, is_inverse: bool, groups: int = 1
) -> tuple[Tensor, Tensor]:
    rules = sorted_rules(pairs, features.shape[0], grad.shape[0], weight.shape[:-2], is_inverse)
    return ops.sparse_conv_grad(features, weight, grad, rules, groups=groups)


@_forward.custom.register_fake
def _result(features: Tensor, weight: Tensor, *others: Any) -> Tensor:
    _, _, _, outputs, *_ = others
    return features.new_empty(outputs, weight.shape[-1])


@_gradients.custom.register_fake
def _gradient_results(features: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return features.new_empty(features.shape), weight.new_empty(weight.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, weight, _, pairs, _, _, _, *ctx.options = inputs
    ctx.save_for_backward(features, weight, pairs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    of_features, of_weight = _gradients(*ctx.saved_tensors, grad.contiguous(), *ctx.options)
    return of_features, of_weight, grad.sum(0) if ctx.needs_input_grad[2] else None, *[None] * 6


def _save_for_second(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.options = inputs[4:]
    ctx.save_for_backward(*inputs[:4])


def _second_backward(
    ctx: Any, for_features: Tensor, for_weight: Tensor
) -> tuple[Tensor | None, ...]:
    """Each gradient is linear in the other operand and in `grad`."""
    features, weight, pairs, grad = ctx.saved_tensors
    rules = pairs, features.shape[0], grad.shape[0], weight.shape[:-2], *ctx.options
    of_grad = _forward(for_features, weight, None, *rules) + _forward(
        features, for_weight, None, *rules
    )
    return (
        *_gradients(for_features, for_weight, pairs, grad, *ctx.options),
        None,
        of_grad,
        None,
        None,
    )


_gradients.register_autograd(_second_backward, _save_for_second)
_forward.register_autograd(_backward, _save)
_forward.register_autocast(in_f32)
