"""The operator library, with a folder for each family.

In a folder, `__init__.py` checks the arguments and calls the ops of the `.tile` sources,
`reference.py` computes the same in NumPy, and `entries.py` describes them to the command.
"""

from kachel.ops import reference
from kachel.ops.attention import attention
from kachel.ops.convolution import conv, conv_grad, prepare_conv
from kachel.ops.deform import deform_conv2d, deform_conv2d_grad
from kachel.ops.layouts import from_nc1hwc0, to_fractal_z, to_nc1hwc0
from kachel.ops.pooling import sparse_pool, sparse_pool_grad
from kachel.ops.quantised import prepare_quantised_linear, quantise, quantised_linear
from kachel.ops.rulebook import Rulebook, sparse_rulebook
from kachel.ops.scatter import gather_nd, scatter_nd, scatter_nd_update
from kachel.ops.sparse import sparse_conv, sparse_conv_grad
from kachel.ops.targets import draw_heatmap, gaussian_targets
from kachel.ops.voxels import voxelise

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
    "reference",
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
