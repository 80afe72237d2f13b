"""The operators in plain NumPy, to check against. They share no code with the compiled ones."""

from kachel.ops.reference.convolution import conv, prepare_conv
from kachel.ops.reference.deform import deform_conv2d, deform_conv2d_grad
from kachel.ops.reference.layouts import from_nc1hwc0, to_fractal_z, to_nc1hwc0
from kachel.ops.reference.scatter import gather_nd, scatter_nd, scatter_nd_update
from kachel.ops.reference.sparse import (
    Rulebook,
    sparse_conv3d,
    sparse_conv3d_grad,
    sparse_rulebook,
)
from kachel.ops.reference.targets import draw_heatmap, gaussian_targets

__all__ = [
    "Rulebook",
    "conv",
    "deform_conv2d",
    "deform_conv2d_grad",
    "draw_heatmap",
    "from_nc1hwc0",
    "gather_nd",
    "gaussian_targets",
    "prepare_conv",
    "scatter_nd",
    "scatter_nd_update",
    "sparse_conv3d",
    "sparse_conv3d_grad",
    "sparse_rulebook",
    "to_fractal_z",
    "to_nc1hwc0",
]
