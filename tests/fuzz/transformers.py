"""Random spellings of a softmax with what it weights, and of a product with narrow weights.

The evaluator is the oracle, within a margin. Stray statements often make the fusion illegal.
"""

import re
from dataclasses import replace

import numpy as np

import kachel
from tests.fuzz.model import Array, Expected
from tests.fuzz.writer import Writer, indented

MASKS = [
    "j <= i",
    "j < i",
    "not j > i + 3",
    "i - 20 < j and j <= i",
    "abs(i - j) <= 9",
    "not (j > i or j < i - 40)",
    "j // 16 <= i // 16",
    "j >= i",
    "j < {lengths}[h]",
    "j <= i + {lengths}[h] - M",
    "{flags}[h, j]",
    "{flags}[h, j] and j <= i",
    "(i + j) % 3 != 0",
]
RANGES = ["min(i + 1, N)", "range(max(0, i - 30), min(i, N))", "range(i, N)", "{lengths}[h]"]


def _with_evaluator(program, margin):
    def oracle(arguments):
        try:
            results = kachel.compile(program.source).reference(**arguments)
        except IndexError:
            return None
        results = results if isinstance(results, tuple) else (results,)
        largest = max(abs(y[np.isfinite(y)]).max(initial=1) for y in map(np.atleast_1d, results))
        return Expected(results, margin * largest)

    return replace(program, oracle=oracle)


def _floats(spoilers=()):
    """Normal values, sometimes with one of `spoilers`."""

    def values(numbers, shape):
        array = numbers.standard_normal(shape)
        if array.size and spoilers and numbers.random() < 0.15:
            array.flat[numbers.integers(array.size)] = numbers.choice(spoilers)
        return array

    return values


def softmax_program(random):
    choices = {
        "H": [1, 2, 3],
        "M": [1, 3, 16, 37, 70],
        "N": [0, 1, 37, 64, 150, 300],
        "D": [1, 8, 19],
    }
    writer = _SoftmaxWriter(random, {name: random.choice(each) for name, each in choices.items()})
    lines = [*writer.scores(), *writer.uses()]
    if writer.chance(0.15):
        lines.insert(random.randrange(1, len(lines)), writer.stray())
    if writer.chance(0.15) and not any("loss" in line for line in lines):
        lines = ["parallel h in H:", *indented(map(_for_one_head, lines))]
    margin = 0.02 if "f16" in "".join(lines) else 1e-4
    return _with_evaluator(writer.program(lines, {}), margin)


def _for_one_head(line):
    for name in ("s", "e", "logp", "top", "total"):
        line = line.replace(f"{name}[h, i", f"{name}[i").replace("[H, M", "[M")
    return line.replace("for h in H, ", "for ")


class _SoftmaxWriter(Writer):
    def __init__(self, random, sizes):
        super().__init__(random, sizes)
        narrow, odd = self.one_of("f32", "f32", "bf16"), (np.nan, np.inf, -np.inf)
        self.q = self.new_input(narrow, "HMD", _floats(odd))
        self.k = self.new_input(narrow, "HND", _floats(odd))
        self.v = self.new_input("f32", "HND", _floats((np.nan,)))
        self.x = self.new_input("f32", "HMN", _floats(odd))
        longest = sizes["N"] + self.one_of(1, 1, 1, 5)
        self.labels = self.new_input("i32", "HM", (0, max(1, longest - 1)))
        names = {
            "lengths": self.new_input(self.one_of("i32", "i64"), "H", (0, longest)),
            "flags": self.new_input("bool", "HN", self.one_of((0, 2), _first_flags)),
        }
        self.mask = self.one_of(*MASKS).format(**names)
        self.way = self.one_of("none", "choice", "added", "filter", "range", "zeros")
        ranges = {"range": self.one_of(*RANGES).format(**names), "filter": f"N if {self.mask}"}
        self.columns = ranges.get(self.way, "N")
        self.buffers += [Array(name, "f32", ("H", "M", "N")) for name in ("s", "e", "p")]

    def output(self, shape):
        return self.add_output(Array(self.name("y"), "f32", tuple(shape)), " = 0").name

    def scores(self):
        product = f"sum({self.q}[h, i, c] * {self.k}[h, j, c] for c in D)"
        element = f"{self.x}[h, i, j]"
        score = self.one_of(product, f"{product} * 0.5", f"{product} / 3 + {element}", element)
        score = self.one_of(score, score, f"4 * tanh({score})", f"{score} - abs(i - j) / 8")
        score = {
            "choice": self.one_of(
                f"{score} if {self.mask} else -inf", f"-inf if not ({self.mask}) else {score}"
            ),
            "added": f"{score} + (0 if {self.mask} else -inf)",
        }.get(self.way, score)
        self.clauses = f"for h in H, i in M, j in {self.columns}"
        own = f"N if {self.mask}" if self.way == "zeros" else self.columns
        self.score, lines = "s[h, i, j]", ["s: f32[H, M, N]"]
        if self.chance(0.2):
            self.score, lines = f"({score})", []
        else:
            lines.append(f"s[h, i, j] = {score} {self.one_of(self.clauses, '')}")
            lines += [f"s[h, i, j] *= 2 {self.clauses}"] * self.chance(0.2)
        top = f"max({self.score} for j in {own})"
        top = self.one_of(top, top, top, f"max({top}, 0.5)")
        self.weights = f"for h in H, i in M, j in {own}"
        return [*lines, "top: f32[H, M]", f"top[h, i] = {top}"]

    def uses(self):
        gap = f"{self.score} - top[h, i]"
        weight = self.one_of(f"exp({gap})", f"exp({gap})", f"exp2(({gap}) * 1.5)")
        lines = []
        if self.way == "zeros" or self.chance(0.7):
            type = self.one_of("f32", "f32", "f32", "bf16", "f16")
            lines += [f"e: {type}[H, M, N]", f"e[h, i, j] = {weight} {self.weights}"]
            weight = "e[h, i, j]"
        total, over = f"sum({weight} for j in {self.columns})", f"for j in {self.columns}"
        if self.chance(0.5):
            lines += ["total: f32[H, M]", f"total[h, i] = {total}"]
            total = "total[h, i]"
        value, lse = f"{self.v}[h, j, d]", f"(top[h, i] + log({total}))"
        label = f"s[h, i, {self.labels}[h, i]]" if self.score[0] == "s" else "0"
        late = total if total[0] == "t" else "2"
        kept = "random(7, h, i, j) > 0.3"
        options = {
            f"sum({weight} * {value} {over}) / {total}": "HMD",
            f"sum({weight} / {late} * {value} {over})": "HMD",
            f"sum({value} * ({weight} / {late} if {kept} else 0) {over})": "HMD",
            f"sum(exp({self.score} - (top[h, i] + log({late}))) * {value} {over})": "HMD",
            lse: "HM",
            f"{lse} - {label}": "HM",
            label.replace("s[", "logp["): "HM",
            f"{lse} - sum({self.score} {over}) / 99": "HM",
            f"sum({lse} - {label} for h in H, i in M) / 99": "",
        }
        for text in self.random.sample(sorted(options), self.one_of(1, 1, 2)):
            shape = options[text]
            if "logp" in text:
                lines += ["logp: f32[H, M, N]", f"logp[h, i, j] = {gap} - log({late})"]
            subscripts = f"[{', '.join('hid'[: len(shape)])}]" * bool(shape)
            lines.append(f"{self.output(shape)}{subscripts} = {text}" + "  # loss" * (not shape))
        return lines

    def stray(self):
        y = self.output("HM")
        return self.one_of(f"{y}[h, i] = {self.q}[h, i, 0]", f"{y}[h, i] += 1")


def _first_flags(numbers, shape):
    return np.arange(shape[1]) < numbers.integers(0, shape[1] + 1, (shape[0], 1))


def quantised_program(random):
    choices = {"M": [1, 1, 3, 9, 21], "N": [2, 16, 37, 64, 100], "G": [1, 2, 5], "J": [4, 8, 16, 6]}
    writer = Writer(random, {name: random.choice(each) for name, each in choices.items()})
    is_integer, one_of = writer.chance(0.5), writer.one_of
    type = one_of("i8", "i8", "u8", "i16") if is_integer else one_of("f32", "f32", "bf16")
    limits = {"i8": (-128, 128), "u8": (0, 256), "i16": (-999, 999)}
    x = writer.new_input(type, ["M", "2 * G * J"], limits.get(type, (-3, 4)))
    s, zeros = writer.new_input(one_of("f32", "f16"), "NG"), writer.new_input("u8", "NG", (0, 16))
    offset = one_of("", " - 8", f" - {zeros}[n, g]")
    kind = one_of("bytes", "nibbles", "halves", "transposed", *["floats"] * (not is_integer))
    stored = one_of("i8", "u8") if kind != "floats" else one_of("bf16", "f16", "f8e4m3")
    shapes = {"nibbles": ["N", "G * J"], "halves": "NGJ", "transposed": ["2 * G * J", "N"]}
    w = writer.new_input(stored, shapes.get(kind, ["N", "2 * G * J"]), limits.get(stored, (-3, 4)))

    def product(place, weight):
        weight = f"({weight}{offset})"
        return f"{x}[m, {place}] * {weight if is_integer else f'f32({weight})'}"

    place, length = "2 * J * g + j", "2 * J"
    if kind == "halves":
        low = one_of(f"({w}[n, g, j] & 15)", f"(({w}[n, g, j] & 15) ^ 8)", f"{w}[n, g, j] % 16")
        high = one_of(f"({w}[n, g, j] >> 4)", f"({w}[n, g, j] >> 4 & 7)")
        term, length = f"{product(place, low)} + {product(place + ' + J', high)}", "J"
    else:
        weights = {
            "nibbles": f"({w}[n, J * g + j // 2] >> 4 * (j % 2) & 15)",
            "transposed": f"{w}[{place}, n]",
        }
        term = product(place, weights.get(kind, f"{w}[n, {place}]"))
    inner = f"sum({term} for j in {length})"
    spellings = [f"sum({s}[n, g] * f32({inner}) for g in G)", f"f32(sum({inner} for g in G))"]
    if not is_integer:
        spellings.append(f"sum(({term}) * {s}[n, g] for g in G, j in {length})")
        spellings.append(f"sum({s}[n, 0] * ({term}) for g in G, j in {length})")
    y = writer.add_output(Array("y", "f32", ("M", "N")), " = 1").name
    value = one_of(*spellings)
    value = one_of(value, value, f"max({value}, 0) + {s}[n, 0]")
    lines = one_of(
        [f"{y}[m, n] = {value}"],
        [f"{y}[m, n] += {value}"],
        ["for m in M:", f"    {y}[m, n] = {value}"],
        ["for turn in 2:", f"    {y}[m, n] = {value} - {y}[m, n] * turn / 2"],
    )
    if not is_integer and kind != "halves" and writer.chance(0.4):
        # The weights are unpacked first, perhaps through a table, or from words that outputs share.
        words = writer.new_input("i32", ["2 * G * J", "(N + 7) // 8"], (-(2**31), 2**31))
        code = weights.get(kind, f"{w}[n, {place}]")
        shared = f"({words}[{place}, n // 8] >> 4 * (n % 8) & 15)"
        code = one_of(code, shared, f"[-2.0, 0.0, 1.0, 3.0][{shared} & 3]")
        lines = [
            "def weight(n, g, j):",
            f"    return f32({code}{offset}) * {s}[n, g]",
            "unpacked[n, k] = weight(n, k // (2 * J), k % (2 * J)) for n in N, k in 2 * G * J",
            f"{y}[m, n] = sum({x}[m, k] * unpacked[n, k] for k in 2 * G * J)",
        ]
        writer.buffers.append(Array("unpacked", "f32", ("N", "2 * G * J")))
    program = writer.program(lines, {})
    source = re.sub(r"dynamic .*", one_of("pass", "dynamic M", "dynamic M, N"), program.source)
    return _with_evaluator(replace(program, source=source), 1e-5)
