"""spconv's 3-D modules, with the same state dicts."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NoReturn

import torch
from torch import nn

from kachel.ops.arguments import PerAxis, choice, per_axis
from kachel.ops.rulebook.options import checked_kernel
from kachel.torch.common import WeightedModule
from kachel.torch.rulebook import Rulebook, refreshed, sparse_rulebook, unchanged, with_snapshot
from kachel.torch.sparse import sparse_conv3d
from kachel.torch.sparse_tensor import SparseConvTensor


class SparseModule(nn.Module):
    """One that `SparseSequential` gives the whole `SparseConvTensor`."""


class SparseSequential(SparseModule, nn.Sequential):
    """Modules that are not sparse, such as `nn.ReLU`, get the features alone."""

    def __init__(self, *modules: Any, **named: nn.Module) -> None:
        super().__init__(*modules)
        for name, module in named.items():
            self.add_module(name, module)

    def forward(self, input: Any) -> Any:
        for module in self:
            if isinstance(input, SparseConvTensor) and not isinstance(module, SparseModule):
                _assume_several_rows(module, input)
                input = input.replace_feature(module(input.features))
            else:
                input = module(input)
        return input


def _assume_several_rows(module: nn.Module, x: SparseConvTensor) -> None:
    """Assert that there are several rows, as BatchNorm would guard on that data-dependent size."""
    if torch.compiler.is_compiling() and module.training and isinstance(module, nn.BatchNorm1d):
        torch._check(x.features.shape[0] > 1)


class _Convolution(WeightedModule, SparseModule):
    """The weight is [Co, k0, k1, k2, Ci]. spconv's `algo` picks GPU code, and is ignored."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Hashable = None,
        algo: object = None,
    ) -> None:
        choice("groups", groups, (1,))
        kernel = checked_kernel(kernel_size)
        super().__init__((out_channels, *kernel, in_channels), bias)
        self.in_channels, self.out_channels, self.indice_key = in_channels, out_channels, indice_key
        self.kernel_size, self.stride = kernel, per_axis(stride, 3)
        self.padding, self.dilation = per_axis(padding, 3), per_axis(dilation, 3)

    def extra_repr(self) -> str:
        return self.describe("kernel_size", "stride", "padding", "dilation", "indice_key")

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            "TorchScript has no SparseConvTensor: use torch.jit.trace, torch.export or "
            "torch.compile on a model that takes and returns tensors"
        )

    def _rulebook(self, x: SparseConvTensor, *, submanifold: bool) -> Rulebook:
        return sparse_rulebook(
            x.indices,
            x.spatial_shape,
            self.kernel_size,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            submanifold=submanifold,
        )

    def _convolve(self, x: SparseConvTensor, rules: Rulebook, key: Hashable) -> SparseConvTensor:
        """The result keeps `rules` under `key`, unless that is None."""
        features = sparse_conv3d(x.features, self.weight.movedim(0, -1), rules, self.bias)
        kept = x.indice_dict if key is None else {**x.indice_dict, key: with_snapshot(rules)}
        assert rules.out_shape is not None
        grid = rules.out_shape, x.batch_size
        return SparseConvTensor(features, rules.out_coords, *grid, indice_dict=kept)

    def _mix_channels(self, x: SparseConvTensor) -> SparseConvTensor:
        """With one tap, spconv and its checkpoints treat the weight's memory as [Ci, Co]."""
        matrix = self.weight.reshape(self.in_channels, self.out_channels)
        return x.replace_feature(torch.nn.functional.linear(x.features, matrix.T, self.bias))


class SparseConv3d(_Convolution):
    """Its outputs are the cells that some point reaches, in ascending order."""

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        if self.kernel_size == self.stride == (1, 1, 1) and self.padding == (0, 0, 0):
            return self._mix_channels(input)
        return self._convolve(input, self._rulebook(input, submanifold=False), self.indice_key)


class SubMConv3d(_Convolution):
    """Its outputs are its inputs. Layers with one `indice_key`, or none, share a rulebook."""

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        if self.kernel_size == self.stride == (1, 1, 1):
            return self._mix_channels(input)
        key = self.indice_key, self.kernel_size, self.stride, self.dilation
        rules = input.indice_dict.get(key)
        if rules is None or not _leads_to(rules, input):
            return self._convolve(input, self._rulebook(input, submanifold=True), key)
        return self._convolve(input, refreshed(rules, self.dilation), None)


class SparseInverseConv3d(_Convolution):
    """Its outputs are the inputs of the `SparseConv3d` that has the same `indice_key`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        indice_key: Hashable,
        bias: bool = True,
        algo: object = None,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, bias=bias, indice_key=indice_key)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        rules = input.indice_dict.get(self.indice_key)
        message = (
            "the points of input must come, unchanged, from a SparseConv3d with "
            f"indice_key={self.indice_key!r}"
        )
        if rules is None or not _leads_to(rules, input):
            raise ValueError(message)
        return self._convolve(input, unchanged(rules, message).inverse(), None)

    def extra_repr(self) -> str:
        return self.describe("kernel_size", "indice_key")


def _leads_to(rules: Rulebook, x: SparseConvTensor) -> bool:
    return rules.out_coords is x.indices and rules.out_shape == tuple(x.spatial_shape)
