"""The operators in plain NumPy, to check against. They share no code with the compiled ones."""

from kachel.ops.reference.convolution import conv
from kachel.ops.reference.layouts import from_nc1hwc0, to_fractal_z, to_nc1hwc0

__all__ = [
    "conv",
    "from_nc1hwc0",
    "to_fractal_z",
    "to_nc1hwc0",
]
