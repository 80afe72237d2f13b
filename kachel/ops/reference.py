"""The operators in plain NumPy, to check against. They share no logic with the compiled ones."""

from kachel.ops.attention.reference import attention
from kachel.ops.convolution.reference import conv, conv_grad, prepare_conv
from kachel.ops.deform.reference import deform_conv2d, deform_conv2d_grad
from kachel.ops.layouts.reference import from_nc1hwc0, to_fractal_z, to_nc1hwc0
from kachel.ops.pooling.reference import sparse_pool, sparse_pool_grad
from kachel.ops.quantised.reference import prepare_quantised_linear, quantise, quantised_linear
from kachel.ops.rulebook.reference import Rulebook, sparse_rulebook
from kachel.ops.scatter.reference import gather_nd, scatter_nd, scatter_nd_update
from kachel.ops.sparse.reference import sparse_conv, sparse_conv_grad
from kachel.ops.targets.reference import draw_heatmap, gaussian_targets
from kachel.ops.voxels.reference import voxelise

sparse_conv3d, sparse_conv3d_grad = sparse_conv, sparse_conv_grad

__all__ = [
    "Rulebook",
    "attention",
    "conv",
    "conv_grad",
    "deform_conv2d",
    "deform_conv2d_grad",
    "draw_heatmap",
    "from_nc1hwc0",
    "gather_nd",
    "gaussian_targets",
    "prepare_conv",
    "prepare_quantised_linear",
    "quantise",
    "quantised_linear",
    "scatter_nd",
    "scatter_nd_update",
    "sparse_conv",
    "sparse_conv3d",
    "sparse_conv3d_grad",
    "sparse_conv_grad",
    "sparse_pool",
    "sparse_pool_grad",
    "sparse_rulebook",
    "to_fractal_z",
    "to_nc1hwc0",
    "voxelise",
]
