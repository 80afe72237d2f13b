"""Overlapped tiling: run a chain of stencils a tile at a time, each recomputing its own halos."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from kachel.hardware import Hardware
from kachel.ir.expr import Expr, Index, Param, ceil_div, maximum
from kachel.ir.kernel import (
    Alloc,
    Generic,
    Group,
    Kernel,
    Load,
    TileSize,
    accesses,
    accumulates_in_place,
    groups,
    loaded,
    map_bodies,
    written,
)
from kachel.ir.nodes import Node, find, names_in
from kachel.ir.program import Body, Buffer, For, Parallel, Statement
from kachel.lowering.analysis.caches import budget
from kachel.lowering.analysis.constants import constant_buffers
from kachel.lowering.analysis.footprints import Ranges, Subrange, touched, union
from kachel.lowering.analysis.iteration_counts import size_of, typical
from kachel.lowering.analysis.liveness import movable_buffers, use_counts, without_dead_buffers
from kachel.lowering.transforms.fuse_rows import MAX_GROUPS
from kachel.lowering.transforms.subranges import new_tile, tile_body

_MAX_HALO = 1 / 8
"""As a fraction of its axis. With a wider halo, tiles would recompute too much."""


def fuse_halos(kernel: Kernel, hardware: Hardware) -> Kernel:
    """The new tile sizes are solved like the program's own.

    Before:  t[i] = x[i] + x[i + 1];  y[i] = t[i] + t[i + 2]
    After:   parallel is in tiles(N): (t: f32[len(is) + 2];  t[i] = ...;  y[i] = ... for i in is)
    """
    constant, tiles = constant_buffers(kernel), list(kernel.tiles)

    def block(body: Body) -> Body:
        items, users = list(groups(body)), use_counts(body)
        movable = {buffer for buffer in movable_buffers(body) if buffer.shape}
        result: list[Statement] = []  # In reverse.
        while items:
            chain = _Chain(movable, constant, users)
            start = len(items)
            while start and chain.take(items[start - 1]):
                start -= 1
            if loop := chain.tiled(tiles, hardware):
                result += [loop, *(a for a in items[start:][::-1] if isinstance(a, Alloc))]
                del items[start:]
            elif isinstance(item := items.pop(), tuple):
                result += item[::-1]
            else:
                result.append(item if isinstance(item, Parallel) else map_bodies(item, block))
        return without_dead_buffers(tuple(result[::-1]))

    return replace(kernel, body=block(kernel.body), tiles=tuple(tiles))


@dataclass
class _Chain:
    """A consumer, and the producers before it whose results nothing else uses."""

    movable: set[Buffer]
    constant: frozenset[Buffer]
    users: Mapping[Node, int]
    groups: list[Group] = field(default_factory=list)
    """Last first."""

    def take(self, item: Statement | Group) -> bool:
        """Add what comes just before the chain, if it can be computed again for each tile."""
        if not isinstance(item, tuple):
            return isinstance(item, Alloc) and bool(self.groups) and item.buffer in self.movable
        stops = [axis.stop for member in item for axis in member.axes]
        if len(self.groups) == MAX_GROUPS or find(stops, Load):
            return False
        if not all(map(accumulates_in_place, item)):
            return False
        later = [member for group in self.groups for member in group]
        own, changed = self.intermediates(item), written(later)
        feeds = own.keys() == written(item) and not loaded(later).isdisjoint(own)
        if later and not (feeds and changed.isdisjoint(names_in(item))):
            return False
        self.groups.append(item)
        return True

    def intermediates(self, group: Group) -> dict[Buffer, tuple[Index, ...]]:
        """The buffers that a group fills for the chain alone, with the axes that subscript each."""
        elements, axes, result = accesses(group), group[0].parallel, {}
        others = [each for each in self.groups if each is not group]
        for buffer in (written(group) & self.movable) - self.constant:
            first, *more = (element for element in elements if element.buffer is buffer)
            along = tuple(axis for axis in first.indices if isinstance(axis, Index))
            is_plain = not more and along == first.indices and Counter(along) == Counter(axes)
            is_inside = self.users[buffer] == 1 + sum(buffer in names_in(g) for g in others)
            if is_plain and is_inside and tuple(axis.stop for axis in along) == buffer.shape:
                result[buffer] = along
        return result

    def tiled(self, tiles: list[TileSize], hardware: Hardware) -> Parallel | None:
        """One loop for the chain, if it has halos and its buffers overflow the nearest cache."""
        passed = sum(size_of(buffer) for group in self.groups[1:] for buffer in written(group))
        if len(self.groups) < 2 or passed <= budget(hardware.levels[0]):
            return None
        last = self.groups[0][0]
        halos = {axis: self.halo(axis) for axis in last.parallel}
        widest = hardware.chooser.threshold("max_halo", _MAX_HALO)
        cut = [axis for axis, halo in halos.items() if halo <= widest * typical(axis.stop)]
        if not any(halos[axis] for axis in cut):
            return None
        loops = {axis: new_tile(axis, tiles) for axis in cut}
        needs = self.needs({axis: Subrange(loop, loop.length) for axis, loop in loops.items()})
        parts, boxes = list(zip(self.groups, needs, strict=True)), {}
        for group, ranges in parts:
            for buffer, axes in sorted(self.intermediates(group).items(), key=lambda b: b[0].name):
                *outer, row = (
                    Subrange(ranges[a].start, maximum(ranges[a].length, 0)) for a in axes
                )
                lanes = max(1, hardware.vector.bytes // buffer.type.bytes)  # Rows stay aligned.
                boxes[buffer] = *outer, Subrange(row.start, ceil_div(row.length, lanes) * lanes)
        return Parallel(tuple(loops.values()), tile_body(parts[::-1], boxes), line=last.line)

    def halo(self, axis: Index) -> float:
        """The widest halo along `axis`. Infinite unless each group follows a tile on one axis."""
        tile, widest = new_tile(axis, []), 0
        (size,) = find(tile.step, Param)
        for ranges in self.needs({axis: Subrange(tile, tile.length)})[1:]:
            moving = [part for part in ranges.values() if tile in part.start.names]
            if len(moving) != 1:
                return math.inf
            one, two = (typical(moving[0].length, {size: n}) for n in (1, 2))
            widest = max(widest, 2 * one - two)
        return widest

    def needs(self, tile: Ranges) -> list[Ranges]:
        """Bounds inference: for each group, the part of its axes that a tile of the last needs.

        Ranges are clipped to their axes only at the end. Otherwise each group's bounds would nest
        those of all later groups, and every pass would take quadratic time over them.
        """
        result = [{a: tile.get(a) or Subrange.whole(a) for a in self.groups[0][0].parallel}]
        for group in self.groups[1:]:
            reads: dict[Index, list[Subrange]] = {axis: [] for axis in group[0].parallel}
            own = self.intermediates(group)
            for readers, ranges in zip(self.groups, result, strict=False):
                if names_in(readers).isdisjoint(own):
                    continue
                for reader, element in ((r, e) for r in readers for e in find(r.body, Load)):
                    for axis, at in zip(own.get(element.buffer, ()), element.indices, strict=False):
                        reads[axis].append(_read_by(reader, ranges, at) or Subrange.whole(axis))
            result.append({axis: union(parts) for axis, parts in reads.items()})
        clipped = ({a: part.clipped(a.stop) for a, part in each.items()} for each in result[1:])
        return [result[0], *clipped]


def _read_by(reader: Generic, ranges: Ranges, subscript: Expr) -> Subrange | None:
    """The values that a subscript takes, if they are known before the tile runs."""
    unknown = {*loaded(subscript), *(loop.index for loop in find(reader, For))}
    return touched(subscript, {a: ranges.get(a) or Subrange.whole(a) for a in reader.axes}, unknown)
