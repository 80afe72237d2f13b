"""The library's operators, and your own, as PyTorch custom operators with autograd."""

from kachel.torch.convolution import Conv1d, Conv2d, Conv3d, conv
from kachel.torch.custom import register
from kachel.torch.deform import DeformConv2d, deform_conv2d
from kachel.torch.rulebook import Rulebook, sparse_rulebook
from kachel.torch.scatter import scatter_nd
from kachel.torch.sparse import sparse_conv3d
from kachel.torch.sparse_modules import (
    SparseConv3d,
    SparseInverseConv3d,
    SparseModule,
    SparseSequential,
    SubMConv3d,
)
from kachel.torch.sparse_tensor import SparseConvTensor

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "DeformConv2d",
    "Rulebook",
    "SparseConv3d",
    "SparseConvTensor",
    "SparseInverseConv3d",
    "SparseModule",
    "SparseSequential",
    "SubMConv3d",
    "conv",
    "deform_conv2d",
    "register",
    "scatter_nd",
    "sparse_conv3d",
    "sparse_rulebook",
]
