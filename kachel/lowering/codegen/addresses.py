"""What loads and stores share: how an address moves along the lanes, and the ends of buffers."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache

from kachel.dialect.text import commas, region
from kachel.ir.expr import (
    Apply,
    Const,
    Expr,
    Index,
    Sum,
    factors_of,
    formula,
    index,
    linear,
    product,
    span_of,
    terms_of,
)
from kachel.ir.kernel import Load, Prefetch, Store
from kachel.ir.nodes import find
from kachel.ir.program import Buffer, Role
from kachel.ir.types import Type
from kachel.lowering.codegen.builder import Builder, Value, element_name
from kachel.lowering.codegen.frame_access import Frame
from kachel.lowering.codegen.lanes import varies
from kachel.lowering.codegen.values import Active, Values

COPY_INSIDE = "kachel.copy_inside"

_COPY_TYPES = "(!llvm.ptr, !llvm.ptr, index, index, index, index) -> ()"


@dataclass
class Addresses:
    builder: Builder
    values: Values
    frame: Frame
    widths: dict[Buffer, int]
    versions: dict[Buffer, Value] = field(default_factory=dict)
    """An ordering token for the last store to each buffer. No load is hoisted above it."""

    def touch(self, buffer: Buffer) -> None:
        self.versions[buffer] = self.builder.token()

    def place(self, buffer: Buffer, at: Value) -> str:
        return f"{self.frame.array(buffer)}[{at}]"

    def uses(self, buffer: Buffer, *values: Value) -> list[Value]:
        version = [self.versions[buffer]] if buffer in self.versions else []
        return [self.frame.array(buffer), *values, *version]

    def moving(self, offset: Expr, lane: Index) -> Expr:
        """The terms of an offset that differ from lane to lane."""
        return linear(item for item in terms_of(offset)[0] if varies(item[0], lane, self.widths))

    def split(self, access: Load | Store | Prefetch, where: Active) -> tuple[Expr, Expr | None]:
        """An offset in the first lane, and its stride. If that varies: its uniform part, None."""
        offset = access.indices[0] if access.indices else index(0)
        if where.lane is None:
            return offset, index(0)
        moving = self.moving(offset, where.lane)
        stride = index(0)
        for term, factor in terms_of(moving)[0]:
            scale = _scale_of(term, where.lane)
            if scale is None or varies(scale, where.lane, self.widths):
                places = pattern_of(moving, where.lane)
                if places and places == tuple(range(places[0], places[0] + len(places))):
                    return offset - moving + places[0], index(1)
                return offset - moving, None
            stride += scale * factor
        return offset - moving, stride

    def offsets(self, access: Load | Store, where: Active) -> Value:
        """Each lane's offset, in 32 bits if the buffer is short enough."""
        if span_of(access.buffer.shape[0])[1] < 2**31:
            return self.values.narrow(access.indices[0], where)
        return self.builder.convert(self.values(access.indices[0], where), Type.I64)

    def full_mask(self, where: Active) -> Value:
        mask = self.values.mask(where) or self.builder.constant(True, Type.BOOL, where.lanes)
        return self.builder.spread(mask, where.lanes)

    def has_masks(self, type: Type) -> bool:
        """Whether the CPU has masked loads and stores. Without them, LLVM branches in each lane."""
        return ("avx" if type.bytes >= 4 else "avx512bw") in self.values.isa.features

    def length(self, buffer: Buffer) -> Value:
        return self.values(buffer.shape[0], Active())

    def pointer(self, start: Value, offset: Value, type: Type) -> Value:
        offset = self.builder.convert(offset, Type.I64) if offset.type is Type.INDEX else offset
        types = f"(!llvm.ptr, {offset.mlir}) -> !llvm.ptr, {element_name(type)}"
        text = f"llvm.getelementptr {start}[{offset}] : {types}"
        return self.builder.emit(text, Type.I64, start, offset)

    def tagged(self, buffer: Buffer, at: Value) -> str:
        """The operand of a scalar access, which LLVM can tell from those to other buffers."""
        pointer = self.pointer(self.frame.address(buffer), at, buffer.type)
        return f"{pointer} {self.frame.alias_tag(buffer)}"

    def scratch(self, size: int) -> Value:
        """Bytes on the stack, for one use at a time."""
        count = self.builder.word(size)
        text = f"llvm.alloca {count} x i8 {{alignment = 16 : i64}} : (i64) -> !llvm.ptr"
        return self.frame.top(text, label="scratch")

    def copy_inside(self, to: object, buffer: Buffer, first: object, count: int) -> str:
        """The op that copies, of `count` elements from `first`, those that the buffer has."""
        self.builder.callees.add(COPY_INSIDE)
        sizes = (
            self.builder.index(count),
            self.length(buffer),
            self.builder.index(buffer.type.bytes),
        )
        operands = commas([to, self.frame.address(buffer), first, *sizes])
        return f"func.call @{COPY_INSIDE}({operands}) : {_COPY_TYPES}"


def has_pointer(buffer: Buffer) -> bool:
    """Whether the LLVM dialect can address its elements."""
    return buffer.role is not Role.TABLE and buffer.type not in (Type.INDEX, Type.BOOL)


def memcpy(to: object, source: object, size: object) -> str:
    types = "(!llvm.ptr, !llvm.ptr, i64) -> ()"
    return f'"llvm.intr.memcpy"({to}, {source}, {size}) <{{isVolatile = false}}> : {types}'


def copy_inside_function() -> str:
    """The slow path of a vector access that reaches over an end of its buffer."""
    lines = [
        "%zero = arith.constant 0 : index",
        "%end = arith.addi %first, %count : index",
        "%low = arith.maxsi %first, %zero : index",
        "%high = arith.minsi %end, %length : index",
        "%skipped = arith.subi %low, %first : index",
        "%copied = arith.subi %high, %low : index",
    ]
    for name in ("low", "skipped", "copied"):
        lines.append(f"%{name}.bytes = arith.muli %{name}, %bytes : index")
        lines.append(f"%{name}.word = arith.index_cast %{name}.bytes : index to i64")
    step = ": (!llvm.ptr, i64) -> !llvm.ptr, i8"
    copy = [
        f"%from = llvm.getelementptr %buffer[%low.word] {step}",
        f"%into = llvm.getelementptr %to[%skipped.word] {step}",
        memcpy("%into", "%from", "%copied.word"),
    ]
    lines += ["%any = arith.cmpi slt, %low, %high : index", region("scf.if %any", copy), "return"]
    sizes = commas(f"%{name}: index" for name in ("first", "count", "length", "bytes"))
    head = f"func.func private @{COPY_INSIDE}(%to: !llvm.ptr, %buffer: !llvm.ptr, {sizes})"
    return region(f'{head} attributes {{passthrough = ["cold"]}}', lines)


@lru_cache(maxsize=256)
def pattern_of(value: Expr, lane: Index) -> tuple[int, ...] | None:
    """An index in each lane, if it is known at compile time."""
    is_plain = all(
        isinstance(part, Const | Index | Sum)
        or (isinstance(part, Apply) and part.op in ("floordiv", "mod", "min", "max"))
        for part in find(value, Expr)
    )
    if value.names != {lane} or not is_plain:
        return None
    return tuple(formula(value, False)({lane: at}) for at in range(lane.interval[1] + 1))


def _scale_of(term: Expr, lane: Index) -> Expr | None:
    """What `lane` is multiplied by in a term, if that is all that the term does with it."""
    factors = factors_of(term)
    if lane not in factors:
        return None
    factors.remove(lane)
    return product(factors)
