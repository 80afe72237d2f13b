"""Stores: contiguous, transposed, scattered, or one lane at a time."""

from __future__ import annotations

from dataclasses import dataclass, field

from kachel.dialect.text import region
from kachel.ir.expr import ONE, Expr, known, linear, terms_of
from kachel.ir.kernel import Load, Store, update_of
from kachel.ir.nodes import Node, rewrite
from kachel.ir.program import Buffer
from kachel.ir.types import Type
from kachel.lowering.codegen.addresses import has_pointer, memcpy
from kachel.lowering.codegen.builder import Value
from kachel.lowering.codegen.frame_access import memref
from kachel.lowering.codegen.memory import Loads
from kachel.lowering.codegen.streaming import is_streamed, stream
from kachel.lowering.codegen.transpose import MAX_INTERLEAVED, interleaved, masks_gaps, transposed
from kachel.lowering.codegen.values import Active


@dataclass(frozen=True)
class _Strided:
    """Stores whose lanes are `stride` apart, from `base` plus a constant."""

    buffer: Buffer
    base: Value
    stride: Value
    step: int | None
    """The stride, if it is known."""
    where: Active


@dataclass
class Stores(Loads):
    delayed: dict[_Strided, dict[int, Value]] = field(default_factory=dict)
    """Strided stores by their constant offset, held back in case their neighbours follow."""

    def load(self, node: Load, where: Active) -> Value:
        if any(key.buffer is node.buffer for key in self.delayed):
            self.flush()
        return super().load(node, where)

    def store(self, node: Store, where: Active) -> None:
        buffer, values, builder = node.buffer, self.values, self.builder
        base, stride = self.split(node, where)
        step = known(stride) if stride else None
        if where.lane and not step and (update := update_of(node)):
            self.update_in_order(node, update[1], where)
            return
        value = values(node.value, where)
        vector = builder.spread(value, 0 if step == 0 and not value.lanes else where.lanes)
        if step == -1 and where.lane and where.count is where.lane.stop and not where.mask:
            vector = builder.shuffle(vector, vector, range(where.lanes)[::-1])
            base, step = base - (where.lanes - 1), 1
        if stride and step not in (0, 1) and where.mask is None:
            terms, constant = terms_of(base)
            key = _Strided(buffer, values(linear(terms), where), values(stride, where), step, where)
            others = (other for other in self.delayed if other.buffer is buffer)
            if any((other.base, other.stride) != (key.base, key.stride) for other in others):
                self.flush()
            self.delayed.setdefault(key, {})[constant] = vector
            return
        self.flush()
        count = known(where.count) if where.count else None
        is_uniform = not (where.mask and where.mask.lanes)
        if step == 1 and count == where.lanes and not where.mask and is_streamed(node, where.lanes):
            stream(self.frame, buffer, values(base, where), vector, values.isa)
        elif step == 1 and count and is_uniform:
            self.first_lanes(buffer, values(base, where), vector, count, where.mask)
        elif step == 1 and where.count and is_uniform and self.lacks_masks(buffer):
            self.by_copy(buffer, values(base, where), vector, where.count, where.mask)
        elif step == 1:
            self.store_vector(buffer, values(base, where), vector, values.mask(where))
        elif not vector.lanes and has_pointer(buffer):
            place = self.tagged(buffer, values(base, where))
            builder.when(where.mask, f"llvm.store {value}, {place} : {value.mlir}, !llvm.ptr")
        elif not vector.lanes:
            place = self.place(buffer, values(base, where))
            builder.when(where.mask, f"memref.store {value}, {place} : {memref(buffer)}")
        elif step and self.may_leave_gaps(buffer, step):
            self.with_gaps(buffer, values(base, where), [vector], step, self.full_mask(where))
        else:
            offsets = builder.spread(self.offsets(node, where), where.lanes)
            self.scatter(buffer, builder.index(0), offsets, vector, self.full_mask(where))
        self.touch(buffer)

    def first_lanes(
        self, buffer: Buffer, at: Value, value: Value, count: int, test: Value | None = None
    ) -> None:
        """Without mask registers a masked store is slow, so this is done in whole pieces."""
        builder = self.builder
        if count == value.lanes:
            self.store_vector(buffer, at, value, test)
        elif self.has_masks(buffer.type) and not self.has_slow_masks(buffer.type):
            mask = builder.both(test, builder.prefix(count, value.lanes))
            self.store_vector(buffer, at, value, mask)
        else:
            for size in (1 << bit for bit in range(count.bit_length()) if count >> bit & 1):
                start = count & -2 * size
                piece = builder.shuffle(value, value, range(start, start + size))
                place = self.values.total([(at, 1)], start, Type.INDEX)
                self.store_vector(buffer, place, piece, test)

    def has_slow_masks(self, type: Type) -> bool:
        return self.has_masks(type) and "avx512f" not in self.values.isa.features

    def lacks_masks(self, buffer: Buffer) -> bool:
        return has_pointer(buffer) and not self.has_masks(buffer.type)

    def by_copy(
        self, buffer: Buffer, at: Value, value: Value, count: Expr, test: Value | None = None
    ) -> None:
        """Store a number of lanes that is known only at run time, by way of the stack."""
        builder, stack = self.builder, self.scratch(value.lanes * value.type.bytes)
        size = builder.convert(self.values(count * buffer.type.bytes, Active()), Type.I64)
        place = self.pointer(self.frame.address(buffer), at, buffer.type)
        spill = f"llvm.store {value}, {stack} {{alignment = 1 : i64}} : {value.mlir}, !llvm.ptr"
        builder.when(test, spill, memcpy(place, stack, size))

    def store_vector(self, buffer: Buffer, at: Value, value: Value, mask: Value | None) -> None:
        place = self.place(buffer, at)
        if mask and mask.lanes:
            if buffer.type.bytes < 8 and buffer.type is not Type.F32:
                # If LLVM 22 sees that just one lane is set, it skips the truncation of the value
                # and stores too many bytes, so hide that.
                mask = self.builder.both(self.frame.opaque_true(), mask)
            types = f"{memref(buffer)}, {mask.mlir}, {value.mlir}"
            self.builder.line(f"vector.maskedstore {place}, {mask}, {value} : {types}")
        else:
            if value in self.builder.blends and self.has_slow_masks(value.type):
                # LLVM would make a masked store of a blend with the old elements.
                floats = self.builder.bitcast(value, Type.F32)
                value = self.builder.bitcast(self.builder.fenced(floats), value.type)
            text = f"vector.store {value}, {place} : {memref(buffer)}, {value.mlir}"
            self.builder.when(mask, text)

    def may_leave_gaps(self, buffer: Buffer, step: int) -> bool:
        return has_pointer(buffer) and masks_gaps(step, self.values.isa)

    def with_gaps(
        self, buffer: Buffer, at: Value, columns: list[Value], step: int, mask: Value
    ) -> None:
        """Store the first fields of records of `step` elements, and mask out the others."""
        builder, gaps = self.builder, step - len(columns)
        never = builder.constant(False, Type.BOOL, mask.lanes)
        picks = (
            n // step if n % step < len(columns) else mask.lanes for n in range(step * mask.lanes)
        )
        whole = interleaved(builder, columns + columns[-1:] * gaps, self.values.isa)
        self.store_vector(buffer, at, whole, builder.shuffle(mask, never, list(picks)))

    def scatter(self, buffer: Buffer, at: Value, offsets: Value, value: Value, mask: Value) -> None:
        self.builder.line(
            f"vector.scatter {self.place(buffer, at)} [{offsets}], {mask}, {value}"
            f" : {memref(buffer)}, {offsets.mlir}, {mask.mlir}, {value.mlir}"
        )

    def update_in_order(self, node: Store, operands: tuple[Expr, ...], where: Active) -> None:
        """Serialise an update over the lanes, as several of them may hit one element."""
        builder, values = self.builder, self.values
        parts = {part: values(part, where) for part in (*operands, *node.indices)}
        mask = self.full_mask(where)
        self.flush()
        ends = f"{builder.index(0)} to {builder.index(where.lanes)} step {builder.index(1)}"
        with builder.scope() as outer:
            lane = builder.fresh(Type.INDEX, label="lane")
            is_active = builder.extract(mask, lane)
            with builder.scope() as inner:
                self.touch(node.buffer)
                given: dict[Node, Node] = {
                    part: values.named(builder.extract(value, lane))
                    for part, value in parts.items()
                }
                self.store(rewrite(node, (given | {node.buffer: node.buffer}).get), Active())
            builder.when(is_active, *inner)
        builder.line(region(f"scf.for {lane} = {ends}", outer))
        self.touch(node.buffer)

    def flush(self) -> None:
        """Emit the delayed stores. Those to neighbouring elements become one transposition."""
        for key, columns in self.delayed.items():
            while columns:
                first = min(columns)
                run = [columns.pop(first)]
                while first + len(run) in columns and len(run) < run[0].lanes:
                    run.append(columns.pop(first + len(run)))
                self.store_columns(key, first, run)
            self.touch(key.buffer)
        self.delayed.clear()

    def store_columns(self, key: _Strided, first: int, columns: list[Value]) -> None:
        builder, buffer, lanes = self.builder, key.buffer, columns[0].lanes
        count = key.where.count or ONE
        rows = known(count)

        def at(constant: int, row: int = 0) -> Value:
            terms = [(key.base, 1), *[(key.stride, row)] * bool(row)]
            return self.values.total(terms, first + constant, Type.INDEX)

        if key.step == len(columns) <= MAX_INTERLEAVED and (rows or has_pointer(buffer)):
            whole = interleaved(builder, columns, self.values.isa)
            if rows:
                self.first_lanes(buffer, at(0), whole, rows * len(columns))
            else:
                self.by_copy(buffer, at(0), whole, count * len(columns))
        elif key.step and len(columns) < key.step and self.may_leave_gaps(buffer, key.step):
            self.with_gaps(buffer, at(0), columns, key.step, self.full_mask(key.where))
        elif rows and len(columns) > 1:
            width = 1 << (len(columns) - 1).bit_length()
            padded = columns + columns[-1:] * (width - len(columns))
            for row, value in enumerate(transposed(builder, padded)[:rows]):
                self.first_lanes(buffer, at(0, row), value, len(columns))
        else:
            steps = builder.op("arith.muli", builder.vector(range(lanes), Type.INDEX), key.stride)
            offsets, mask = builder.convert(steps, Type.I64), self.full_mask(key.where)
            for number, column in enumerate(columns):
                self.scatter(buffer, at(number), offsets, column, mask)
