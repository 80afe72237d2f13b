"""The two gradients of a convolution, by ops that are derived from it."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from kachel.hardware import Hardware
from kachel.ops.arguments import Padding, array, same_type, three_axes
from kachel.ops.convolution.algorithms import candidate_cells
from kachel.ops.convolution.shapes import Layer
from kachel.ops.sources import library_op
from kachel.runtime import Op
from kachel.runtime.memory import Array
from kachel.runtime.tensors.views import empty_on_same_device


@lru_cache(maxsize=64)
def _derived(argument: str, hardware: str | Hardware) -> Op:
    return library_op("convolution/conv.tile", "bare_conv", hardware).grad(argument)


def checked_gradient(layer: Layer, x: Array, grad_y: Array) -> Array:
    grad_y = array("grad_y", grad_y)
    same_type("grad_y", grad_y.dtype, "weight", layer.dtype)
    spatial = layer.output_spatial(layer.input_spatial(x.shape, x.dtype))
    if grad_y.shape != (shape := layer.arranged(len(x), (layer.groups * layer.outputs,), spatial)):
        raise ValueError(f"grad_y must have the result's shape {shape}, not {grad_y.shape}")
    return grad_y


def derived_gradient(argument: str, layer: Layer, x: Array, weight: Array, grad_y: Array) -> Array:
    """That of "x" or of "w"."""
    before, after = layer.kernel_pads(layer.input_spatial(x.shape, x.dtype))
    result = empty_on_same_device(x, (x if argument == "x" else weight).shape, layer.dtype)
    _derived(argument, layer.hardware)(
        layer.six_axes(x),
        layer.operands(weight, None)[0],
        layer.six_axes(grad_y),
        stride=three_axes(layer.stride),
        dilation=three_axes(layer.dilation),
        before=before,
        after=after,
        out=layer.six_axes(result) if argument == "x" else layer.operands(result, None)[0],
    )
    return result


def transposed_layer(layer: Layer, x: Array, weight: Array) -> tuple[Array, Padding] | None:
    """The weight and the padding of a convolution that gives the gradient of `x`.

    None unless Winograd's method may suit that, since it is otherwise the derived op again.
    """
    spatial = layer.input_spatial(x.shape, x.dtype)
    sides = zip(layer.pads(spatial), layer.windows, strict=True)
    padding = [[window - 1 - side for side in pair] for pair, window in sides]
    is_plain = max(layer.stride) == 1 and min(map(min, padding)) >= 0 and 0 not in x.shape
    if not (is_plain and any(candidate_cells(layer, layer.output_spatial(spatial)))):
        return None
    grouped = weight.reshape(layer.groups, layer.outputs, *weight.shape[1:])
    flipped = np.flip(grouped.swapaxes(1, 2), tuple(range(3, grouped.ndim)))
    return flipped.reshape(-1, layer.outputs, *layer.kernel), padding
