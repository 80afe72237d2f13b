"""From a checked op and the shapes of its arguments to the `tile` stage."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from kachel.errors import CompileError, Fault, Where
from kachel.ir.expr import Apply, Expr, known
from kachel.ir.kernel import Kernel, TileSize
from kachel.ir.nodes import find, substitute
from kachel.ir.program import Body, Buffer, Declare, Role, Tile
from kachel.ir.scalars import APPROXIMATE
from kachel.ir.variant import Layout, Variant
from kachel.lowering.emit.emitter import Emitter
from kachel.lowering.emit.narrowing import narrow_integers
from kachel.lowering.emit.normalise import normalise
from kachel.lowering.emit.printing import order_checks, with_log
from kachel.lowering.emit.storage import stored
from kachel.lowering.emit.swaps import rotate_swapped


@dataclass(frozen=True)
class Emitted:
    variant: Variant
    kernel: Kernel
    faults: list[Fault]
    """Compiled code reports one by its position here, from 1."""
    places: dict[str, Where]
    """Where each buffer and tile is declared, by name."""

    def out_of_memory(self, buffer: Buffer) -> int:
        """Adds the fault of failing to allocate a buffer, and gives its number."""
        where = self.places.get(buffer.name, self.variant.program.where)
        self.faults.append(Fault(MemoryError, where, f"no memory for {buffer.label}"))
        return len(self.faults)


class Scope(NamedTuple):
    """What a rewrite of a checked op's statements may need."""

    fresh: Callable[[str], str]
    """It makes a new name from a label."""
    tiles: list[TileSize]
    """The sizes to be solved, to which it may add."""
    bound: frozenset[str]


class Rewrites(Protocol):
    """The hooks of a `Target`."""

    def before_narrowing(self, body: Body, scope: Scope) -> Body: ...

    def before_emitting(self, body: Body, scope: Scope) -> Body: ...


def emit(variant: Variant, target: Rewrites) -> Emitted:
    program, values = variant.program, dict(variant.values)
    arguments = {
        buffer.parts: _argument(buffer, layout)
        for buffer, layout in zip(program.inputs + program.outputs, variant.layouts, strict=True)
    }
    for buffer in arguments.values():
        _require_exact_shape(buffer, program.where)
    fills = zip(program.outputs, program.fills, strict=True)
    body, logs = with_log(program)
    body = (*(Declare(buffer.parts, fill, program.where) for buffer, fill in fills), *body)
    emitter = Emitter()
    emitter.where = program.where
    emitter.elements.updated = frozenset(buffer.label for buffer in program.updated)
    body = normalise(substitute(body, {**values, **arguments}), emitter.elements.fresh)
    tiles = [_tile_size(tile, variant) for tile in program.tiles]
    scope = Scope(emitter.elements.fresh, tiles, variant.bound)
    body = narrow_integers(target.before_narrowing(rotate_swapped(body), scope))
    body = emitter.block(target.before_emitting(body, scope))
    kernel = Kernel(
        program.name,
        (*map(stored, arguments.values()), *logs),
        variant.params,
        frozenset(stored(buffer) for buffer in arguments.values() if buffer.name in variant.bound),
        tuple(tiles),
        order_checks(body) if logs else body,
    )
    places = {**emitter.places, **{tile.size.name: tile.where for tile in program.tiles}}
    return Emitted(variant, kernel, emitter.elements.faults, places)


def _argument(buffer: Buffer, layout: Layout) -> Buffer:
    """From here on, an `inout` is an output that is never filled."""
    role = Role.OUTPUT if buffer.role is Role.INOUT else buffer.role
    parts = buffer.but(shape=layout.shape, strides=layout.strides, role=role).parts
    return parts.but(strides=parts.strides or parts.row_major)


def _require_exact_shape(argument: Buffer, where: Where) -> None:
    """Python and the compiled code both compute the shape, and must agree exactly."""
    for part in find(argument.shape, Apply):
        if part.op in APPROXIMATE:
            message = f"the shape of {argument.label} cannot use {part.op} on a run-time value"
            note = "it is approximate: compute the extent in Python, and pass it as an int"
            raise CompileError.at(where, message, note)


def _tile_size(tile: Tile, variant: Variant) -> TileSize:
    def number(value: Expr, word: str) -> int:
        result = known(substitute(value, dict(variant.values)))
        if result is None or not 0 < result <= 2**40:
            raise CompileError.at(tile.where, f"{word}= must be positive, and cannot be dynamic")
        return result

    align = number(tile.align, "align")
    pinned = number(tile.pinned, "size") if tile.pinned else None
    if pinned and pinned % align:
        raise CompileError.at(tile.where, f"size={pinned} is not a multiple of align={align}")
    return TileSize(tile.size, align, pinned)
