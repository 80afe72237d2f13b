"""The kernels with run-time sizes, so that one variant serves all the inputs of a layer."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from kachel import runtime
from kachel.dsl.sizes import Shape
from kachel.hardware import Hardware
from kachel.ops.convolution.shapes import Layer
from kachel.ops.sources import preferences

_MAX_SIZE = {1: 16384, 2: 2200, 3: 256}
"""By rank, the longest axis that the first variant serves. It is planned for a quarter of that."""
_MAX_BATCH = 16
_GROWTH = 16
"""The factor by which each further variant raises one of those limits."""
_TYPICAL_SIZE = {1: 1024, 2: 56, 3: 24}
"""By rank, the size at which the algorithms are compared."""

_PADS = "front", "top", "left", "back", "bottom", "right"

# A template, as the ends of a range must be constants. Each pad has a name, and so its own range.
_SOURCE = """
from kachel.ops.convolution.conv import conv, output_sizes
from kachel.ops.convolution.winograd import winograd_conv

op dynamic_{kernel}(
    x: T[N, G, C, D, H, W], w: T[G, O, C, KD, KH, KW], bias: T[G, O] = None,
    *, stride: int[3], dilation: int[3], relu: bool, cell: int[2] = 1,
    front: int, top: int, left: int, back: int, bottom: int, right: int,
) -> (y: T[N, G, O, OD, OH, OW]):
    T in (f32, f16, bf16, f64)
    dynamic {ranges}
    before = front, top, left
    after = back, bottom, right
    OD, OH, OW = output_sizes((D, H, W), (KD, KH, KW), stride, dilation, before, after)
    y = {kernel}(
        x, w, bias, stride=stride, dilation=dilation, before=before, after=after, relu=relu, {cell}
    )
"""


def splits_batch(layer: Layer) -> bool:
    """Whether the kernel is called for each item.

    A plan for a range of batches tiles the batch, and takes up to twice as long on a single item.
    """
    return layer.dynamic and not preferences(layer.hardware).whole_tensors


def typical_spatial(layer: Layer) -> Shape:
    """An ordinary size of input, made longer where the layer would refuse it."""
    size = _TYPICAL_SIZE[len(layer.kernel)]
    if layer.algorithm == "winograd":  # Its output must be as long as the dilation.
        return tuple(max(size, 2 * window) for window in layer.windows)
    pads = layer.pads((size,) * len(layer.kernel))
    return tuple(max(size, n - sum(pad)) for n, pad in zip(layer.windows, pads, strict=True))


def dynamic_kernel(
    layer: Layer, batch: int, spatial: Shape, kernel: str, attributes: dict[str, Any]
) -> tuple[runtime.Op, dict[str, Any]]:
    """An op that calls `kernel` for ranges that hold these sizes, and its attributes."""
    rank = len(spatial)
    ranges = dict.fromkeys("DHW"[-rank:], _range_for(spatial, _MAX_SIZE[rank]))
    if not splits_batch(layer):
        ranges["N"] = _range_for((batch,), _MAX_BATCH)
    # "same" pads least where the stride divides the size, and most at a size of 1.
    least, most = (sum(layer.kernel_pads(sizes), ()) for sizes in (layer.stride, (1,) * rank))
    for name, low, high in zip(_PADS, least, most, strict=True):
        if low < high:
            ranges[name] = range(low, high + 1)
    source = _SOURCE.format(
        kernel=kernel,
        ranges=", ".join(f"{name} in {values}" for name, values in ranges.items()),
        cell="cell=cell" if "cell" in attributes else "",
    )
    others = dict(attributes)
    pads = others.pop("before") + others.pop("after")
    return _compiled(source, layer.hardware), others | dict(zip(_PADS, pads, strict=True))


def _range_for(sizes: Shape, limit: int) -> range:
    while limit < max(sizes):
        limit *= _GROWTH
    return range(min(1, *sizes), limit + 1)


@lru_cache(maxsize=256)
def _compiled(source: str, hardware: str | Hardware) -> runtime.Op:
    return runtime.compile(source, hardware=hardware, warn=False)
