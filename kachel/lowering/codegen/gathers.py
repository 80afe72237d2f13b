"""Gathers. Neighbouring elements, such as a pixel's channels, are fetched as one row a lane."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from kachel.dialect.text import commas, region
from kachel.ir.expr import Apply, Expr, linear, span_of, terms_of
from kachel.ir.kernel import Load, unchecked
from kachel.ir.nodes import find
from kachel.ir.program import Body, Buffer
from kachel.ir.types import Type
from kachel.lowering.codegen.addresses import Addresses, has_pointer
from kachel.lowering.codegen.builder import Value, element_name
from kachel.lowering.codegen.frame_access import AS_WRITTEN, memref
from kachel.lowering.codegen.transpose import BLOCK_BYTES, concatenated, unzipped
from kachel.lowering.codegen.values import Active

_MAX_LENGTH = 2**31 - 2 * BLOCK_BYTES
"""Of a buffer whose rows have 32-bit offsets."""


@dataclass
class Lookahead:
    """What the whole kernel does with its loads. It only guides choices that are all correct."""

    body: Body = ()

    @cached_property
    def neighbours(self) -> dict[tuple[Buffer, Expr], set[int]]:
        """The constants that are added to each offset."""
        found = defaultdict(set)
        for element in unchecked(tuple(e for e in find(self.body, Load) if e.indices)):
            terms, constant = terms_of(element.indices[0])
            found[element.buffer, linear(terms)].add(constant)
        return found

    @cached_property
    def widened(self) -> dict[Expr, Type]:
        """The wider integer that each narrow one is cast to."""
        return {
            part.args[0]: part.type if part.type.bytes < 4 else Type.I32
            for part in find(self.body, Apply)
            if part.op == "cast" and part.type.is_integer and part.args[0].type.is_narrow_integer
            if part.type.bytes > part.args[0].type.bytes
        }

    def row_around(self, element: Load, most: int) -> tuple[int, int]:
        """The place of an element among its neighbours, and their span, of `most` at most."""
        terms, own = terms_of(unchecked(element.indices[0]))
        constants = sorted(self.neighbours.get((element.buffer, linear(terms)), set()) | {own})
        first = constants[0]
        for constant in constants:
            first = constant if first + most <= constant <= own else first
        return own - first, max(c for c in constants if c < first + most) - first + 1


@dataclass
class Gathers(Addresses):
    lookahead: Lookahead = field(default_factory=Lookahead)

    def gathered(self, node: Load, where: Active, is_strided: bool) -> Value:
        """`is_strided`: the lanes are evenly spaced."""
        buffer, size, (shortest, longest) = (
            node.buffer,
            node.type.bytes,
            span_of(node.buffer.shape[0]),
        )
        if has_pointer(buffer) and longest <= _MAX_LENGTH and not (is_strided and size >= 4):
            most = min(BLOCK_BYTES, max(size, 4) * where.lanes) // size
            place, span = self.lookahead.row_around(node, most)
            width = max(4 // size, 1 << (span - 1).bit_length())
            if span > 1 and width <= shortest:
                return self.from_rows(node, place, width, where)
            if shortest > 0 and self.is_gathered_by_hand(buffer):
                return self.one_by_one(node, where)
        builder = self.builder
        offsets, mask = (
            builder.spread(self.offsets(node, where), where.lanes),
            self.full_mask(where),
        )
        if shortest > 0 and not is_strided and "avx512f" not in self.values.isa.features:
            # LLVM branches in each lane of a masked gather, so idle lanes read the first element.
            offsets = builder.select(mask, offsets, builder.constant(0, offsets.type))
            mask = builder.constant(True, Type.BOOL, where.lanes)
        zero = builder.constant(0, node.type, where.lanes)
        text = (
            f"vector.gather {self.place(buffer, builder.index(0))} [{offsets}], {mask}, {zero}"
            f" : {memref(buffer)}, {offsets.mlir}, {mask.mlir}, {zero.mlir} into {zero.mlir}"
        )
        return builder.emit(text, node.type, *self.uses(buffer, offsets, mask), lanes=where.lanes)

    def is_gathered_by_hand(self, buffer: Buffer) -> bool:
        """Only AVX-512 gathers well, and no narrow elements. LLVM would use vectors of pointers."""
        is_native = buffer.type.bytes >= 4 and "avx512f" in self.values.isa.features
        return has_pointer(buffer) and not is_native

    def strided(self, buffer: Buffer, first: Value, stride: Value, lanes: int) -> Value:
        """Evenly spaced elements, whose addresses need no vector."""
        builder, scalars = self.builder, []
        for lane in range(lanes):
            at = self.values.total([(first, 1), *[(stride, lane)] * bool(lane)], 0, Type.INDEX)
            scalars.append(self.load_scalar(buffer, at, None))
        return builder.assembled(scalars)

    def load_scalar(self, buffer: Buffer, at: Value, test: Value | None) -> Value:
        text = f"memref.load {self.place(buffer, at)} : {memref(buffer)}"
        if has_pointer(buffer):
            text = f"llvm.load {self.tagged(buffer, at)} : !llvm.ptr -> {element_name(buffer.type)}"
        return self.builder.guarded(test, text, buffer.type, *self.uses(buffer, at))

    def one_by_one(self, node: Load, where: Active) -> Value:
        builder, buffer = self.builder, node.buffer
        offsets = builder.spread(self.offsets(node, where), where.lanes)
        if mask := self.values.mask(where):
            offsets = builder.select(mask, offsets, builder.constant(0, offsets.type))
        start, scalar = self.frame.address(buffer), Value("", node.type)
        each = self.each_lane(offsets)
        if offsets.type is Type.I32:  # No offset is negative, and extracting one extends it.
            each = [builder.op("arith.extui", offset, type=Type.I64) for offset in each]
        return builder.assembled(self.read_each(buffer, start, each, scalar))

    def each_lane(self, offsets: Value) -> list[Value]:
        builder = self.builder
        return [builder.extract(offsets, builder.index(lane)) for lane in range(offsets.lanes)]

    def read_each(
        self, buffer: Buffer, start: Value, offsets: list[Value], like: Value
    ) -> list[Value]:
        """For each offset, a value of the type of `like`."""
        builder, results = self.builder, []
        for offset in offsets:
            at = self.pointer(start, offset, buffer.type)
            text = f"llvm.load {at} {{alignment = 1 : i64}} : !llvm.ptr -> {like.mlir}"
            results.append(builder.emit(text, like.type, *self.uses(buffer, at), lanes=like.lanes))
        return results

    def from_rows(self, node: Load, place: int, width: int, where: Active) -> Value:
        """Load `width` elements in each lane, transpose them as words, and take one element.

        Every lane loads, so the rows do not depend on a mask, and all neighbours share them.
        """
        builder, buffer, size = self.builder, node.buffer, node.type.bytes
        word = Type.I64 if size == 8 else Type.I32
        count, block = width * size // word.bytes, min(BLOCK_BYTES // word.bytes, where.lanes)
        scalar = {4: Type.I32, 8: Type.I64}.get(width * size)
        like = Value("", scalar or word, 0 if scalar else count)

        def joined(start: Value, offsets: list[Value]) -> Value:
            rows, vectors = self.read_each(buffer, start, offsets, like), []
            for first in range(0, block, block // count):
                own = [row for n, row in enumerate(rows) if 0 <= n % block - first < block // count]
                vector = builder.assembled(own) if scalar else concatenated(builder, own)
                vectors.append(builder.bitcast(vector, word))
            return concatenated(builder, vectors)

        whole = self.rows_at(node.indices[0] - place, buffer, width, where, joined)
        starts = range(0, whole.lanes, where.lanes)
        vectors = [builder.shuffle(whole, whole, range(at, at + where.lanes)) for at in starts]
        column, shift = divmod(place * size, word.bytes)
        result = unzipped(builder, vectors, block)[column]
        if size >= 4:
            return builder.bitcast(result, node.type)
        shifted = builder.op("arith.shrui", result, builder.constant(8 * shift, word))
        return builder.op("arith.trunci", shifted, type=node.type)

    def rows_at(
        self,
        offset: Expr,
        buffer: Buffer,
        width: int,
        where: Active,
        read: Callable[[Value, list[Value]], Value],
    ) -> Value:
        """What `read` gives for a pointer and each lane's offset from it, at which a row is safe.

        Usually all rows are inside the buffer. The part of the offset that the lanes agree on then
        goes in the pointer, so that gathers from several rows of an image extract the rest once.
        """
        builder, start = self.builder, self.frame.address(buffer)
        assert where.lane
        moving = self.moving(offset, where.lane)
        own = builder.frozen(builder.spread(self.values.narrow(moving, where), where.lanes))
        shared = builder.frozen(self.values.narrow(offset - moving, where))
        firsts, offsets = builder.op("arith.addi", own, shared), self.each_lane(own)
        length = builder.convert(self.length(buffer), Type.I32)
        last, least = (
            builder.op("arith.addi", length, builder.constant(n, Type.I32))
            for n in (-width, -(2**31))
        )
        is_outside = builder.any(builder.op("arith.cmpi ugt,", firsts, last))
        # The test is in 32 bits and the address is not. They agree unless both parts are very low.
        may_wrap = builder.op("arith.cmpi sle,", shared, least)

        def anywhere() -> Value:
            pointer, safe = self.within_buffer(buffer, firsts, width)
            return read(pointer, self.each_lane(safe))

        uses = self.uses(buffer, firsts, start)
        return builder.either(
            f"rows of {width} {commas(uses)}",
            builder.op("arith.ori", is_outside, may_wrap),
            anywhere,
            lambda: read(self.pointer(start, shared, buffer.type), offsets),
            *uses,
        )

    def within_buffer(self, buffer: Buffer, firsts: Value, width: int) -> tuple[Value, Value]:
        """A pointer and offsets from which rows can be read. Those outside move to the last row.

        In the rare case that a row is partly inside, all are first copied to the stack.
        """
        builder, lanes = self.builder, firsts.lanes

        def plus(value: Value, number: int) -> Value:
            return builder.op("arith.addi", value, builder.constant(number, Type.I32))

        length = builder.convert(self.length(buffer), Type.I32)
        safe = builder.op("arith.minui", firsts, plus(length, -width))
        overlaps = builder.op("arith.cmpi ult,", plus(firsts, width - 1), plus(length, width - 1))
        straddles = builder.any(builder.both(overlaps, builder.op("arith.cmpi ne,", safe, firsts)))
        start, stack = self.frame.address(buffer), self.scratch(lanes * BLOCK_BYTES)
        packed = builder.vector(range(0, lanes * width, width), Type.I32)
        pointer = f"!llvm.ptr, {element_name(buffer.type)}"
        copy = [
            f"%.word = vector.extract {firsts}[%.lane] : i32 from {firsts.mlir}",
            "%.first = arith.index_cast %.word : i32 to index",
            f"%.place = vector.extract {packed}[%.lane] : i32 from {firsts.mlir}",
            f"%.to = llvm.getelementptr {stack}[%.place] : (!llvm.ptr, i32) -> {pointer}",
            self.copy_inside("%.to", buffer, "%.first", width),
        ]
        ends = f"{builder.index(0)} to {builder.index(lanes)} step {builder.index(1)}"
        types = f"!llvm.ptr, {firsts.mlir}"
        loop = region(f"scf.for %.lane = {ends}", copy, AS_WRITTEN)
        otherwise = region(" else", [f"scf.yield {start}, {safe} : {types}"])
        text = region(
            f"scf.if {straddles} -> ({types})",
            [loop, f"scf.yield {stack}, {packed} : {types}"],
            otherwise,
        )
        both = builder.emit(
            text, Type.I32, *self.uses(buffer, straddles, start), lanes=lanes, results=2
        )
        return Value(f"{both}#0", Type.I64, 0, both.depth), replace(both, name=f"{both}#1")
