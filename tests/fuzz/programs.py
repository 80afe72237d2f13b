"""Random well-typed programs, whose results do not depend on the sizes of their tiles."""

from dataclasses import replace

from tests.fuzz.expressions import HELPERS
from tests.fuzz.idioms import Idioms
from tests.fuzz.model import EXACT, Array, Range, Scope, Tensor, Value, Variable, wide
from tests.fuzz.writer import indented

MAX_TRIPS = 150


def random_program(random):
    """Several statements and loops, on small arrays."""
    writer, scope = _Statements(random, is_large=False), Scope()
    return writer.finish([*writer.block(scope, 2), *writer.define(scope, is_output=True)])


def large_program(random):
    """One idiom or statement, on arrays of up to millions of elements."""
    writer, scope = _Statements(random, is_large=True), Scope()
    lines = random.choice([*writer.idioms, writer.scatter, writer.chain])(scope)
    return writer.finish(lines if writer.outputs else lines + writer.copy_out(scope))


def _stored(value, type):
    value = value.within(EXACT / 4)
    return f"{value} > 0" if type == "bool" else value.text


class _Statements(Idioms):
    def __init__(self, random, is_large):
        super().__init__(random, is_large)
        self.scalar_loops = self.chance(0.3)
        kinds = [self.define] * 3 + [
            self.update,
            self.scatter,
            self.scalar,
            self.pieces,
            self.chain,
        ]
        self.kinds = random.sample(kinds, self.one_of(1, 2, len(kinds)))
        self.kinds += random.sample(self.idioms, self.one_of(0, 1, 1))
        self.finished = []
        """The outputs that loops have made, for later statements to read."""

    def finish(self, lines):
        attributes = {"shift": self.one_of(0, 2, -12), "gain": 2.0, "pad": (1, 13)}
        return self.program(lines, attributes, helpers=HELPERS)

    def copy_out(self, scope):
        tensor = scope.readable[-1]
        names = [self.name("i") for _ in tensor.axes]
        return [f"{self.output(tensor.type, tensor.axes, scope).at(names)} = {tensor.at(names)}"]

    def block(self, scope, depth):
        lines = []
        for _ in range(self.one_of(1, 1, 2, 3) if depth == 2 else self.one_of(0, 0, 1, 2)):
            kinds = self.kinds + [self.accumulate] * bool(scope.owners)
            if depth > 0 and self.chance(0.7 if self.scalar_loops else 0.25):
                lines += self.one_of(*[self.loop] * 5, self.branch, self.repeat)(scope, depth - 1)
            else:
                lines += self.random.choice(kinds)(scope)
            if depth == 2:
                scope.readable.extend(self.finished)
                scope.writable.extend(self.finished)
                self.finished = []
        return lines

    def fill(self, type):
        return self.one_of("", "", "", " = True" if type == "bool" else " = 2")

    def output(self, type, axes, scope):
        """A new output, as seen from inside the parallel loops that own its first axes."""
        prefix, shape, tiles = [], [], []
        for owner in scope.owners:
            if isinstance(owner, Range):
                tiles.append(owner)
            else:
                prefix.append(owner.name)
                shape.append(owner.range)
        axes = (*tiles, *axes)[: max(len(tiles), 3)] if tiles else tuple(axes)
        tensor = Tensor(self.name("y"), type, axes, tuple(prefix))
        shape = tuple(axis.whole for axis in (*shape, *axes))
        self.add_output(Array(tensor.name, type, tuple(a.size for a in shape)), self.fill(type))
        if scope.variables or scope.tiles:
            self.finished.append(replace(tensor, axes=shape, prefix=()))
        return tensor

    def define(self, scope, is_output=False):
        type = self.random.choice(self.types)
        rank = self.one_of(0, 1, 2, 2, 2, 3)
        axes = [v.range for v in self.some_variables(scope, rank, self.most_elements)]
        axes = [*scope.tiles, *axes][:3] if self.chance(0.8) else axes
        if scope.variables and self.scalar_loops:
            axes = []
        elif scope.readable and self.chance(0.6):
            axes = list(scope.readable[-1].axes)
        axes = axes if self.chance(0.7) else axes[::-1]
        lines = []
        if is_output or not axes or self.chance(0.4):
            owned = [axis for axis in axes if axis not in scope.owners]
            tensor = self.output(type, owned, scope)
        else:
            tensor = Tensor(self.name("t"), type, tuple(axes))
            lines = [self.declare(tensor) + self.fill(type)]
        lines.append(self.assignment(tensor, scope, "="))
        scope.readable.append(tensor)
        scope.writable.append(tensor)
        return lines

    def assignment(self, tensor, scope, op, extra=(), subscripts=None):
        variables = [Variable(self.name("i"), axis) for axis in tensor.axes]
        subscripts = subscripts or (lambda variable, _: variable.name)
        outer, type = scope.without(tensor), wide(tensor.type)
        ordered = self.random.sample([*variables, *extra], len(variables) + len(extra))
        inner = outer.over(ordered)
        target = tensor.at(subscripts(variable, inner) for variable in variables)
        if op == "=" and self.chance(0.3):
            value = self.contraction(type, inner)
            if self.chance(0.5):
                other = self.value(type, inner, 1)
                value = Value(f"max({value} + {other}, 0)", value.bound + other.bound)
        else:
            value = self.value(type, inner, self.one_of(0, 1, 2, 2, 3))
        if op in ("+=", "-="):
            value = value.within(EXACT / 4 / inner.points)
        elif tensor.type in ("u8", "i8", "i16") and op != "=":
            value = Value(f"abs({value.within(100)})", 100)
        elif op == "=" and not extra and tensor.type != "bool" and self.chance(0.15):
            value = Value(f"{value} - {Value(target, tensor.bound).within(99)}", value.bound + 99)
        clauses = f" {self.clauses(ordered, outer)}" if ordered else ""
        return f"{target} {op} {_stored(value, tensor.type)}{clauses}"

    def operator(self, type):
        if type == "bool":
            return self.one_of("|=", "&=", "^=")
        return self.one_of("+=", "+=", "+=", "-=", "max=", "min=")

    def extra(self, tensor, scope):
        inner = scope.over([Variable("", axis) for axis in tensor.axes])
        return self.some_variables(inner, self.one_of(0, 1, 1))

    def scattered(self, variable, scope):
        axis = variable.range
        if axis.text != axis.size or self.chance(0.4):
            return variable.name
        other = self.random.choice(scope.variables).name
        return self.one_of(
            self.index_input(scope, axis.count),
            self.index_input(replace(scope, variables=(variable,)), axis.count),
            f"({variable.name} + {other}) % {axis.size}",
            self.computed_index(axis, scope),
            f"{variable.name} // 2",
            f"{axis.size} - 1 - {variable.name}",
        )

    def update(self, scope, subscripts=None):
        lines = [] if scope.writable else self.define(scope)
        tensor = self.random.choice(scope.writable[-3:])
        op = self.one_of("=", self.operator(tensor.type), self.operator(tensor.type))
        return [*lines, self.assignment(tensor, scope, op, self.extra(tensor, scope), subscripts)]

    def scatter(self, scope):
        return self.update(scope, self.scattered)

    def accumulate(self, scope):
        type = self.one_of("f32", "f32", "i32", "f64", "i64", "bool", "i16")
        axes = [v.range.whole for v in self.some_variables(scope, self.one_of(0, 0, 1, 2), 40_000)]
        tiles = [owner for owner in scope.owners if isinstance(owner, Range)]
        tensor = self.output(type, axes, replace(scope, owners=()))
        op = self.operator(type)

        def extra():
            members = [Variable(self.name("i"), tile) for tile in tiles]
            return [*members, *self.extra(tensor, scope.over(members))]

        return [
            self.assignment(tensor, scope, op, extra(), self.scattered)
            for _ in range(self.one_of(1, 1, 2))
        ]

    def scalar(self, scope):
        type = self.random.choice(self.types)
        tensor = Tensor(self.name("s"), type, ())
        line = f"{tensor.name}: {type} = {_stored(self.value(wide(type), scope, 2), type)}"
        scope.readable.append(tensor)
        scope.writable.append(tensor)
        return [line]

    def pieces(self, scope):
        """A buffer written in parts that may leave a gap, and so may need its fill."""
        axis, type = self.some_range(300), self.random.choice(self.types)
        tensor, cut = (
            Tensor(self.name("t"), type, (axis,)),
            self.one_of("1", "E", f"{axis.size} // 2"),
        )
        lines = [self.declare(tensor) + self.fill(type)]
        for part in (
            f"min({cut}, {axis.size})",
            f"range({cut} + {self.one_of(0, 0, 1)}, {axis.size})",
        ):
            variable = Variable(self.name("i"), axis)
            value = _stored(self.value(wide(type), scope.over([variable]), 1), type)
            lines.append(f"{tensor.at([variable.name])} = {value} for {variable.name} in {part}")
        scope.readable.append(tensor)
        return lines

    def chain(self, scope):
        """Statements on the same axes, each using the one before, which invites fusion."""
        type = wide(self.random.choice(self.types))
        variables = self.some_variables(scope, self.one_of(1, 2, 2, 3), 20_000)
        axes, names = tuple(v.range for v in variables), [v.name for v in variables]
        inner, lines, last = scope.over(variables), [], Value("1", 1)
        for _ in range(self.one_of(2, 2, 3)):
            value = self.contraction(type, inner, last.within(3))
            tensor = Tensor(self.name("t"), type, axes)
            as_update = f"+= {value.text.removeprefix('sum(').removesuffix(')')}"
            lines += [self.declare(tensor)]
            lines += [f"{tensor.at(names)} {self.one_of(f'= {value}', as_update)}"]
            last = Value(tensor.at(names), value.bound)
        scope.readable.append(tensor)
        return lines

    # Control

    def inside(self, scope, depth):
        return indented([*self.block(scope, depth), *self.define(scope, is_output=True)])

    def loop(self, scope, depth):
        is_parallel, is_tiled = self.chance(0.65), not self.scalar_loops and self.chance(0.6)
        inner, clauses, owners = scope.block(), [], []
        for _ in range(self.one_of(1, 1, 2)):
            most = 2000 if is_tiled and inner.trips == 1 else MAX_TRIPS // inner.trips
            axis = self.some_range(most)
            if is_tiled:
                owners.append(replace(axis, text=self.name("r")))
                option = self.one_of("", "", "", ", size=16", ", align=4", ", size=7")
                clauses.append(f"{owners[-1].text} in tiles({axis.text}{option})")
                trips = inner.trips * (1 + axis.count // 16)
                inner = replace(inner, tiles=(*inner.tiles, owners[-1]), trips=trips)
            else:
                owners.append(Variable(self.name("i"), axis))
                clauses.append(f"{owners[-1].name} in {axis.text}")
                inner = replace(inner.over(owners[-1:]), trips=inner.trips * max(1, axis.count))
        # The tiles of a `for` are owners too, so that nothing shows how large they are.
        if is_parallel or is_tiled:
            inner = replace(inner, owners=(*inner.owners, *owners), writable=[])
        body = self.inside(inner, depth)
        if not (is_parallel or is_tiled) and self.chance(0.4):
            body.append(f"    if {self.test(inner, 1)}: break")
        return [f"{'parallel' if is_parallel else 'for'} {', '.join(clauses)}:", *body]

    def branch(self, scope, depth):
        test = self.test(scope, 1)
        lines = [
            f"if unlikely({test}):" if len(test) % 5 == 0 else f"if {test}:",
            *self.inside(scope.block(), depth),
        ]
        if self.chance(0.5):
            lines += ["else:", *self.inside(scope.block(), depth)]
        return lines

    def repeat(self, scope, depth):
        counter, start = self.name("n"), self.index_input(scope, 4)
        inner = scope.block(points=scope.points * 3, trips=scope.trips * 3)
        head = [f"{counter} = i64({start})", f"while {counter} < 3:", f"    {counter} += 1"]
        return [*head, *self.inside(inner, depth)]
