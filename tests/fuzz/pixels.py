"""Image kernels: narrow integers at their limits, interleaved channels, edges, warps and tables."""

from kachel.ir.types import Type
from tests.fuzz.model import Array
from tests.fuzz.writer import Writer

TYPES = ["u8"] * 5 + ["i8", "i16", "u16", "i32"]
CONSTANTS = [1, 2, 3, 9, 77, 127, 128, 255, 256, 4095, 32767, 65535, -1, -100, -32768]
EDGES = [
    "min(max({at}, 0), {size} - 1)",
    "min(max({at}, 0), {size} - 1)",
    "({at}) % {size}",
    "min(abs({at}), {size} - 1)",
    "{at}",
    "{at}",
]
"""The last kind of subscript needs a default."""


class Pixels(Writer):
    def __init__(self, random):
        width = random.choice([1, 7, 33, 64, 100, 130, 257, 400]) + random.choice([0, 0, 1, 30])
        sizes = {"H": random.choice([1, 3, 6]), "W": width, "C": random.choice([1, 2, 3, 3, 4])}
        super().__init__(random, sizes)
        self.edge, self.tables = random.choice(EDGES), []
        self.images = [self.image() for _ in range(self.one_of(1, 1, 2))]

    def image(self):
        """A name, and the order of its axes."""
        type, axes = self.random.choice(TYPES), self.one_of("HWC", "HWC", "HWC", "CHW", "HW")
        low, high = Type(type).limits
        values = self.one_of(*[(low, high)] * 8, (low, low + 2), (high - 1, high))
        return self.new_input(type, axes, values), axes

    def read(self, row, column, channel):
        name, axes = self.random.choice(self.images)
        at = {"C": channel}
        for size, subscript in ("H", row), ("W", column):
            at[size] = (
                subscript if len(subscript) == 1 else self.edge.format(at=subscript, size=size)
            )
        element = f"{name}[{', '.join(at[axis] for axis in axes)}]"
        return f"({element} ?? {self.one_of(0, 0, 255, -1)})" if self.edge == "{at}" else element

    def element(self, c):
        column = self.one_of(*"jjj", "j - 1", "j + 2", "2 * j", "2 * j + 1", "j // 2", "W - 1 - j")
        column = self.one_of(*[column] * 6, "j * 5 // 7", "j * j // 99")
        return self.read(
            self.one_of(*"ii", "i - 1"), column, self.one_of(c, c, f"C - 1 - {c}", "0")
        )

    def window(self, c):
        kind = self.one_of("sum", "sum", "min", "max")
        term = self.read("i + r - 1", "j + s - 1", c)
        if kind == "sum" and self.chance(0.7):
            weights = [self.one_of(0, 1, 4, 6, -1, 77) for _ in range(3)]
            self.tables.append(f"TAPS{len(self.tables)} = {weights}\n")
            term += self.one_of(f" * TAPS{len(self.tables) - 1}[s]", " * (r + 1) * (s + 2)")
        test = self.one_of("", "", "", " if r != s", " if j + s > 4")
        return f"{kind}({term} for r in {self.one_of(1, 2)}, s in 3{test})"

    def warp(self, c):
        """Two neighbours, at a place that is computed in floats and may be outside."""
        column = (
            f"i32(floor(f32(j) * {self.one_of(0.75, 1.5, -1.25)} + {self.one_of(-2, 0.5, 90)}))"
        )
        row = self.one_of("i", "i32(f32(i + j) * 0.03) - 1")
        return f"({self.read(row, column, c)} + {self.read(row, f'{column} + 1', c)})"

    def value(self, c, depth):
        if not depth:
            return self.one_of(*[self.element] * 4, self.window, self.window, self.warp)(c)
        a, k = self.value(c, depth - 1), self.random.choice(CONSTANTS)
        b = self.value(c, self.random.randrange(depth)) if self.chance(0.6) else k
        shift, narrow = self.one_of(1, 2, 7, 8, 15), self.one_of("u8", "u8", "i8", "i16", "u16")
        real = f"f32(i32({a})) * {self.one_of(0.37, -1.5, 1e9)} / f32(i32({b}) & 3)"
        if self.chance(0.3):
            part = f"f32(i32({b})) * 0.37"
            real = f"({part} - floor({part})) * {self.one_of(300, -70000)} + f32(u8({a})) - 99"
        if self.chance(0.08):
            size = self.one_of(16, 256, 256)
            type = self.one_of("u8", "u8", "i16", "i32")
            table = self.new_input(type, [str(size)], Type(type).limits)
            return f"{table}[{a} & {size - 1}]"
        return self.one_of(
            f"({a} {self.one_of(*'+-+-*&|^')} {b})",
            f"({a} {self.one_of(*'+-')} {b})",
            f"{self.one_of('min', 'max')}({a}, {b})",
            f"min(max({a}, {self.one_of(0, -128)}), {abs(k)})",
            f"abs({a} - {b})",
            f"({a} {self.one_of('>>', '>>', '<<')} {shift})",
            f"({a} {self.one_of('//', '//', '%')} {abs(k)})",
            f"({a} // (1 + ({b} & 255)))",
            f"({a} if {a} {self.one_of('<', '>=', '==')} {b} else {k})",
            f"(({a} * u8({b}) + {k} * (255 - u8({b}))) // 255)",
            f"{narrow}({a})",
            f"{self.one_of(narrow, 'int')}({self.one_of(real, f'min(max({real}, -3), 300)')})",
        )

    def statements(self, target, axes):
        depth = self.one_of(0, 1, 1, 2, 2, 3)

        def at(c):
            return f"{target}[{', '.join({'H': 'i', 'W': 'j', 'C': c}[axis] for axis in axes)}]"

        if "C" not in axes:
            return [f"{at('0')} = {self.value('0', depth)}"]
        if self.chance(0.25):
            return [
                f"{at(str(c))} = {self.value(str(c), depth // 2)}" for c in range(self.sizes["C"])
            ]
        test = f" for j in W if {self.element('0')} > 99" * self.chance(0.1)
        return [f"{at('c')} {self.one_of(*'====', '+=', 'max=')} {self.value('c', depth)}{test}"]


def pixel_program(random):
    writer, lines = Pixels(random), []
    if writer.chance(0.3):
        stage = Array("stage", writer.one_of("i32", "i16", "u8"), ("H", "W", "C"))
        writer.buffers.append(stage)
        lines += [str(stage), *writer.statements("stage", "HWC")]
        writer.images = [("stage", "HWC")]
    if writer.chance(0.12):
        writer.add_output(Array("y", "i64", ("H",)))
        total = writer.one_of("sum", "sum", "min", "max")
        lines.append(f"y[i] = {total}({writer.value('c', 1)} for j in W, c in C)")
    else:
        axes = writer.one_of("HWC", "HWC", "HWC", "CHW", "HW", "WH")
        writer.add_output(Array("y", random.choice(TYPES), tuple(axes)))
        lines += writer.statements("y", axes)
    return writer.program(lines, {}, "".join(writer.tables))
