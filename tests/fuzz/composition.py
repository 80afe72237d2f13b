"""Programs of views, copies, swaps, undeclared buffers and calls, each step mirrored in NumPy.

Every tensor has the shape `[M, N]` and holds small whole numbers, so all results are exact.
"""

import numpy as np

from tests.fuzz.model import Array, Expected
from tests.fuzz.writer import Writer

CALLEES = """
op centred(x: T[*B, K], bias: T[K] = None) -> (y: T[*B, K]):
    T in (f32, f64, i32)
    top[*b] = max(x[*b, k] for k in K)
    y[*b, k] = max(x[*b, k] - top[*b] + (0 if bias is None else bias[k]), -9)

op shifted(x: T[*B, K], *, by: int = 1) -> (y: T[*B, K] = 3, total: T[*B]):
    T in (f32, f64, i32)
    y[*b, k] = x[*b, k - by] for k in range(by, K)
    total[*b] = sum(x[*b, k] > 0 for k in K)

op subtract(inout y: T[*B], x: T[*B]):
    T in (f32, f64, i32)
    y[*b] = clamp(y[*b] - x[*b], -9, 9)

def pyramid(x, levels):
    if levels == 0:
        return x
    small[i, j] = max(x[i, 2 * j], x[i, 2 * j + 1])
    coarse = pyramid(small, levels - 1)
    fine[i, j] = clamp(x[i, j] - (coarse[i, j // 2] ?? 1), -9, 9)
    return fine

"""
SLICES = [
    (":", ":"),
    (":", "::-1"),
    ("1:", ": {S} - 1"),
    ("2:", ": max({S} - 2, 0)"),
    ("1::2", ": {S} // 2"),
    ("::2", "{S} // 2 :"),
    ("::-3", "::3"),
]
"""Pairs of equal length."""


def clipped(array):
    return np.clip(array, -9, 9)


def centred(x, bias=0):
    return np.maximum(x - x.max(-1, keepdims=True, initial=-99) + bias, -9)


def pyramid(x, levels):
    if levels == 0:
        return x
    half = x.shape[1] // 2
    coarse = pyramid(np.maximum(x[:, : 2 * half : 2], x[:, 1::2]), levels - 1).repeat(2, axis=1)
    return clipped(x - np.pad(coarse, [(0, 0), (0, x.shape[1] % 2)], constant_values=1))


class Steps:
    """Each method gives lines that write `y` from `x`, and the same as a function of arrays."""

    def __init__(self, writer, type):
        self.writer, self.type = writer, type

    def slices(self):
        """Two views of equal shape: their text, and their NumPy subscripts."""
        pairs = [self.writer.random.sample(self.writer.one_of(*SLICES), 2) for _ in "MN"]
        texts = [f"[{a.format(S='M')}, {b.format(S='N')}]" for a, b in zip(*pairs, strict=True)]
        return texts, [eval(f"np.s_{text}", {"np": np, **self.writer.sizes}) for text in texts]

    def copy(self, y, x):
        (to, source), (there, here) = self.slices()

        def run(y, x):
            y[there] = x[here].copy()

        return [f"{y}{to} = {x}{source}"], run

    def exchange(self, y, x):
        (to, source), (there, here) = self.slices()

        def run(y, _):
            y[there], y[here] = y[here].copy(), y[there].copy()

        return [f"{y}{to}, {y}{source} = {y}{source}, {y}{to}"], run

    def reshape(self, y, x):
        view = self.writer.name("v")

        def run(y, x):
            y[...] = x.reshape(x.shape[::-1])[:, ::-1].reshape(x.shape).copy()

        lines = [f"{view} = reshape({x}, N, M)[:, ::-1]"]
        ways = f"{y} = reshape({view}, M, N)", f"reshape({y}, M * N)[:] = reshape({view}, -1)"
        return [*lines, self.writer.one_of(*ways)], run

    def stencil(self, y, x):
        d, e, width = self.writer.name("d"), self.writer.name("e"), self.writer.one_of(1, 2, 3)

        def run(y, x):
            differences = x[2:] - x[:-2]
            count = max(x.shape[1] - width + 1, 0)
            y[1:-1, :count] = clipped(sum(differences[:, s : s + count] for s in range(width)))

        return [
            f"{d}[i, j] = {x}[i + 1, j] - {x}[i - 1, j]",
            f"{e}[i, j] = clamp(sum({d}[i, j + s] for s in {width}), -9, 9)",
            f"{y}[1 : M - 1, : N - {width - 1}] = {e}",
        ], run

    def swaps(self, y, x):
        t, turns = self.writer.name("t"), self.writer.one_of(0, 1, 2, 5)

        def run(y, _):
            for turn in range(turns):
                y[...] = clipped(np.pad(y, [(0, 0), (1, 0)])[:, :-1] - y[::-1] + turn)

        step = f"{t}[i, j] = clamp(({y}[i, j - 1] ?? 0) - {y}[M - 1 - i, j] + turn, -9, 9)"
        declaration = f"{t}: {self.type}[M, N]"
        loop = [f"for turn in {turns}:", f"    {step}", f"    {y}, {t} = {t}, {y}"]
        loop.insert(*self.writer.one_of((0, declaration), (1, f"    {declaration}")))
        return loop, run

    def call(self, y, x):
        has_bias = self.writer.chance(0.5)

        def run(y, x):
            y[...] = centred(centred(x), x[:1] if has_bias else 0)

        bias = f", {x}[0]" * has_bias
        return ["if M > 0:", f"    {y} = centred(centred({x}){bias})"], run

    def calls_on_rows(self, y, x):
        by, loop = self.writer.one_of(0, 1, 2), self.writer.one_of("for", "parallel")

        def run(y, x):
            count, old = (x > 0).sum(1, keepdims=True), x.copy()
            y[...] = 3
            y[:, by:] = old[:, : max(x.shape[1] - by, 0)]
            y[...] = np.minimum(y, count)

        lines = [f"{y}[r], count = shifted({x}[r], by={by})", f"{y}[r, j] min= count"]
        return [f"{loop} r in M:", *(f"    {line}" for line in lines)], run

    def update(self, y, x):
        (to, source), (there, here) = self.slices()

        def run(y, x):
            y[there] = clipped(y[there] - x[here])

        return [f"subtract({y}{to}, {x}{source})"], run

    def recursion(self, y, x):
        levels = self.writer.one_of(0, 1, 3)

        def run(y, x):
            y[...] = pyramid(x, levels)

        return [f"{y} = pyramid({x}, {levels})"], run

    def complex(self, y, x):
        z, w = self.writer.name("z"), self.writer.name("w")

        def run(y, x):
            values = x + 1j * y
            products = values * values[:, ::-1].conj() + values.sum(0) * 2j
            y[...] = clipped(products.real - products.imag)

        return [
            f"{z}[i, j] = complex(f32({x}[i, j]), f32({y}[i, j]))",
            f"{w}[i, j] = {z}[i, j] * conj({z}[i, N - 1 - j]) + sum({z}[k, j] for k in M) * 2j",
            f"{y}[i, j] = {self.type}(clamp({w}[i, j].real - {w}.imag[i, j], -9, 9))",
        ], run


KINDS = [name for name in vars(Steps) if name != "slices" and not name.startswith("_")]


def composition(random):
    sizes = {name: random.choice([0, 1, 2, 5, 17, 40, 67]) for name in "MN"}
    writer, type = Writer(random, sizes), random.choice(["f32", "f32", "f64", "i32"])
    inputs = [writer.new_input(type, "MN") for _ in range(2)]
    outputs = [writer.add_output(Array(name, type, ("M", "N"))).name for name in ("y", "z")]
    writer.buffers += [Array("buffers", "f64", ("M", "N", "8"))]
    lines = [f"y = {inputs[0]}", f"z = {inputs[1]}", f"t: {type}[M, N] = y"]
    steps, plan = Steps(writer, type), []
    for kind in random.choices(KINDS, k=random.randint(1, 4)):
        names = random.choice([*outputs, "t"]), random.choice([*inputs, *outputs, "t"])
        text, run = getattr(steps, kind)(*names)
        lines += text
        plan.append((run, names))

    def oracle(arguments):
        arrays = {name: arguments[name].astype(np.float64) for name in inputs}
        arrays |= {name: arrays[inputs[name == "z"]].copy() for name in "yzt"}
        for run, names in plan:
            run(*map(arrays.get, names))
        return Expected((arrays["y"] + arrays["t"], arrays["z"]))

    return writer.program([*lines, "y += t"], {}, helpers=CALLEES, oracle=oracle)
