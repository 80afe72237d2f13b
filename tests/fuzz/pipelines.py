"""Random pipelines over images: stages that read each other through every kind of footprint."""

from typing import NamedTuple

from tests.fuzz.model import Array
from tests.fuzz.writer import Writer, indented

MAX_VALUE = 1000
"""Larger values are reduced before they are read again, so that every result is exact in `f32`."""
EXTENTS = ["{}"] * 5 + ["{} + 2", "{} - 1", "{} // 2", "({} + 1) // 2", "2 * {}"]
WEIGHTS = "ROW = [1, 2, 0, -1, 3]\nGRID = [[1, 2, 1], [2, 4, 2], [-1, -2, -1]]\n"


class Image(NamedTuple):
    name: str
    shape: tuple[str, str]
    bound: int


def scale_of(extent):
    return 0.5 if "// 2" in extent else 2 if "2 *" in extent else 1


class Pipeline(Writer):
    def __init__(self, random):
        super().__init__(random, {"H": random.randint(9, 50), "W": random.randint(9, 40)})
        self.type = self.one_of("f32", "f32", "i32")
        source = self.new_input(self.type, ("H", "W"), (0, 9))
        self.images = [Image(source, ("H", "W"), 8)]

    def write(self):
        kinds = [self.stage] * 5 + [self.interior, self.update, self.loop, self.reduction]
        kinds += [self.scalar_loop, self.histogram, self.copy]
        lines = [line for _ in range(self.random.randint(1, 4)) for line in self.one_of(*kinds)()]
        lines += self.one_of(self.stage, self.stage, self.reduction, self.histogram)(is_last=True)
        return self.program(lines, {}, WEIGHTS)

    def some_image(self):
        return self.images[-1] if self.chance(0.6) else self.random.choice(self.images)

    def new_image(self, shape, is_last=False):
        """Its name and its declaration. Now and then a stage in the middle is an output too."""
        array, fill = Array(self.name("t"), self.type, shape), self.one_of("", "", " = 3")
        if is_last or self.chance(0.1):
            return self.add_output(array, fill).name, []
        self.buffers.append(array)
        return array.name, [f"{array}{fill}"]

    def some_shape(self):
        if self.chance(0.6):
            return self.images[-1].shape
        return tuple(self.one_of(*EXTENTS).format(size) for size in "HW")

    def subscript(self, variable, offset, own, extent, edge):
        """For a stage whose axis has the extent `own`."""
        ratio = scale_of(extent) / scale_of(own)
        at = f"{variable} // {int(1 / ratio)}" if ratio < 1 else f"{int(ratio)} * {variable}"
        at, last = f"({at} + {offset})", f"({extent} - 1)"
        return {
            "default": at,
            "clamp": f"min(max({at}, 0), {last})",
            "mirror": f"max({last} - abs({last} - abs({at})), 0)",
            "reflect": f"(-{at} if {at} < 0 else {at} if {at} <= {last} else {last})",
            "wrap": f"{at} % ({extent})",
        }[edge if edge != "reflect" or "//" not in extent else "clamp"]

    def reader(self, image, shape):
        """A function that gives the element at two offsets from `i, j`."""
        edge = self.one_of("default", "default", "clamp", "clamp", "mirror", "reflect", "wrap")

        def read(*offsets):
            if offsets == (0, 0) and shape == image.shape:
                return f"{image.name}[i, j]"
            parts = zip("ij", offsets, shape, image.shape, strict=True)
            element = f"{image.name}[{', '.join(self.subscript(*p, edge) for p in parts)}]"
            return f"({element} ?? 1)" if edge == "default" else element

        return read

    def term(self, shape, offsets=(0, 0)):
        """A value at `i, j`, and its bound."""
        image = self.some_image()
        read, (down, across) = self.reader(image, shape), offsets
        rows, columns = (self.random.randint(1, 5) for _ in "rs")
        near = read(f"r - {rows // 2}", f"s - {self.one_of(0, 1, 2)}")
        costly = self.one_of("{0}", "{0}", "({0} * {0} // 3 % 5)").format
        taps = [read(*(self.random.randint(-2, 2) for _ in "ij")) for _ in range(3)]
        jitter = f"min(max(int({read(0, 0)}), -1), 2)"
        text, weight = self.one_of(
            (read(down, across), 1),
            (read(down, across), 1),
            (" + ".join(map(costly, taps)), 12),
            (f"sum({costly(near)} for r in {rows}, s in {columns})", 100),
            (f"{self.one_of('min', 'max')}({near} for r in {rows}, s in {columns})", 1),
            (f"sum(ROW[r] * ROW[s] * {near} for r in {rows}, s in {columns})", 49),
            (f"sum(GRID[r, s] * {near} for r in 3, s in 3)", 16),
            (f"sum({read('r - 1', 0)} for r in {rows})", 5),
            (f"sum({near} for r in 3, s in 3) - max({near} for r in 3, s in 3)", 10),
            (read(jitter, 0), 1),
            (f"{read(0, 0)} * {self.type}(round(2 * cos(f32(j))))", 2),
            (f"sum({near} * {self.type}(round(f32(-1) ** (s + j % 2))) for r in 2, s in 2)", 4),
        )
        return text, weight * max(image.bound, 1)

    def value(self, shape, offsets=(0, 0)):
        terms = [self.term(shape, offsets) for _ in range(self.one_of(1, 1, 2))]
        text, bound = " + ".join(text for text, _ in terms), sum(bound for _, bound in terms)
        return (f"({text}) % 9", 9) if bound > MAX_VALUE else (text, bound)

    def define(self, shape, statements, value, is_last=False):
        """`statements` have places for the new image's name and for the value."""
        name, declaration = self.new_image(shape, is_last)
        self.images.append(Image(name, shape, value[1] + 3))
        return declaration + [line.format(t=name, v=value[0]) for line in statements]

    def stage(self, is_last=False):
        shape = self.some_shape()
        return self.define(shape, ["{t}[i, j] = {v}"], self.value(shape), is_last)

    def copy(self):
        image = self.some_image()
        value = self.one_of("{}[i, j]", "-{}[i, j]").format(image.name), image.bound
        return self.define(image.shape, ["{t}[i, j] = {v}"], value)

    def interior(self):
        rows, columns = shape = self.some_shape()
        inside = f"for i in range(1, {rows} - {self.one_of(0, 1, 2)}), j in range(1, {columns})"
        lines = [f"{{t}}[i, j] = {{v}} {inside}"]
        lines += self.one_of([], [], ["{t}[0, j] = 2"], ["{t}[i, 0] = 2"])
        return self.define(shape, self.one_of([], [], ["{t}[i, j] = 1"]) + lines, self.value(shape))

    def scalar_loop(self):
        shape = self.some_shape()
        head = f"parallel i in {shape[0]}, j in {shape[1]}:"
        body = ["v = {v}", "if v > 4:", "    {t}[i, j] = v"]
        if self.chance(0.4):  # The compiler has to find that it is parallel.
            top = self.add_output(Array(self.name("y"), self.type, ())).name
            head, body = head.replace("parallel", "for"), [*body, f"{top} = max({top}, abs(v))"]
        return self.define(shape, [head, *indented(body)], self.value(shape))

    def update(self):
        """Of an image that later stages may already have read."""
        if len(self.images) < 2:
            return self.stage()
        images, at = self.images, self.random.randrange(1, len(self.images))
        self.images = images[:at] + images[at + 1 :]
        name, shape, bound = images[at]
        text, more = self.value(shape)
        self.images = [*self.images, Image(name, shape, bound + more)]
        return [f"{name}[i, j] {self.one_of('=', '+=', 'max=')} {text}"]

    def loop(self):
        """Its stages are shifted by the loop's variable, and add up their results."""
        shape, outer = self.some_shape(), [*self.images]
        name, lines = self.new_image(shape)
        buffer = Array(self.name("t"), self.type, shape)
        self.buffers.append(buffer)
        first, bound = self.value(shape, ("d", "-d"))
        self.images.append(Image(buffer.name, shape, bound))
        second, bound = self.value(shape, ("d", 1))
        self.images = [*outer, Image(name, shape, 3 * bound + 3)]
        body = [f"{buffer.name}[i, j] = {first}", f"{name}[i, j] += {second}"]
        (body if self.chance(0.5) else lines).insert(0, str(buffer))
        return [*lines, "for d in range(-1, 2):", *indented(body)]

    def reduction(self, is_last=False):
        """Along one axis or both, perhaps twice over the same elements."""
        name, (rows, columns), _ = self.some_image()
        shape, at, clauses = self.one_of(
            ((columns,), "[j]", f"i in {rows}"),
            ((rows,), "[i]", f"j in {columns}"),
            ((), "", f"i in {rows}, j in {columns}"),
        )
        lines = []
        clauses += self.one_of("", "", " if j != i", " if i + j != 12")
        for op in self.random.sample(["sum", "min", "max"], self.one_of(1, 2)):
            total = self.add_output(Array(self.name("y"), self.type, shape))
            lines.append(f"{total.name}{at} = {op}({name}[i, j] % 9 for {clauses})")
        if is_last or self.chance(0.5):
            return lines
        value = f"{name}[i, j] % 9 - {total.name}{at} % 5", 9
        return lines + self.define((rows, columns), ["{t}[i, j] = {v}"], value)

    def histogram(self, is_last=False):
        name, (rows, columns), _ = self.some_image()
        bins, clauses = self.one_of(2, 7, 40), f"i in {rows}, j in {columns}"
        key, lines = f"int({name}[i, j] * 3 + j) % {bins}", []
        for _ in range(self.one_of(1, 2)):
            type = self.one_of("i32", "i64", "f32", "f64")
            counts = self.add_output(Array(self.name("y"), type, (str(bins),)), " = 1")
            value = self.one_of("1", f"{type}({name}[i, j] % 9)")
            lines.append(f"{counts.name}[{key}] {self.one_of('+=', '+=', 'max=', 'min=')} {value}")
        test = self.one_of("", "", f"if {name}[i, j] > 2")
        if self.chance(0.5):
            return [f"{line} for {clauses} {test}" for line in lines]
        return [f"parallel {clauses} {test}:", *indented(lines)]


def pipeline_program(random):
    return Pipeline(random).write()
