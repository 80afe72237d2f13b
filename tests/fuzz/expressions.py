"""Random expressions. Inputs are made up as they are needed.

Every float is a whole number, and the terms of a sum are kept small. So sums are exact in any
order, and compiled code must give just the numbers that the reference gives.
"""

import math

from tests.fuzz.model import EXACT, TYPES, Range, Value, Variable, wide
from tests.fuzz.writer import Writer

MAX_POINTS = 400_000
RARE_TYPES = ["u16", "u32", "u64", "f8e4m3", "f8e5m2"]
INVERSES = [
    *("log2(exp2(_))", "log1p(expm1(_))", "tan(atan(_))", "cbrt(_ ** 3)", "hypot(3 * _, 4 * _)"),
    *("4 * sin(asin(_ / 4))", "4 * cos(acos(_ / 4))", "log(sinh(_) + cosh(_))", "tan(atan2(_, 1))"),
    *("erfc(_) + erf(_)", "softplus(_) - softplus(-_)", "sigmoid(_) + sigmoid(-_)"),
]
SIZES = [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 49, 64, 70, 129, 300, 1025, 2100]

HELPERS = """\
TABLE = [[1, 0, -2], [0, 3, 1], [-1, 2, 0]]

def pick(a, b):
    if a > b:
        return a - 1
    return b

def steps(start, limit):
    n = 0
    while start + n < limit and n < 5:
        n += 1
    return n

def middle(a, b, c):
    t: f64[3]
    t[0], t[1], t[2] = f64(a), f64(b), f64(c)
    return max(min(t[n], t[(n + 1) % 3]) for n in 3)

"""


class Expressions(Writer):
    def __init__(self, random, is_large):
        sizes = {name: random.choice(SIZES) for name in "ABCD"}
        super().__init__(random, sizes | {"E": random.choice([2, 3, 5])})
        self.is_large, self.open_sizes = is_large, list("ABCD") * is_large
        """The sizes of a large program get their values when they are first used."""
        self.most_points = 10 * MAX_POINTS if is_large else MAX_POINTS
        self.most_elements = self.most_points // (2 if is_large else 10)
        self.plain = random.choice([0.7, 0.95] if is_large else [0.3, 0.7, 0.95])
        """How often the ordinary choice is made."""
        self.types = random.choice([TYPES, TYPES, ["f32"], [random.choice(TYPES)]])

    def some_range(self, most, *, is_last=False):
        """In a large program, the last axis of a statement takes most of the room that is left."""
        if self.open_sizes and most >= 4:
            power = 1 if is_last else self.one_of(0.15, 0.3, 0.5, 0.5, 0.7, 0.85)
            name, count = self.open_sizes.pop(), int(most**power * self.random.uniform(0.4, 1)) + 1
            self.sizes[name] = self.one_of(count, count, 2 ** (count.bit_length() - 1))
            return Range(name, name, self.sizes[name])
        ranges = [Range(n, n, size) for n, size in self.sizes.items() if n not in self.open_sizes]
        ranges = [r for r in ranges if r.count <= most]
        return self.random.choice(ranges or [Range("1", "1", 1)])

    def some_variables(self, scope, number, most=None):
        variables = []
        for at in range(number):
            room = (most or self.most_points) // scope.over(variables).points
            axis = self.some_range(room, is_last=at == number - 1)
            variables.append(Variable(self.name("i"), axis))
        return variables

    def summed_variables(self, scope, number):
        """For a contraction, which may have many points but not too many terms to be exact."""
        return self.some_variables(scope, number, min(30 * MAX_POINTS, scope.points * EXACT // 16))

    def clauses(self, variables, scope):
        """Whole ranges mostly, but also parts, reversals, triangles, data and filters."""
        parts = []
        for number, variable in enumerate(variables):
            text, outer = variable.range.text, scope.over(variables[:number])
            if text == variable.range.size and not self.chance(self.plain**0.5):
                data = self.index_input(outer, variable.range.count + 1)
                text = self.one_of(
                    f"range(1, {text})",
                    f"range(0, {text}, 2)",
                    f"reversed({text})",
                    self.dependent_range(variable.range, outer.variables),
                    self.dependent_range(variable.range, outer.variables),
                    f"range({data}, {text})",
                    data,
                )
            parts.append(f"{variable.name} in {text}")
        if not self.chance(self.plain**0.5):
            parts[-1] += f" if {self.test(scope.over(variables), 1)}"
        return "for " + ", ".join(parts)

    def dependent_range(self, axis, variables):
        """A part of an axis that moves with one of the variables: a prefix, a suffix or a band."""
        if not variables:
            return axis.size
        other, width = self.random.choice(variables), self.one_of(1, 2, 2, 3, 7, 40, "E")
        i, size = other.name, axis.size
        after = f"{i} + 1" if other.range.size == size else f"min({i} + 1, {size})"
        return self.one_of(
            after,
            f"min({i}, {size})",
            f"range({i}, {size})",
            f"range({i} + 1, {size})",
            f"range({i}, min({i} + {width} + 1, {size}))",
            f"range(max({i} - {width}, 0), {after})",
            f"range(max({i} - {width}, 0), min({i} + {width} + 1, {size}))",
            f"range({i} // 8 * 8, min({i} // 8 * 8 + 8, {size}))",
        )

    # Elements

    def index_input(self, scope, stop, start=0):
        used = self.random.sample(scope.variables, min(len(scope.variables), self.one_of(1, 1, 2)))
        type = self.one_of(
            "i32",
            "i64",
            "i16" if stop < 2**15 else "i32",
            "u8" if start == 0 and stop < 256 else "i32",
        )
        name = self.new_input(type, [v.range.size for v in used], (start, max(1, stop)))
        return f"{name}[{', '.join(v.name for v in used)}]" if used else name

    def computed_index(self, axis, scope):
        """Arithmetic on data that stays inside an axis, unless that is empty."""
        i = self.random.choice([v.name for v in scope.variables] or ["1"])
        data, size = self.index_input(scope, min(axis.count + 3, 30_000), -3), axis.size
        return self.one_of(
            f"min(max({data}, 0), {size} - 1)",
            f"({data} * E + {i}) % {size}",
            f"min(abs({data} - {i}) >> 1, {size} - 1)",
            f"min(i32(abs(f32({data})) * 0.75), {size} - 1)",
        )

    def subscript(self, axis, scope):
        """A subscript for an axis, and whether it may fall outside. None if there is none."""
        fitting = [v.name for v in scope.variables if v.fits(axis)]
        if fitting and (axis.text != axis.size or self.chance(self.plain**0.5)):
            return self.random.choice(fitting[-2:]), False
        if axis.text != axis.size:
            return None
        i, j = (self.random.choice([v.name for v in scope.variables] or ["1"]) for _ in "ij")
        if axis.count and self.chance(0.4):
            choices = [self.index_input(scope, axis.count), f"({i} + {j}) % {axis.size}", "0"]
            choices.append(self.computed_index(axis, scope))
            return self.one_of(*choices, *(f"{axis.size} - 1 - {v}" for v in fitting)), False
        data = self.index_input(scope, axis.count + 2, -2)
        return self.one_of(f"{i} + 1", f"{i} + {j} - 1", f"2 * {i} - {j}", f"{i} // 2", data), True

    def element(self, tensor, scope, depth):
        subscripts = [self.subscript(axis, scope) for axis in tensor.axes]
        if None in subscripts:
            return None
        text = tensor.at(text for text, _ in subscripts)
        outside = any(outside for _, outside in subscripts)
        return self.guarded(Value(text, tensor.bound), tensor.type, outside, scope, depth)

    def guarded(self, element, type, outside, scope, depth):
        if not outside or self.chance(0.01):
            return element
        if type == "bool" or self.chance(0.8):
            return Value(f"({element} ?? {'False' if type == 'bool' else 0})", element.bound)
        other = self.value(wide(type), scope, depth - 1)
        return Value(f"({element} ?? ({other}))", max(element.bound, other.bound))

    def input_element(self, type, scope, depth, variables=None):
        if variables is None:
            variables = [v for v in scope.variables if self.chance(0.7)][-4:]
        variables = self.random.sample(variables, len(variables))
        subscripts, shape, outside = [], [], False
        while variables:
            first = variables.pop()
            text, extent = first.name, first.range.size
            if variables and not self.chance(self.plain**0.5):
                second, step = variables.pop(), self.one_of(1, 1, 2, 3)
                text = f"{step} * {text} + {second.name}"
                extent = f"{step} * {extent} + {second.range.size}"
                if self.chance(0.5):
                    text, extent, outside = f"{text} - 1", first.range.size, True
            elif not self.chance(self.plain**0.5):
                text, extent = self.one_of(
                    (f"{extent} - 1 - {text}", extent),
                    (f"2 * {text} + 1", f"2 * {extent}"),
                    (f"{text} // 3", extent),
                    (self.index_input(scope, 11), "11"),
                )
            subscripts.append(text)
            shape.append(extent)
        name = self.new_input(type, shape, (0, 4) if type[0] == "u" else (-3, 4))
        text = f"{name}[{', '.join(subscripts)}]" if shape else name
        return self.guarded(Value(text, 3), type, outside, scope, depth)

    def leaf(self, type, scope, depth):
        if scope.variables and not self.chance(self.plain**0.2):
            variable = self.random.choice(scope.variables)
            return Value(f"{type}({variable.name})", variable.range.count)
        if scope.readable and self.chance(0.6):
            tensor = self.random.choice(scope.readable[-3:])
            if value := self.element(tensor, scope, depth):
                return converted(value, tensor.type, type)
        stored = self.random.choice(RARE_TYPES if self.chance(0.1) else self.types)
        return converted(self.input_element(stored, scope, depth), stored, type)

    # Arithmetic

    def value(self, type, scope, depth):
        if depth <= 0 or self.chance(0.15):
            return self.leaf(type, scope, depth)
        if self.chance(0.3):
            return self.reduction(type, scope, depth)
        a = self.value(type, scope, depth - 1)
        if self.chance(0.25):
            return (self.unary if self.chance(0.7) else self.function)(a, type, scope)
        b = self.value(type, scope, depth - 1)
        larger = max(a.bound, b.bound)
        if self.chance(self.plain):
            return self.one_of(
                Value(f"({a} + {b})", a.bound + b.bound),
                Value(f"({a} - {b})", a.bound + b.bound),
                Value(f"{a.within(999)} * {b.within(999)}", min(a.bound, 999) * min(b.bound, 999)),
                Value(f"{self.one_of('min', 'max')}({a}, {b})", larger),
            )
        if self.chance(0.5):
            return Value(f"({a} if {self.test(scope, depth - 1)} else {b})", larger)
        return self.one_of(
            Value(f"pick({a}, {b})", larger + 1),
            Value(f"{type}(steps({a}, {b}))", 5),
            Value(f"{type}(middle({a.within(999)}, {b.within(999)}, 1))", 999),
            Value(f"(({a}) {self.one_of('//', '%')} ({b}) if {b} != 0 else 1)", larger + 1),
        )

    def unary(self, a, type, scope):
        i = self.random.choice([v.name for v in scope.variables] or ["1"])
        return self.one_of(
            Value(f"-({a})", a.bound),
            Value(f"abs({a})", a.bound),
            Value(f"max({a}, 0)", a.bound),
            Value(f"({a} + shift)", a.bound + 20),
            Value(f"({a} + pad[{i} % 2])", a.bound + 20),
            Value(f"({a} + {type}(gain))", a.bound + 2),
            Value(f"({a} + TABLE[{i} % 3, 1])", a.bound + 3),
            Value(f"{type}({self.one_of('i8', 'u8', 'i32')}({a}))", max(255, a.bound)),
            Value(f"floor({a} / 2)" if "f" in type else f"({a} >> 1)", a.bound * 2),
        )

    def function(self, a, type, scope):
        """Approximate functions are undone by their inverses, and the result is rounded."""
        i = self.random.choice([v.name for v in scope.variables] or ["1"])
        x = f"{self.one_of('f32', 'f64')}({a.within(3)})"
        small = self.one_of(
            *(f"round({text})".replace("_", x) for text in INVERSES),
            f"{self.one_of('f8e4m3', 'f8e5m2')}({x} * 3)",
            f"copysign(trunc({x} * 1.5), {i} - 2.5)",
            f"floor(random(shift, {i}) * 9)",
            f"popcount(u16({i}))",
            f"clamp({x}, -1, 2) + sign({x})",
        )
        return Value(f"{type}({small})", 16)

    def test(self, scope, depth):
        if depth > 0 and self.chance(0.3):
            left, right = self.test(scope, depth - 1), self.test(scope, depth - 1)
            return f"({left} {self.one_of('and', 'or', 'and not')} {right})"
        relation = self.one_of("<", ">", "<=", "==", "!=", ">=")
        if scope.variables and self.chance(0.4):
            i, j = (self.random.choice(scope.variables).name for _ in "ij")
            return self.one_of(f"{i} {relation} {j} + 1", f"{i} % 3 {relation} 1", f"{i} >= 4")
        type = wide(self.random.choice(self.types))
        return f"{self.value(type, scope, depth - 1)} {relation} {self.one_of(0, 0, 1)}"

    def reduction(self, type, scope, depth):
        op = self.one_of(*["sum"] * 6, "table", "prod", "max", "min", "argmax", "argmin", "any")
        variables = self.some_variables(scope, 1 if "arg" in op else self.one_of(1, 1, 2))
        if op == "table":
            variables = [Variable(self.name("i"), Range("3", "3", 3)) for _ in "ij"]
        inner, clauses = scope.over(variables), self.clauses(variables, scope)
        if op == "any":
            op = self.one_of("any", "all")
            return Value(f"{type}({op}({self.test(inner, depth - 1)} {clauses}))", 1)
        term, terms = self.value(type, inner, depth - 1), inner.points // scope.points
        match op:
            case "table":
                entry, term = f"TABLE[{variables[0].name}, {variables[1].name}]", term.within(999)
                return Value(f"sum({entry} * ({term}) {clauses})", 27 * term.bound)
            case "sum":
                term = term.within(EXACT / terms)
                total = Value(f"sum({term} {clauses})", terms * term.bound)
                return total if self.chance(self.plain**0.3) else self.under_test(total, scope)
            case "prod":
                return Value(f"prod(min(max({term}, -1), 1) {clauses})", 1)
            case "argmax" | "argmin":
                return Value(f"{type}({op}({term} {clauses}))", terms)
        return Value(f"{op}({term} {clauses})", math.inf)

    def under_test(self, value, scope):
        """A value that is computed only where a test holds."""
        test = self.test(scope, 0)
        text = self.one_of(f"{value} if {test} else 0", f"1 if {test} else {value}")
        return Value(f"({text})", value.bound + 1)

    def contraction(self, type, scope, scale=None):
        """A sum of products that reuses both factors, large enough to be packed and blocked."""
        summed = self.summed_variables(scope, self.one_of(1, 1, 2))
        inner, stored = scope.over(summed), self.random.choice(self.types)
        sides = [self.one_of(0, 1, 0, 1, 2) for _ in scope.variables]
        factors = []
        for side in (0, 1):
            own = [v for v, s in zip(scope.variables, sides, strict=True) if s in (side, 2)]
            factor = self.input_element(stored, inner, 0, own[-2:] + summed)
            factors.append(converted(factor, stored, type).within(3))
        ranges = [v.range.text for v in summed]
        if self.chance(0.2):
            ranges[0] = self.dependent_range(summed[0].range, scope.variables)
        clauses = ", ".join(f"{v.name} in {r}" for v, r in zip(summed, ranges, strict=True))
        left = f"({factors[0]} + {scale})" if scale and self.chance(0.5) else factors[0]
        right = f"({factors[1]} * abs({scale}))" if scale and self.chance(0.5) else factors[1]
        return Value(f"sum({left} * {right} for {clauses})", 54 * inner.points)


def converted(value, source, type):
    if wide(source) == type and source != "bool":
        return value
    return Value(f"{type}({value})", value.bound)
