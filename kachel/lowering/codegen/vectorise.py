"""Write an unrolled kernel as the `vector` stage."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from kachel.dialect.operations import literal
from kachel.dialect.text import commas, region
from kachel.hardware import Isa
from kachel.ir.expr import Const, conjuncts, known, maximum, product
from kachel.ir.kernel import Alloc, Check, Kernel, Lanes, Load, Once, Origin, Poll, Prefetch, Store
from kachel.ir.nodes import Node, find
from kachel.ir.program import Body, Buffer, For, If, Parallel, Role, Statement
from kachel.ir.types import Type
from kachel.lowering.analysis.operands import arrays_in
from kachel.lowering.codegen import frame, threads
from kachel.lowering.codegen.addresses import COPY_INSIDE, copy_inside_function
from kachel.lowering.codegen.arena import Arena
from kachel.lowering.codegen.builder import PIN, Builder, Value
from kachel.lowering.codegen.float_mode import enter_default_mode
from kachel.lowering.codegen.frame_access import (
    AS_WRITTEN,
    Frame,
    alias_tags,
    fail_function,
    poll_function,
    table_global,
)
from kachel.lowering.codegen.gathers import Lookahead
from kachel.lowering.codegen.lanes import is_register, varying_scalars
from kachel.lowering.codegen.polls import MAX_WORK
from kachel.lowering.codegen.regions import Regions
from kachel.lowering.codegen.stores import Stores
from kachel.lowering.codegen.values import FAIL, Active, Values

_HEAP_FUNCTIONS = ["llvm.func @malloc(i64) -> !llvm.ptr", "llvm.func @free(!llvm.ptr)"]


def vectorise(
    kernel: Kernel, arena: Arena, isa: Isa, out_of_memory: Callable[[Buffer], int]
) -> str:
    """`out_of_memory` gives the number of the fault to raise if a buffer cannot be allocated.

    Before:  lanes(16): a = fma(x[m], w[n + lane], a)
    After:   %a = vector.fma (vector.broadcast (memref.load %x)), (vector.load %w), %a
    """
    module = _Module(kernel, arena, isa, out_of_memory, varying_scalars(kernel.body))
    for statement in kernel.body:
        if isinstance(statement, Once):
            module.entry(frame.PREPARE, statement.body)
    module.entry(frame.RUN, tuple(s for s in kernel.body if not isinstance(s, Once)))
    helpers = {
        FAIL: [fail_function(kernel.arguments)],
        frame.POLL: [poll_function()],
        "malloc": _HEAP_FUNCTIONS,
        COPY_INSIDE: [copy_inside_function()],
    }
    parts = [*tables_in(kernel.body), *module.functions]
    parts += (text for name, texts in helpers.items() if name in module.callees for text in texts)
    return f"{threads.ALIASES}\n{alias_tags(module.tags)}{region('module', parts)}\n"


def tables_in(body: Body) -> list[str]:
    return [_table(buffer) for buffer in find(body, Buffer) if buffer.role is Role.TABLE]


def _table(buffer: Buffer) -> str:
    items = commas(literal(value) for value in buffer.values if isinstance(value, Const))
    symbol, type = table_global(buffer)
    return f'memref.global "private" constant {symbol} : {type} = dense<[{items}]>'


@dataclass
class _Module:
    kernel: Kernel
    arena: Arena
    isa: Isa
    out_of_memory: Callable[[Buffer], int]
    widths: dict[Buffer, int]
    functions: list[str] = field(default_factory=list)
    callees: set[str] = field(default_factory=set)
    tags: set[int] = field(default_factory=set)

    @cached_property
    def lookahead(self) -> Lookahead:
        return Lookahead(self.kernel.body)

    def entry(self, name: str, body: Body) -> None:
        function = _CpuWriter(self)
        function.block(body, Active())
        function.finish(f"func.func @{name}(%frame: !llvm.ptr)")


class FunctionWriter(Regions):
    """Writes the statements that every target has."""

    def load(self, node: Load, where: Active) -> Value:
        if is_register(node.buffer):
            return self.values.given[node.buffer]
        return self.memory.load(node, where)

    def block(self, body: Body, where: Active) -> None:
        for position, statement in enumerate(body):
            self.values.forget()
            if self.takes_over(statement, body[position + 1 :], where):
                break
            self.statement(statement, where)
        self.memory.flush()

    def takes_over(self, statement: Statement, rest: Body, where: Active) -> bool:
        """Write a statement together with the rest of its block, if it has to enclose that."""
        return False

    def statement(self, statement: Statement, where: Active) -> None:
        match statement:
            case Alloc(buffer) if is_register(buffer):
                lanes, self.masks[buffer] = self.memory.widths.get(buffer, 0), where.mask
                self.values.given[buffer] = self.builder.constant(0, buffer.type, lanes)
            case Alloc(buffer):
                self.memory.touch(buffer)
            case Store(buffer) if is_register(buffer):
                self.assign(buffer, self.values(statement.value, where), where)
            case Store():
                self.memory.store(statement, where)
            case Origin(line):
                self.builder.line(f"// line {line}")
            case Prefetch():
                self.memory.prefetch(statement, where)
            case Lanes(_, Const(count)) if count <= 0:
                pass
            case Lanes(lane, count, body):
                for inner in body:
                    self.statement(inner, Active(lane, count))
            case If(Const(True), (Store() as store,)):  # A block would flush delayed stores.
                self.statement(store, where)
            case If(Const(taken), then, otherwise):
                self.block(then if taken else otherwise, where)
            case If():
                self.branch(statement, where)
            case For():
                self.loop(statement, where)

    def assign(self, scalar: Buffer, value: Value, where: Active) -> None:
        value = self.builder.spread(value, self.memory.widths.get(scalar, 0))
        if where.mask and where.mask != self.masks.get(scalar) and where.mask.lanes <= value.lanes:
            value = self.builder.select(where.mask, value, self.values.given[scalar])
        self.values.given[scalar] = value


class _Pin(Statement):
    """Keeps two versions of a loop's body apart. LLVM would merge them, and spill every load."""


class _CpuWriter(FunctionWriter):
    """On a CPU, with its heap, its threads and its polls."""

    def __init__(self, module: _Module) -> None:
        self.module, builder = module, Builder("frame", "closure")
        frame = Frame(builder, module.kernel, module.arena)
        values = Values(builder, module.isa, frame.param, self.load, self.leave)
        super().__init__(Stores(builder, values, frame, module.widths, lookahead=module.lookahead))
        values.load_word = self.memory.load_word
        self.cleanups = [enter_default_mode(builder, module.isa)]
        """The code to run before a return from this point, in reverse order."""

    def finish(self, head: str) -> None:
        lines = [*self.builder.scopes[0].lines, *reversed(self.cleanups), "return"]
        self.module.functions.append(region(head, lines))
        self.module.callees |= self.builder.callees
        self.module.tags |= self.frame.tags

    def loop_hint(self, loop: For) -> str:
        return AS_WRITTEN

    def statement(self, statement: Statement, where: Active) -> None:
        if isinstance(statement, Parallel):
            self.parallel(statement)
        elif isinstance(statement, Poll):
            self.poll(statement)
        elif isinstance(statement, _Pin):
            self.memory.flush()
            self.builder.line(PIN)
        elif isinstance(statement, If) and (store := self.checked_store(statement, where)):
            # A failed check returns, so no branch need keep the store from its neighbours.
            passed = self.values.under(where, self.values(statement.test, where))
            value = self.values.named(self.values(store.value, passed))
            self.memory.store(store.but(value=value), where)
        elif isinstance(statement, If) and find(statement.otherwise, Lanes):
            super().statement(statement.but(otherwise=(*statement.otherwise, _Pin())), where)
        else:
            super().statement(statement, where)

    def checked_store(self, statement: If, where: Active) -> Store | None:
        """A strided store that only bounds checks guard."""
        match statement:
            case If(test, (Store() as store,), ()) if not arrays_in(store.indices):
                stride = self.memory.split(store, where)[1]
                is_strided = stride and known(stride) not in (None, 0, 1)
                if is_strided and all(isinstance(each, Check) for each in conjuncts(test)):
                    return store
        return None

    def poll(self, poll: Poll) -> None:
        builder, top = self.builder, self.frame.top
        work = builder.index(poll.work)
        if poll.step:
            reached = builder.op("arith.maxsi", self.reached, builder.index(0))
            trips = builder.op("arith.divui", reached, builder.index(poll.step))
            work = builder.op("arith.muli", trips, work)
        one, full = builder.word(1), builder.word(MAX_WORK)
        budget = top(f"llvm.alloca {one} x i64 : (i64) -> !llvm.ptr", label="budget")
        refill = f"llvm.store {full}, {budget} : i64, !llvm.ptr"
        builder.effect(refill)  # Once, at the top.
        before = builder.let(f"llvm.load {budget} : !llvm.ptr -> i64")
        left = builder.op("arith.subi", before, builder.convert(work, Type.I64))
        builder.line(f"llvm.store {left}, {budget} : i64, !llvm.ptr")
        is_due = builder.op("arith.cmpi slt,", left, builder.word(0))
        with builder.scope() as lines:
            builder.line(f"llvm.call preserve_mostcc @{frame.POLL}(%frame) : (!llvm.ptr) -> ()")
            builder.line(refill)
            self.return_after_fault()
        builder.when(is_due, *lines)
        builder.callees.add(frame.POLL)

    def return_after_fault(self) -> None:
        """Nothing may run after interrupted work, as its buffers may hold uninitialised indices."""
        fault = self.builder.let("llvm.load volatile %frame : !llvm.ptr -> i64")
        self.builder.when(
            self.builder.op("arith.cmpi ne,", fault, self.builder.word(0)), *self.leave()
        )

    def leave(self) -> list[str]:
        # `scf` has no early exit, but this region may end in any terminator.
        return [*reversed(self.cleanups), region("scf.execute_region", ["llvm.return"])]

    def takes_over(self, statement: Statement, rest: Body, where: Active) -> bool:
        """The rest of a block runs only if `malloc` finds memory. Else the function returns."""
        if not (isinstance(statement, Alloc) and statement.buffer.shape):
            return False
        builder, buffer = self.builder, statement.buffer
        if buffer.name in self.module.arena.addresses:
            return False
        builder.callees.add("malloc")
        size = self.values(maximum(buffer.shape[0], 1) * buffer.type.bytes, where)
        call = f"llvm.call @malloc({builder.convert(size, Type.I64)}) : (i64) -> !llvm.ptr"
        pointer = builder.let(call, label=buffer.label)
        address = builder.let(f"llvm.ptrtoint {pointer} : !llvm.ptr to i64")
        self.frame.heap[buffer.name] = address
        found = builder.op("arith.cmpi ne,", address, builder.word(0))
        test = Check(self.values.named(found), self.module.out_of_memory(buffer))
        self.memory.touch(buffer)
        self.cleanups.append(f"llvm.call @free({pointer}) : (!llvm.ptr) -> ()")
        self.branch(If(test, rest), where)
        builder.line(self.cleanups.pop())
        return True

    def parallel(self, loop: Parallel) -> None:
        """Its body becomes a function, which gets copies of the variables that it uses."""
        self.memory.flush()
        inner: set[Node] = {*loop.indices, *(each.index for each in find(loop, For))}
        inner.update(alloc.buffer for alloc in find(loop, Alloc))
        outer = sorted(loop.names - inner, key=lambda name: name.digest)
        names = [name for name in outer if name in self.values.given]
        heap = [b.name for b in outer if isinstance(b, Buffer) and b.name in self.frame.heap]
        captured = [self.values.given[name] for name in names]
        captured += (self.frame.heap[name] for name in heap)
        tasks = product(maximum(index.count, 0) for index in loop.indices)

        worker = _CpuWriter(self.module)
        team, copies = threads.open_closure(worker.frame, captured)
        worker.values.given.update(zip(names, copies, strict=False))
        worker.frame.heap.update(zip(heap, copies[len(names) :], strict=True))
        if has_polls := bool(find(loop, Poll)):
            worker.builder.line(threads.set_busy(worker.frame, worker.frame.thread, 1))
            worker.cleanups.append(threads.set_busy(worker.frame, worker.frame.thread, 0))
        with threads.each_task(worker.frame, team, worker.values(tasks, Active())) as number:
            worker.task(loop, number)
        if has_polls:
            threads.join(worker.frame, team)
        symbol = f"kachel.worker{len(self.module.functions)}"
        worker.finish(f"func.func private @{symbol}(%closure: !llvm.ptr)")

        threads.fork(self.frame, symbol, self.values(tasks, Active()), captured, has_polls)
        if has_polls or FAIL in worker.builder.callees:
            self.return_after_fault()
        self.renew((), loop.body)

    def task(self, loop: Parallel, number: Value) -> None:
        builder = self.builder
        for index in reversed(loop.indices):
            count = self.values(maximum(index.count, 1), Active())
            step = self.values(index.step, Active())
            digit = builder.op("arith.remui", number, count)
            self.values.given[index] = builder.op("arith.muli", digit, step)
            number = builder.op("arith.divui", number, count)
        self.renew((), loop.body)
        self.block(loop.body, Active())
