"""The library's operators, and your own, as PyTorch custom operators with autograd."""

from kachel.torch import spconv
from kachel.torch.convolution import Conv1d, Conv2d, Conv3d, conv
from kachel.torch.custom import register
from kachel.torch.deform import DeformConv2d, deform_conv2d
from kachel.torch.explanation import explain
from kachel.torch.rulebook import Rulebook, sparse_rulebook
from kachel.torch.scatter import scatter_nd
from kachel.torch.sparse import sparse_conv
from kachel.torch.sparse_pooling import sparse_pool
from kachel.torch.spconv import *  # noqa: F403

sparse_conv3d = sparse_conv
# In spconv, `conv` is a module, and OpenPCDet looks this class up there.
vars(conv)["SparseConvolution"] = spconv.SparseConvolution

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "DeformConv2d",
    "Rulebook",
    "conv",
    "deform_conv2d",
    "explain",
    "register",
    "scatter_nd",
    "sparse_conv",
    "sparse_conv3d",
    "sparse_pool",
    "sparse_rulebook",
]
__all__ += spconv.__all__
