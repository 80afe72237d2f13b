"""Sparse pooling over a rulebook, and spconv's modules for it."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from kachel import ops
from kachel.ops.arguments import PerAxis
from kachel.ops.pooling import segment_sum
from kachel.torch.common import traced_sizes
from kachel.torch.operators import operator
from kachel.torch.rulebook import Points, Rulebook, sorted_rules
from kachel.torch.sparse_modules import ConvAlgo, SparseModule, WindowModule, in_each_rank
from kachel.torch.sparse_tensor import SparseConvTensor


def sparse_pool(
    features: Tensor,
    rules: Rulebook | ops.Rulebook,
    reduce: str = "max",
    *,
    initial: float = -math.inf,
) -> Tensor:
    """`ops.sparse_pool`, with a gradient."""
    if not isinstance(rules, Rulebook):
        rules = Rulebook.from_numpy(rules)
    sizes = rules.num_inputs, rules.num_outputs, *rules.kernel_size
    if torch.jit.is_tracing():
        traced = traced_sizes(sizes)
        return _traced(features, rules.pairs, traced, rules.is_inverse, reduce, initial)
    return _pool(features, rules.pairs, sizes, rules.is_inverse, reduce, initial)


@torch.jit.script_if_tracing
def _traced(
    features: Tensor, pairs: Tensor, sizes: Tensor, is_inverse: bool, reduce: str, initial: float
) -> Tensor:
    n: list[int] = sizes.tolist()
    return torch.ops.kachel.sparse_pool(features, pairs, n, is_inverse, reduce, initial)


@operator("sparse_pool")
def _pool(
    features: Tensor,
    pairs: Tensor,
    sizes: Sequence[int],
    is_inverse: bool,
    reduce: str,
    initial: float,
) -> Tensor:
    """`sizes` has the numbers of inputs and of outputs, and then the kernel's size."""
    rules = sorted_rules(pairs, sizes[0], sizes[1], sizes[2:], is_inverse)
    return ops.sparse_pool(features, rules, reduce, initial=initial)


@operator("sparse_pool_grad")
def _sum(
    x: Tensor,
    pairs: Tensor,
    sizes: Sequence[int],
    is_inverse: bool,
    mean: bool,
    spread: bool,
    input_keys: Tensor | None,
    output_keys: Tensor | None,
) -> Tensor:
    rules = sorted_rules(pairs, sizes[0], sizes[1], sizes[2:], is_inverse)
    return segment_sum(x, rules, input_keys, output_keys, mean=mean, spread=spread)


@_pool.custom.register_fake
@_sum.custom.register_fake
def _result(x: Tensor, pairs: Tensor, sizes: Sequence[int], *_: Any) -> Tensor:
    return x.new_empty(sizes[1], x.shape[1])


def _save_pool(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """Locally, each pooling is a `_sum`."""
    features, *rules, reduce, _ = inputs
    keys = (features, output) if reduce == "max" else (None, None)
    _save_sum(ctx, (features, *rules, reduce == "mean", False, *keys), output)


def _save_sum(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, pairs, ctx.sizes, ctx.is_inverse, ctx.mean, ctx.spread, *keys = inputs
    ctx.save_for_backward(pairs, *keys)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The transpose of a `_sum` is one with the two sides swapped."""
    pairs, *keys = ctx.saved_tensors
    inputs, outputs, *kernel = ctx.sizes
    rules = pairs, (outputs, inputs, *kernel), not ctx.is_inverse
    of_x = _sum(grad.contiguous(), *rules, ctx.spread, ctx.mean, *reversed(keys))
    return of_x, *[None] * (len(ctx.needs_input_grad) - 1)


_pool.register_autograd(_backward, _save_pool)
_sum.register_autograd(_backward, _save_sum)


class _Pool(WindowModule):
    def __init__(
        self,
        ndim: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis | None = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: Hashable = None,
        subm: bool = False,
        algo: object = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        self.ndim, self.subm = ndim, subm
        window = kernel_size, kernel_size if stride is None else stride, padding, dilation
        self._set_window(window, indice_key, algo, record_voxel_count)

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "indice_key"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


class SparseMaxPool(_Pool):
    """The maximum of the points in each window, and with `ConvAlgo.Native`, of 0 too.

    That is spconv's only algorithm on a CPU, and so the default here.
    """

    def _features(self, features: Tensor, rules: Rulebook) -> Tensor:
        is_native = getattr(self.algo, "name", None) == ConvAlgo.Native.name  # Or spconv's own.
        return sparse_pool(features, rules, "max", initial=0.0 if is_native else -math.inf)


class SparseAvgPool(_Pool):
    """The mean of the points in each window. Empty cells do not count."""

    def _features(self, features: Tensor, rules: Rulebook) -> Tensor:
        return sparse_pool(features, rules, "mean")


class _FixedRank(_Pool):
    """The signature of a pooling whose class sets `ndim`."""

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: Hashable = None,
        algo: object = None,
        record_voxel_count: bool = False,
        name: str | None = None,
        *,
        subm: bool = False,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(self.ndim, *window, indice_key, subm, algo, record_voxel_count, name)


SparseMaxPool1d, SparseMaxPool2d, SparseMaxPool3d, SparseMaxPool4d = in_each_rank(
    "SparseMaxPool", _FixedRank, SparseMaxPool
)
SparseAvgPool1d, SparseAvgPool2d, SparseAvgPool3d, SparseAvgPool4d = in_each_rank(
    "SparseAvgPool", _FixedRank, SparseAvgPool
)


class SparseGlobalMaxPool(SparseModule):
    """[B, C]: the maximum of each batch's points, or zeros if it has none."""

    def forward(self, input: SparseConvTensor) -> Tensor:
        return _pool_batches(input, "max")


class SparseGlobalAvgPool(SparseModule):
    """[B, C]: the mean of each batch's points, or zeros if it has none."""

    def forward(self, input: SparseConvTensor) -> Tensor:
        return _pool_batches(input, "mean")


def _pool_batches(x: SparseConvTensor, reduce: str) -> Tensor:
    rows, batches = x.indices.shape[0], x.indices[:, 0].int()
    columns = torch.arange(rows, dtype=torch.int32), batches, torch.zeros_like(batches)
    rules = Rulebook((1,), Points(rows), Points(x.batch_size), torch.stack(columns, 1))
    try:
        return sparse_pool(x.features, rules, reduce)
    except ValueError as error:
        raise ValueError(
            f"indices must have a row for each of features, with a batch below {x.batch_size}"
        ) from error
