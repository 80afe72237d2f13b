"""What the sparse modules pass to each other."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from torch import Tensor

from kachel.ops.rulebook.options import checked_shape
from kachel.torch.rulebook import Rulebook
from kachel.torch.scatter import scatter_nd


class SparseConvTensor:
    """As in spconv: [N, C] `features` at [N, 4] `indices`, each a batch and three coordinates."""

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        *,
        indice_dict: Mapping[Hashable, Rulebook] | None = None,
    ) -> None:
        self.features, self.indices = features, indices
        self.spatial_shape, self.batch_size = list(checked_shape(spatial_shape)), batch_size
        self.indice_dict = dict(indice_dict or {})
        """The rulebooks of the layers that led here."""

    @classmethod
    def from_dense(cls, x: Tensor) -> SparseConvTensor:
        """The cells of [B, D, H, W, C] that are not all zero."""
        indices = x.any(-1).nonzero()
        return cls(x[indices.unbind(1)], indices.int(), x.shape[1:-1], x.shape[0])

    def replace_feature(self, feature: Tensor) -> SparseConvTensor:
        grid = self.spatial_shape, self.batch_size
        return SparseConvTensor(feature, self.indices, *grid, indice_dict=self.indice_dict)

    def dense(self, channels_first: bool = True) -> Tensor:
        """[B, C, D, H, W], or else [B, D, H, W, C]."""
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
