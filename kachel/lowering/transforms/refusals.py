"""Refuse buffers that do not fit their level, and say what would."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

from kachel.errors import CompileError, Where
from kachel.hardware import Hardware, Level
from kachel.ir.kernel import Kernel, TileSize
from kachel.ir.program import Buffer
from kachel.lowering.analysis.allocation import allocated_bytes, bytes_at
from kachel.lowering.analysis.capacity import CapacityConstraints, Overflow, largest
from kachel.lowering.analysis.extents import upper_bound
from kachel.lowering.analysis.iteration_counts import Sizes
from kachel.lowering.analysis.liveness import live_buffers
from kachel.plan import Plan

Places = Mapping[str, Where]
"""Where each buffer and tile is declared, by name."""


def check_levels(kernel: Kernel, hardware: Hardware, places: Places) -> None:
    names = [level.name for level in hardware.levels]
    for *_, buffer in live_buffers(kernel.body):
        if buffer.level and buffer.level not in names:
            lack = f"{hardware.name} has no memory level {buffer.level}"
            raise CompileError.at(places[buffer.name], f"{lack}; it has {', '.join(names)}")


def require_fit(
    kernel: Kernel, capacity: CapacityConstraints, sizes: Sizes, hardware: Hardware, places: Places
) -> None:
    """`sizes` are the smallest that the program allows."""
    if not (found := capacity.overflow(sizes)):
        return
    level, buffers, needed = found
    # A buffer that the planner added is blamed on the op, which is where outputs are declared.
    ranked = sorted(buffers, key=lambda buffer: bytes_at(buffer, sizes) * buffer.copies)
    names = [buffer.name for buffer in (*kernel.arguments, *ranked) if buffer.name in places]
    raise CompileError.at(
        places[names[-1]],
        f"the tiles do not fit {level.name} on {hardware.name}: "
        f"{needed:,} bytes needed, {level.free:,} free",
        *(describe(buffer, level, sizes) for buffer in buffers),
        *(list(_smaller_pins(kernel, capacity, sizes, places)) or _smaller_buffer(found, sizes)),
    )


def require_memory(plan: Plan, hardware: Hardware, where: Where) -> None:
    needed, capacity = plan.predicted.memory_bytes + plan.workspace_bytes, hardware.memory_capacity
    if capacity and needed > capacity:
        raise CompileError.at(
            where,
            f"the tensors do not fit the memory of {hardware.name}: "
            f"{needed:,} bytes needed, {capacity:,} free",
            f"arguments  {plan.predicted.memory_bytes:,}",
            f"workspace  {plan.workspace_bytes:,}",
        )


def describe(buffer: Buffer, level: Level, sizes: Sizes) -> str:
    shape = " x ".join(str(upper_bound(extent, sizes)) for extent in buffer.shape)
    copies = f" x {buffer.copies} copies" * (buffer.copies > 1)
    size = allocated_bytes(buffer, level, bytes_at(buffer, sizes))
    return f"{buffer.label}  {shape} x {buffer.type}{copies} = {size:,}"


def pin_of(tile: TileSize, places: Places) -> str:
    return f"{tile.param.label} is pinned to {tile.pinned} on line {places[tile.param.name].line}"


def _smaller_pins(
    kernel: Kernel, capacity: CapacityConstraints, sizes: Sizes, places: Places
) -> Iterator[str]:
    """Hints: each pinned size that would fit if it alone were smaller, or else sizes for all."""
    pins = [t for t in kernel.tiles if t.param.name in places and (t.pinned or 0) > t.align]

    def best(tile: TileSize, others: Sizes) -> int:
        return largest(partial(capacity.fits, others, tile.param), tile.align, 0, sizes[tile.param])

    if alone := [(tile, size) for tile in pins if (size := best(tile, sizes))]:
        yield from (f"{pin_of(t, places)}; the largest size that fits is {n}" for t, n in alone)
        return
    trial = {**sizes, **{tile.param: tile.align for tile in pins}}
    if not capacity.overfull(trial):
        for tile in pins:
            trial[tile.param] = best(tile, trial)
        changed = [param for param in trial if trial[param] != sizes[param]]
        yield "these sizes fit together: " + ", ".join(f"{p.label}={trial[p]}" for p in changed)


def _smaller_buffer(found: Overflow, sizes: Sizes) -> Iterator[str]:
    level = found.level
    buffer = max(found.buffers, key=lambda buffer: bytes_at(buffer, sizes) * buffer.copies)
    size, longest = (
        bytes_at(buffer, sizes),
        max(upper_bound(extent, sizes) for extent in buffer.shape),
    )
    left = level.free - found.needed + allocated_bytes(buffer, level, size)
    name, each = buffer.label, size // max(1, longest)
    if length := largest(lambda n: allocated_bytes(buffer, level, n * each) <= left, 1, 0, longest):
        yield f"no tile is small enough; {name} fits with {length:,} in place of {longest:,}"
    else:
        needed = found.needed + level.reserved
        yield f"no tile is small enough; these fit a capacity of {needed:,} bytes"
