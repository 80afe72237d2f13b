"""What the sparse modules pass to each other."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from kachel.ops.rulebook.options import checked_shape
from kachel.torch.rulebook import Rulebook, spatial_axes
from kachel.torch.scatter import scatter_nd


class SparseConvTensor:
    """As in spconv: [N, C] `features` at `indices`, whose rows are a batch and 1 to 4 coordinates.

    `grid` and `voxel_num` are only passed on. The arguments after `indice_dict` are ignored.
    """

    grid = voxel_num = None
    benchmark = is_quantized = False

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Any,
        batch_size: int | Tensor,
        grid: Tensor | None = None,
        voxel_num: Tensor | None = None,
        indice_dict: Mapping[Hashable, Rulebook] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: object = None,
    ) -> None:
        self.features, self.indices, self.grid, self.voxel_num = features, indices, grid, voxel_num
        shape = _integers(spatial_shape)
        self.spatial_shape = list(checked_shape(shape, spatial_axes(indices, shape)))
        self.batch_size = batch_size if torch.jit.is_tracing() else _integers(batch_size)
        self.indice_dict = dict(indice_dict or {})
        """The rulebooks of the layers that led here."""

    @classmethod
    def from_dense(cls, x: Tensor) -> SparseConvTensor:
        """The cells of [B, *spatial, C] that are not all zero."""
        indices = x.any(-1).nonzero()
        return cls(x[indices.unbind(1)], indices.int(), x.shape[1:-1], x.shape[0])

    @property
    def spatial_size(self) -> int:
        return math.prod(self.spatial_shape)

    def replace_feature(self, feature: Tensor) -> SparseConvTensor:
        grid = self.spatial_shape, self.batch_size, self.grid, self.voxel_num
        return SparseConvTensor(feature, self.indices, *grid, self.indice_dict)

    def shadow_copy(self) -> SparseConvTensor:
        return self.replace_feature(self.features)

    def minus(self) -> SparseConvTensor:
        return self.replace_feature(-self.features)

    def select_by_index(self, valid_indices: Tensor) -> SparseConvTensor:
        """Some of the rows, with no rulebooks."""
        result = self.replace_feature(self.features[valid_indices])
        result.indices, result.indice_dict = self.indices[valid_indices], {}
        return result

    def find_indice_pair(self, key: Hashable) -> Rulebook | None:
        """The rulebook of the last layer with this `indice_key`."""
        for name, rules in reversed(self.indice_dict.items()):
            if key is not None and key in (name, name[0] if isinstance(name, tuple) else None):
                return rules
        return None

    def dense(self, channels_first: bool = True) -> Tensor:
        """[B, C, *spatial], or else [B, *spatial, C]."""
        shape = (self.batch_size, *self.spatial_shape, self.features.shape[1])
        grid = scatter_nd(self.indices, self.features, shape)
        return grid.movedim(-1, 1).contiguous() if channels_first else grid

    def __add__(self, other: SparseConvTensor | Tensor) -> SparseConvTensor:
        """Row by row, so both must have the same points in the same order."""
        features = other.features if isinstance(other, SparseConvTensor) else other
        return self.replace_feature(self.features + features)

    __radd__ = __add__

    def __repr__(self) -> str:
        rows, channels = self.features.shape
        grid = (self.batch_size, *self.spatial_shape)
        return f"<SparseConvTensor: {rows} points of {channels} channels in {grid}>"


def _integers(value: Any) -> Any:
    """Sizes as Python's integers, where they come as tensors, arrays or whole floats."""
    if isinstance(value, int):
        return value
    if isinstance(value, (tuple, list)):
        return [_integers(entry) for entry in value]
    if hasattr(value, "tolist"):
        return _integers(value.tolist())
    return int(value) if isinstance(value, float) and value.is_integer() else value
