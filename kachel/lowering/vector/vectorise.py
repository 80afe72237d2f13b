"""Write an unrolled kernel as the `vector` stage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kachel.dialect.kernel import Alloc, Check, Kernel, Load, Once, Prefetch, Store
from kachel.dialect.operations import literal
from kachel.dialect.text import commas, region, string
from kachel.dsl import bounds
from kachel.dsl.expr import ONE, Const, apply, known, maximum, product
from kachel.dsl.nodes import find
from kachel.dsl.program import Body, Buffer, For, If, Parallel, Role, Statement
from kachel.dsl.types import Type
from kachel.hardware import Isa
from kachel.lowering import frame
from kachel.lowering.placement import Arena
from kachel.lowering.vector import threads
from kachel.lowering.vector.builder import Builder, Value
from kachel.lowering.vector.frame_access import Frame, fail_function, memref
from kachel.lowering.vector.lanes import Lanes, is_register, stored_in, varying_scalars
from kachel.lowering.vector.memory import Memory
from kachel.lowering.vector.values import FAIL, Active, Values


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
    parts = [
        _table(b) for b in find(kernel.body, Buffer) if b.role is Role.TABLE
    ] + module.functions
    if any(f"@{FAIL}(" in function for function in module.functions):
        parts.append(fail_function())
    if any("@malloc(" in function for function in module.functions):
        parts += ["llvm.func @malloc(i64) -> !llvm.ptr", "llvm.func @free(!llvm.ptr)"]
    return (
        f"#as_written = #llvm.loop_annotation<disableNonforced = true>\n{region('module', parts)}\n"
    )


def _table(buffer: Buffer) -> str:
    items = commas(literal(value) for value in buffer.values if isinstance(value, Const))
    type = memref(buffer).replace("?", str(len(buffer.values)))
    return f'memref.global "private" constant @{string(buffer.name + ".table")} : {type} = dense<[{items}]>'


@dataclass
class _Module:
    kernel: Kernel
    arena: Arena
    isa: Isa
    out_of_memory: Callable[[Buffer], int]
    widths: dict[Buffer, int]
    functions: list[str] = field(default_factory=list)

    def entry(self, name: str, body: Body) -> None:
        function = _Function(self)
        function.block(body, Active())
        function.finish(f"func.func @{name}(%frame: !llvm.ptr)")


class _Function:
    def __init__(self, module: _Module) -> None:
        self.module, self.builder = module, Builder()
        for reserved in ("frame", "closure"):
            self.builder.names.new(reserved)
        self.frame = Frame(self.builder, module.kernel, module.arena)
        self.values = Values(
            self.builder, module.isa, self.frame.param, lambda *args: self.memory.load(*args)
        )
        self.memory = Memory(self.builder, self.values, self.frame, module.widths)

    def finish(self, head: str) -> None:
        self.module.functions.append(region(head, [*self.builder.scopes[0].lines, "return"]))

    def block(self, body: Body, where: Active) -> None:
        for position, statement in enumerate(body):
            self.values.forget()
            if isinstance(statement, Alloc) and self.is_on_heap(statement.buffer):
                self.on_heap(statement.buffer, body[position + 1 :], where)
                break
            self.statement(statement, where)
        self.memory.flush()

    def statement(self, statement: Statement, where: Active) -> None:
        match statement:
            case Alloc(buffer) if is_register(buffer):
                lanes = self.module.widths.get(buffer, 0)
                self.values.given[buffer] = self.builder.constant(0, buffer.type, lanes)
            case Alloc(buffer):
                self.memory.touch(buffer)
            case Store(buffer) if is_register(buffer):
                self.assign(buffer, self.values(statement.value, where), where)
            case Store():
                self.memory.store(statement, where)
            case Prefetch():
                self.memory.prefetch(statement, where)
            case Lanes(lane, count, body):
                for inner in body:
                    self.statement(inner, Active(lane, count))
            case If(Const(taken), then, otherwise):
                self.block(then if taken else otherwise, where)
            case If():
                self.branch(statement, where)
            case For():
                self.loop(statement, where)
            case Parallel():
                self.parallel(statement)

    def assign(self, scalar: Buffer, value: Value, where: Active) -> None:
        value = self.builder.spread(value, self.module.widths.get(scalar, 0))
        if where.mask:
            value = self.builder.select(where.mask, value, self.values.given[scalar])
        self.values.given[scalar] = value

    # Regions

    def carried(self, *bodies: Body) -> list[Buffer]:
        """Get ready for a region: the scalars that it changes, which must flow through it."""
        self.memory.flush()
        declared = {alloc.buffer for alloc in find(bodies, Alloc)}
        return [
            b for body in bodies for b in stored_in(body) if is_register(b) and b not in declared
        ]

    def current(self, scalars: Sequence[Buffer]) -> list[Value]:
        return [self.values.given[scalar] for scalar in scalars]

    def renew(self, scalars: Sequence[Buffer], body: Body = ()) -> list[Value]:
        """New names for scalars, and new versions of the arrays that `body` writes."""
        for scalar in scalars:
            lanes = self.module.widths.get(scalar, 0)
            self.values.given[scalar] = self.builder.fresh(scalar.type, lanes, scalar.label)
        for buffer in stored_in(body):
            self.memory.touch(buffer)
        self.values.forget()
        return self.current(scalars)

    def close(
        self, text: str, scalars: Sequence[Buffer], body: Body, extra: Sequence[Value] = ()
    ) -> None:
        results = [*extra, *self.renew(scalars, body)]
        self.builder.line(f"{commas(results)} = {text}" if results else text)

    def choose(self, test: Value, arms: Sequence[tuple[Body, Active]]) -> None:
        scalars = list(dict.fromkeys(self.carried(*(body for body, _ in arms))))
        before, versions, regions = self.current(scalars), dict(self.memory.versions), []
        for body, where in [*arms, ((), Active())][:2]:
            with self.builder.scope() as lines:
                self.block(body, where)
                lines += [_yield(self.current(scalars))] * bool(scalars)
            self.values.given.update(zip(scalars, before, strict=True))
            self.memory.versions = dict(versions)
            regions.append(lines)
        otherwise = region(" else", regions[1]) if regions[1] else ""
        text = region(f"scf.if {test}{_returning(before)}", regions[0], otherwise)
        self.close(text, scalars, tuple(statement for body, _ in arms for statement in body))

    def branch(self, statement: If, where: Active) -> None:
        test = self.values(statement.test, where)
        if not test.lanes:
            self.choose(test, [(statement.then, where), (statement.otherwise, where)])
            return
        for body, holds in (
            (statement.then, test),
            (statement.otherwise, self.builder.negate(test)),
        ):
            inside = self.values.under(where, holds)
            if all(isinstance(inner, Store | Alloc | Prefetch) for inner in body):
                self.block(body, inside)
            else:
                self.choose(self.any_active(inside), [(body, inside)])

    def any_active(self, where: Active) -> Value:
        mask = self.values.mask(where)
        assert mask
        return self.builder.any(mask)

    def loop(self, loop: For, where: Active) -> None:
        builder, index = self.builder, loop.index
        stop, step = self.values(index.stop, where), self.values(index.step, where)
        if loop.running or stop.lanes:
            self.while_loop(loop, stop, step, where)
            return
        if not bounds.at_most(ONE, index.stop) and not isinstance(loop, _Entered):
            entered = _Entered(*loop.fields())
            self.choose(
                builder.op("arith.cmpi slt,", builder.index(0), stop), [((entered,), where)]
            )
            return
        if known(index.count) == 2:
            # LLVM makes a flag of such a counter, and then spills to compute addresses from it.
            stop = builder.select(self.frame.surely_true(), stop, step)
        scalars = self.carried(loop.body)
        before = self.current(scalars)
        with builder.scope(always_runs=True) as lines:
            variable = self.values.given[index] = builder.fresh(Type.INDEX, label=index.label)
            arguments = self.renew(scalars, loop.body)
            self.block(loop.body, where)
            lines += [_yield(self.current(scalars))] * bool(scalars)
        head = f"scf.for {variable} = {builder.index(0)} to {stop} step {step}"
        if scalars:
            head += f" iter_args({_pairs(arguments, before)}){_returning(before)}"
        self.close(region(head, lines, threads.AS_WRITTEN), scalars, loop.body)

    def while_loop(self, loop: For, stop: Value, step: Value, where: Active) -> None:
        """It runs while any lane does. After a fault it stops, as it may be reading nonsense."""
        builder, scalars = self.builder, self.carried(loop.body)
        before = [builder.index(0), *self.current(scalars)]

        def enter() -> tuple[list[Value], Active]:
            variable = self.values.given[loop.index] = builder.fresh(
                Type.INDEX, label=loop.index.label
            )
            arguments = [variable, *self.renew(scalars, loop.body)]
            going = builder.op("arith.cmpi slt,", variable, stop)
            if loop.running:
                going = builder.both(going, self.values(Load(loop.running), where))
            return arguments, self.values.under(where, going)

        with builder.scope() as test:
            arguments, inside = enter()
            going = builder.both(self.any_active(inside), self.frame.is_sound())
            builder.line(f"scf.condition({going}) {commas(arguments)} : {_types(arguments)}")
        head = f"scf.while ({_pairs(arguments, before)}) : ({_types(before)}){_returning(before)}"
        with builder.scope() as lines:
            arguments, inside = enter()
            self.block(loop.body, inside if inside.mask and inside.mask.lanes else where)
            builder.line(
                _yield([builder.op("arith.addi", arguments[0], step), *self.current(scalars)])
            )
        entry = f"^bb0({commas(f'{argument}: {argument.mlir}' for argument in arguments)}):"
        text = region(head, test, region(" do", [entry, *lines]))
        self.close(text, scalars, loop.body, [builder.fresh(Type.INDEX)])

    # Memory from the heap

    def is_on_heap(self, buffer: Buffer) -> bool:
        return bool(buffer.shape) and buffer.name not in self.module.arena.addresses

    def on_heap(self, buffer: Buffer, rest: Body, where: Active) -> None:
        builder = self.builder
        size = self.values(
            apply("mul", maximum(buffer.shape[0], 1), ONE * buffer.type.bytes), where
        )
        size = builder.op("arith.index_cast", size, type=Type.I64)
        address = self.frame.heap[buffer.name] = builder.fresh(Type.I64, label=buffer.label)
        number = builder.fresh(Type.I64)
        builder.line(f"{address} = llvm.call @malloc({size}) : (i64) -> !llvm.ptr")
        builder.line(f"{number} = llvm.ptrtoint {address} : !llvm.ptr to i64")
        found = self.values.named(
            builder.op("arith.cmpi ne,", number, builder.constant(0, Type.I64))
        )
        self.memory.touch(buffer)
        self.branch(If(Check(found, self.module.out_of_memory(buffer)), rest), where)
        builder.line(f"llvm.call @free({address}) : (!llvm.ptr) -> ()")

    # Threads

    def parallel(self, loop: Parallel) -> None:
        self.memory.flush()
        builder, given = self.builder, self.values.given
        inner = {
            *loop.indices,
            *(s.index for s in find(loop, For)),
            *(a.buffer for a in find(loop, Alloc)),
        }
        names = sorted(
            (n for n in loop.names if n in given and n not in inner), key=lambda n: n.digest
        )
        words = [
            builder.op("arith.index_cast", v, type=Type.I64) if v.type is Type.INDEX else v
            for v in map(given.__getitem__, names)
        ]
        heap = [b.name for b in find(loop, Buffer) if b.name in self.frame.heap and b not in inner]
        captured = [(word, word.mlir) for word in words] + [
            (self.frame.heap[name], "!llvm.ptr") for name in heap
        ]
        tasks = product(maximum(index.count, 0) for index in loop.indices)

        worker = _Function(self.module)
        team, copies = threads.open_closure(worker.builder, worker.frame, captured)
        for name, copy in zip(names, copies, strict=False):
            is_index = given[name].type is Type.INDEX
            worker.values.given[name] = (
                worker.builder.op("arith.index_cast", copy, type=Type.INDEX) if is_index else copy
            )
        worker.frame.heap.update(zip(heap, copies[len(names) :], strict=True))
        total = worker.values(tasks, Active())
        threads.take_tasks(
            worker.builder, worker.frame, team, total, lambda task: worker.task(loop, task)
        )
        symbol = f"kachel.worker{len(self.module.functions)}"
        worker.finish(f"func.func private @{symbol}(%closure: !llvm.ptr)")

        threads.fork(builder, self.frame, symbol, self.values(tasks, Active()), captured)
        self.renew((), loop.body)

    def task(self, loop: Parallel, number: Value) -> None:
        builder = self.builder
        for index in reversed(loop.indices):
            count = self.values(maximum(index.count, 1), Active())
            position = builder.op("arith.remui", number, count)
            self.values.given[index] = builder.op(
                "arith.muli", position, self.values(index.step, Active())
            )
            number = builder.op("arith.divui", number, count)
        self.renew((), loop.body)
        self.block(loop.body, Active())


class _Entered(For):
    """A loop that is known to run at least once, so that work may be hoisted out of it."""


def _types(values: Sequence[Value]) -> str:
    return commas(value.mlir for value in values)


def _returning(values: Sequence[Value]) -> str:
    return f" -> ({_types(values)})" if values else ""


def _yield(values: Sequence[Value]) -> str:
    return f"scf.yield {commas(values)} : {_types(values)}"


def _pairs(names: Sequence[Value], values: Sequence[Value]) -> str:
    return commas(f"{name} = {value}" for name, value in zip(names, values, strict=True))
