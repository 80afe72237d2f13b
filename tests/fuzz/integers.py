"""Random integer programs on extreme values, which `exact.py` can also run.

Kachel computes integers in the narrowest lanes that give the exact result. These programs try to
make it choose too narrow a lane.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tests.fuzz import exact
from tests.fuzz.model import Array
from tests.fuzz.writer import Writer, indented

MAX_POINTS = 25_000
TYPES = ["u8", "i8", "i16", "i32", "i64", "u16", "u32", "u64"]
WORDS = ("i32", "u32")
SMALL = [0, 1, 1, 2, 3, 5, 7, 16, 100, -1, -3]
EDGES = [127, 128, 255, 256, -128, 32767, 32768, 65535, -32768, 2**31 - 1, -(2**31), 2**32 - 1]
HUGE = [3_000_000_000, 2**40 + 1, 2**63 - 1]


def integer_program(random):
    writer = _Integers(random)
    kinds = [*[writer.assignment] * 3, writer.update, writer.update, writer.scan, writer.scan]
    kinds.append(writer.buffer)
    lines = [line for _ in range(writer.one_of(1, 2, 2, 3)) for line in random.choice(kinds)()]
    attributes = {"cap": random.choice(SMALL + EDGES + HUGE), "bits": random.randrange(10)}
    oracle = partial(exact.run, lines, writer.sizes, list(writer.outputs), writer.locals)
    return writer.program(lines, attributes, oracle=oracle)


def extremes(type, style):
    """Draws an array: all one limit of the type, only special values, or any values too."""
    low, high = exact.limits(type)
    special = [low, low, low + 1, max(low, -1), 0, 1, high // 2 + 1, high - 1, high, high]
    special = np.array(special, "i8" if low else "u8")

    def draw(numbers, shape):
        if style == "one limit":
            return np.full(shape, numbers.choice(special[[0 if low else -1, -1]]))
        values = numbers.choice(special, shape)
        others = numbers.integers(low, high, shape, special.dtype, endpoint=True)
        return (
            values if style == "special" else np.where(numbers.random(shape) < 0.6, others, values)
        )

    return draw


@dataclass(frozen=True)
class Term:
    text: str
    is_word: bool = False
    """Whether it may be typed `i32` or `u32`. Arithmetic on two such terms wraps at 32 bits."""

    def __str__(self):
        return self.text


@dataclass(frozen=True)
class Place:
    """Where an expression stands."""

    variables: tuple[tuple[str, str], ...] = ()
    """Each with the size that it runs over."""
    scalars: tuple[Term, ...] = ()

    def over(self, *variables):
        return replace(self, variables=(*self.variables, *variables))


def _typed(text, type):
    """A `u64` is made signed, as it would make all that it meets unsigned."""
    return Term(f"i64({text})") if type == "u64" else Term(text, type in WORDS)


def _cast(type, term):
    return _typed(f"{type}({term})", type)


def _arithmetic(text, *operands):
    """Where 32 bits may overflow, a cast says so. Then the oracle needs no rule for types."""
    return _cast("i32", text) if all(x.is_word for x in operands) else Term(f"({text})")


def _clauses(variables):
    return " ".join(f"for {name} in range({size})" for name, size in variables)


class _Integers(Writer):
    def __init__(self, random):
        choices = {"A": [1, 3, 9, 17], "B": [5, 16, 33, 70, 129], "K": [2, 3, 9, 40, 131, 300]}
        super().__init__(random, {name: random.choice(sizes) for name, sizes in choices.items()})
        signed = ["i8"], ["i16"], TYPES[:2], TYPES[:3], TYPES[:4], TYPES[:5]
        self.types = self.one_of(*signed, ["u8"], ["u16"], ["u32"], TYPES[5:], TYPES)
        self.literals = self.one_of(SMALL, SMALL + EDGES, SMALL + EDGES + HUGE)
        self.style = self.one_of("one limit", "special", "any", "any")
        self.locals = []
        self.finished = []
        """The integer outputs that later statements can read."""

    def variables(self, sizes):
        return [(self.name("i"), size) for size in sizes]

    def literal(self):
        value = self.random.choice(self.literals)
        return Term(f"({value})" if value < 0 else str(value))

    # Expressions

    def array(self, shape):
        known = [each for each in (*self.inputs, *self.finished) if each.shape == shape]
        if known and self.chance(0.4):
            return self.random.choice(known)
        type = self.random.choice(self.types)
        self.new_input(type, shape, extremes(type, self.style))
        return self.inputs[-1]

    def element(self, variables):
        array = self.array(tuple(size for _, size in variables))
        at, default = [name for name, _ in variables], ""
        if at and self.chance(0.15):
            at[-1], default = f"{at[-1]} + {self.one_of(-1, 1, 2)}", f" ?? {self.literal()}"
        text = f"{array.name}[{', '.join(at)}]" if at else array.name
        return _typed(f"({text}{default})" if default else text, array.type)

    def leaf(self, place):
        if place.scalars and self.chance(0.4):
            return self.random.choice(place.scalars)
        if self.chance(0.1):
            return Term(self.one_of("cap", *self.sizes, *(name for name, _ in place.variables)))
        return self.element([v for v in place.variables if self.chance(0.85)][-3:])

    def term(self, place, depth):
        if depth <= 0:
            return self.leaf(place)
        kinds = [*[self.binary] * 5, self.unary, self.unary, self.division, self.shift]
        kinds += [self.choice, self.reduction, self.unsigned, self.function]
        return self.random.choice(kinds)(place, depth - 1)

    def operand(self, place, depth):
        return self.literal() if self.chance(0.3) else self.term(place, self.one_of(0, depth))

    def binary(self, place, depth):
        a, b = self.random.sample([self.term(place, depth), self.operand(place, depth)], 2)
        op = self.one_of("+", "+", "-", "-", "*", "*", "*", "&", "|", "^", "min", "max")
        return _arithmetic(f"{op}({a}, {b})" if op.isalpha() else f"{a} {op} {b}", a, b)

    def unary(self, place, depth):
        a, (low, high) = self.term(place, depth), exact.limits(self.one_of(*TYPES[:4]))
        table = self.array(("256",))
        return self.one_of(
            _arithmetic(f"-{a}", a),
            _arithmetic(f"abs({a})", a),
            _arithmetic(f"abs({a})", a),
            _arithmetic(f"~{a}", a),
            Term(f"({a} ** {self.one_of(2, 2, 3)})"),
            Term(f"min(max({a}, {low}), {high})"),
            _typed(f"{table.name}[{self.one_of(f'u8({a})', f'{a} & 255')}]", table.type),
            Term(f"i64({self.one_of('f32', 'f64')}({a}) * 0.5)"),
            _cast(self.one_of(*TYPES), a),
            _cast(self.one_of(*TYPES), a),
        )

    def unsigned(self, place, depth):
        """Arithmetic within one unsigned type."""
        type = self.one_of("u32", "u64")
        a, b = f"{type}({self.term(place, depth)})", f"{type}({self.operand(place, depth)})"
        choices = [f"{a} {op} {b}" for op in ("+", "-", "*", "<", ">=", ">>", "<<")]
        choices += [f"{a} {op} {type}({b} | 1)" for op in ("//", "%")]
        choices += [f"min({a}, {b})", f"max({a}, {b})", f"{a} >> 29", f"~{a}"]
        choices.append(f"{self.one_of('f32', 'f64')}({a}) * 0.25")
        if k := self.room_for_loop(place):
            op = self.one_of("max", "min", "argmax")
            choices += [f"{op}({type}({self.term(place.over(k), 0)}) {_clauses([k])})"] * 3
        return _cast(type, self.random.choice(choices))

    def function(self, place, depth):
        a, b, type = self.term(place, depth), self.operand(place, 0), self.one_of(*TYPES)
        return self.one_of(
            Term(f"{self.one_of('popcount', 'clz')}({type}({a}))"),
            Term(f"{self.one_of('popcount', 'clz')}(i64({a}))"),
            Term(f"sign({a})", a.is_word),
            Term(f"clamp({a}, {b}, {self.literal()})"),
            Term(f"i64(random({a}, {b}) * 1024)"),
        )

    def division(self, place, depth):
        a, b, op = self.term(place, depth), self.term(place, 0), self.one_of("//", "%")
        if self.chance(0.6):
            divisor = self.one_of(*filter(None, self.literals), 9, 255, "K", "(bits + 1)")
            return Term(f"({a} {op} {divisor})")
        if self.chance(0.5):
            return Term(f"({a} {op} ({b} | 1))")
        return Term(f"({_arithmetic(f'{a} {op} {b}', a, b)} if {b} != 0 else 0)")

    def shift(self, place, depth):
        a, b, op = self.term(place, depth), self.term(place, 0), self.one_of("<<", ">>", ">>")
        if self.chance(0.15):
            return _arithmetic(f"{a} {op} {b}", a, b)
        masked = f"({b} & {self.one_of(7, 15, 31, 63)})"
        return Term(
            f"({a} {op} {self.one_of(1, 2, 4, 7, 8, 15, 16, 31, 32, 'bits', masked, masked)})"
        )

    def test(self, place, depth):
        relation = self.one_of("<", "<=", ">", ">=", "==", "!=")
        return f"{self.term(place, depth)} {relation} {self.operand(place, depth)}"

    def choice(self, place, depth):
        test, a = self.test(place, self.one_of(0, depth)), self.term(place, depth)
        if self.chance(0.25):
            return Term(f"(({test}) {self.one_of('*', '+')} {a})")
        b = self.operand(place, depth)
        return Term(f"({a} if {test} else {b})", a.is_word and b.is_word)

    def room_for_loop(self, place):
        """A new variable, over a size that the oracle has time for."""
        points = math.prod(self.sizes[size] for _, size in place.variables)
        sizes = [size for size in "KKBA" if points * self.sizes[size] <= MAX_POINTS]
        return self.variables([self.random.choice(sizes[:3])])[0] if sizes else None

    def reduction(self, place, depth):
        if not (k := self.room_for_loop(place)):
            return self.binary(place, depth)
        inner, clause = place.over(k), _clauses([k])
        if self.chance(0.3):
            left, right = (
                self.element([*place.variables[:1], k]),
                self.element([k, *place.variables[1:]]),
            )
            return Term(f"sum({_arithmetic(f'{left} * {right}', left, right)} {clause})")
        a = self.term(inner, depth)
        op = self.one_of("sum", "sum", "sum", "sum", "prod", "max", "min", "argmax", "argmin")
        if op in ("sum", "prod") and self.chance(0.2):
            clause += f" if {self.test(inner, 0)}"
        return Term(f"{op}({a} {clause})", a.is_word and op in ("max", "min"))

    # Statements

    def output(self, shape, types=TYPES):
        type = self.random.choice(self.one_of(types, self.types))
        return self.add_output(Array(self.name("y"), type, tuple(shape)))

    def target(self, variables, types=TYPES):
        output = self.output([size for _, size in variables], types)
        at = ", ".join(name for name, _ in variables)
        return output, f"{output.name}[{at}]" if at else output.name

    def assignment(self):
        variables = self.variables(self.one_of("B", "AB", "AB", "AB", "K", ""))
        place = Place().over(*variables)
        if self.chance(0.3) or not variables:
            value = self.reduction(place, self.one_of(0, 1, 2))
        else:
            value = self.term(place, self.one_of(1, 2, 3, 4))
        output, target = self.target(variables, [*TYPES, "f32", "f64"])
        if "f" in output.type:
            value = self.one_of(f"{output.type}({value})", f"{output.type}({value} / 4)")
        elif variables and self.chance(0.15):
            target, value = (
                f"{target}, {self.target(variables)[1]}",
                f"{value}, {self.term(place, 1)}",
            )
        else:
            self.finished.append(output)
        return [f"{target} = {value} {_clauses(variables)}".strip()]

    def buffer(self):
        """One of 64 bits, which the compiler may store in fewer."""
        variables = self.variables(self.one_of("B", "AB"))
        place, clauses = Place().over(*variables), _clauses(variables)
        buffer = Array(self.name("t"), "i64", tuple(size for _, size in variables))
        self.locals.append(buffer)
        element = f"{buffer.name}[{', '.join(name for name, _ in variables)}]"
        lines = [f"{element} = {self.term(place, self.one_of(0, 1, 2))} + 0 {clauses}"]
        if self.chance(0.3):
            lines.append(f"{element} {self.updated('i64', place)} {clauses}")
        place = replace(place, scalars=(Term(f"({element[:-1]} + 1] ?? {self.literal()})"),))
        value = f"{element} {self.one_of('+', '^', '>> 4 ^')} {self.term(place, 1)}"
        return [*lines, f"{self.target(variables)[1]} = {value} {clauses}"]

    def updated(self, type, place):
        """An operator and a value. A value that is compared has the target's type."""
        op = self.one_of("+=", "+=", "+=", "-=", "*=", "^=", "|=", "&=", "max=", "max=", "min=")
        value = self.term(place, self.one_of(0, 1, 1, 2))
        return f"{op} {f'{type}({value})' if op[0] == 'm' else value}"

    def update(self):
        variables = self.variables(self.one_of("B", "B", "AB", ""))
        place = Place().over(*variables)
        inner = place.over(*filter(None, [self.room_for_loop(place)]))
        if self.chance(0.25):
            output = self.output(["256"])
            target, first = f"{output.name}[u8({self.term(inner, self.one_of(0, 1))})]", []
        else:
            output, target = self.target(variables)
            first = [f"{target} = {self.leaf(place)} {_clauses(variables)}".strip()]
        update = f"{target} {self.updated(output.type, inner)} {_clauses(inner.variables)}"
        self.finished.append(output)
        return [*first, update]

    def scan(self):
        """Scalars that a loop carries."""
        row, k = self.variables(self.one_of("AK", "BK" if self.sizes["K"] < 100 else "AK"))
        outer, lines, scalars = Place().over(row), [], []
        for _ in range(self.one_of(1, 1, 2)):
            first = self.operand(outer, 0)
            is_declared = first.is_word or self.chance(0.3)
            scalars.append(Array(self.name("s"), self.one_of(*TYPES) if is_declared else "i64", ()))
            lines.append(f"{scalars[-1] if is_declared else scalars[-1].name} = {first}")
        self.locals += scalars
        outer = replace(outer, scalars=tuple(_typed(s.name, s.type) for s in scalars))
        inner, body = outer.over(k), []
        for scalar in scalars:
            value = self.term(inner, self.one_of(1, 2, 2))
            mixed = f"({_typed(scalar.name, scalar.type)} * {self.literal()} + {self.leaf(inner)})"
            step = self.one_of(
                *[self.updated(scalar.type, inner)] * 2,
                f"= {value}",
                f"= {mixed} {self.one_of('& 255', '& 65535', '% 251', '% 65521', '>> 4', '// 3')}",
            )
            guard = f"if {self.test(inner, 0)}: " if self.chance(0.25) else ""
            body.append(f"{guard}{scalar.name} {step}")
        if len(scalars) == 2 and self.chance(0.4):
            s, t = (scalar.name for scalar in scalars)
            body.append(f"{s}, {t} = {inner.scalars[1]}, {self.term(inner, 1)}")
        if self.chance(0.3):
            body.append(f"{self.target([row, k])[1]} = {self.one_of(*inner.scalars)}")
        if self.chance(0.15):
            body.append(f"if {self.test(inner, 0)}: break")
        if self.chance(0.2):  # Its number of trips is unknown to the compiler.
            body = [f"{k[0]} += 1", *body]
            lines += [f"{k[0]} = -1", f"while {k[0]} + 1 < {k[1]}:", *indented(body)]
        else:
            lines += [f"{_clauses([k])}:", *indented(body)]
        lines += [
            f"{self.target([row])[1]} = {s}{self.one_of('', '', ' >> 8')}" for s in outer.scalars
        ]
        return [f"{self.one_of('parallel', 'for')} {row[0]} in range({row[1]}):", *indented(lines)]
