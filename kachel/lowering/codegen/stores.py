"""Stores: contiguous, transposed, scattered, or one lane at a time."""

from __future__ import annotations

from dataclasses import dataclass

from kachel.dialect.text import region
from kachel.ir.expr import Expr, known, linear, terms_of
from kachel.ir.kernel import Store, update_of
from kachel.ir.nodes import Node, rewrite
from kachel.ir.program import Buffer
from kachel.ir.types import Type
from kachel.lowering.codegen.builder import Value
from kachel.lowering.codegen.frame_access import memref
from kachel.lowering.codegen.memory import Memory
from kachel.lowering.codegen.transpose import interleaved, transposed
from kachel.lowering.codegen.values import Active

_MAX_INTERLEAVED = 3
"""More columns than this take fewer shuffles a row at a time."""


@dataclass(frozen=True)
class _Strided:
    """Stores whose lanes are `stride` apart, from `base` plus a constant."""

    buffer: Buffer
    base: Value
    stride: Value
    step: int | None
    """The stride, if it is known."""
    count: int


class Stores:
    def __init__(self, memory: Memory) -> None:
        self.memory, self.builder, self.values = memory, memory.builder, memory.values
        self.delayed: dict[_Strided, dict[int, Value]] = {}
        """Strided stores by their constant, which wait in case their neighbours follow."""
        self.has_mask_registers = "avx512f" in self.values.isa.features

    def settle(self, buffer: Buffer) -> None:
        """Before a load."""
        if any(key.buffer is buffer for key in self.delayed):
            self.flush()

    def store(self, node: Store, where: Active) -> None:
        buffer, memory, values, builder = node.buffer, self.memory, self.values, self.builder
        base, stride = memory.split(node, where)
        step = known(stride) if stride else None
        if where.lane and not step and (update := update_of(node)):
            self.update_in_order(node, update[1], where)
            return
        value = values(node.value, where)
        vector = builder.spread(value, 0 if step == 0 and not value.lanes else where.lanes)
        count = known(where.count) if where.count else None
        if stride and step not in (0, 1) and count and where.mask is None:
            terms, constant = terms_of(base)
            key = _Strided(buffer, values(linear(terms), where), values(stride, where), step, count)
            if any(other.buffer is buffer and other.base != key.base for other in self.delayed):
                self.flush()
            self.delayed.setdefault(key, {})[constant] = vector
            return
        self.flush()
        if step == 1 and count and not (where.mask and where.mask.lanes):
            self.first_lanes(buffer, values(base, where), vector, count, where.mask)
        elif step == 1:
            self.contiguous(buffer, values(base, where), vector, values.mask(where))
        elif not vector.lanes:
            place = memory.place(buffer, values(base, where))
            self.when(where.mask, f"memref.store {value}, {place} : {memref(buffer)}")
        else:
            offsets = builder.spread(memory.offsets(node, where), where.lanes)
            self.scatter(buffer, builder.index(0), offsets, vector, memory.full_mask(where))
        memory.touch(buffer)

    def when(self, test: Value | None, text: str) -> None:
        self.builder.line(region(f"scf.if {self.builder.any(test)}", [text]) if test else text)

    def first_lanes(
        self, buffer: Buffer, at: Value, value: Value, count: int, test: Value | None = None
    ) -> None:
        """Without mask registers a masked store is slow, so this is done in whole pieces."""
        builder = self.builder
        if count == value.lanes:
            self.contiguous(buffer, at, value, test)
        elif self.has_mask_registers:
            mask = builder.both(test, builder.prefix(count, value.lanes))
            self.contiguous(buffer, at, value, mask)
        else:
            for size in (1 << bit for bit in range(count.bit_length()) if count >> bit & 1):
                start = count & -2 * size
                piece = builder.shuffle(value, value, range(start, start + size))
                place = self.values.total([(at, 1)], start, Type.INDEX)
                self.contiguous(buffer, place, piece, test)

    def contiguous(self, buffer: Buffer, at: Value, value: Value, mask: Value | None) -> None:
        place = self.memory.place(buffer, at)
        if mask and mask.lanes:
            if buffer.type.bytes < 4:
                # LLVM 22 stores too many bytes if it sees that just one lane is set, so hide that.
                mask = self.builder.both(self.memory.frame.surely_true(), mask)
            types = f"{memref(buffer)}, {mask.mlir}, {value.mlir}"
            self.builder.line(f"vector.maskedstore {place}, {mask}, {value} : {types}")
        else:
            self.when(mask, f"vector.store {value}, {place} : {memref(buffer)}, {value.mlir}")

    def scatter(self, buffer: Buffer, at: Value, offsets: Value, value: Value, mask: Value) -> None:
        self.builder.line(
            f"vector.scatter {self.memory.place(buffer, at)} [{offsets}], {mask}, {value}"
            f" : {memref(buffer)}, {offsets.mlir}, {mask.mlir}, {value.mlir}"
        )

    def update_in_order(self, node: Store, operands: tuple[Expr, ...], where: Active) -> None:
        """Lanes that may update one element take turns."""
        builder, values = self.builder, self.values
        parts = {part: values(part, where) for part in (*operands, *node.indices)}
        mask = self.memory.full_mask(where)
        self.flush()
        ends = f"{builder.index(0)} to {builder.index(where.lanes)} step {builder.index(1)}"
        with builder.scope() as outer:
            lane = builder.fresh(Type.INDEX, label="lane")
            is_active = builder.extract(mask, lane)
            with builder.scope() as inner:
                self.memory.touch(node.buffer)
                given: dict[Node, Node] = {
                    part: values.named(builder.extract(value, lane))
                    for part, value in parts.items()
                }
                self.store(rewrite(node, (given | {node.buffer: node.buffer}).get), Active())
            builder.line(region(f"scf.if {is_active}", inner))
        builder.line(region(f"scf.for {lane} = {ends}", outer))
        self.memory.touch(node.buffer)

    def flush(self) -> None:
        """Emit the delayed stores. Those to neighbouring elements become one transposition."""
        delayed, self.delayed = self.delayed, {}
        for key, columns in delayed.items():
            while columns:
                first = min(columns)
                run = [columns.pop(first)]
                while first + len(run) in columns and len(run) < run[0].lanes:
                    run.append(columns.pop(first + len(run)))
                self.store_columns(key, first, run)
            self.memory.touch(key.buffer)

    def store_columns(self, key: _Strided, first: int, columns: list[Value]) -> None:
        builder, lanes = self.builder, columns[0].lanes
        if len(columns) == 1:
            steps = builder.op("arith.muli", builder.vector(range(lanes), Type.INDEX), key.stride)
            offsets = builder.convert(steps, Type.I64)
            at = self.values.total([(key.base, 1)], first, Type.INDEX)
            mask = builder.prefix(key.count, lanes)
            self.scatter(key.buffer, at, offsets, columns[0], mask)
            return
        if key.step == len(columns) <= _MAX_INTERLEAVED and key.count == lanes:
            for number, value in enumerate(interleaved(builder, columns)):
                at = self.values.total([(key.base, 1)], first + number * lanes, Type.INDEX)
                self.contiguous(key.buffer, at, value, None)
            return
        width = 1 << (len(columns) - 1).bit_length()
        padded = columns + columns[-1:] * (width - len(columns))
        for row, value in enumerate(transposed(builder, padded)[: key.count]):
            at = self.values.total([(key.base, 1), (key.stride, row)], first, Type.INDEX)
            self.first_lanes(key.buffer, at, value, len(columns))
