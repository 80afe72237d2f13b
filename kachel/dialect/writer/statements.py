"""The text of statements."""

from __future__ import annotations

from kachel.dialect.operations import type_name
from kachel.dialect.text import commas, region, string
from kachel.dialect.writer.generics import write_generic
from kachel.dialect.writer.values import Values, memref
from kachel.ir.expr import ZERO, known
from kachel.ir.kernel import (
    Alloc,
    AtomicUpdate,
    Barrier,
    Generic,
    Lanes,
    Load,
    Once,
    Origin,
    Poll,
    Prefetch,
    Store,
    indices_of,
    unchecked,
)
from kachel.ir.program import Body, Buffer, For, If, Parallel, Statement


def write_statements(body: Body, values: Values) -> None:
    for statement in body:
        text = _statement(statement, values)
        values.lines.append(text)
        values.forget(statement)


def _block(body: Body, values: Values) -> list[str]:
    with values.scope() as lines:
        write_statements(body, values)
    return lines


def _statement(statement: Statement, values: Values) -> str:
    match statement:
        case Alloc(buffer):
            return _alloc(buffer, values)
        case AtomicUpdate(buffer, _, value, kind):
            type, element = type_name(value.type), values.element(statement)
            types = f"({type}, {memref(buffer)}) -> {type}"
            return f"memref.atomic_rmw {kind} {values(value)}, {element} : {types}"
        case Barrier():
            return "gpu.barrier"
        case Store(buffer, _, value):
            return f"memref.store {values(value)}, {values.element(statement)} : {memref(buffer)}"
        case Prefetch(buffer):
            element = values.element(unchecked(statement))
            return f"memref.prefetch {element}, read, locality<3>, data : {memref(buffer)}"
        case If(test, then, otherwise):
            head, lines = f"scf.if {values(test)}", _block(then, values)
            tail = region(" else", _block(otherwise, values)) if otherwise else ""
            return region(head, lines, tail)
        case Once(body):
            lines = [*_block(body, values), "scf.yield"]
            return region("scf.execute_region", lines, " {kachel.once}")
        case Lanes(lane, count, body):
            facts = f"{{lanes = {known(lane.stop)}}} : (index) -> index"
            values.lines.append(f'{values.bind(lane)} = "tile.lane"({values(count)}) {facts}')
            write_statements(body, values)
            return "// end of the lanes"
        case Poll(work):
            return f'"tile.poll"() {{work = {work}}} : () -> ()'
        case Origin(line):
            return f"// line {line}"
        case For() | Parallel():
            return _loop(statement, values)
        case Generic():
            values.forget(statement)
            return write_generic(statement, values, lambda body: write_statements(body, values))
    raise AssertionError(statement)


def _alloc(buffer: Buffer, values: Values) -> str:
    extents = [values(extent) for extent in buffer.shape if known(extent) is None]
    name, type = values.bind(buffer), memref(buffer)
    facts = [
        f"name = {string(buffer.name)}",
        f"level = {string(buffer.level or '')}",
        f"copies = {buffer.copies}",
    ]
    if not buffer.shape:
        return f"{name} = memref.alloca() {{kachel.{facts[0]}}} : {type}"
    if not buffer.strides:
        signature = f"({commas('index' for _ in extents)}) -> {type}"
        return f'{name} = "tile.buffer"({commas(extents)}) {{{commas(facts)}}} : {signature}'
    placed = commas(f"kachel.{fact}" for fact in facts)
    return f"{name} = memref.alloc({commas(extents)}) {{{placed}}} : {type}"


def _loop(loop: For | Parallel, values: Values) -> str:
    indices = indices_of(loop)
    starts = commas(values(ZERO) for _ in indices)
    stops = commas(values(index.stop) for index in indices)
    steps = commas(values(index.step) for index in indices)
    values.forget(loop)
    names = commas(map(values.bind, indices))
    lines = _block(loop.body, values)
    facts = f"kachel.names = [{commas(string(index.name) for index in indices)}]"
    if isinstance(loop, Parallel):
        facts += f", kachel.line = {loop.line}"
        if loop.accumulated:
            shared = commas(f"[{string(b.name)}, {string(op)}]" for b, op in loop.accumulated)
            facts += f", kachel.accumulated = [{shared}]"
        head = f"scf.parallel ({names}) = ({starts}) to ({stops}) step ({steps})"
        return region(head, lines, f" {{{facts}}}")
    facts += ", kachel.reduction" * loop.is_reduction
    if not loop.running:
        return region(f"scf.for {names} = {starts} to {stops} step {steps}", lines, f" {{{facts}}}")
    counter, after = values.names.new(), values.names.new()
    with values.scope() as test:
        within = values.let(f"arith.cmpi slt, {counter}, {stops} : index")
        both = values.let(f"arith.andi {within}, {values.compute(Load(loop.running))} : i1")
        test.append(f"scf.condition({both}) {counter} : index")
    advance = [f"{after} = arith.addi {names}, {steps} : index", f"scf.yield {after} : index"]
    body = region(" do", [f"^bb0({names}: index):", *lines, *advance], f" attributes {{{facts}}}")
    head = f"{values.names.new()} = scf.while ({counter} = {starts}) : (index) -> index"
    return region(head, test, body)
