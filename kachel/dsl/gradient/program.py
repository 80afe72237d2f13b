"""Reverse mode as a transformation of one checked program into another."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from kachel.dsl.gradient import activity, loops, rules, terms
from kachel.dsl.gradient.checkpoints import is_written_once
from kachel.dsl.gradient.flatten import Flattener
from kachel.dsl.gradient.rows import in_tiles_of_rows
from kachel.dsl.gradient.shifts import neutral_maxima
from kachel.dsl.gradient.sweeps import Sweeps
from kachel.dsl.gradient.terms import Names, assign, element
from kachel.dsl.gradient.tidy import tidied
from kachel.dsl.gradient.versions import with_versions
from kachel.dsl.make import NOWHERE
from kachel.ir import expr as e
from kachel.ir.nodes import Node, names_in, substitute, transform
from kachel.ir.program import (
    Assign,
    Body,
    Buffer,
    Declare,
    NonZero,
    Parallel,
    Program,
    Read,
    Reduce,
    Role,
    Tile,
)


@dataclass(frozen=True)
class Interface:
    """The derived op's own arguments, each by the name of the forward op's that it belongs to."""

    name: str
    results: Mapping[str, str]
    """An output for each of the chosen inputs."""
    seeds: Mapping[str, str]
    """An input for each float output."""
    saved: tuple[str, ...] = ()
    """The outputs that it is given, so that it need not compute them again."""
    cuts_rows: bool = True
    """Whether it may run by tiles of rows."""


def derive(program: Program, interface: Interface) -> Program:
    """Its text has to be checked again, which finds what its `parallel` loops accumulate."""
    inputs, outputs, fills, body = transform(
        (program.inputs, program.outputs, program.fills, program.body), _normalised
    )
    given, produced = {x.name: x for x in inputs}, {y.name: y for y in outputs}
    seeds = {
        produced[y]: produced[y].but(name=x, role=Role.INPUT) for y, x in interface.seeds.items()
    }
    saved = {produced[y]: produced[y].but(role=Role.INPUT) for y in interface.saved}
    results = {
        word: _result(given.get(x), word, outputs[0]) for x, word in interface.results.items()
    }
    chosen = {given[x]: results[word] for x, word in interface.results.items() if x in given}
    forward = replace(program, inputs=inputs, outputs=outputs, fills=fills, body=body)
    derivation = _Derivation(forward, chosen, seeds, saved)
    body = () if program.undecided else derivation.body(interface.cuts_rows)
    used = names_in(body)
    return replace(
        program,
        name=interface.name,
        inputs=(*inputs, *seeds.values(), *saved.values()),
        outputs=tuple(results.values()),
        fills=tuple(e.const(0, y.type.part) for y in results.values()),
        tiles=tuple(tile for tile in (*program.tiles, *derivation.tiles) if tile.size in used),
        body=body,
    )


def _result(argument: Buffer | None, word: str, model: Buffer) -> Buffer:
    """That for an optional input which is absent is empty."""
    return (argument or model.but(shape=(e.ZERO,))).but(name=word, role=Role.OUTPUT)


def _normalised(node: Node) -> Node | None:
    """Without locations, which tell equal values apart, and without views and memory levels."""
    match node:
        case Read(default=default, bounds=bounds):
            plain = node.but(where=NOWHERE if node.subscripts else None, bounds=())
            is_in_view = e.all_of(bound.test for bound in bounds)
            return e.cond(is_in_view, plain, default) if default else plain
        case Assign(axes=axes) | Reduce("add" | "mul", axes) if any(x.stop is e.ONE for x in axes):
            return _without_unit_axes(node)
        case NonZero():
            return node.but(where=NOWHERE)
        case Buffer():
            return node.but(level=None, copies=1)
        case Parallel(indices, body, shared):
            is_sum = all(op == "add" or not buffer.type.is_float for buffer, op in shared)
            return Parallel(indices, body) if is_sum else loops.in_sequence(indices, body)
    return rules.composite(node)


def _without_unit_axes(node: Assign | Reduce) -> Node:
    """A value would seem worth a stage for not using a variable that has one value."""
    zeros = {axis: e.ZERO for axis in node.axes if axis.stop is e.ONE}
    rest = substitute(node.but(axes=tuple(x for x in node.axes if x not in zeros)), zeros)
    if isinstance(rest, Reduce) and not rest.axes:
        return e.cond(rest.condition, rest.value, e.identity_of(rest.op, rest.type))
    return rest


class _Derivation:
    """The outputs become local buffers, and are copied to *sinks*, whose adjoints are given."""

    def __init__(
        self,
        program: Program,
        results: Mapping[Buffer, Buffer],
        seeds: Mapping[Buffer, Buffer],
        saved: Mapping[Buffer, Buffer],
    ) -> None:
        self.program, self.results, self.saved, self.names = program, results, saved, Names()
        self.seeds = {y: seed for y, seed in seeds.items() if y.type.part.is_float}
        self.tiles: list[Tile] = []
        """Those that it adds."""
        self.sinks = {y: self.names.like(y.parts) for y in self.seeds}

    def body(self, cuts_rows: bool) -> Body:
        program, names = self.program, self.names
        inputs, sinks = [x.parts for x in self.results], list(self.sinks.values())
        body = loops.with_fixed_tiles(with_versions(self._forward(), names), program.tiles, names)
        activity.refuse_bitcasts(body, inputs, sinks)
        body = Flattener(names, activity.active_buffers(body, inputs, sinks)).block(body)
        active = activity.active_buffers(body, inputs, sinks, {*neutral_maxima(body)})
        if cuts_rows:
            body, self.tiles = in_tiles_of_rows(body, active, names)
        final = self._saved_buffers(body)
        adjoints = {self.sinks[y]: seed.parts for y, seed in self.seeds.items()}
        ends: list[Assign] = []
        for x, result in self.results.items():
            adjoints[x.parts] = result.parts
            if x.type.wide is not x.type:  # It is summed in the wide type, and rounded once.
                adjoints[x] = names.like(result).but(type=x.type.wide)
                ends.append(names.copy(result, adjoints[x]))
        masked, facts = activity.masked_buffers(body, active), terms.facts_of(program)
        sweeps = Sweeps(names, active, masked, adjoints, {*sinks}, facts)
        outputs = [result.parts for result in self.results.values()]
        starts = map(terms.zeros, dict.fromkeys([*outputs, *(adjoints[x] for x in inputs)]))
        body = (*starts, *sweeps.both(body, frozenset(final)), *ends)
        body = tidied(substitute(body, final), outputs, names)
        body = tuple(x for x in body if not (isinstance(x, Declare) and x.buffer in outputs))
        return loops.without_races(body, tuple(each.test for each in program.requires))

    def _forward(self) -> Body:
        program = self.program
        own = {y.parts: self.names.like(y.parts) for y in program.outputs}
        starts = [
            Declare(x, fill, program.where)
            for x, fill in zip(own.values(), program.fills, strict=True)
        ]
        ends = [each for y in self.seeds for each in self._copies(y, own[y.parts])]
        return *starts, *substitute(program.body, own), *ends

    def _copies(self, output: Buffer, source: Buffer) -> Iterator[Assign]:
        """A complex argument is accessed one part at a time."""
        axes, at = self.names.everywhere(output)
        for part in ((e.ZERO,), (e.ONE,)) if output.type.is_complex else ((),):
            yield assign(axes, element(self.sinks[output], at + part), element(source, at + part))

    def _saved_buffers(self, body: Body) -> dict[Buffer, Buffer]:
        """The buffers that hold the outputs' last values, each with the input that has those."""
        given = {self.sinks[y]: x for y, x in self.saved.items() if y in self.sinks}
        copies = (x for x in body if isinstance(x, Assign) and x.target.buffer in given)
        last = {x.value.buffer: given[x.target.buffer] for x in copies if isinstance(x.value, Read)}
        return {
            buffer: x
            for buffer, x in last.items()
            if not x.type.is_complex and is_written_once(body, buffer)
        }
