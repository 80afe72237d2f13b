"""Random factorisations, triangular solves, and symmetric or masked products.

They work on wrapping integers, where any change of order shows. A stray read or write in a loop
often makes its blocking illegal, which the compiler must notice.
"""

from tests.fuzz.model import Array
from tests.fuzz.writer import Writer, indented


def triangle_program(random):
    kind = random.choice(
        ["right_looking", "left_looking", "by_rows", "solve", *["pairs", "pivots"] * 3]
    )
    sides = [1, 7, 19, 33, 50] if kind == "pairs" else [1, 2, 5, 9, 14]
    sizes = {"N": random.choice(sides), "C": random.choice([1, 4, 9, 21])}
    writer = _TriangleWriter(random, sizes)
    return writer.program([f"{writer.a}[i, j] = {writer.x}[i, j]", *getattr(writer, kind)()], {})


class _TriangleWriter(Writer):
    def __init__(self, random, sizes):
        super().__init__(random, sizes)
        self.x, self.b = (
            self.new_input(self.one_of("i32", "i32", "i8", "u8"), s) for s in ("NN", "NC")
        )
        self.a, self.y = (self.output(shape) for shape in ("NN", "NC"))

    def output(self, shape):
        return self.add_output(Array(self.name("y"), "i32", tuple(shape)), " = 1").name

    def with_strays(self, lines, step, array):
        """Perhaps with another access, somewhere in the loop over `step`."""
        near = f"min({step} + 1, N - 1)", f"max({step} - 1, 0)", f"N - 1 - {step}", f"{step} // 2"
        row, column = (self.one_of(step, step, "0", "N - 1", *near) for _ in "ab")
        element = f"{array}[{row}, {column if array == self.a else 0}]"
        other = f"{self.y if array == self.a else self.a}[{step}, 0]"
        stray = self.one_of(f"{element} += 3", f"{other} += {element}")
        at = self.random.choice([n for n, line in enumerate([*lines, ""]) if line[:1] != " "])
        return indented([*lines[:at], *[stray] * self.chance(0.4), *lines[at:]])

    def loop(self):
        """A loop over `k` in either direction, and the ranges of the steps after and before."""
        if self.chance(0.7):
            return "for k in N:", "range(k + 1, N)", "k"
        return "for k in reversed(range(N)):", "k", "range(k + 1, N)"

    def right_looking(self):
        a, (head, rest, _) = self.a, self.loop()
        columns = self.one_of(rest, rest, *["range(k + 1, i + 1)"] * (rest != "k"))
        other = f"{a}[k, j]" if columns == rest else f"{a}[j, k]"
        update = self.one_of(f"-= {a}[i, k] * {other}", f"min= {a}[i, k] + {other}")
        body = self.one_of(
            [
                f"{a}[i, k] ^= {a}[k, k] for i in {rest}",
                f"{a}[i, j] {update} for i in {rest}, j in {columns}",
            ],
            [
                f"for i in {rest}:",
                f"    f = {a}[i, k] + 1",
                f"    {a}[i, j] -= f * {a}[k, j] for j in range(k, N)",
            ],
        )
        return [head, *self.with_strays(body, "k", a)]

    def pivots(self):
        """Each step updates most of the matrix from one row and one column."""
        a, at = self.a, self.one_of("k", "k", "k + 1")
        spans = *["N"] * 4, "range(1, N)", f"range({at}, N)", f"range({at} + 1, N)", at, "k // 2"
        rows, columns = (self.one_of(*spans) for _ in "ij")
        update = self.one_of("+=", "min=", f"= 3 * {a}[i, j] +")
        left = self.one_of(*[f"{a}[i, {at}]"] * 3, f"{self.x}[i, k]")
        body = self.one_of(
            [f"for i in {rows}, j in {columns}: {a}[i, j] {update} {left} ^ {a}[{at}, j]"],
            [
                f"row[j] = {a}[{at}, j] for j in N",
                f"column[i] = {left} for i in N",
                f"{a}[i, j] {update} column[i] * row[j] for i in {rows}, j in {columns}",
            ],
            [
                f"{a}[{at}, j] = {a}[{at}, j] * 5 + k",
                f"for i in {rows} if i != {at}{self.one_of('', '', ' and i != 2')}:",
                f"    f = {left} + 1",
                f"    {a}[i, j] {update} f * {a}[{at}, j] for j in {columns}",
            ],
        )
        return [f"for k in N{' - 1' * (at != 'k')}:", *self.with_strays(body, "k", a)]

    def left_looking(self):
        a, (head, rest, done) = self.a, self.loop()
        other = self.one_of("p, k", "k, p")
        body = [
            f"{a}[k, j] -= sum({a}[k, p] * {a}[p, j] for p in {done}) for j in {rest}",
            f"{a}[i, k] -= {a}[i, p] * {a}[{other}] for i in {rest}, p in {done}",
        ]
        return [head, *self.with_strays(self.random.sample(body, self.one_of(1, 2)), "k", a)]

    def by_rows(self):
        a = self.a
        other = self.one_of("j, p", "j, p", "p, j", "max(i - 1, 0), p")
        body = [
            f"for j in {self.one_of('i', 'i', 'i + 1')}:",
            f"    s = sum({a}[i, p] * ({a}[{other}]) for p in j)",
            f"    {a}[i, j] = ({a}[i, j] - s) ^ {a}[j, j]",
            f"{a}[i, i] += sum({a}[i, p] * {a}[i, p] for p in i)",
        ]
        return ["for i in N:", *self.with_strays(body, "i", a)]

    def solve(self):
        x, y, (head, rest, done) = self.x, self.y, self.loop()
        body = self.one_of(
            [f"{y}[k, c] = {self.b}[k, c] - sum({x}[k, p] * {y}[p, c] for p in {done})"],
            [f"{y}[k, c] += {self.b}[k, c]", f"{y}[i, c] -= {x}[i, k] * {y}[k, c] for i in {rest}"],
            self.projection(self.one_of(rest, rest, "range(k, N)")),
        )
        return [head, *self.with_strays(body, "k", y)]

    def projection(self, rows):
        """As in Gram-Schmidt. The row that all read may be among those that change."""
        y, pivot = self.y, self.one_of("k", "k", "N - 1", "k // 2")
        along = self.one_of("c", "c" if rows == "range(k, N)" else f"{y}[k, c]")
        return [
            f"r[i] = sum({y}[{pivot}, c] * {y}[i, c] for c in C) for i in {rows}",
            f"{y}[i, c] -= r[i] * {along} for i in {rows}, c in C",
        ]

    def pairs(self):
        a, x, b = self.a, self.x, self.b
        term = self.one_of(
            f"{b}[i, k] * {b}[j, k] for k in C",
            f"{x}[k, j] * {x}[k, i] for k in N",
            f"abs({b}[i, k] - {b}[j, k]) for k in C",
            f"{b}[i, k] - {b}[j, k] for k in C",
            f"{x}[i, k] * {x}[k, j] for k in N if abs(k - i) <= 9",
            f"{x}[i, k] * {x}[k, j] if k >= j else 0 for k in N",
            f"{x}[i, k] * {x}[k, j] for k in range(max(j - 12, 0), i + 1)",
            f"sum({b}[i, c] * {b}[k, c] for c in C) ^ j for k in N if k != j",
        )
        test = self.one_of(
            "j <= i", "i + j < N", "2 * j > i + 3", "i - 9 < j <= i + 2", "not j < i"
        )
        return [
            self.one_of(
                f"{a}[i, j] = sum({term})",
                f"{a}[i, j] += sum({term}) * (i + 2 * j)",
                f"{a}[i, j] = sum({term}) for i in N, j in N if {test}",
                f"{a}[i, j] = sum({term}) if {test} else -j",
                f"{a}[i, j] += {x}[i, k] * {x}[j, k] for i in N, j in N if {test} for k in N",
            )
        ]
