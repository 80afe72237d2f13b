"""Random `f64` programs that are smooth almost everywhere, with all that a gradient must follow."""

from dataclasses import dataclass, field, replace

from tests.fuzz.model import Array
from tests.fuzz.writer import Writer, indented

HELPERS = """\
TAPS = [0.5, 0, -1.5]

def soft(a, b):
    if a > b:
        return log(1 + a - b)
    return sin(a - b)

def horner(a, b):
    p = b
    for n in 3:
        p = tanh(p * a + n)
        if p > 0.97:
            break
    return p

op unit(x: f64[N]) -> (y: f64[N]):
    top = max(x[j] for j in N)
    e[j] = exp(x[j] - top)
    y[j] = e[j] / sum(e[k] for k in N)

"""
UNARY = [
    *("-(_)", "abs(_)", "max(_, 0)", "clamp(_, -0.5, 0.7)", "(_) ** 2", "tanh(_) ** 3", "sin(_)"),
    *(
        "cos(_)",
        "tanh(_)",
        "atan(_)",
        "erf(_)",
        "erfc(_)",
        "sigmoid(_)",
        "softplus(_)",
        "exp(sin(_))",
    ),
    *("exp2(cos(_))", "expm1(sin(_))", "log(2 + sin(_))", "log2(2 + sin(_))", "log10(2 + cos(_))"),
    *(
        "log1p((_) ** 2)",
        "sqrt(1 + (_) ** 2)",
        "rsqrt(2 + sin(_))",
        "cbrt(2 + sin(_))",
        "tan(sin(_))",
    ),
    *("asin(sin(_) / 2)", "acos(cos(_) / 2)", "sinh(sin(_))", "cosh(sin(_))", "(_ + 0.123) % 0.7"),
    *("(sqrt(_) if _ > 0.1 else 0)", "(2 + sin(_)) ** 1.5", "gain * (_)", "floor(_ + 0.123)"),
]
BINARY = [
    *["($ + #)", "($ - #)", "($) * (#)"] * 4,
    *("($) / (2 + sin(#))", "max($, #)", "min($, #)", "hypot($, # + 0.1)", "atan2($, 2 + sin(#))"),
    *("(2 + sin($)) ** sin(#)", "fma($, #, 1)", "copysign($, # + 0.123)", "soft($, #)"),
    *("horner($, #)", "exp(complex(sin($), #)).imag", "(complex($, 1) / complex(2, #)).real"),
]


@dataclass(frozen=True)
class Scope:
    variables: tuple = ()
    """Each is a name and its size."""
    readable: list = field(default_factory=list)
    writable: list = field(default_factory=list)

    def over(self, variables):
        return replace(self, variables=(*self.variables, *variables))

    def block(self, variables=(), writable=None):
        own = list(self.writable if writable is None else writable)
        return Scope((*self.variables, *variables), list(self.readable), own)

    def without(self, array):
        return replace(self, readable=[each for each in self.readable if each != array])


def smooth_program(random):
    sizes = {name: random.choice([0, *[1, 2, 3, 3, 4, 5, 9] * 4]) for name in "ABC"}
    writer, scope = _Smooth(random, sizes), Scope()
    lines = [*writer.block(scope, 2), *writer.results(scope)]
    attributes = {"gain": 0.75, "step": random.choice([1, 2, 3])}
    return writer.program(["require step > 0", *lines], attributes, HELPERS)


def _normal(numbers, shape):
    return numbers.standard_normal(shape)


def _at(array, subscripts):
    return f"{array.name}[{', '.join(subscripts)}]" if array.shape else array.name


class _Smooth(Writer):
    def size(self):
        return self.one_of(*"ABC")

    def variables(self, sizes):
        return [(self.name("i"), size) for size in sizes]

    def some_input(self, scope):
        if self.inputs and self.chance(0.5) and (old := self.one_of(*self.inputs)).type == "f64":
            return old
        sizes = [size for _, size in scope.variables if self.chance(0.7)][-3:]
        self.new_input("f64", self.random.sample(sizes, len(sizes)), _normal)
        return self.inputs[-1]

    def index(self, scope, size):
        """Data, within an axis unless that is empty."""
        used = self.random.sample(scope.variables, min(1, len(scope.variables)))
        name = self.new_input("i64", [s for _, s in used], (0, max(1, self.sizes[size])))
        return f"{name}[{used[0][0]}]" if used else name

    def subscript(self, size, scope):
        """With whether it may be out of range."""
        fitting = [name for name, own in scope.variables if own == size]
        if fitting and self.chance(0.7):
            name = self.one_of(*fitting[-2:])
            return self.one_of(*[name] * 5, f"{size} - 1 - {name}", f"{name} // step"), False
        i, j = (self.one_of(*[name for name, _ in scope.variables] or ["1"]) for _ in "ij")
        shifts = f"{i} + 1", f"{i} - 2", f"{i} + {j} - 1", f"{i} - {j}", f"2 * {i}", f"{i} % 2"
        strides = f"step * {i} + {j} - 1", f"2 * {i} + {j}", f"{i} * {size} + {j}", f"{i} // 2"
        return self.one_of(*shifts, *strides, self.index(scope, size), "0"), True

    def element(self, scope):
        is_local = scope.readable and self.chance(0.6)
        array = self.one_of(*scope.readable[-3:]) if is_local else self.some_input(scope)
        pairs = [self.subscript(size, scope) for size in array.shape]
        text = _at(array, [text for text, _ in pairs])
        if not any(is_outside for _, is_outside in pairs):
            return text
        return (
            f"({text} ?? ({self.element(scope) if self.chance(0.1) else self.one_of(0, 0, 0.3)}))"
        )

    def value(self, scope, depth):
        if depth <= 0 or self.chance(0.15):
            return self.element(scope)
        if self.chance(0.25) and len(scope.variables) < 4:
            return self.reduction(scope, depth)
        a = self.value(scope, depth - 1)
        if self.chance(0.35):
            return self.one_of(*UNARY).replace("_", a)
        b = self.value(scope, depth - 1)
        if self.chance(0.15):
            return f"({a} if {self.test(scope)} else {b})"
        return self.one_of(*BINARY).replace("$", a).replace("#", b)

    def test(self, scope):
        if scope.variables and self.chance(0.5):
            i, j = (self.one_of(*scope.variables)[0] for _ in "ij")
            return self.one_of(f"{i} <= {j}", f"{i} % 2 == 0", f"{i} > 0", f"{i} != {j} + 1")
        return f"{self.element(scope)} {self.one_of('<', '>')} 0.123"

    def clauses(self, variables, scope):
        parts = []
        for at, (name, size) in enumerate(variables):
            outer, text = scope.over(variables[:at]), size
            if self.chance(0.25):
                i, other = self.one_of(*outer.variables or [("1", "")])
                text = self.one_of(
                    *(f"range(1, {size})", f"reversed({size})", f"range(0, {size}, 2)"),
                    *[f"{i} + 1" if other == size else f"min({i}, {size})", f"range({i}, {size})"]
                    * 2,
                    f"range(max({i} - 1, 0), min({i} + 2, {size}))",
                    f"range({self.index(outer, size)}, {size})",
                )
            parts.append(f"{name} in {text}")
        test = f" if {self.test(scope.over(variables))}" if self.chance(0.15) else ""
        return f" for {', '.join(parts)}{test}" if parts else ""

    def reduction(self, scope, depth):
        op = self.one_of(*["sum"] * 5, "prod", "max", "min", "argmax", "taps")
        variables = self.variables([self.size() for _ in range(self.one_of(1, 1, 1, 2))])
        variables = variables[: 1 if op in ("argmax", "taps") else 2]
        term = self.value(scope.over(variables), depth - 1)
        clauses = self.clauses(variables, scope)
        return {
            "sum": f"sum({term}{clauses})",
            "prod": f"prod(tanh({term}){clauses})",
            "argmax": f"argmax({term}{clauses}) * {self.element(scope)}",
            "taps": f"sum(TAPS[{variables[0][0]} % 3] * ({term}){clauses})",
        }.get(op, f"tanh({op}({term}{clauses}))")

    # Statements

    def block(self, scope, depth):
        simple = [self.define, self.define, self.update, self.update, self.scatter, self.whole]
        compound = [self.loop, self.loop, self.sweep, self.parallel, self.tiles, self.branch]
        lines = [] if scope.writable else self.define(scope)
        for _ in range(self.one_of(1, 1, 2, 3)):
            if depth and self.chance(0.4):
                lines += self.one_of(*compound)(scope, depth - 1)
            else:
                lines += self.one_of(*simple)(scope)
        return lines

    def declare(self, scope, shape):
        array = Array(self.name("t"), "f64", tuple(shape))
        line = f"{array} = {self.one_of(0, 0, 0.5, self.element(scope))}"
        scope.readable.append(array)
        scope.writable.append(array)
        return array, line

    def define(self, scope):
        array, line = self.declare(scope, [self.size() for _ in range(self.one_of(0, 1, 1, 2, 2))])
        return [line, self.assignment(array, scope, "=")]

    def assignment(self, array, scope, op, subscript=None, extra=()):
        own = self.variables(array.shape)
        variables, outer = [*own, *extra], scope.without(array)
        inner = outer.over(variables)
        target = _at(array, [subscript(*each, inner) if subscript else each[0] for each in own])
        value = self.value(inner, self.one_of(1, 1, 2, 2, 3))
        if self.chance(0.3) and (op == "=" or not (extra or subscript)):
            value = self.one_of(*BINARY).replace("$", target).replace("#", value)
        value = f"tanh({value})" if scope.variables or op == "*=" else value
        return f"{target} {op} {value}{self.clauses(variables, outer)}"

    def operator(self):
        return self.one_of("=", "=", "+=", "+=", "-=", "*=", "max=", "min=")

    def update(self, scope, subscript=None):
        extra = self.variables([self.size()] * self.one_of(0, 0, 1))
        array = self.one_of(*scope.writable[-3:])
        return [self.assignment(array, scope, self.operator(), subscript, extra)]

    def scatter(self, scope):
        def subscript(name, size, inner):
            own = replace(inner, variables=((name, size),))
            return self.one_of(name, self.index(own, size), f"{name} // 2", f"{size} - 1 - {name}")

        return self.update(scope, subscript)

    def whole(self, scope):
        """Swaps, calls and views."""
        if not (rows := [each for each in scope.writable if len(each.shape) == 1]):
            return self.define(scope)
        first = self.one_of(*rows)
        other, line = self.declare(scope, first.shape)
        a, b, size = first.name, other.name, first.shape[0]
        choices = f"{a}, {b} = {b}, {a}", f"{b} = unit({a})", f"{b} = {a}[::-1]"
        shift = f"if {size} > 0: {a}[1:] = {a}[: {size} - 1]"
        return [line, self.one_of(*choices, shift)]

    def loop(self, scope, depth):
        ((name, size),) = variables = self.variables([self.size()])
        inner = scope.block(variables)
        body = self.block(inner, depth)
        if self.chance(0.25):
            jump = f"if {self.test(inner)}: {self.one_of('break', 'break', 'continue')}"
            body = [*body, jump, *self.update(inner)]
        if self.chance(0.15) and "continue" not in "".join(body):
            head = [f"{name} = 0", f"while {name} < {size} and {self.test(inner)}:"]
            return [*head, *indented([*body, f"{name} += 1"])]
        return [f"{self.clauses(variables, scope).strip()}:", *indented(body)]

    def sweep(self, scope, _):
        """A recurrence through the elements of a buffer."""
        array, lines = self.one_of(*scope.writable), []
        if not array.shape:
            array, *lines = self.declare(scope, [self.size()])
        first, *others = variables = self.variables(array.shape)
        names, inner = [name for name, _ in variables], scope.without(array).over(variables)
        before = _at(array, [f"{names[0]} {self.one_of('- 1', '- 1', '+ 1', '- 2')}", *names[1:]])
        value = self.one_of(*BINARY).replace("$", f"({before} ?? 0.2)")
        value = value.replace("#", self.value(inner, 1))
        step = f"{_at(array, names)} {self.operator()} tanh({value})"
        clauses = self.clauses(others, scope.without(array).over([first]))
        return [*lines, f"for {first[0]} in {first[1]}:", f"    {step}{clauses}"]

    def parallel(self, scope, depth):
        ((name, size),) = variables = self.variables([self.size()])
        inner, lines = scope.block(variables, writable=[]), []
        owned, *lines[:] = self.declare(scope, [size])
        shared, line = self.declare(scope, [])
        inner = inner.without(owned).without(shared)
        body = self.block(inner, depth)
        body.append(f"{owned.name}[{name}] {self.operator()} {self.value(inner, 1)}")
        body.append(f"{shared.name} {self.one_of('+=', '+=', 'max=')} {self.value(inner, 1)}")
        return [*lines, line, f"parallel {name} in {size}:", *indented(body)]

    def tiles(self, scope, _):
        """In sequence, a running total passes from tile to tile."""
        tile, part, size = self.name("r"), self.name("t"), self.size()
        ((i, _),) = variables = self.variables([size])
        inner = scope.block(variables)
        value, other = self.value(inner, 2), self.value(inner, 1)
        result, first = self.declare(scope, [size])
        total, second = self.declare(scope, [])
        word, option = self.one_of("parallel", "for"), self.one_of("", ", size=2", ", align=2")
        body = [f"{part}[{i}] = f64({value}) for {i} in {tile}"]
        if word == "for" and self.chance(0.7):
            step = f"{total.name} = tanh({total.name} + {part}[{i}])"
            body.append(f"for {i} in {tile}: {step}; {result.name}[{i}] = {total.name}")
        else:
            body.append(f"{result.name}[{i}] = sin({part}[{i}]) * ({other}) for {i} in {tile}")
            body.append(f"{total.name} += sum({part}[{i}] ** 2 for {i} in {tile})")
        return [first, second, f"{word} {tile} in tiles({size}{option}):", *indented(body)]

    def branch(self, scope, depth):
        lines = [f"if {self.test(scope)}:", *indented(self.block(scope.block(), depth))]
        return lines + ["else:", *indented(self.block(scope.block(), depth))] * self.chance(0.5)

    def results(self, scope):
        lines = []
        for array in scope.writable[-3:]:
            output = self.add_output(replace(array, name=self.name("y")))
            variables = self.variables(array.shape)
            names = [name for name, _ in variables]
            other = self.value(scope.over(variables), 0)
            lines.append(f"{_at(output, names)} = {_at(array, names)} * (1 + sin({other}))")
        return lines
