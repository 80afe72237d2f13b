"""Random programs of plain loops, statements in place, recurrences and time loops.

They work on integers, where every operation depends on the order, and `exact.py` runs them in it.
"""

from functools import partial

from tests.fuzz import exact
from tests.fuzz.model import Array
from tests.fuzz.writer import Writer, indented

_KINDS = "nest", "nest", "in_place", "recurrence", "time_loop", "rates", "columns"


def loop_program(random):
    kinds = random.choices(_KINDS, k=random.choice([1, 1, 2]))
    rows = (
        [0, 1, 40, 101, 150, 260] if {"time_loop", "columns"} & {*kinds} else [0, 1, 3, 9, 17, 33]
    )
    choices = {"M": rows, "N": [1, 2, 8, 19, 33, 40], "K": [0, 1, 4, 5, 9]}
    writer = LoopWriter(random, {name: random.choice(sizes) for name, sizes in choices.items()})
    lines = [*writer.start(), *(line for kind in kinds for line in getattr(writer, kind)())]
    oracle = partial(exact.run, lines, writer.sizes, list(writer.outputs), writer.scalars)
    return writer.program(lines, {}, oracle=oracle)


class LoopWriter(Writer):
    def __init__(self, random, sizes):
        super().__init__(random, sizes)
        self.type, self.scalars = self.one_of("i32", "i32", "i64", "i16"), []
        self.x = self.new_input(self.type, "MN", (-99, 100))
        self.left, self.right = self.new_input("i32", "MK"), self.new_input("i32", "KN")
        self.y, self.z, self.v = (self.output(shape) for shape in ("MN", "MN", "M"))

    def output(self, shape):
        return self.add_output(Array(self.name("y"), self.type, tuple(shape)), " = 0").name

    def scalar(self):
        self.scalars.append(Array(self.name("t"), "i64", ()))
        return self.scalars[-1].name

    def start(self):
        every = "for i in range(M) for j in range(N)"
        return [f"{self.y}[i, j] = {self.x}[i, j] {every}"] * self.chance(0.8)

    def near(self, array, rows=(0, 0, 0, -1, 1), columns=(0, 0, 0, -1, 1)):
        down, across = self.random.choice(rows), self.random.choice(columns)
        read = f"{array}[i + {down}, j + {across}]"
        return f"i64({read} ?? 0)" if down or across else f"i64({read})"

    def mix(self, *values):
        factors = (self.one_of(1, 1, 2, 3, -1) for _ in values)
        return " + ".join(
            f"{factor} * {value}" for factor, value in zip(factors, values, strict=True)
        )

    def over(self, name, size):
        return f"for {name} in " + self.one_of(
            *[f"range({size})"] * 4,
            f"range(1, {size})",
            f"range({size} - 1, -1, -1)",
            f"range(0, {size}, 2)",
        )

    def test(self):
        bounds = "j <= i", "i > 0 and j < N - 1", "2 * j >= i + 3"
        steps = "j % 2 == 0", "(i + j) % 3 == 1", "(j - i) % 2 != 0"
        return self.one_of(*bounds, *steps, f"{self.x}[i, j] > 0", f"{self.y}[i, j] > 0")

    def point(self, values):
        """A few lines for one iteration over `i` and `j`. They may add a scalar to `values`."""
        y, z = self.random.sample([self.y, self.z], 2)
        value = self.mix(self.random.choice(values), self.near(self.one_of(self.x, self.x, y, z)))
        product = f"i64({self.left}[i, k]) * {self.right}[k, j]"
        match self.random.randrange(8):
            case 0:
                values.append(t := self.scalar())
                return [f"{t} = {value}", *[f"if {self.test()}: {t} = 5 - {t}"] * self.chance(0.5)]
            case 1:
                values.append(t := self.scalar())
                step = self.one_of(
                    f"{t} += {product}", f"{t} = 3 * {t} + {product}", f"{t} max= {product}"
                )
                return [f"{t} = {value}", f"{self.over('k', 'K')}:", f"    {step}"]
            case 2:
                return [f"{self.over('k', 'K')}:", f"    {y}[i, j] += {product}"]
            case 3:
                own = f"{self.v}[i]"
                return [
                    self.one_of(
                        f"{own} += {value}",
                        f"{own} = max({own}, {self.x}[i, j])",
                        f"{own} = 2 * {own} + j",
                    )
                ]
            case 4:
                otherwise = ["else:", f"    {self.one_of(y, z)}[i, j] += j"] * self.chance(0.5)
                return [f"if {self.test()}:", f"    {y}[i, j] = {value}", *otherwise]
        return [f"{y}[i, j] {self.one_of('=', '=', '+=')} {value}"]

    def nest(self):
        values = ["i", "j"]
        body = [line for _ in range(self.one_of(1, 2, 2, 3)) for line in self.point(values)]
        body += [f"{self.z}[i, j] = {values[-1]}"] * (len(values) > 2)
        loops = self.random.sample([self.over("i", "M"), self.over("j", "N")], 2)
        if self.chance(0.15):
            loops = [self.over("i", "M"), "for j in range(min(i + 1, N))"]
        return [f"{loops[0]}:", *indented([f"{loops[1]}:", *indented(body)])]

    def in_place(self):
        y, rows, square = self.y, "for i in range(M)", "for i in range(min(M, N))"
        beside = self.mix(*(self.near(y, *pair) for pair in (([-1, 1], [0]), ([0], [-1, 1]))))
        pivot = "for i in range(k + 1, M) for j in range(k + 1, N)"
        line = self.one_of(
            f"{y}[i, j] -= i64({y}[i, k]) * {y}[k, j] {pivot}",
            f"{y}[i, j] += {beside} {rows} for j in range((i + k) % 2, N, 2)",
            f"{y}[i, k] += sum(i64({y}[i, j]) * {y}[k, j] for j in range(k)) for i in range(k, M)",
            f"{y}[k, j], {y}[M // 2, j] = {y}[M // 2, j] + 1, {y}[k, j] for j in range(N)",
            f"{y}[i, j], {y}[j, i] = {y}[j, i] + k, {y}[i, j] {square} for j in range(i + 1)",
            f"{y}[i, j] = {y}[j, i] + k {square} for j in range(i)",
            f"{y}[i, j] += {y}[i, N - 1 - j] {rows} for j in range((N + 1) // 2)",
        )
        if self.chance(0.35):
            through = f"i64({y}[i, k]) {self.one_of('+', '*')} {y}[k, j]"
            step = self.one_of(
                f"{y}[i, j] = min({y}[i, j] + 1, {through})",
                f"if (i + j) % 2 == k % 2: {y}[i, j] += {beside}",
            )
            nest = [f"{rows}:", *indented([f"{self.over('j', 'N')}:", f"    {step}"])]
            return ["for k in range(min(M, N, K)):", *indented(nest)]
        return ["for k in range(min(M, N, K)):", f"    {line}"]

    def recurrence(self):
        (step, length), (free, width) = self.random.sample([("i", "M"), ("j", "N")], 2)
        sweeps, y, t = [], self.y, self.scalar()
        is_inside = self.chance(0.5)
        for _ in range(self.one_of(1, 2)):
            offsets = [(-2, -1, -1, 0, 1), (0,)][:: 1 if step == "i" else -1]
            clamped = f"{self.x}[{'max(i - 1, 0), j' if step == 'i' else 'i, min(j + 1, N - 1)'}]"
            value = self.mix(
                self.near(y, *offsets), self.one_of(self.near(self.x), f"i64({clamped})")
            )
            lines = [f"{y}[i, j] = {value}", *[f"{self.z}[i, j] += {y}[i, j]"] * self.chance(0.3)]
            if is_inside:
                lines = [f"{t} = 3 * {t} + {value}", f"{self.one_of(y, self.z)}[i, j] = {t}"]
            clause = "" if is_inside else f" for {free} in range({width})"
            sweeps += [f"{self.over(step, length)}:", *indented(line + clause for line in lines)]
        if not is_inside:
            self.scalars.pop()
            return sweeps
        head = f"{self.one_of('for', 'parallel')} {free} in range({width}):"
        return [head, *indented([f"{t} = i64({free})", *sweeps])]

    def copy_back(self):
        y, z = self.y, self.z
        every, inner = (
            f"for i in range({edge}, M - {edge}) for j in range({edge}, N - {edge})"
            for edge in "01"
        )
        step = f"{self.mix(self.near(z), self.near(z), 'k')} {self.one_of(every, inner)}"
        return [f"{z}[i, j] = {y}[i, j] {every}", f"{y}[i, j] = {step}"]

    def rates(self):
        """An explicit time step: stencils into scratch arrays, and then updates by those."""
        edge, arrays = self.one_of(0, 0, 1), [self.y, self.z][: self.one_of(1, 2)]
        every = f"for i in range({edge}, M - {edge}) for j in range({edge}, N - {edge})"
        before, stencils, updates = [], [], []
        for y in arrays:
            rate, other = self.name("rate"), self.one_of(self.y, self.z)
            field, extent, clause = self.one_of(("", "", ""), (", c", ", 2", " for c in range(2)"))
            self.one_of(before, stencils).append(f"{rate}: {self.type}[M, N{extent}]")
            wrapped = f"sum({y}[(i + a) % M, (j + b) % N] for a in (-1, 1) for b in (-1, 0, 1))"
            value = self.mix(self.one_of(self.near(y), wrapped), self.near(other), "k")
            stencils.append(
                f"{rate}[i, j{field}] = {value}{field.replace(',', ' +')} {every}{clause}"
            )
            change = self.one_of(f"i64({rate}[i, j])", f"i64({rate}[i, j])", self.near(rate))
            change = f"i64(max({rate}[i, j, 0], {rate}[i, j, 1]))" if field else change
            change += self.one_of("", "", f" + {other}[i, j]")
            updates.append(f"{y}[i, j] {self.one_of('+=', '=', 'max=')} {change} {every}")
        total = f"{self.v}[0] += sum(i64({self.y}[i, j]) % 7 {every})"
        updates += [total] * self.chance(0.3 * (self.sizes["M"] > 0))
        return [*before, "for k in range(9):", *indented(stencils + updates)]

    def columns(self):
        """Each step takes a column of an argument, as in a QR factorisation."""
        y, source = self.y, self.one_of(self.y, self.x)
        step = [f"{y}[i, k] = {self.mix(f'{y}[i, k]', f'{self.v}[i]')} for i in range(M)"]
        step += [f"{self.v}[i] += {source}[i, k] % 5 for i in range(M)"]
        rest = f"{y}[i, j] -= {source}[i, k] for i in range(M) for j in range(k + 1, N)"
        if self.chance(0.3):  # No step needs another.
            total = self.scalar()
            step = [f"{total} = sum(i64({source}[i, k]) for i in range(M))"]
            return [
                "for k in range(N):",
                *indented([*step, f"{y}[i, k] -= {total} for i in range(M)"]),
            ]
        return ["for k in range(N):", *indented(step + [rest] * self.chance(0.5))]

    def time_loop(self):
        clock = self.scalar()
        lines = [f"{clock} = 3 * {clock} + k"] * self.chance(0.4)
        for _ in range(self.one_of(1, 2, 2, 3)):
            y, z = self.random.sample([self.y, self.z], 2)
            rows = self.one_of((-1, 0, 1), (-1, 0, 1), (-2, 0, 1), (0, 1), (0,))
            row = self.one_of("(i + 1) % M", "(i - 1) % M", "max(i - 1, 0)", "min(i + 2, M - 1)")
            other = self.one_of(self.near(z, rows), f"i64({z}[{row}, j])")
            value = self.mix(self.near(z, rows), other, self.near(self.x), clock)
            span = self.one_of("M", "M", "1, M - 1", "2, M")
            every = f"for i in range({span}) for j in range(N)"
            lines.append(f"{y}[i, j] {self.one_of('=', '+=')} {value} {every}")
            first, last = self.random.sample(["0", "M - 1"], 2)
            edges = [
                f"{y}[{first}, j] = k + {z}[{self.one_of(first, last)}, j] for j in range(N)",
                f"{y}[i, 0] = {z}[i, N - 1] for i in range(M)",
                f"{y}[M // 2, 0] += k",
            ]
            lines += [self.one_of(*edges)] * self.chance(0.3 * (self.sizes["M"] > 0))
        if self.chance(0.4):
            lines = [*lines[: self.one_of(0, 1, 9)], *self.copy_back()]
        head = f"for k in range({self.one_of('K', '2 * K + 1')}):"
        return [
            f"{clock} = i64(1)",
            head,
            *indented(lines),
            f"{self.v}[i] += {clock} for i in range(M)",
        ]
