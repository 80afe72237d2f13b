"""spconv's voxel generators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kachel import ops
from kachel.ops.voxels import voxel_grid

_Voxels = tuple[Tensor, Tensor, Tensor]


class PointToVoxel:
    """`ops.voxelise`. A result is always new, so `clear_voxels` changes nothing."""

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: Any = "cpu",
    ) -> None:
        self.device = torch.device(device)
        if self.device.type != "cpu":
            raise ValueError(f"device must be the CPU, not {device}")
        self._grid = tuple(map(float, vsize_xyz)), tuple(map(float, coors_range_xyz))
        low, self.vsize, shape = voxel_grid(*self._grid, np.float32)[:, ::-1].tolist()
        self.ndim, self.grid_size = len(low), list(map(int, shape))
        self.coors_range = low + list(self._grid[1][: self.ndim - 1 : -1])
        self.num_point_features, self.max_num_voxels = num_point_features, max_num_voxels
        self.max_num_points_per_voxel = max_num_points_per_voxel

    def __call__(self, pc: Any, clear_voxels: bool = True, empty_mean: bool = False) -> _Voxels:
        """The points of each voxel, its coordinates from z to x, and its number of points."""
        voxels, coords, counts, _ = self.generate_voxel_with_id(pc, clear_voxels, empty_mean)
        return voxels, coords, counts

    @torch.compiler.disable
    def generate_voxel_with_id(
        self, pc: Any, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Also each point's voxel, or -1. `pc` is a tensor, an array or a tensor of cumm's."""
        if hasattr(pc, "numpy_view"):
            pc = pc.numpy_view()
        voxels, coords, counts, ids = map(
            torch.as_tensor,
            ops.voxelise(
                pc.detach() if isinstance(pc, Tensor) else pc,
                *self._grid,
                max_points=self.max_num_points_per_voxel,
                max_voxels=self.max_num_voxels,
                pad_with_mean=empty_mean,
            ),
        )
        if voxels.shape[2] != self.num_point_features:
            raise ValueError(
                f"pc must have num_point_features={self.num_point_features} columns, "
                f"not {voxels.shape[2]}"
            )
        return voxels, coords, counts, ids

    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> _Voxels:
        """The method of spconv's `Point2VoxelCPU3d`, as is the next."""
        return self(points)

    def point_to_voxel_empty_mean(self, points: Any, clear_voxels: bool = True) -> _Voxels:
        return self(points, empty_mean=True)


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    """For each point, the row of its voxel, or `invalid_value`."""
    last = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, last])[pc_voxel_id]
