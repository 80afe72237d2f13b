"""The rules of the loader, the unit that does im2col as it fills a convolution's left factor.

A tile that the planner chooses is limited to keep a rule. One that the author pinned is refused.
"""

from __future__ import annotations

import math
from dataclasses import replace

from kachel.hardware import Holds, Loader
from kachel.ir.expr import ONE, ZERO, Expr, Index, ceil_div, index, known, minimum, round_up
from kachel.ir.kernel import Load
from kachel.ir.nodes import find
from kachel.ir.program import Buffer
from kachel.lowering.analysis.extents import upper_bound
from kachel.lowering.analysis.operands import arrays_in
from kachel.lowering.analysis.symbolic import largest_divisor
from kachel.lowering.ascend.convolutions import Convolution, axes_using
from kachel.lowering.ascend.patterns import windows
from kachel.lowering.ascend.shaper import Shaper


def obey_loader(
    conv: Convolution, weights: Load | None, loader: Loader, block: int, shaper: Shaper
) -> None:
    """`weights` is what the right factor is copied from. A `block` of channels is `k_bytes`."""
    source, left = conv.feature_map, arrays_in(conv.product.left)[0].buffer
    for window in windows(source, conv.product.rows).values():
        if (problem := window.violation(loader)) and left.name in shaper.pinned:
            advice = f"expand the window by im2col in {source.buffer.level or 'memory'} first"
            shaper.refuse(left, problem, advice)
    rows = [axis for axis in conv.product.rows if axis is not conv.across]
    images = [axis for axis in rows if {*axes_using(source, [axis])} & {*conv.images}]
    if loader.one_image:
        reason = "the loader takes one image at a time"
        for position in conv.images if shaper.is_in(source, Holds.FACTORS) else ():
            _limit_to_one(source.buffer.shape[position], source.buffer, reason, shaper)
        for axis in images:
            _limit_to_one(axis.stop, left, reason, shaper)
        rows = [axis for axis in rows if axis not in images]
    _one_row(conv, rows, loader.width, left, shaper)
    if weights and loader.whole_windows:
        _whole_windows(conv, weights, shaper)
    if weights and loader.even_steps:
        _even_steps(conv, weights, block, left, shaper)


def _limit_to_one(extent: Expr, buffer: Buffer, reason: str, shaper: Shaper) -> None:
    tile = shaper.tile_of(shaper.loop_of(extent))
    if tile and not tile.pinned and tile.align == 1:
        shaper.pin(tile, 1, reason)
    elif buffer.name in shaper.pinned and shaper.length_of(Index("", extent)) > 1:
        advice = (
            shaper.advice(tile, "largest", 1) if tile and tile.pinned else "use tiles of size=1"
        )
        shaper.refuse(buffer, reason, advice)


def _one_row(
    conv: Convolution, rows: list[Index], multiple: int, left: Buffer, shaper: Shaper
) -> None:
    """A tile has one row of the output, unless its width is a multiple of the loader's."""
    width = conv.across.stop if conv.across else ONE
    while width in shaper.loops:
        width = shaper.loops[width].stop
    rest, is_dynamic = minimum(width % multiple, 1), known(width) is None
    why = "its width may be" if is_dynamic else f"{known(width)} is"
    reason = f"the loader takes one row at a time, as {why} no multiple of {multiple}"
    for axis in rows if rest is not ZERO else ():
        tile = shaper.tile_of(shaper.loop_of(axis.stop))
        if is_dynamic and tile and not tile.pinned and tile.align == 1:
            shaper.rules.must_divide(tile.param, rest, reason)
        else:
            _limit_to_one(axis.stop, left, reason, shaper)


def _whole_windows(conv: Convolution, weights: Load, shaper: Shaper) -> None:
    """No loop around a copy to `FACTORS` may take the taps of a window a few at a time."""
    operands = conv.feature_map, weights
    staged = [e for e in operands if shaper.is_in(e, Holds.FACTORS) and e.buffer in shaper.copies]
    image, kernel = (shaper.source_of(e) or e if e in staged else e for e in operands)
    sliding = find([image.indices[n] for n in axes_using(image, conv.product.rows)], Index)
    reason = "the loader takes whole windows"
    for buffer in (element.buffer for element in staged):
        for loop in find(shaper.copies[buffer][2].indices, Index):
            if loop in sliding and axes_using(kernel, [loop]):
                tile, taps = shaper.tile_of(loop), shaper.length_of(loop)
                if tile and not tile.pinned:
                    shaper.pin(tile, round_up(taps, tile.align), reason)
                elif buffer.name in shaper.pinned and ((tile and tile.pinned) or 1) < taps:
                    advice = f"copy it once for all {taps} values of {loop.label}"
                    shaper.refuse(buffer, reason, advice)


def _even_steps(conv: Convolution, weights: Load, block: int, left: Buffer, shaper: Shaper) -> None:
    """The cube's part of the sum divides the channels times the taps of each tile in `FACTORS`."""
    loop = conv.depth and shaper.loops.get(conv.depth.stop)
    if not (loop and (step := shaper.tile_of(loop))):
        return
    taps = math.prod(
        upper_bound(weights.buffer.shape[n], shaper.whole) for n in conv.taps_of(weights)
    )
    for element in (conv.feature_map, weights):
        channel = conv.channel_of(element)
        if channel is None or not shaper.is_in(element, Holds.FACTORS):
            continue
        channels = element.buffer.shape[channel]
        if tile := shaper.tile_of(shaper.loop_of(channels)):
            channels = index(tile.pinned) if tile.pinned else tile.param
        is_free = tile and not tile.pinned
        depth = (channels if is_free else ceil_div(channels, block) * block) * taps
        if tile is step or (step.pinned or 0) >= shaper.length_of(loop):
            continue  # One step takes all of it.
        unit = step.pinned or step.align
        if tile and is_free:
            align = math.lcm(tile.align, unit // math.gcd(unit, taps))
            shaper.tiles[tile.param] = replace(tile, align=align)
        if not step.pinned:
            reason = "the loader, whose steps must divide the channels times the taps"
            shaper.rules.must_divide(step.param, depth, reason)
        elif not is_free and depth % unit is not ZERO and left.name in shaper.pinned:
            total = known(depth) or block * taps
            size = largest_divisor(total // block, max(1, unit // block)) * block
            problem = f"{unit} does not divide {total}, the channels times the taps"
            problem += f" of {element.buffer.label}"
            shaper.refuse(left, problem, shaper.advice(step, "nearest", size))
