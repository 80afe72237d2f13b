"""One random program, on random arguments and a random machine, against the reference."""

import random
import re
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

import numpy as np

import kachel
from kachel import hardware
from kachel.ir.types import Type
from tests.fuzz.model import Expected
from tests.fuzz.other_ways import by_upstream_loops, on_emulated_arm, suits_upstream
from tests.fuzz.plans import random_hardware, with_features, with_random_plans
from tests.fuzz.programs import random_program
from tests.language.harness import dirty_workspace, fenced

FAULTS = (IndexError, ZeroDivisionError)
STAND_INS = (-99, -1, 0, 1, 2, 99)


def compiled(source, machine="host"):
    """A source with several ops calls the one to try `fuzzed`."""
    return kachel.compile(source, "fuzzed" if "op fuzzed(" in source else None, machine)


def laid_out(array, chooser, plain):
    """A copy between guard pages, perhaps transposed or strided."""
    side = chooser.choice(["before", "after"])
    if not array.ndim or chooser.random() < plain:
        return fenced(array, side)
    order = chooser.sample(range(array.ndim), array.ndim)
    steps = [chooser.choice([1, 1, 1, 2]) for _ in order]
    shape = [max(0, (array.shape[a] - 1) * step + 1) for a, step in zip(order, steps, strict=True)]
    memory = fenced(np.full(shape, 77, array.dtype), side)
    view = memory[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view[...] = array
    return view


class Trial:
    def __init__(self, seed, write=random_program):
        self.seed, chooser = seed, random.Random(seed)
        self.program = program = write(chooser)
        self.hardware = random_hardware(chooser.choice)
        self.plain = chooser.choice([1, 1, 0.5])
        numbers = np.random.default_rng(seed)
        oddities = chooser.choice([0, 0, 0.3])  # NaN, infinity, and indices that are too large.
        self.arrays = {}
        for each in program.inputs:
            shape, dtype = each.extents(program.sizes), Type(each.type).dtype
            if callable(each.values):
                values = np.asarray(each.values(numbers, shape)).astype(dtype)
            else:
                values = numbers.integers(*each.values, shape).astype(dtype)
            if values.size and not program.oracle and chooser.random() < oddities:
                odd = [np.nan, np.inf, -np.inf] if "f" in each.type else [each.values[1], 1]
                values.flat[chooser.randrange(values.size)] = chooser.choice(odd)
            self.arrays[each.name] = laid_out(values, chooser, self.plain)
        share = chooser.choice([0, 0, 0.6])
        self.bound = [name for name in self.arrays if chooser.random() < share]
        self.is_erratic = chooser.random() < 0.7
        self.asks_upstream = chooser.random() < 0.3

    def __str__(self):
        machine = self.hardware
        return (
            f"{self.program.source}\n{self.program.sizes}, bound {self.bound}, "
            f"{machine.name} with {machine.cores} cores"
        )

    @cached_property
    def op(self):
        return compiled(self.program.source)

    @cached_property
    def expected(self):
        """From the program's own oracle, or else from the reference. None if that raises."""
        arguments = self.arrays | self.program.attributes
        if self.program.oracle:
            return self.program.oracle(arguments)
        try:
            return Expected(_tuple(self.op.reference(**arguments)))
        except FAULTS:
            return None

    def run(self):
        """On the trial's own machine. Raises if the compiled code is wrong."""
        op = self.run_on(self.perturbed(self.hardware))
        # Upstream adds up a sum in one chain, so only exact results can be asked of it.
        is_exact = self.expected and self.expected.margin is None
        is_asked = self.asks_upstream and is_exact and not self.bound
        if is_asked and suits_upstream(op.ir(**self.arrays, **self.program.attributes)):
            self.expect_from(by_upstream_loops, op)

    def perturbed(self, machine):
        return with_random_plans(machine, self.seed) if self.is_erratic else machine

    def run_on(self, machine):
        arguments = self.arrays | self.program.attributes
        op = self.op.on(machine).bind(**{name: arguments.pop(name) for name in self.bound})
        with dirty_workspace():
            (self.expect if self.expected else self.expect_fault)(op, arguments)
        return op

    def run_reference(self):
        """The evaluator against the program's own oracle."""
        if self.expected:
            results = self.op.reference(**self.arrays, **self.program.attributes)
            _compare(self.op, _tuple(results), self.expected)

    def run_on_arm(self):
        """With fixed sizes. A program that raises is passed over."""
        source = re.sub(r"dynamic .*", "pass", self.program.source)
        neon = with_features(hardware.load("neon"), *("dotprod", "i8mm", "bf16")[: self.seed % 4])
        machine = self.perturbed(replace(self.hardware, isa=neon.isa, vector=neon.vector))
        if self.expected:
            self.expect_from(on_emulated_arm, compiled(source, machine))

    def empty_outputs(self):
        outputs = self.program.written[: len(self.op.definition.output_names)]
        return [np.full(y.extents(self.program.sizes), 55, Type(y.type).dtype) for y in outputs]

    def expect_from(self, way, op):
        outs = tuple(self.empty_outputs())
        way(op, self.arrays | self.program.attributes, outs)
        _compare(op, outs, self.expected)

    def expect_fault(self, op, arguments):
        """A read need not raise if nothing uses it, and then no value in its place may show."""
        try:
            results = _tuple(op(**arguments))
        except FAULTS:
            return
        arguments = self.arrays | self.program.attributes
        for value in STAND_INS:
            expected = _reference_with_stand_in(self.program.source, arguments, value)
            _compare(op, results, Expected(expected))

    def expect(self, op, arguments):
        names = op.definition.output_names
        outs = tuple(
            laid_out(array, random.Random(name), self.plain)
            for name, array in zip(names, self.empty_outputs(), strict=True)
        )
        for threads in (3, 1):
            kachel.set_num_threads(threads)
            for out in outs:
                out[...] = 55
            op(**arguments, out=outs if len(outs) > 1 else outs[0])
            _compare(op, outs, self.expected)


def _reference_with_stand_in(source, arguments, value):
    """With `?? value` after each read that raises. A store that raises cannot take it."""
    while True:
        try:
            return _tuple(compiled(source).reference(**arguments))
        except IndexError as error:
            line, column = map(int, re.match(r"<source>:(\d+):(\d+):", str(error)).groups())
        start = sum(map(len, source.splitlines(keepends=True)[: line - 1])) + column - 1
        opening = source.index("[", start)
        depths = accumulate((c == "[") - (c == "]") for c in source[opening:])
        stop = opening + list(depths).index(0) + 1
        default = f"{source[start:opening]}.dtype({value})"
        source = f"{source[:start]}({source[start:stop]} ?? {default}){source[stop:]}"


def _compare(op, outs, expected):
    pairs = zip(map(_plain, outs), map(_plain, expected.outputs), strict=True)
    for name, (got, wanted) in zip(op.definition.output_names, pairs, strict=True):
        with np.errstate(invalid="ignore"):
            is_near = expected.margin is not None and abs(got - wanted) <= expected.margin
        np.testing.assert_array_equal(np.where(is_near, wanted, got), wanted, err_msg=name)


def _plain(array):
    array = np.asarray(array)
    return array if array.dtype.kind in "biu" else array.astype(np.float64)


def _tuple(result):
    return result if isinstance(result, tuple) else (result,)
