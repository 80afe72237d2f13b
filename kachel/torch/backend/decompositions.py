"""How operators are decomposed into those that have rules. Most of this is PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch._inductor.inductor_prims
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.nn import functional

from kachel.torch.backend.rules import RULES

aten = torch.ops.aten

_BEYOND_CORE = """_adaptive_avg_pool2d _addmm_activation _batch_norm_no_update _log_softmax
    _batch_norm_with_update _batch_norm_with_update_functional _native_batch_norm_legit
    _native_batch_norm_legit_functional adaptive_max_pool2d
    addmv batch_norm_backward diagonal_scatter elu leaky_relu narrow_copy native_batch_norm
    native_group_norm native_layer_norm permute_copy unbind_copy view_copy fmax fmin
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_bicubic2d grid_sampler_2d"""
_KEPT_WHOLE = """bernoulli col2im isin linalg_cross max_unpool2d max_unpool3d multi_margin_loss
    multilabel_margin_loss_forward unfold_backward _unsafe_view"""
"""Their parts would be slower than PyTorch's own code, or would draw other random numbers."""

_OWN: dict[Any, Callable[..., Any]] = {}


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    more = get_decompositions([getattr(aten, name) for name in _BEYOND_CORE.split()])
    table = {**core_aten_decompositions(), **more}
    whole = {getattr(aten, name) for name in _KEPT_WHOLE.split()}
    kept = {op: f for op, f in table.items() if op not in RULES and op.overloadpacket not in whole}
    return kept | _OWN


def _decomposes(op: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: _OWN.setdefault(op, function)


@_decomposes(torch.ops.prims.fma.default)
def _fma(left: Any, right: Any, addend: Any) -> Any:
    """What Dynamo makes of an optimiser's `addcmul_` with a tensor for its factor."""
    return left * right + addend


@_decomposes(aten.cat.default)
def _cat(parts: list[Tensor], axis: int = 0) -> Any:
    """Drops empty parts, such as the cache of a decoder's first step."""
    kept = [x for x in parts if not (isinstance(x.numel(), int) and x.numel() == 0)]
    if not 0 < len(kept) < len(parts) or len({x.dtype for x in parts}) > 1:
        return NotImplemented
    return torch.cat(kept, axis)


def _widened(x: Tensor) -> Tensor:
    """In the type that PyTorch computes it in."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


# These three multiply where PyTorch's decompositions divide.


@_decomposes(aten.hardsigmoid.default)
def _hardsigmoid(x: Tensor) -> Tensor:
    return ((_widened(x) + 3).clamp(0, 6) * (1 / 6)).to(x.dtype)


@_decomposes(aten.hardswish.default)
def _hardswish(x: Tensor) -> Tensor:
    return (_widened(x) * _hardsigmoid(_widened(x))).to(x.dtype)


@_decomposes(aten._softmax.default)
def _softmax(x: Tensor, axis: int, to_float: bool) -> Any:
    if to_float or (isinstance(x.numel(), int) and not x.numel()):
        return NotImplemented
    weights = (_widened(x) - x.amax(axis, True)).exp()
    return (weights * weights.sum(axis, True).reciprocal()).to(x.dtype).contiguous()


@_decomposes(aten.convolution_backward.default)
def _convolution_backward(grad: Tensor, *arguments: Any) -> Any:
    *others, wanted = arguments
    if not wanted[2]:
        return NotImplemented
    of_x, of_w, _ = aten.convolution_backward(grad, *others, [*wanted[:2], False])
    return of_x, of_w, grad.sum([0, *range(2, grad.ndim)])


@_decomposes(aten._adaptive_avg_pool2d_backward.default)
def _adaptive_pool_backward(grad: Tensor, x: Tensor) -> Any:
    sides = list(zip(x.shape[-2:], grad.shape[-2:], strict=True))
    if not all(isinstance(n, int) and m and n % m == 0 for n, m in sides):
        return NotImplemented
    taps = [n // m for n, m in sides]
    return aten.avg_pool2d_backward(grad, x, taps, taps, [0, 0], False, True, None)


@_decomposes(aten.nll_loss_backward.default)
def _nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, *options: Any
) -> Any:
    """A comparison in place of PyTorch's scatter, so that it fuses with the softmax's gradient."""
    reduction, ignored, total = options
    if x.ndim != 2 or weight is not None:
        return NotImplemented
    scale = (grad / total if reduction == 1 else grad).reshape(-1, 1)
    target = target.unsqueeze(1)
    is_chosen = (torch.arange(x.shape[1], device=x.device) == target) & (target != ignored)
    return torch.where(is_chosen, -scale, 0)


@_decomposes(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def _attention_backward(
    grad: Tensor, *arguments: Any, attn_mask: Tensor | None = None, scale: float | None = None
) -> Any:
    """It computes the weights again, so the forward pass saves only its operands and result."""
    *tensors, _, dropout, is_causal = arguments
    if dropout:
        return NotImplemented
    repeats = tensors[0].shape[1] // tensors[1].shape[1]
    grad, q, k, v, y = map(_widened, (grad, *tensors))
    k, v = (x.unsqueeze(2).expand(-1, -1, repeats, -1, -1).flatten(1, 2) for x in (k, v))
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else scale
    scores = q @ k.mT * scale
    if attn_mask is not None:
        scores = scores + attn_mask
    if is_causal:
        rows, columns = (torch.arange(n, device=q.device) for n in scores.shape[2:])
        scores = torch.where(columns <= rows.unsqueeze(1), scores, -math.inf)
    weights = (scores - scores.amax(3, True).clamp(min=torch.finfo(scores.dtype).min)).exp()
    weights = weights * weights.sum(3, True).clamp(min=1).reciprocal()
    of_scores = weights * (grad @ v.mT - (grad * y).sum(3, True)) * scale
    of_k, of_v = of_scores.mT @ q, weights.mT @ grad
    if repeats > 1:
        of_k, of_v = (x.unflatten(1, (-1, repeats)).sum(2) for x in (of_k, of_v))
    pairs = zip((of_scores @ k, of_k, of_v), tensors, strict=False)
    return tuple(aten.copy(torch.empty_like(like), x) for x, like in pairs)


@_decomposes(aten._native_multi_head_attention.default)
def _multi_head_attention(*arguments: Any) -> Any:
    """What `nn.MultiheadAttention` calls in inference. Its mask hides wherever it is not zero."""
    *sources, _, heads, weight, bias, merge_weight, merge_bias = arguments[:9]
    options: list[Any] = [*arguments[9:], *[None, True, True, None][len(arguments) - 9 :]]
    mask, need_weights, averages, mask_type = options
    if any(x.is_nested or x.numel() == 0 for x in sources):
        return NotImplemented
    parts = map(functional.linear, sources, weight.chunk(3), bias.chunk(3))
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in parts)
    if mask is not None:
        is_for_keys = mask.ndim == 2 and mask_type == 1
        mask = torch.where((mask[:, None, None] if is_for_keys else mask) != 0, -math.inf, 0).to(
            q.dtype
        )
    if need_weights:
        scores = q @ k.mT / math.sqrt(q.shape[3])
        weights = (scores if mask is None else scores + mask).softmax(3)
        y, weights = weights @ v, weights.mean(1) if averages else weights
    else:
        y, _ = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)
        weights = q.new_empty(0)
    return functional.linear(y.transpose(1, 2).flatten(2), merge_weight, merge_bias), weights


@_decomposes(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(x: Tensor, *arguments: Any) -> Any:
    """What `nn.TransformerEncoderLayer` calls in inference."""
    attention, (uses_gelu, norms_first, epsilon) = arguments[:6], arguments[6:9]
    first, second, widen, narrow = (arguments[n : n + 2] for n in range(9, 17, 2))
    mask, mask_type = (*arguments[17:], None, None)[:2]
    if x.is_nested or x.numel() == 0:
        return NotImplemented

    def attend(x: Tensor) -> Tensor:
        return _multi_head_attention(x, x, x, *attention, mask, False, False, mask_type)[0]

    def mix(x: Tensor) -> Tensor:
        activation = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, *widen)), *narrow)

    for layer, parameters in (attend, first), (mix, second):
        norm = partial(
            functional.layer_norm,
            normalized_shape=x.shape[2:],
            weight=parameters[0],
            bias=parameters[1],
            eps=epsilon,
        )
        x = x + layer(norm(x)) if norms_first else norm(x + layer(x))
    return x.contiguous()
