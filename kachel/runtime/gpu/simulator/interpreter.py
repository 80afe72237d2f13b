"""Turns a function of the `vector` stage for a GPU into closures that run many threads at once.

A value is an array with an element for each thread, or with one that all threads share.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects.arith import AtomicRMWKind

from kachel.ir.scalars import count_bits
from kachel.runtime.gpu.simulator.arithmetic import DIVISIONS, dtype_of, operation
from kachel.runtime.gpu.simulator.memory import Allocation, ShadowMemory, SimulationError, ValueType
from kachel.runtime.memory import Array

Action = Callable[..., Any]
"""Takes the threads and the operands of an op. It gives the result, or a list of several."""
Region = Callable[["Threads", Sequence[Any]], list[Any]]

_ALL = slice(None)
_ZERO = np.zeros(1, np.int64)


class Threads:
    """The threads of some blocks, in lockstep. Only those in `mask` access memory."""

    def __init__(self, blocks: range, threads: int, shared_bytes: int) -> None:
        self.shape, self.count = (len(blocks), threads), len(blocks) * threads
        self.local_block, self.thread = np.divmod(np.arange(self.count), threads)
        self.block = self.local_block + blocks.start
        self.stamps = (self.block + 1) << 40 | self.thread
        self.mask: Array = np.ones(self.count, bool)
        self.active: Any = _ALL
        self.shared_bytes = shared_bytes
        self.views: list[tuple[int, int]] = []
        self.values: dict[int, Any] = {}

    @contextmanager
    def only(self, test: Array) -> Iterator[None]:
        outer = self.mask, self.active
        if not test.all():
            self.mask = self.mask & test
            self.active = np.flatnonzero(self.mask)
        yield
        self.mask, self.active = outer

    def any(self, test: Array) -> bool:
        return bool((test if test.size == 1 else test[self.active]).any())

    def of_active(self, value: Array) -> Array:
        result: Array = (np.repeat(value, self.count) if value.size == 1 else value)[self.active]
        return result

    def locate(self, memory: ShadowMemory, subscript: Array) -> tuple[Array, Array]:
        """The element that each active thread accesses, and that thread's stamp."""
        return memory.locate(self.of_active(subscript), self.active), self.stamps[self.active]

    def barrier(self) -> None:
        arrived = self.mask.reshape(self.shape)
        if (arrived.any(axis=1) != arrived.all(axis=1)).any():
            raise SimulationError("only some threads of a block reach a barrier")
        self.stamps = self.stamps + (self.mask.astype(np.int64) << 11)


class Function:
    def __init__(self, op: Any, symbols: dict[str, Any]) -> None:
        self.symbols = symbols
        self.numbers: dict[Any, int] = {}
        block, attributes = op.regions[0].blocks[0], op.attributes
        attrs = (
            attributes["arg_attrs"] if "arg_attrs" in attributes else [{}] * len(block.arguments)
        )
        self.parameters = [
            _type_of(argument.type)._replace(is_read_only="llvm.readonly" in attr)
            for argument, attr in zip(block.arguments, attrs, strict=True)
        ]
        self.threads = attributes["known_block_size"][0] if "known_block_size" in attributes else 0
        self.body = self.region(op.regions[0])

    def run(self, threads: Threads, arguments: Sequence[Any]) -> None:
        outer, threads.values = threads.values, {}
        self.body(threads, arguments)
        threads.values = outer

    def define(self, values: Any) -> list[int]:
        return [self.numbers.setdefault(value, len(self.numbers)) for value in values]

    def region(self, region: Any) -> Region:
        """It takes the arguments of its block, and gives the operands of its terminator."""
        if not len(region.blocks):
            return lambda threads, arguments: []
        parameters = self.define(region.blocks[0].arguments)
        *ops, last = (op.operation for op in region.blocks[0].operations)
        steps = [(self.action(op), self.define(op.operands), self.define(op.results)) for op in ops]
        yielded = self.define(last.operands)

        def run(threads: Threads, arguments: Sequence[Any]) -> list[Any]:
            values = threads.values
            values.update(zip(parameters, arguments, strict=True))
            for action, operands, results in steps:
                result = action(threads, *[values[number] for number in operands])
                if type(result) is list:
                    values.update(zip(results, result, strict=True))
                elif results:
                    values[results[0]] = result
            return [values[number] for number in yielded]

        return run

    def action(self, op: Any) -> Action:
        dialect, _, name = op.name.partition(".")
        if dialect in ("arith", "math"):
            return _arithmetic(name, op)
        if dialect == "scf":
            regions = [self.region(region) for region in op.regions]
            return lambda threads, *operands: _CONTROL[name](threads, *regions, *operands)
        if dialect == "memref" and name in ("view", "alloca", "get_global"):
            return self.declaration(name, op)
        if op.name == "func.call":
            callee = Function(self.symbols[op.attributes["callee"].value], self.symbols)
            return lambda threads, *operands: callee.run(threads, operands)
        if op.name == "memref.atomic_rmw":
            return partial(_atomic, AtomicRMWKind(op.attributes["kind"].value).name)
        if op.name == "gpu.block_id":
            bound = op.attributes["upper_bound"].value
            return lambda threads: _below(threads.block, bound)
        return _ACTIONS[op.name]

    def declaration(self, name: str, op: Any) -> Action:
        type = _type_of(op.results[0].type)
        size = type.length * type.dtype.itemsize

        def private(threads: Threads) -> ShadowMemory:
            own = type._replace(is_ordered=False)
            starts = np.arange(threads.count) * type.length
            return ShadowMemory("a private buffer", Allocation(size * threads.count), own, starts)

        def shared(threads: Threads, _: object, offset: Array) -> ShadowMemory:
            start, stop = int(offset[0]), int(offset[0]) + size
            overlaps = any(start < end and begin < stop for begin, end in threads.views)
            if overlaps or stop > threads.shared_bytes or start % type.dtype.itemsize:
                raise SimulationError(f"shared memory has no room of its own at {start}")
            threads.views.append((start, stop))
            data, starts = Allocation(size * threads.shape[0]), threads.local_block * type.length
            return ShadowMemory(f"shared memory at {start}", data, type, starts)

        if name != "get_global":
            return private if name == "alloca" else shared
        initial = self.symbols[op.attributes["name"].value].attributes["initial_value"]
        numbers = initial.get_splat_value().value if initial.is_splat else list(initial)
        table = Allocation(size)
        table.set(np.full(type.length, np.array(numbers, type.dtype)).view(np.uint8))
        return lambda _: ShadowMemory("a table", table, type._replace(is_read_only=True))


def functions_of(module: Any) -> dict[str, Function]:
    ops = [op.operation for op in module.body.operations[0].regions[0].blocks[0].operations]
    symbols = {op.attributes["sym_name"].value: op for op in ops}
    return {name: Function(op, symbols) for name, op in symbols.items() if op.name == "gpu.func"}


def _type_of(type: Any) -> ValueType:
    if isinstance(type, ir.MemRefType):
        return ValueType(dtype_of(str(type.element_type)), int(np.prod(type.shape)))
    return ValueType(dtype_of(str(type)))


def _below(values: Array, bound: int) -> Array:
    if values[-1] >= bound:
        raise SimulationError(f"a kernel for at most {bound} blocks is launched with more")
    return values


def _arithmetic(name: str, op: Any) -> Action:
    if name == "constant":
        value = np.array([op.attributes["value"].value]).astype(_type_of(op.results[0].type).dtype)
        return lambda _: value
    function = operation(name, op)

    def divide(threads: Threads, top: Array, bottom: Array) -> Array:
        if threads.any(bottom == 0):
            raise SimulationError("an integer is divided by zero")
        return function(top, bottom)

    return divide if name in DIVISIONS else lambda _, *operands: function(*operands)


def _load(threads: Threads, memory: ShadowMemory, subscript: Array = _ZERO) -> Array:
    values = memory.load(*threads.locate(memory, subscript))
    if subscript is not _ZERO and subscript.size == 1 and memory.starts is None:
        return values[:1]
    if threads.active is _ALL:
        return values
    result = np.zeros(threads.count, values.dtype)
    result[threads.active] = values
    return result


def _store(threads: Threads, value: Array, memory: ShadowMemory, subscript: Array = _ZERO) -> None:
    memory.store(*threads.locate(memory, subscript), threads.of_active(value))


def _atomic(
    kind: str, threads: Threads, value: Array, memory: ShadowMemory, subscript: Array
) -> None:
    """Its result is never used."""
    value = value.view(f"u{value.itemsize}") if kind.endswith("u") else value
    memory.update(*threads.locate(memory, subscript), threads.of_active(value), _ATOMICS[kind])


def _barrier_with_or(threads: Threads, value: Array) -> Array:
    threads.barrier()
    found = np.broadcast_to(value, threads.count).reshape(threads.shape).any(axis=1)
    return np.repeat(found, threads.shape[1]).astype(np.int32)


def _merged(test: Array, taken: Sequence[Array], others: Sequence[Array]) -> list[Array]:
    return [a if a is b else np.where(test, a, b) for a, b in zip(taken, others, strict=True)]


def _if(threads: Threads, then: Region, otherwise: Region, test: Array) -> list[Array]:
    if not threads.any(test):
        return otherwise(threads, ())
    if not threads.any(~test):
        return then(threads, ())
    with threads.only(test):
        taken = then(threads, ())
    with threads.only(~test):
        return _merged(test, taken, otherwise(threads, ()))


def _for(
    threads: Threads, body: Region, at: Array, stop: Array, step: Array, *first: Array
) -> list[Array]:
    values = list(first)
    while threads.any(running := at < stop):
        with threads.only(running):
            after = body(threads, (at, *values))
        values, at = after if running.all() else _merged(running, after, values), at + step
    return values


def _while(threads: Threads, test: Region, body: Region, *first: Array) -> list[Array]:
    running, *values = test(threads, first)
    while threads.any(running):
        with threads.only(running):
            again, *after = test(threads, body(threads, values))
        values, running = (
            after if running.all() else _merged(running, after, values),
            running & again,
        )
    return values


_CONTROL: dict[str, Action] = {"if": _if, "for": _for, "while": _while}
_ACTIONS: dict[str, Action] = {
    "gpu.thread_id": lambda threads: threads.thread,
    "gpu.barrier": Threads.barrier,
    "gpu.dynamic_shared_memory": lambda _: None,
    "nvvm.barrier": _barrier_with_or,
    "llvm.call_intrinsic": lambda _: None,  # It only keeps LLVM from speculating.
    "llvm.intr.ctpop": lambda _, word: count_bits("popcount", word),
    "llvm.intr.ctlz": lambda _, word: count_bits("clz", word),
    "llvm.intr.trunc": lambda _, value: np.trunc(value),
    "memref.cast": lambda _, memory: memory,
    "memref.load": _load,
    "memref.store": _store,
}
_ATOMICS: dict[str, np.ufunc] = {"addi": np.add, "andi": np.bitwise_and, "ori": np.bitwise_or}
_ATOMICS |= dict.fromkeys(("maxs", "maxu"), np.maximum)
_ATOMICS |= dict.fromkeys(("mins", "minu"), np.minimum)
