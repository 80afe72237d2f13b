"""What a function takes from the frame: arrays, parameters, workspace and the fault."""

from __future__ import annotations

from kachel.dialect.text import commas, region, string
from kachel.dsl.printing import LOG, LogWord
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


def table_global(table: Buffer) -> tuple[str, str]:
    """The symbol and the type of the global that holds a table."""
    type = f"memref<{len(table.values)}x{element_name(table.type)}>"
    return f"@{string(table.name + '.table')}", type


def alias_tags(numbers: set[int]) -> str:
    """Define `Frame.alias_tag`'s names, as unrelated types for LLVM's type-based alias analysis."""
    lines = ['#storage = #llvm.tbaa_root<id = "storage">'] * bool(numbers)
    for n in sorted(numbers):
        type = f'<id = "{n}", members = {{<#storage, 0>}}>'
        fields = f"base_type = {type}, access_type = {type}, offset = 0"
        lines.append(f"#storage{n} = #llvm.tbaa_tag<{fields}>")
    return "".join(f"{line}\n" for line in lines)


def slot_address(array: str, position: int) -> str:
    return f"llvm.getelementptr {array}[{position}] : (!llvm.ptr) -> !llvm.ptr, i64"


def fail_function(arrays: tuple[Buffer, ...]) -> str:
    """Records a fault, unless there is one already. One thread claims the slots for its own."""
    record = []
    for slot in (Slot.VALUE, Slot.START, Slot.STOP):
        name = slot.name.lower()
        record += [
            f"%{name}.word = arith.index_cast %{name} : index to i64",
            f"%{name}.slot = {slot_address('%frame', slot)}",
            f"llvm.store %{name}.word, %{name}.slot : i64, !llvm.ptr",
        ]
    for position, array in enumerate(arrays, Slot.ARGUMENTS):
        if array.name == LOG:
            record += _close_log(position)
    claim = [
        "%number = arith.index_cast %fault : index to i64",
        "%swap = llvm.cmpxchg %frame, %none, %number monotonic monotonic : !llvm.ptr, i64",
        "%is_first = llvm.extractvalue %swap[1] : !llvm.struct<(i64, i1)>",
        region("scf.if %is_first", record),
    ]
    body = [
        "%earlier = llvm.load %frame : !llvm.ptr -> i64",
        "%none = arith.constant 0 : i64",
        "%is_free = arith.cmpi eq, %earlier, %none : i64",
        region("scf.if %is_free", claim),
        "return",
    ]
    arguments = commas(f"%{name}: index" for name in ("fault", "value", "start", "stop"))
    facts = 'attributes {passthrough = ["cold"]}'
    return region(f"func.func private @{FAIL}(%frame: !llvm.ptr, {arguments}) {facts}", body)


def _close_log(slot: int) -> list[str]:
    """Note how much had been printed before the fault."""
    return [
        f"%log.slot = {slot_address('%frame', slot)}",
        "%log = llvm.load %log.slot : !llvm.ptr -> !llvm.ptr",
        f"%used.word = {slot_address('%log', LogWord.USED)}",
        "%used = llvm.load %used.word : !llvm.ptr -> i64",
        "%one = arith.constant 1 : i64",
        "%faulted = arith.addi %used, %one : i64",
        f"%faulted.word = {slot_address('%log', LogWord.FAULTED)}",
        "llvm.store %faulted, %faulted.word : i64, !llvm.ptr",
    ]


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

    def __init__(self, builder: Builder, kernel: Kernel, arena: Arena) -> None:
        self.builder, self.arena = builder, arena
        names = [name.name for name in (*kernel.arguments, *kernel.params)]
        self.slots = {name: Slot.ARGUMENTS + position for position, name in enumerate(names)}
        self.thread = builder.word(0)
        self.arrays: dict[Buffer, Value] = {}
        self.heap: dict[str, Value] = {}
        """The addresses of the buffers that `malloc` gave."""
        self.tags: set[int] = set()

    def alias_tag(self, buffer: Buffer) -> str:
        """The attribute of an access. LLVM takes it that those with different ones never meet."""
        is_local = buffer.role is Role.LOCAL
        number = -self.arena.regions.get(buffer.name, 0) if is_local else self.slots[buffer.name]
        self.tags.add(number := number + len(self.arena.regions))
        return f"{{tbaa = [#storage{number}]}}"

    def top(self, text: str, type: Type = Type.I64, label: str = "") -> Value:
        return self.builder.emit(text, type, label=label)

    def hoisted(self, text: str, *uses: Value, label: str = "") -> Value:
        """Address arithmetic, which goes to the top of the function if its operands are there."""
        return self.builder.emit(text, Type.I64, *(use for use in uses if use.depth), label=label)

    def slot(self, position: int, type: str = "i64", label: str = "") -> Value:
        address = self.top(slot_address("%frame", position))
        return self.top(f"llvm.load {address} : !llvm.ptr -> {type}", label=label)

    def param(self, param: Param) -> Value:
        if param.type is Type.F64:
            word = self.slot(self.slots[param.name], "f64", param.label)
            return Value(word.name, Type.F64)
        word = self.slot(self.slots[param.name])
        return self.top(f"arith.index_cast {word} : i64 to index", Type.INDEX, param.label)

    def opaque_true(self) -> Value:
        """True, computed in a way that LLVM cannot fold."""
        zero = self.builder.word(0)
        return self.top(f"arith.cmpi sgt, {self.slot(Slot.THREADS)}, {zero} : i64", Type.BOOL)

    def thread_part(self, thread: Value) -> Value:
        """The address of a thread's part of the workspace."""
        memory, word = self.arena.memory, self.builder.word
        offset = f"arith.muli {thread}, {word(memory.per_thread)} : i64"
        first = self.offset(self.slot(Slot.WORKSPACE, "!llvm.ptr"), word(memory.shared))
        return self.offset(first, self.hoisted(offset, thread))

    def offset(self, address: Value, size: Value) -> Value:
        text = f"llvm.getelementptr {address}[{size}] : (!llvm.ptr, i64) -> !llvm.ptr, i8"
        return self.hoisted(text, address, size)

    def array(self, buffer: Buffer) -> Value:
        if buffer not in self.arrays or buffer.name in self.heap:
            self.arrays[buffer] = self.view(buffer)
        return self.arrays[buffer]

    def view(self, buffer: Buffer) -> Value:
        type = memref(buffer)
        if buffer.role is Role.TABLE:
            symbol, static = table_global(buffer)
            table = self.top(f"memref.get_global {symbol} : {static}")
            return self.top(f"memref.cast {table} : {static} to {type}", label=buffer.label)
        address, empty = self.address(buffer), self.top(f"llvm.mlir.zero : {_DESCRIPTOR}")
        filled = self.hoisted(f"llvm.insertvalue {address}, {empty}[1] : {_DESCRIPTOR}", address)
        text = f"builtin.unrealized_conversion_cast {filled} : {_DESCRIPTOR} to {type}"
        return self.hoisted(text, address, label=buffer.label)

    def address(self, buffer: Buffer) -> Value:
        if buffer.role is not Role.LOCAL:
            return self.slot(self.slots[buffer.name], "!llvm.ptr")
        if address := self.heap.get(buffer.name):
            return self.hoisted(f"llvm.inttoptr {address} : i64 to !llvm.ptr", address)
        space, offset = self.arena.addresses[buffer.name]
        if space is Space.THREAD:
            start = self.thread_part(self.thread)
        else:
            start = self.slot(Slot.HELD if space is Space.HELD else Slot.WORKSPACE, "!llvm.ptr")
        return self.offset(start, self.builder.word(offset))
