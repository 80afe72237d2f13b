"""One long `sum` in a random spelling, against NumPy's in `f64` or `i64`.

A sum of floats must be within 1e-4 of the sum of its terms' magnitudes. One of integers is exact.
"""

import numpy as np

from tests.fuzz.integers import extremes
from tests.fuzz.model import Array, Expected
from tests.fuzz.writer import Writer

TOLERANCE = 1e-4
FLOATS = {
    "tenths": lambda numbers, shape: np.full(shape, 0.1, "f4"),
    "bright": lambda numbers, shape: np.full(shape, 201, "f4"),
    "uniform": lambda numbers, shape: numbers.random(shape, "f4"),
    "signed": lambda numbers, shape: numbers.random(shape, "f4") - 0.25,
}
"""Equal terms are the worst, as their rounding errors do not cancel."""
TERMS = {
    "{x}": lambda x, w: x,
    "abs({x})": lambda x, w: abs(x),
    "{x} ** 2": lambda x, w: x * x,
    "{x} * {w}": lambda x, w: x * w,
    "({x} if {x} > 0 else {w})": lambda x, w: np.where(x > 0, x, w),
}
RANGES = {
    "N": lambda c, mask, ends: slice(None),
    "reversed(N)": lambda c, mask, ends: slice(None),
    "range(1, N, 2)": lambda c, mask, ends: slice(1, None, 2),
    "range(c, N)": lambda c, mask, ends: slice(c, None),
    "N - 3 * c": lambda c, mask, ends: slice(len(mask) - 3 * c),
    "N if {mask}[n]": lambda c, mask, ends: mask,
    "range({ends}[c], N - {ends}[c])": lambda c, mask, ends: slice(ends[c], len(mask) - ends[c]),
}
"""Each with the terms that it picks for the result `c`."""
SETTINGS = [
    ["y[c] = {sum}"],
    ["y[c] = {sum} if {flag} > 0 else 0"],
    ["y[c] = {sum} if {ends}[c] >= 0 else 0"],
    ["y[c], z[c] = {sum}, 1"],
    ["y[c] += {sum}"],
    ["y[c] = max({sum} for once in 1)"],
    ["if {flag} > 0:", "    y[c] = {sum}"],
    ["for c in C:", "    y[c] = {sum}"],
    ["parallel c in C:", "    total = {sum}", "    y[c] = total"],
    ["parallel cs in tiles(C):", "    y[c] = {sum} for c in cs"],
    ["def total(c):", "    if {flag} == 0: return 0", "    return {sum}", "y[c] = total(c)"],
    ["turn = 0", "while turn < {flag}:", "    y[c] = {sum}", "    turn += 1"],
]


def long_sum(random):
    """`y[c]` is a sum over `n`, and perhaps over a short `j` too."""
    columns, inner = random.choice([1, 1, 2, 5, 16, 64]), random.choice([1, 1, 1, 3, 100])
    points = random.choice([2**21, 2**22, 2**22, 2**24]) + random.randrange(2**20)
    writer = Writer(random, {"N": points // columns // inner, "C": columns, "J": inner})
    type = writer.one_of(*["f32"] * 6, "f16", "bf16", "u8", "u8", "i8", "i16", "i32")
    is_float = "f" in type
    values = random.choice([*FLOATS.values()]) if is_float else extremes(type, "one limit")
    axes = writer.one_of("cn", "nc") if inner == 1 else writer.one_of("cnj", "njc", "jnc")
    x, w = writer.new_input(type, axes.upper(), values), writer.new_input(type, "N", values)
    mask = writer.new_input("bool", "N", (0, 9))
    ends, flag = writer.new_input("i32", "C", (0, 99)), writer.new_input("i32", "", (1, 2))
    term = "{x}" if type == "i32" else random.choice([*TERMS])  # The others could wrap in `i32`.
    span, setting = writer.one_of("N", "N", *RANGES), random.choice(SETTINGS)

    text = term.format(x=f"{x}[{', '.join(axes)}]", w=f"{w}[n]")
    clause = f"for n in {span.format(mask=mask, ends=ends)}"
    total = f"sum({text} {clause})"
    if inner > 1:
        total = writer.one_of(
            f"sum({text} {clause} for j in J)",
            f"sum({text} for j in J {clause})",
            f"sum(sum({text} for j in J) {clause})",
            f"sum(sum({text} {clause}) for j in J)",
        )
    lines = [line.format(sum=total, flag=flag, ends=ends) for line in setting]
    writer.add_output(Array("y", "f32" if is_float else "i64", ("C",)))
    if "z[c]" in lines[0]:
        writer.add_output(Array("z", "f32", ("C",)))

    def oracle(arguments):
        wide, length = "f8" if is_float else "i8", writer.sizes["N"]
        rows = np.einsum(f"{axes}->cn{'j' * (inner > 1)}", arguments[x]).reshape(
            columns, length, -1
        )
        weights = np.asarray(arguments.get(w, 0)).astype(wide).reshape(-1, 1)
        picks = arguments.get(mask, range(length)), arguments.get(ends)
        sums, magnitudes = np.zeros(columns, wide), np.zeros(columns)
        for c, row in enumerate(rows):
            terms = TERMS[term](row.astype(wide), weights)[RANGES[span](c, *picks)]
            sums[c], magnitudes[c] = terms.sum(), abs(terms).sum()
        outputs = (sums, np.ones(columns))[: len(writer.outputs)]
        return Expected(outputs, TOLERANCE * magnitudes if is_float else None)

    return writer.program(lines, {}, oracle=oracle)
