"""What a function takes from the frame: arrays, parameters, workspace and the fault."""

from __future__ import annotations

from kachel.dialect.text import commas, region, string
from kachel.ir.expr import Param
from kachel.ir.kernel import Kernel
from kachel.ir.program import Buffer, Role
from kachel.ir.types import Type
from kachel.lowering.codegen.arena import Arena, Space
from kachel.lowering.codegen.builder import Builder, Value, element_name
from kachel.lowering.codegen.frame import POLL, Slot
from kachel.lowering.codegen.values import FAIL

AS_WRITTEN = " {loop_annotation = #as_written}"
"""Keeps LLVM from unrolling or vectorising a loop again."""

_DESCRIPTOR = "!llvm.struct<(ptr, ptr, i64, array<1 x i64>, array<1 x i64>)>"


def memref(buffer: Buffer) -> str:
    return f"memref<?x{element_name(buffer.type)}>"


def slot_address(array: str, position: int) -> str:
    return f"llvm.getelementptr {array}[{position}] : (!llvm.ptr) -> !llvm.ptr, i64"


def fail_function() -> str:
    """Records a fault, unless there is one already."""
    record = []
    for name, slot in (
        ("value", Slot.VALUE),
        ("start", Slot.START),
        ("stop", Slot.STOP),
        ("fault", Slot.FAULT),
    ):
        record += [
            f"%{name}.word = arith.index_cast %{name} : index to i64",
            f"%{name}.slot = {slot_address('%frame', slot)}",
            f"llvm.store %{name}.word, %{name}.slot : i64, !llvm.ptr",
        ]
    body = [
        "%earlier = llvm.load %frame : !llvm.ptr -> i64",
        "%none = arith.constant 0 : i64",
        "%is_first = arith.cmpi eq, %earlier, %none : i64",
        region("scf.if %is_first", record),
        "return",
    ]
    arguments = commas(f"%{name}: index" for name in ("fault", "value", "start", "stop"))
    facts = 'attributes {passthrough = ["cold"]}'
    return region(f"func.func private @{FAIL}(%frame: !llvm.ptr, {arguments}) {facts}", body)


def poll_function() -> str:
    """It preserves the integer registers, so that a loop can use them as if it had no call.

    `preserve_allcc` would add the vectors, but LLVM 22 ends such a function with `vzeroupper`.
    """
    body = [
        f"%slot = {slot_address('%frame', Slot.POLL)}",
        "%poll = llvm.load %slot : !llvm.ptr -> !llvm.ptr",
        "%null = llvm.mlir.zero : !llvm.ptr",
        '%is_given = llvm.icmp "ne" %poll, %null : !llvm.ptr',
        region("scf.if %is_given", ["llvm.call %poll(%frame) : !llvm.ptr, (!llvm.ptr) -> ()"]),
        "llvm.return",
    ]
    facts = 'attributes {passthrough = ["cold", "nounwind"]}'
    return region(f"llvm.func internal preserve_mostcc @{POLL}(%frame: !llvm.ptr) {facts}", body)


class Frame:
    """Everything here is loaded at the top of the function, when it is first needed."""

    loop_hint = AS_WRITTEN

    def __init__(self, builder: Builder, kernel: Kernel, arena: Arena) -> None:
        self.builder, self.arena = builder, arena
        names = [name.name for name in (*kernel.arguments, *kernel.params)]
        self.slots = {name: Slot.ARGUMENTS + position for position, name in enumerate(names)}
        self.thread = builder.constant(0, Type.I64)
        self.arrays: dict[Buffer, Value] = {}
        self.heap: dict[str, Value] = {}
        """The addresses of the buffers that `malloc` gave."""

    def top(self, text: str, type: Type = Type.I64, label: str = "") -> Value:
        return self.builder.emit(text, type, 0, (), label=label)

    def slot(self, position: int, type: str = "i64", label: str = "") -> Value:
        return self.top(
            f"llvm.load {self.top(slot_address('%frame', position))} : !llvm.ptr -> {type}",
            label=label,
        )

    def param(self, param: Param) -> Value:
        if param.type is Type.F64:
            word = self.slot(self.slots[param.name], "f64", param.label)
            return Value(word.name, Type.F64)
        word = self.slot(self.slots[param.name])
        return self.top(f"arith.index_cast {word} : i64 to index", Type.INDEX, param.label)

    def surely_true(self) -> Value:
        """But LLVM cannot know it."""
        zero = self.builder.constant(0, Type.I64)
        return self.top(f"arith.cmpi sgt, {self.slot(Slot.THREADS)}, {zero} : i64", Type.BOOL)

    def is_sound(self) -> Value | None:
        """Whether there has been no fault so far. None if loops need not ask, as they poll."""
        return None

    def thread_part(self, thread: Value) -> Value:
        """The address of a thread's part of the workspace."""
        memory, builder = self.arena.memory, self.builder
        offset = f"arith.muli {thread}, {builder.constant(memory.per_thread, Type.I64)} : i64"
        uses = [thread] * bool(thread.depth)
        shared = self.offset(
            self.slot(Slot.WORKSPACE, "!llvm.ptr"), builder.constant(memory.shared, Type.I64)
        )
        return self.offset(shared, builder.emit(offset, Type.I64, 0, uses))

    def offset(self, address: Value, size: Value) -> Value:
        text = f"llvm.getelementptr {address}[{size}] : (!llvm.ptr, i64) -> !llvm.ptr, i8"
        return self.builder.emit(text, Type.I64, 0, [v for v in (address, size) if v.depth])

    def array(self, buffer: Buffer) -> Value:
        if buffer.name in self.heap:
            return self.view(buffer)
        if buffer not in self.arrays:
            self.arrays[buffer] = self.view(buffer)
        return self.arrays[buffer]

    def view(self, buffer: Buffer) -> Value:
        if buffer.role is Role.TABLE:
            static = memref(buffer).replace("?", str(len(buffer.values)))
            table = self.top(f"memref.get_global @{string(buffer.name + '.table')} : {static}")
            return self.top(
                f"memref.cast {table} : {static} to {memref(buffer)}", label=buffer.label
            )
        address = self.address(buffer)
        uses = [address] * bool(address.depth)
        empty = self.top(f"llvm.mlir.zero : {_DESCRIPTOR}")
        filled = self.builder.emit(
            f"llvm.insertvalue {address}, {empty}[1] : {_DESCRIPTOR}", Type.I64, 0, uses
        )
        text = f"builtin.unrealized_conversion_cast {filled} : {_DESCRIPTOR} to {memref(buffer)}"
        return self.builder.emit(text, Type.I64, 0, uses, label=buffer.label)

    def address(self, buffer: Buffer) -> Value:
        if buffer.role is not Role.LOCAL:
            return self.slot(self.slots[buffer.name], "!llvm.ptr")
        if buffer.name in self.heap:
            address = self.heap[buffer.name]
            text = f"llvm.inttoptr {address} : i64 to !llvm.ptr"
            return self.builder.emit(text, Type.I64, 0, [address] * bool(address.depth))
        space, offset = self.arena.addresses[buffer.name]
        if space is Space.THREAD:
            start = self.thread_part(self.thread)
        else:
            start = self.slot(Slot.HELD if space is Space.HELD else Slot.WORKSPACE, "!llvm.ptr")
        return self.offset(start, self.builder.constant(offset, Type.I64))
