"""The operator library. Each operator has a NumPy twin of the same name in `reference`."""

from kachel.ops import reference
from kachel.ops.convolution import conv, prepare_conv
from kachel.ops.layouts import from_nc1hwc0, to_fractal_z, to_nc1hwc0

__all__ = ["conv", "from_nc1hwc0", "prepare_conv", "reference", "to_fractal_z", "to_nc1hwc0"]
