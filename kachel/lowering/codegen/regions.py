"""Structured control flow. The scalars that a region assigns become its arguments and results."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from kachel.dialect.text import commas, region
from kachel.ir import bounds
from kachel.ir.expr import ONE, Expr, known
from kachel.ir.kernel import Alloc, Load, Prefetch, Store, walk
from kachel.ir.nodes import find
from kachel.ir.program import Body, Buffer, For, If
from kachel.ir.types import Type
from kachel.lowering.analysis.effort import cost_of, operations_in
from kachel.lowering.codegen.builder import Hoisting, Value
from kachel.lowering.codegen.lanes import is_register, stored_in
from kachel.lowering.codegen.stores import Stores
from kachel.lowering.codegen.values import Active

_MAX_FLAT, _MAX_FLATTENED = 16, 8
"""The instructions of an arm, and of one with branches in it. More repay a mispredicted jump."""


class Regions(ABC):
    def __init__(self, memory: Stores) -> None:
        self.memory, self.builder = memory, memory.builder
        self.values, self.frame = memory.values, memory.frame
        self.reached: Value
        """Where the variable of the last loop stopped."""
        self.masks: dict[Buffer, Value | None] = {}
        """The lanes in which each scalar was declared. Nothing uses its other lanes."""

    @abstractmethod
    def block(self, body: Body, where: Active) -> None: ...

    @abstractmethod
    def loop_hint(self, loop: For) -> str:
        """The attributes of an `scf.for`."""

    def unless_failed(self, test: Value) -> Value:
        """The test of a `while` loop, for a target that has no polls to end it after a fault."""
        return test

    def carried(self, body: Body) -> list[Buffer]:
        """Flush pending stores before a region, and give the outer scalars that it assigns."""
        self.memory.flush()
        declared = {alloc.buffer for alloc in find(body, Alloc)}
        return [b for b in stored_in(body) if is_register(b) and b not in declared]

    def current(self, scalars: Sequence[Buffer]) -> list[Value]:
        return [self.values.given[scalar] for scalar in scalars]

    def renew(self, scalars: Sequence[Buffer], body: Body = ()) -> list[Value]:
        """New names for scalars, and new versions of the arrays that `body` writes."""
        for scalar in scalars:
            lanes = self.memory.widths.get(scalar, 0)
            self.values.given[scalar] = self.builder.fresh(scalar.type, lanes, scalar.label)
        for buffer in stored_in(body):
            self.memory.touch(buffer)
        self.values.forget()
        return self.current(scalars)

    def pass_on(self, scalars: Sequence[Buffer]) -> None:
        if scalars:
            self.builder.line(_yield(self.current(scalars)))

    def close(
        self, text: str, scalars: Sequence[Buffer], body: Body, extra: Sequence[Value] = ()
    ) -> None:
        results = [*extra, *self.renew(scalars, body)]
        self.builder.line(f"{commas(results)} = {text}" if results else text)

    def choose(
        self, test: Value, arms: Sequence[tuple[Body, Active]], hoisting: Hoisting = Hoisting.NEVER
    ) -> None:
        whole = tuple(statement for body, _ in arms for statement in body)
        scalars = self.carried(whole)
        before, versions, regions = self.current(scalars), dict(self.memory.versions), []
        for body, where in [*arms, ((), Active())][:2]:
            with self.builder.scope(hoisting) as lines:
                self.block(body, where)
                self.pass_on(scalars)
            self.values.given.update(zip(scalars, before, strict=True))
            self.memory.versions = dict(versions)
            regions.append(lines)
        otherwise = region(" else", regions[1]) if regions[1] else ""
        text = region(f"scf.if {test}{_returning(before)}", regions[0], otherwise)
        self.close(text, scalars, whole)

    def branch(self, statement: If, where: Active) -> None:
        test = self.values(statement.test, where)
        if not test.lanes:
            self.choose(test, [(statement.then, where), (statement.otherwise, where)])
            return
        fails = self.builder.negate(test)
        for body, holds in (statement.then, test), (statement.otherwise, fails):
            inside = self.values.under(where, holds)
            if _is_flat(body):
                self.block(body, inside)
            else:
                self.choose(self.any_active(inside), [(body, inside)], Hoisting.FROM_LOOPS)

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
            runs = builder.op("arith.cmpi slt,", builder.index(0), stop)
            self.choose(runs, [((_Entered(*loop.fields()),), where)])
            self.reached = stop
            return
        if known(index.count) == 2:
            # Hide the trip count, or LLVM makes the counter a flag and spills to get addresses.
            stop = builder.select(self.frame.opaque_true(), stop, step)
        scalars = self.carried(loop.body)
        before = self.current(scalars)
        with builder.scope(Hoisting.ALWAYS) as lines:
            variable = self.values.given[index] = builder.fresh(Type.INDEX, label=index.label)
            arguments = self.renew(scalars, loop.body)
            self.block(loop.body, where)
            self.pass_on(scalars)
        head = f"scf.for {variable} = {builder.index(0)} to {stop} step {step}"
        if scalars:
            head += f" iter_args({_pairs(arguments, before)}){_returning(before)}"
        self.close(region(head, lines, self.loop_hint(loop)), scalars, loop.body)
        self.reached = stop

    def while_loop(self, loop: For, stop: Value, step: Value, where: Active) -> None:
        """It runs while any lane is active. It must stop after a fault, as its data may be bad."""
        builder, index, scalars = self.builder, loop.index, self.carried(loop.body)
        before = [builder.index(0), *self.current(scalars)]

        def enter() -> tuple[list[Value], Active]:
            variable = self.values.given[index] = builder.fresh(Type.INDEX, label=index.label)
            arguments = [variable, *self.renew(scalars, loop.body)]
            going = builder.op("arith.cmpi slt,", variable, stop)
            if loop.running:
                going = builder.both(going, self.values(Load(loop.running), where))
            return arguments, self.values.under(where, going)

        with builder.scope() as test:
            arguments, inside = enter()
            going = self.unless_failed(self.any_active(inside))
            builder.line(f"scf.condition({going}) {commas(arguments)} : {_types(arguments)}")
        head = f"scf.while ({_pairs(arguments, before)}) : ({_types(before)}){_returning(before)}"
        with builder.scope() as lines:
            arguments, inside = enter()
            self.block(loop.body, inside if inside.mask and inside.mask.lanes else where)
            following = builder.op("arith.addi", arguments[0], step)
            builder.line(_yield([following, *self.current(scalars)]))
        entry = f"^bb0({commas(f'{argument}: {argument.mlir}' for argument in arguments)}):"
        text = region(head, test, region(" do", [entry, *lines]))
        self.reached = builder.fresh(Type.INDEX)
        self.close(text, scalars, loop.body, [self.reached])


class _Entered(For):
    """A loop that is known to run at least once, so that work may be hoisted out of it."""


def _is_flat(body: Body) -> bool:
    """Whether to run an arm under its mask, with no test that some lane takes it."""
    inner = [statement for statement, _ in walk(body)]
    is_straight = all(isinstance(each, Store | Alloc | Prefetch | If) for each in inner)
    most = _MAX_FLATTENED if any(isinstance(each, If) for each in inner) else _MAX_FLAT
    return is_straight and sum(map(cost_of, operations_in(find(body, Expr)))) <= most


def _types(values: Sequence[Value]) -> str:
    return commas(value.mlir for value in values)


def _returning(values: Sequence[Value]) -> str:
    return f" -> ({_types(values)})" if values else ""


def _yield(values: Sequence[Value]) -> str:
    return f"scf.yield {commas(values)} : {_types(values)}"


def _pairs(names: Sequence[Value], values: Sequence[Value]) -> str:
    return commas(f"{name} = {value}" for name, value in zip(names, values, strict=True))
