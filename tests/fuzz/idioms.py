"""Forms of real kernels that passes look for, and that random expressions seldom take."""

from dataclasses import replace

from tests.fuzz.expressions import Expressions, converted
from tests.fuzz.model import EXACT, Array, Range, Tensor, Value, Variable, wide

MAX_SERIAL_POINTS = 1500
"""The evaluator runs a statement with several targets one point at a time."""


class Idioms(Expressions):
    """Each idiom gives lines that fill a new array, which later statements can read."""

    @property
    def idioms(self):
        return [
            self.running_reduction,
            self.running_reduction,
            self.triangle,
            self.stencils,
            self.histogram,
            self.several_targets,
            self.normalised_rows,
            self.gathered_rows,
            self.concatenation,
            self.epilogue,
        ]

    def declare(self, tensor):
        whole = Array(tensor.name, tensor.type, tuple(axis.size for axis in tensor.axes))
        self.buffers.append(whole)
        return str(Array(tensor.name, tensor.type, tuple(axis.text for axis in tensor.axes)))

    def buffer(self, type, variables, lines):
        """Declares a buffer over the variables in `lines`."""
        tensor = Tensor(self.name("t"), type, tuple(v.range for v in variables))
        lines.append(self.declare(tensor))
        return tensor

    def result(self, type, variables, lines, scope):
        """An idiom's last target. In a large program, it is mostly the output."""
        if self.is_large and self.chance(0.8):
            tensor = Tensor(self.name("y"), type, tuple(v.range for v in variables))
            self.add_output(Array(tensor.name, type, tuple(axis.size for axis in tensor.axes)))
        else:
            tensor = self.buffer(type, variables, lines)
        scope.readable.append(tensor)
        return tensor

    def some_type(self):
        return wide(self.random.choice(self.types))

    def grid(self, scope, *ranks):
        return self.some_variables(scope, self.one_of(*ranks), self.most_elements)

    def factor(self, type, scope, variables):
        """An element of an input over the variables, of magnitude 3 at most."""
        stored = self.random.choice(self.types)
        if self.chance(0.3):
            return converted(self.input_element(stored, scope, 0, variables), stored, type).within(
                3
            )
        name = self.new_input(stored, [v.range.size for v in variables], (0, 4))
        return converted(Value(f"{name}[{', '.join(_names(variables))}]", 3), stored, type)

    def running_reduction(self, scope):
        """`t[m, n] = sum(x[k, n] for k in m + 1)`, or over a suffix or a band."""
        type, lines = self.some_type(), []
        row = Variable(self.name("i"), self.some_range((self.most_points // scope.points) ** 0.5))
        k = Variable(self.name("i"), row.range)
        others = self.some_variables(scope.over([row, k]), self.one_of(0, 1, 1, 1, 2))
        inner, at = scope.over([row, *others, k]), self.one_of(0, 0, len(others))
        term = self.factor(type, inner, [*others[:at], k, *others[at:]])
        if self.chance(0.3):
            term = f"{term} * {self.factor(type, inner, [row, k])}"
        variables = [*others[:at], row, *others[at:]]
        clause = f"for {k.name} in {self.dependent_range(k.range, [row])}"
        value = Value(f"{self.one_of('sum', 'sum', 'sum', 'max')}({term} {clause})", 0)
        if self.chance(0.2):
            value = self.under_test(value, scope.over(variables))
        target = self.result(type, variables, lines, scope).at(_names(variables))
        return [*lines, f"{target} {self.one_of(*[f'= {value}'] * 3, f'+= {term} {clause}')}"]

    def triangle(self, scope):
        """A matrix product of which only a triangle or a band is computed."""
        type, lines = self.some_type(), []
        i = Variable(self.name("i"), self.some_range((self.most_elements // scope.points) ** 0.5))
        j = Variable(self.name("i"), i.range)
        (k,) = self.summed_variables(scope.over([i, j]), 1)
        inner = scope.over([i, j, k])
        left, right = (self.factor(type, inner, self.one_of([k, v], [v, k])) for v in (i, j))
        part = self.one_of(
            self.dependent_range(j.range, [i]),
            self.dependent_range(j.range, [i]),
            f"{j.range.size} if {j.name} <= {i.name}",
        )
        target = self.result(type, [i, j], lines, scope).at(_names([i, j]))
        value = f"sum({left} * {right} for {k.name} in {k.range.size})"
        return [*lines, f"{target} = {value} for {i.name} in {i.range.size}, {j.name} in {part}"]

    def stencils(self, scope):
        """A chain in which each step reads neighbours in the step before.

        In a long chain the steps are alike, and may take turns in a few buffers.
        """
        type, lines, is_long = self.some_type(), [], self.is_large and self.chance(0.25)
        most = self.most_elements // (10 if is_long else 1)
        variables = self.some_variables(scope, self.one_of(1, 2, 2, 3), most)
        names, edge = _names(variables), self.one_of("default", "default", "clamp", "wrap", "skip")

        def neighbour():
            moved, offset = self.random.choice(variables), self.one_of(-2, -1, -1, 1, 1, 2)
            at, size = f"{moved.name} + {offset}", moved.range.size
            inside = {"clamp": f"min(max({at}, 0), {size} - 1)", "wrap": f"({at}) % {size}"}
            subscripts = (inside.get(edge, at) if v is moved else v.name for v in variables)
            element = f"{{last}}[{', '.join(subscripts)}]"
            return f"({element} ?? 0)" if edge == "default" else element

        def step():
            terms = [neighbour() for _ in range(1 if is_long else self.one_of(1, 2, 4))]
            terms += [f"{{last}}[{', '.join(names)}]", *["{number}"] * self.chance(0.3)]
            return self.one_of(" + ".join(terms), " - ".join(terms), f"max({', '.join(terms)})")

        if is_long:
            steps = [step() for _ in range(self.one_of(1, 1, 2))] * self.random.randint(12, 40)
        else:
            steps = [step() for _ in range(self.one_of(2, 2, 3, 4))]
        interior = ", ".join(f"{v.name} in range(2, {v.range.size} - 2)" for v in variables)
        clauses, turns = f" for {interior}" * (edge == "skip"), self.one_of(2, 3, 99, 99)
        chain = [Tensor(self.new_input(type, [v.range.size for v in variables]), type, ())]
        for number, text in enumerate(steps, 1):
            if number == len(steps):
                target = self.result(type, variables, lines, scope)
            else:
                target = chain[-turns] if number > turns else self.buffer(type, variables, lines)
            value = text.format(last=chain[-1].name, number=number)
            lines.append(f"{target.at(names)} = {value}{clauses}")
            chain.append(target)
        return lines

    def histogram(self, scope):
        """Counts or rows, gathered into the bins that data choose."""
        type, lines = self.some_type(), []
        point, *columns = variables = self.grid(scope, 1, 1, 2)
        bins = self.some_range(self.most_elements // scope.over(columns).points)
        if not bins.count or self.chance(0.3):
            bins = Range("200", "200", 200)
        alone, inner = replace(scope, variables=(point,)), scope.over(variables)
        at = self.one_of(self.index_input(alone, bins.count), self.computed_index(bins, alone))
        value = self.one_of(1, self.factor(type, inner, variables))
        clauses = self.clauses(variables, scope)
        tensor = self.result(type, [Variable("", bins), *columns], lines, scope)
        op, target = self.one_of("+=", "+=", "+=", "max=", "="), tensor.at([at, *_names(columns)])
        return [*lines, f"{target} {op} {value} {clauses}"]

    def several_targets(self, scope):
        """A tuple or chained assignment, and perhaps a swap or a butterfly in place."""
        type, lines = self.some_type(), []
        variables = self.some_variables(scope, self.one_of(1, 2, 2), MAX_SERIAL_POINTS)
        inner, depth = scope.over(variables), self.one_of(0, 1, 1)
        u, v = (self.value(type, inner, depth).within(EXACT / 4) for _ in "uv")
        clauses = self.clauses(variables, scope)
        a, b = (self.buffer(type, variables, lines).at(_names(variables)) for _ in "ab")
        first = self.one_of(f"{a}, {b} = {u}, {v}", f"{a} = {b} = {u}", f"{a}, {b} = {u}, {u} + 1")
        lines.append(f"{first} {clauses}")
        if self.chance(0.6):
            lines.append(f"{a}, {b} = " + self.one_of(f"{b}, {a}", f"{a} + {b}, {a} - {b}"))
        return [*lines, *self.filled(type, variables, f"2 * {a} - {b}", scope)]

    def normalised_rows(self, scope):
        """The steps of a softmax: each row is reduced, and then used again."""
        type, variables, lines = self.some_type(), self.grid(scope, 2, 2, 3), []
        *rows, column = variables
        x, clause = (
            self.factor(type, scope.over(variables), variables),
            self.clauses([column], scope),
        )
        top, total = (self.buffer(type, rows, lines).at(_names(rows)) for _ in "ab")
        lines.append(f"{top} = max({x} for {column.name} in {column.range.size})")
        lines.append(f"{total} = sum({top} - {x} {clause})")
        return [*lines, *self.filled(type, variables, f"{x} - {total}", scope)]

    def epilogue(self, scope):
        """A tile loop's result, or a sum's, is scaled by something that is computed after it."""
        type, variables, lines = self.some_type(), self.grid(scope, 2, 2, 3), []
        row, *_, column = variables
        x, total = (
            self.factor(type, scope.over(variables), variables),
            self.buffer(type, variables, lines),
        )
        element, tile = total.at(_names(variables)), self.name("r")
        if self.chance(0.7):
            lines.append(
                f"parallel {tile} in tiles({row.range.text}{self.one_of('', ', size=3')}):"
            )
            lines.append(f"    {element} = {x} + 1 for {row.name} in {tile}")
        else:
            lines.append(f"{element} = sum({x} + {tile} for {tile} in 3)")
        scale = self.buffer(type, [column], lines).at([column.name])
        lines.append(
            f"{scale} = sum({self.factor(type, scope.over([column]), [column])} for _ in 2)"
        )
        return [*lines, *self.filled(type, variables, f"max({element} * {scale}, 1)", scope)]

    def gathered_rows(self, scope):
        """Rows that data choose, summed in bags or multiplied by a matrix."""
        type, lines = self.some_type(), []
        p, c = variables = self.some_variables(scope, 2, self.most_elements // 10)
        (k,) = self.summed_variables(scope.over(variables), 1)
        rows = self.some_range(
            self.most_points // max(1, c.range.count, k.range.count), is_last=True
        )
        is_bag = self.chance(0.5)
        picks, along = ([p, k], c) if is_bag else ([p], k)
        ids = self.new_input("i32", [v.range.size for v in picks], (0, max(1, rows.count)))
        table = self.new_input(type, [rows.size, along.range.size])
        term = f"{table}[{ids}[{', '.join(_names(picks))}], {along.name}]"
        if not is_bag:
            term += f" * {self.factor(type, scope.over([p, c, k]), [k, c])}"
        value = f"sum({term} {self.clauses([k], scope.over([p]))})"
        return [*lines, *self.filled(type, variables, value, scope)]

    def concatenation(self, scope):
        """Two sources in one array: one after the other, or interleaved."""
        type, variables, lines = self.some_type(), self.grid(scope, 1, 2), []
        u, v = (self.factor(type, scope.over(variables), variables) for _ in "uv")
        *rows, j = _names(variables)
        size = variables[-1].range.size
        if self.chance(0.5):
            return self.filled(type, variables, f"{u} if {j} < {size} // 3 else {v}", scope)
        tensor = self.result(type, variables, lines, scope)
        for odd, value in enumerate([u, v]):
            target = tensor.at([*rows, f"2 * {j} + {odd}"])
            lines.append(f"{target} = {value} for {j} in {size} // 2")
        return lines

    def filled(self, type, variables, value, scope):
        lines = []
        target = self.result(type, variables, lines, scope).at(_names(variables))
        return [*lines, f"{target} = {value}"]


def _names(variables):
    return [variable.name for variable in variables]
