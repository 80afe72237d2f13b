"""All of spconv's names in one module, which also stands for each of spconv's submodules.

So `from spconv.pytorch.conv import X` becomes `from kachel.torch.spconv.pytorch.conv import X`.
"""

import sys

import torch

from kachel.torch.sparse_containers import (
    AddTable,
    AddTableMisaligned,
    ConcatTable,
    Identity,
    JoinTable,
    SparseBatchNorm,
    SparseReLU,
    SparseSyncBatchNorm,
    ToDense,
    sparse_add,
)
from kachel.torch.sparse_modules import (
    ConvAlgo,
    SparseConv1d,
    SparseConv2d,
    SparseConv3d,
    SparseConv4d,
    SparseConvolution,
    SparseConvTranspose1d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseConvTranspose4d,
    SparseInverseConv1d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SparseInverseConv4d,
    SparseModule,
    SparseSequential,
    SubMConv1d,
    SubMConv2d,
    SubMConv3d,
    SubMConv4d,
)
from kachel.torch.sparse_pooling import (
    SparseAvgPool,
    SparseAvgPool1d,
    SparseAvgPool2d,
    SparseAvgPool3d,
    SparseAvgPool4d,
    SparseGlobalAvgPool,
    SparseGlobalMaxPool,
    SparseMaxPool,
    SparseMaxPool1d,
    SparseMaxPool2d,
    SparseMaxPool3d,
    SparseMaxPool4d,
)
from kachel.torch.sparse_tensor import SparseConvTensor
from kachel.torch.sparse_voxels import PointToVoxel, gather_features_by_pc_voxel_id

__version__ = "2.3.8"
"""The release of spconv whose interface this is."""
SPCONV_VERSION_NUMBERS = [2, 3, 8]

# Programs set these, to tune spconv's GPU code. They have no effect here.
SPCONV_USE_DIRECT_TABLE, SPCONV_ALLOW_TF32, SPCONV_DO_SORT = True, False, True

SparseIdentity, sparse_add_hash_based = Identity, sparse_add
Point2VoxelCPU1d = Point2VoxelCPU2d = Point2VoxelCPU3d = Point2VoxelCPU4d = PointToVoxel
from_numpy = torch.from_numpy
"""For `cumm.tensorview`, whose tensors spconv's voxel generators take."""

_SELF = sys.modules[__name__]
constants = conv = core = functional = identity = modules = pool = pytorch = tables = _SELF
tensorview = utils = _SELF
_SUBMODULES = [
    name for name, value in list(vars(_SELF).items()) if value is _SELF and name != "_SELF"
]


def is_spconv_module(module: object) -> bool:
    return isinstance(module, (SparseModule, SparseBatchNorm, SparseReLU))


def is_sparse_conv(module: object) -> bool:
    return isinstance(module, SparseConvolution)


def install() -> None:
    """Make `import spconv` and `import cumm.tensorview` give this module, in this process."""
    if sys.modules.get("spconv", _SELF) is not _SELF:
        raise RuntimeError("spconv is already imported; call install() before that")
    _register("spconv")
    if "cumm" not in sys.modules:
        _register("cumm")


def _register(package: str) -> None:
    paths = [
        f"{parent}.{name}" for parent in (package, f"{package}.pytorch") for name in _SUBMODULES
    ]
    sys.modules.update(dict.fromkeys([package, *paths], _SELF))


_register(__name__)

__all__ = [
    "AddTable",
    "AddTableMisaligned",
    "ConcatTable",
    "ConvAlgo",
    "Identity",
    "JoinTable",
    "Point2VoxelCPU1d",
    "Point2VoxelCPU2d",
    "Point2VoxelCPU3d",
    "Point2VoxelCPU4d",
    "PointToVoxel",
    "SparseAvgPool",
    "SparseAvgPool1d",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseAvgPool4d",
    "SparseBatchNorm",
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTensor",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseConvolution",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseIdentity",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SparseMaxPool",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseMaxPool4d",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "SparseSyncBatchNorm",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
    "ToDense",
    "__version__",
    "constants",
    "functional",
    "gather_features_by_pc_voxel_id",
    "is_sparse_conv",
    "is_spconv_module",
    "pytorch",
    "sparse_add",
    "sparse_add_hash_based",
    "utils",
]
