"""Run a chain of stencils a tile at a time, each tile computing the halos that it needs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce

from kachel.hardware import Hardware
from kachel.ir import bounds
from kachel.ir.affine import affine
from kachel.ir.expr import Expr, Index, Param, ceil_div, maximum, minimum
from kachel.ir.kernel import (
    Alloc,
    Check,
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
    redirect,
    written,
)
from kachel.ir.nodes import Node, find, names_in
from kachel.ir.program import Body, Buffer, For, Parallel, Statement
from kachel.lowering.analysis.caches import budget
from kachel.lowering.analysis.constants import constant_buffers
from kachel.lowering.analysis.footprints import Range, covered
from kachel.lowering.analysis.iteration_counts import size_of, typical
from kachel.lowering.transforms.fuse_rows import MAX_GROUPS
from kachel.lowering.transforms.subranges import new_tile, restricted

Ranges = dict[Index, Range]

_WIDEST_HALO = 1 / 8
"""Of its axis. Tiles along an axis with a wider one would compute too much twice."""


def fuse_halos(kernel: Kernel, hardware: Hardware) -> Kernel:
    """The new tile sizes are solved like the program's own.

    Before:  t[i] = x[i] + x[i + 1];  y[i] = t[i] + t[i + 2]
    After:   parallel is in tiles(N): (t: f32[len(is) + 2];  t[i] = ...;  y[i] = ... for i in is)
    """
    constant, tiles = constant_buffers(kernel), list(kernel.tiles)

    def block(body: Body) -> Iterator[Statement]:
        items = list(groups(body))
        users = Counter(n for item in items if not isinstance(item, Alloc) for n in names_in(item))
        movable = {s.buffer for s in body if isinstance(s, Alloc) and _can_move(s.buffer)}
        result: list[Statement] = []  # In reverse.
        while items:
            chain = _Chain(movable - constant, users)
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
        used = names_in([statement for statement in result if not isinstance(statement, Alloc)])
        return (s for s in result[::-1] if not isinstance(s, Alloc) or s.buffer in used)

    body = tuple(block(kernel.body))
    return replace(kernel, body=body, tiles=tuple(tiles))


def _can_move(buffer: Buffer) -> bool:
    return bool(buffer.shape) and not buffer.level and not find(buffer.shape, Load)


@dataclass
class _Chain:
    """A last group, and before it those that only feed the chain."""

    movable: set[Buffer]
    users: Mapping[Node, int]
    groups: list[Group] = field(default_factory=list)
    """Last first."""

    def take(self, item: Statement | Group) -> bool:
        """Add what comes just before the chain, if it can be computed again for each tile."""
        if not isinstance(item, tuple):
            return isinstance(item, Alloc) and bool(self.groups) and _can_move(item.buffer)
        stops = [axis.stop for member in item for axis in member.axes]
        if len(self.groups) == MAX_GROUPS or find(stops, Load):
            return False
        if not all(map(accumulates_in_place, item)):
            return False
        later = [member for group in self.groups for member in group]
        own, changed = self.own_elements(item), written(later)
        feeds = own.keys() == written(item) and not loaded(later).isdisjoint(own)
        if later and not (feeds and changed.isdisjoint(names_in(item))):
            return False
        self.groups.append(item)
        return True

    def own_elements(self, group: Group) -> dict[Buffer, tuple[Index, ...]]:
        """The buffers of the chain alone that a group fills, with its axis along each of theirs."""
        elements, axes, result = accesses(group), group[0].parallel, {}
        others = [each for each in self.groups if each is not group]
        for buffer in written(group) & self.movable:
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
        cut = [axis for axis, halo in halos.items() if halo <= _WIDEST_HALO * typical(axis.stop)]
        if not any(halos[axis] for axis in cut):
            return None
        loops = {axis: new_tile(axis, tiles) for axis in cut}
        needs = self.needs({axis: Range(loop, loop.length) for axis, loop in loops.items()})
        allocs, moves = [], {}
        for group, ranges in zip(self.groups, needs, strict=True):
            own = self.own_elements(group)
            for buffer in sorted(own, key=lambda buffer: buffer.name):
                box = [ranges[axis] for axis in own[buffer]]
                *outer, row = (maximum(part.length, 0) for part in box)
                lanes = max(1, hardware.vector.bytes // buffer.type.bytes)  # Rows stay aligned.
                allocs.append(Alloc(buffer.but(shape=(*outer, ceil_div(row, lanes) * lanes))))
                moves[buffer] = partial(_in_box, allocs[-1].buffer, box)
        body = [
            restricted(member, ranges)
            for group, ranges in zip(self.groups[::-1], needs[::-1], strict=True)
            for member in redirect(group, moves)
        ]
        return Parallel(tuple(loops.values()), (*allocs, *body), line=last.line)

    def halo(self, axis: Index) -> float:
        """How much more than a tile of `axis` the groups cover. Infinite if one does not move."""
        tile, widest = new_tile(axis, []), 0
        (size,) = find(tile.step, Param)
        for ranges in self.needs({axis: Range(tile, tile.length)})[1:]:
            moving = [part for part in ranges.values() if tile in part.start.names]
            if len(moving) != 1:
                return math.inf
            one, two = (typical(moving[0].length, {size: n}) for n in (1, 2))
            widest = max(widest, 2 * one - two)
        return widest

    def needs(self, tile: Ranges) -> list[Ranges]:
        """For each group, the part of its axes that a tile of the last group depends on.

        Ranges are clipped to their axes only at the end. Otherwise each group's bounds would nest
        those of all later groups, and every pass would take quadratic time over them.
        """
        result = [{a: tile.get(a) or Range.whole(a) for a in self.groups[0][0].parallel}]
        for group in self.groups[1:]:
            reads: dict[Index, list[Range]] = {axis: [] for axis in group[0].parallel}
            own = self.own_elements(group)
            for readers, ranges in zip(self.groups, result, strict=False):
                if names_in(readers).isdisjoint(own):
                    continue
                for reader, element in ((r, e) for r in readers for e in find(r.body, Load)):
                    for axis, at in zip(own.get(element.buffer, ()), element.indices, strict=False):
                        reads[axis].append(_read_by(reader, ranges, at) or Range.whole(axis))
            result.append({axis: _union(parts) for axis, parts in reads.items()})
        return [result[0], *({a: _clipped(r, a) for a, r in each.items()} for each in result[1:])]


def _read_by(reader: Generic, ranges: Ranges, subscript: Expr) -> Range | None:
    """The values that a subscript takes, if they can be told in advance."""
    form = affine(subscript, reader.axes)
    inner = [loop.index for loop in find(reader, For)]
    if form.irregular or find(form.base, Load) or not form.base.names.isdisjoint(inner):
        return None
    part = covered(form.steps, {axis: Range.whole(axis) for axis in reader.axes} | ranges)
    start = form.base + part.start
    is_exact = bounds.is_exact(start) and bounds.is_exact(start + part.length)
    return Range(start, part.length) if is_exact and not find(start, Check) else None


def _union(parts: list[Range]) -> Range:
    start = reduce(minimum, (part.start for part in parts))
    return Range(start, reduce(maximum, (part.start + part.length for part in parts)) - start)


def _clipped(part: Range, axis: Index) -> Range:
    start = maximum(part.start, 0)
    return Range(start, minimum(part.start + part.length, axis.stop) - start)


def _in_box(buffer: Buffer, box: list[Range], indices: tuple[Expr, ...]) -> Load:
    return Load(buffer, tuple(at - part.start for at, part in zip(indices, box, strict=True)))
