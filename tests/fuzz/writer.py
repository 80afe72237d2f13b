"""What all writers of random programs share: choices, fresh names and the op's signature."""

import re
from itertools import count

from tests.fuzz.model import Array, Program

_ATTRIBUTE_TYPES = {int: "int", float: "float", tuple: "int[2]"}


def indented(lines):
    return [f"    {line}" for line in lines]


class Writer:
    def __init__(self, random, sizes):
        self.random, self.sizes = random, sizes
        self.numbers = (n for n in count() if n not in (8, 16, 32, 64))  # `i8` is a type.
        self.inputs, self.buffers = [], []
        self.outputs = {}
        """Each with the text of its first value."""

    def chance(self, probability):
        return self.random.random() < probability

    def one_of(self, *choices):
        return self.random.choice(choices)

    def name(self, stem):
        return f"{stem}{next(self.numbers)}"

    def new_input(self, type, shape, values=(-3, 4)):
        self.inputs.append(Array(self.name("x"), type, tuple(shape), values))
        return self.inputs[-1].name

    def add_output(self, array, fill=""):
        self.outputs[array] = fill
        return array

    def program(self, lines, attributes, helpers="", oracle=None):
        """The op with this body. A size that no input gives becomes an attribute."""
        text = "\n".join([*lines, helpers])
        inputs = [each for each in self.inputs if re.search(rf"\b{each.name}\b", text)]
        solved = {extent for each in inputs for extent in each.shape}
        attributes = {n: size for n, size in self.sizes.items() if n not in solved} | attributes
        parameters = [*map(str, inputs), *["*"] * bool(attributes)]
        parameters += [f"{name}: {_ATTRIBUTE_TYPES[type(x)]}" for name, x in attributes.items()]
        share = self.one_of(0, 0, 0.5, 1)
        integers = [name for name, x in (self.sizes | attributes).items() if type(x) is not float]
        if dynamic := [name for name in integers if self.chance(share)]:
            lines = [f"dynamic {', '.join(dynamic)}", *lines]
        outputs = ", ".join(f"{array}{fill}" for array, fill in self.outputs.items())
        head = f"op fuzzed({', '.join(parameters)}) -> ({outputs}):"
        source = helpers + "\n".join([head, *indented(lines)])
        written = [*self.outputs, *self.buffers]
        return Program(source, inputs, written, self.sizes, attributes, oracle)
