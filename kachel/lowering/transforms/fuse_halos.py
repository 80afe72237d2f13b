"""Tile a pipeline as a whole, so that its stages pass their results on within the cache.

The stages of a tile compute halos around it. Where a tile has too few rows for that to be cheap,
it keeps the halos of the tile above instead: a sliding window.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial, reduce

from kachel.hardware import Hardware
from kachel.ir.expr import (
    ZERO,
    Cond,
    Expr,
    Index,
    apply,
    ceil_div,
    cond,
    index,
    maximum,
    round_up,
)
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Kernel,
    Kind,
    Load,
    Store,
    TileSize,
    bodies,
    groups,
    indices_of,
    map_bodies,
    redirect,
)
from kachel.ir.nodes import find, names_in, substitute
from kachel.ir.program import Body, Buffer, For, If, Parallel, Statement
from kachel.lowering.analysis.bounds_inference import Cut, Stage
from kachel.lowering.analysis.caches import budget, home_level
from kachel.lowering.analysis.constants import constant_buffers, statements_and_groups
from kachel.lowering.analysis.effort import is_tiled
from kachel.lowering.analysis.footprints import Subrange
from kachel.lowering.analysis.iteration_counts import size_of, typical
from kachel.lowering.analysis.pipelines import Pipeline, as_stage, last_pipeline
from kachel.lowering.analysis.windows import Window, unguarded
from kachel.lowering.transforms.dead_fills import sets_before_reading
from kachel.lowering.transforms.subranges import new_tile, restricted

_MAX_RECOMPUTED = 1 / 16
"""The fraction of a tile's rows that may be halo. Beyond it, a window slides."""
_STRIP_HALOS = 32
"""A window slides down a strip of about this many halos, as each strip computes one more."""
_STEP_ROWS, _TILE_HALOS = 8, 8
"""The smallest step of a window that runs well, and the shortest tile, in halos."""
_MAX_OVERFLOW = 1.5
"""In caches. The inputs and outputs of a tile only stream through."""
_MIN_TASKS = 4
_MIN_PADDED_VECTORS = 4


def fuse_halos(kernel: Kernel, hardware: Hardware) -> Kernel:
    """The new tile sizes are solved like the program's own.

    Before:  t[i] = x[i] + x[i + 1];  y[i] = t[i] + t[i + 2]
    After:   parallel is in tiles(N): (t: f32[len(is) + 2];  t[i] = ...;  y[i] = ... for i in is)
    """
    constant, tiles = constant_buffers(kernel), list(kernel.tiles)

    def block(body: Body) -> Body:
        items = statements_and_groups(body)
        result: list[Body] = []  # In reverse.
        while items:
            if pipeline := last_pipeline(items, result, constant, hardware):
                result += [pipeline.after, (_Tiler(pipeline, tiles, hardware).loop(),)]
                items = list(pipeline.before)
            elif isinstance((item := items.pop())[0], Generic) or is_tiled(item[0]):
                result.append(item)
            else:
                scratch = _scratch(item[0], items, result)
                result.append(new := (map_bodies(item[0], partial(inside, scratch=scratch)),))
                items = [i for i in items if i[0] not in scratch or i[0].names <= new[0].names]
        return tuple(statement for item in result[::-1] for statement in item)

    def inside(body: Body, scratch: Body) -> Body:
        return tuple(s for s in block((*scratch, *body)) if s not in scratch)

    return replace(kernel, body=block(kernel.body), tiles=tuple(tiles))


def _scratch(statement: Statement, before: list[Body], after: list[Body]) -> Body:
    """The declarations that could as well be in the body of a loop or a branch."""
    if not isinstance(statement, For | If):
        return ()
    allocs = [item[0] for item in before if isinstance(item[0], Alloc) and item[0].buffer.shape]
    own = [part for part in statement.children if isinstance(part, Expr)]
    others = names_in([own, after, [item for item in before if item[0] not in allocs]])
    return tuple(
        alloc
        for alloc in allocs
        if alloc.buffer in statement.names - others
        and all(sets_before_reading(body, alloc.buffer) for body in bodies(statement))
    )


@dataclass(frozen=True)
class _Tile:
    """The current tile along the dimension of one cut."""

    cut: Cut
    start: Expr
    length: Expr
    steps: Index | None = None
    """The loop of a sliding window. After its first step, each stage goes on where it ended."""

    def box(self, window: Window) -> Subrange:
        start, length = (_scaled(each, window.scale) for each in (self.start, self.length))
        return Subrange(start + window.low, length + window.halo)

    def range_of(self, stage: Stage) -> tuple[Index, Subrange]:
        axis, window = self.cut.parts[stage]
        start, length, _ = self.box(window)
        done = cond(apply("lt", ZERO, self.steps or ZERO), index(window.halo), ZERO)
        return axis, Subrange(start + done, length - done).clipped(axis.stop)


def _scaled(value: Expr, scale: Fraction) -> Expr:
    return value // scale.denominator * scale.numerator


@dataclass
class _Tiler:
    pipeline: Pipeline
    sizes: list[TileSize]
    hardware: Hardware

    def loop(self) -> Parallel:
        pipeline, loops, tiles = self.pipeline, list[Index](), list[_Tile]()
        sliding: tuple[Cut, Index] | None = None
        for cut, strips in self.cuts():
            align, (origin, stop) = _alignment(cut), self.extent(cut)
            axis = next(iter(cut.parts.values())).axis.but(stop=stop)
            loop = new_tile(axis, self.sizes, align)
            tile = _Tile(cut, loop + origin, ceil_div(loop.length, align) * align)
            if strips:
                size = maximum(ceil_div(stop, strips * align), 1) * align
                strip = Index(f"{loop.name}.strip", stop, size)
                loop, steps = strip, loop.but(stop=strip.length)
                length, sliding = ceil_div(steps.length, align) * align, (cut, steps)
                tile = _Tile(cut, strip + steps + origin, length, steps)
            loops.append(loop)
            tiles.append(tile)
        local = {buffer: self.shrunk(buffer, tiles) for buffer in pipeline.private}
        moves = {old: partial(_in_tile, old, new, tiles) for old, new in local.items()}
        body = redirect(tuple(self.body(pipeline.body, tiles, local)), moves)
        allocs = [alloc for alloc in map(Alloc, local.values()) if alloc not in find(body, Alloc)]
        accumulated = tuple(pipeline.cuts[0].accumulated.items())
        if sliding:
            cut, steps = sliding
            each = {new: _carry(old, new, cut, steps) for old, new in local.items()}
            carries = {Alloc(buffer): carry for buffer, carry in each.items() if carry}
            slide = If(apply("lt", ZERO, steps), tuple(carries.values()))
            body = slide, *(alloc for alloc in allocs if alloc not in carries), *body
            allocs, body = list(carries), (For(steps, body, is_reduction=bool(accumulated)),)
        line = next(iter(pipeline.cuts[0].parts))[0].line
        return Parallel(tuple(loops), (*allocs, *body), accumulated, line)

    def extent(self, cut: Cut) -> tuple[int, Expr]:
        """The start and the length of the tiles that cover all of each sink."""
        parts = [cut.parts[stage] for stage in self.pipeline.sinks]
        align = _alignment(cut)
        origin = min(math.floor(-w.low / w.scale) for _, w in parts) // align * align
        stops = (
            ceil_div((a.stop - w.low) * w.scale.denominator, w.scale.numerator) for a, w in parts
        )
        return origin, reduce(maximum, stops) - origin

    def cuts(self) -> Iterator[tuple[Cut, int]]:
        """As many as make tiles that fit the cache and occupy the cores: whole rows run fastest.

        Each has the number of strips that a window slides down, or 0 if halos are recomputed.
        """
        pipeline, hardware = self.pipeline, self.hardware
        cache, cores = budget(home_level(hardware)), hardware.cores
        size, tasks = float(sum(map(size_of, pipeline.uses))), 1.0
        may_slide = not (pipeline.has_loops or hardware.scratchpads)
        for cut in pipeline.cuts:
            rows = max(1, typical(next(iter(cut.parts.values())).axis.stop))
            halo = float(max(window.halo / window.scale for _, window in cut.parts.values()))
            recomputed = halo * size / rows / cache
            most = hardware.chooser.threshold("max_recomputed", _MAX_RECOMPUTED)
            if may_slide and recomputed > most:
                strips, may_slide = max(1, int(rows / (_STRIP_HALOS * halo))), False
                yield cut, strips if tasks >= _MIN_TASKS * cores else round_up(strips, cores)
                size, tasks = size * min(1, _STEP_ROWS / rows), tasks * rows / (_TILE_HALOS * halo)
            else:
                yield cut, 0
                parts = max(1, rows / max(1, _TILE_HALOS * halo))
                size, tasks = size / parts, tasks * parts
            if size <= _MAX_OVERFLOW * cache and tasks >= cores and not hardware.scratchpads:
                return

    def shrunk(self, buffer: Buffer, tiles: list[_Tile]) -> Buffer:
        """Array contraction: a buffer that holds one tile. Long rows stay aligned."""
        shape = list(buffer.shape)
        for tile in tiles:
            dimension, window = tile.cut.slabs[buffer]
            # A sliding window outlives its steps, so it has room for a whole one.
            whole = replace(tile, length=tile.steps.step) if tile.steps else tile
            shape[dimension] = maximum(whole.box(window).length, 0)
        lanes = max(1, self.hardware.vector.bytes // buffer.type.bytes)
        if typical(buffer.shape[-1]) >= _MIN_PADDED_VECTORS * lanes:
            shape[-1] = ceil_div(shape[-1], lanes) * lanes
        return buffer.but(shape=tuple(shape))

    def body(
        self, body: Body, tiles: list[_Tile], local: dict[Buffer, Buffer]
    ) -> Iterator[Statement]:
        for item in groups(body):
            if stage := as_stage(item):
                ranges = dict(tile.range_of(stage) for tile in tiles)
                yield from (_restricted(member, ranges) for member in stage)
            elif isinstance(item, Alloc):
                yield Alloc(local.get(item.buffer, item.buffer))
            else:
                assert isinstance(item, Statement)
                yield map_bodies(item, partial(self.body, tiles=tiles, local=local))


def _carry(old: Buffer, new: Buffer, cut: Cut, steps: Index) -> Generic | None:
    """Copy the rows that are still to be read to where the next tile expects them."""
    dimension, window = cut.slabs[old]
    kept = window.high - min(w.low for w in cut.reads(old, dimension, fresh=True) or [window])
    if kept <= 0:
        return None
    extents = [index(kept) if n == dimension else e for n, e in enumerate(new.shape)]
    axes = tuple(Index(f"d{n}.{new.name}.carry", e) for n, e in enumerate(extents))
    row = axes[dimension]
    target = substitute(axes, {row: row + (window.halo - kept)})
    source = substitute(target, {row: row + _scaled(steps.step, window.scale)})
    kinds = tuple(Kind.ORDERED if axis is row else Kind.PARALLEL for axis in axes)
    return Generic(axes, kinds, (Store(new, target, Load(new, source)),))


def _alignment(cut: Cut) -> int:
    return math.lcm(*(window.scale.denominator for _, window in cut.parts.values()))


def _restricted(member: Generic | Parallel, ranges: dict[Index, Subrange]) -> Statement:
    if isinstance(member, Generic):
        return restricted(member, ranges)
    axes = indices_of(member)
    part = restricted(Generic(axes, (Kind.PARALLEL,) * len(axes), member.body), ranges)
    return member.but(indices=part.axes, body=part.body)


def _in_tile(old: Buffer, new: Buffer, tiles: list[_Tile], indices: tuple[Expr, ...]) -> Load:
    moved = list(indices)
    for tile in tiles:
        dimension, window = tile.cut.slabs[old]
        subscript = moved[dimension]
        moved[dimension] = unguarded(subscript) - tile.box(window).start
        if isinstance(subscript, Cond) and unguarded(subscript) is not subscript:
            moved[dimension] = cond(subscript.test, moved[dimension], ZERO)
    return Load(new, tuple(moved))
