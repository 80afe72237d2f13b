"""spconv's modules that have no window: they convert, join or add sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kachel.torch.rulebook import sparse_rulebook
from kachel.torch.sparse_modules import SparseModule, on_features
from kachel.torch.sparse_pooling import sparse_pool
from kachel.torch.sparse_tensor import SparseConvTensor


def sparse_add(*tensors: SparseConvTensor) -> SparseConvTensor:
    """The sum of tensors that may have different points, at all of those in ascending order."""
    first = _first_of_one_grid(tensors)
    indices = torch.cat([x.indices for x in tensors])
    rules = sparse_rulebook(indices, first.spatial_shape, 1, allow_duplicates=True)
    features = sparse_pool(torch.cat([x.features for x in tensors]), rules, "sum")
    result = first.replace_feature(features)
    result.indices = rules.out_coords
    for x in tensors[1:]:  # A layer checks that a rulebook fits the points before it uses one.
        result.indice_dict = x.indice_dict | result.indice_dict
    return result


def _first_of_one_grid(tensors: Sequence[SparseConvTensor]) -> SparseConvTensor:
    grids = [(x.batch_size, *x.spatial_shape) for x in tensors]
    if not grids or any(grid != grids[0] for grid in grids):
        raise ValueError(f"the tensors must have one batch_size and spatial_shape, not {grids}")
    return tensors[0]


class AddTable(SparseModule):
    """The sum of a list of tensors that have the same points in the same order."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sum(input[1:], _first_of_one_grid(input))


class AddTableMisaligned(SparseModule):
    """`sparse_add` of a list."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return sparse_add(*input)


class JoinTable(SparseModule):
    """The channels of a list of tensors that have the same points in the same order."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return _first_of_one_grid(input).replace_feature(torch.cat([x.features for x in input], 1))


class ConcatTable(SparseModule):
    """A list with the result of each of its modules."""

    def add(self, module: nn.Module) -> ConcatTable:
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values()]


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()


class Identity(nn.Identity, SparseModule):
    pass


class _TakesSparse(nn.Module):
    """Put before a dense module among a class's bases, it lets that take sparse tensors too."""

    def forward(self, input: Any) -> Any:
        return on_features(self, super().forward, input)


class SparseBatchNorm(_TakesSparse, nn.BatchNorm1d):
    pass


class SparseSyncBatchNorm(_TakesSparse, nn.SyncBatchNorm):
    pass


class SparseReLU(_TakesSparse, nn.ReLU):
    pass
