"""Random loops that look sequential or irregular: tables, lags, filters, butterflies and branches.

Like those of `loops.py`, they work on integers, and `exact.py` runs them in order.
"""

from functools import partial

from tests.fuzz import exact
from tests.fuzz.loops import LoopWriter
from tests.fuzz.writer import indented

_KINDS = "table", "table", "lagged", "selection", "butterfly", "divided", "branches", "pairs"
_KINDS += "scatter", "counter", "small", "guarded", "phases", "lookup", "reread", "permuted"
_KINDS += "filtered", "search", "classified"


def sequence_program(random):
    choices = {"M": [1, 2, 9, 21, 40, 45], "N": [1, 8, 24, 48, 60, 150, 192], "K": [1, 3, 4, 9]}
    writer = _Writer(random, {name: random.choice(sizes) for name, sizes in choices.items()})
    kinds = random.choices(_KINDS, k=random.choice([1, 2, 2]))
    lines = writer.start() * random.randrange(2)
    lines += [line for kind in kinds for line in getattr(writer, kind)()]
    oracle = partial(exact.run, lines, writer.sizes, list(writer.outputs), writer.scalars)
    return writer.program(lines, {}, oracle=oracle)


class _Writer(LoopWriter):
    def table(self):
        """A recurrence along both axes, in any direction, which may also push values ahead."""
        y, z = self.random.sample([self.y, self.z], 2)
        edge = self.one_of(0, 1, 2)

        def at(array, reach=2):
            down, across = (self.random.randint(-reach, reach) for _ in "ij")
            read = f"{array}[i + {down}, j + {across}]"
            return f"i64({read} ?? 0)" if max(abs(down), abs(across)) > edge else f"i64({read})"

        def over(name, size):
            forward, backward = f"{edge}, {size} - {edge}", f"{size} - {edge + 1}, {edge - 1}, -1"
            return f"for {name} in range({self.one_of(forward, forward, backward)}):"

        own = [f"i64({y}[i - 1, j] ?? 0)", f"i64({y}[i, j - 1] ?? 0)", *[at(y)] * self.chance(0.6)]
        other = self.one_of(at(self.x), at(z), f"i64({self.left}[i, 0]) * {self.right}[0, j]")
        body = [f"{y}[i, j] = {self.mix(*own, other)}"]
        body += [f"{z}[i, j] = max({at(z, 1)}, {y}[i, j])"] * self.chance(0.3)
        body += [f"{y}[i + 1, j - 1] += {y}[i, j] // 2"] * (edge > 0 and self.chance(0.3))
        body += [f"if {self.test()}: {y}[i, j] -= 3"] * self.chance(0.2)
        first = [f"{y}[i, {self.one_of(0, 'N - 1')}] = i"] * self.chance(0.3)
        return [over("i", "M"), *indented([*first, over("j", "N"), *indented(body)])]

    def search(self):
        """Keeps the best of a row, and perhaps its place. The best may wrap when it is stored."""
        at, scale = self.scalar(), self.one_of(1, 1, 400, 2**26)
        best = self.one_of(f"{self.v}[i]", f"{self.y}[i, 0]", self.scalar())
        value = f"{self.one_of(self.near(self.x), self.near(self.y))} * {scale} + 1"
        value = self.one_of(value, value, f"({value}) // 3 % 7")
        test = f"{value} {self.one_of('<', '<=', '>', '>=')} {best}"
        guard = self.one_of("", f"{self.test()} and ", "j != i and ", "i + 2 != N - j and ")
        step = [
            f"if {guard}{test}:",
            f"    {best} = {value}",
            *[f"    {at} = j"] * self.chance(0.6),
        ]
        step = self.one_of(step, step, [f"{best} = max({best}, {value})"])
        row = [f"{self.over('j', 'N')}:", *indented(step), f"{self.z}[i, 0] += {at} + {best}"]
        scalars = [f"{name} = i64(0)" for name in (at, best) if "[" not in name]
        return [*scalars, "for i in range(M):", *indented(row)]

    def classified(self):
        """A reduction over each column picks the element that the column then updates."""
        key = self.scalar()
        pick = f"{key} = sum(i64({self.x}[i, j]) for i in range(M)) % M"
        update = f"{self.v}[{key}] = {self.mix(f'{self.v}[{key}]', 'j')}"
        return ["for j in range(N):", *indented([pick, update])]

    def filtered(self):
        """A whole body under a test of its variables, with scratch rows and perhaps a total."""
        y, total, rows = self.y, self.scalar(), self.name("rows")
        test = self.one_of(self.test(), "(i + j) % 2 == 0", "abs(i - j) <= 5")
        body = [f"{rows}[i, j % 3] += {self.mix(self.near(y), self.near(self.x))}"]
        body = self.one_of(body, [f"{self.z}[i, j] += {self.near(y)}"])
        body += [f"{y}[i, j] = {self.one_of(f'{rows}[i, 0]', self.near(self.x))}"]
        body += [f"{total} = {total} + {y}[i, j]"] * self.chance(0.5)
        nest = ["for j in range(N):", *indented([f"if {test}:", *indented(body)])]
        head = [f"{rows}: {self.type}[M, 3]", f"{total} = i64(0)", "for i in range(M):"]
        return [*head, *indented(nest), f"{self.v}[0] += {total}"]

    def lagged(self):
        lag = self.one_of(*map(str, (-20, -1, 1, 3, 16, 17, 40)), f"{self.left}[i, 0] * 7", "K")
        value = self.mix(
            f"i64({self.y}[i, j - ({lag})] ?? 0)", self.near(self.x), f"{self.y}[i, j]"
        )
        step = f"if {self.test()}: " * self.chance(0.3) + f"{self.y}[i, j] = {value}"
        head = f"{self.one_of('for', 'parallel')} i in range(M):"
        return [head, *indented([f"{self.over('j', 'N')}:", f"    {step}"])]

    def selection(self):
        count, value = self.scalar(), self.scalar()
        test = self.one_of(f"{value} > 0", f"{value} % 5 == 0", f"{self.z}[i, j] > {value}")
        taken = [f"{self.y}[i, {count}] = {value} + j", f"{count} += 1"]
        inner = [f"{value} = {self.near(self.x)}", f"if {test}:", *indented(taken)]
        row = [
            f"{count} = 0",
            f"{self.over('j', 'N')}:",
            *indented(inner),
            f"{self.v}[i] = {count}",
        ]
        rows = self.one_of("M", "M - 1, M", "M - 1, M")
        return [f"for i in range({rows}):", *indented(row)]

    def butterfly(self):
        y, z = self.y, self.z
        run = self.one_of("(1 << k)", "(8 >> k % 4)", f"(1 + {self.left}[0, k] % 4)")
        low, high = f"2 * {run} * g + r", f"2 * {run} * g + {run} + r"
        every = f"for i in range(M) for g in range(N // (2 * {run})) for r in range({run})"
        return [
            "for k in range(K):",
            f"    {z}[i, {run} * g + r] = {y}[i, {low}] - 2 * {y}[i, {high}] + k {every}",
            f"    {y}[i, j] += {z}[i, j] + {self.x}[i, j] for i in range(M) for j in range(N)",
        ]

    def permuted(self):
        """Steps write all or most of a scratch array in another order, and copy it back."""
        y, run = self.y, self.one_of("(1 << k % 3)", "(8 >> k % 4)", "3")
        own = self.name("next")
        low, high = (f"{y}[i, 2 * {run} * g + {n} * {run} + r]" for n in (0, 1))
        apart = self.one_of("N // 2", "N // 2", "N // 2", "N // 4", "0")
        stores = [
            f"{own}[i, {run} * g + r] = {low} + {high} + k",
            f"{own}[i, {apart} + {run} * g + r] = {low} - 2 * {high}",
        ]
        every = f"for i in range(M) for g in range(N // (2 * {run})) for r in range({run})"
        nest = ["for i in range(M):", f"    for g in range(N // (2 * {run})):"]
        nest += indented(indented([f"for r in range({run}):", *indented(stores)]))
        is_small = self.sizes["M"] * self.sizes["N"] <= 600  # The evaluator is slow on plain loops.
        step = nest if is_small and self.chance(0.7) else [f"{store} {every}" for store in stores]
        step += [f"{y}[i, j] = {own}[i, j] for i in range(M) for j in range(N)"]
        step += [f"{self.one_of(y, self.z)}[0, 0] += 1"] * self.chance(0.3)
        declare = [f"{own}: {self.type}[M, N]"]
        before, inside = self.one_of((declare, []), ([], declare))
        return [*before, "for k in range(9):", *indented([*inside, *step])]

    def divided(self):
        by, times = self.one_of(2, 3, 6, 8, 12), self.one_of(1, 1, 5)
        reads = f"i64({self.x}[i, j // {by}])", f"i64({self.x}[i // 3, j * {times} % {by}] ?? 0)"
        total = f"sum({self.left}[i, k] * {self.right}[k, j // {by}] for k in range(K))"
        value = self.mix(*reads, *[total] * self.chance(0.3), f"({self.x}[i, j] << 28) % {by + 1}")
        return [f"{self.y}[i, j] += {value} for i in range(M) for j in range(N)"]

    def branches(self):
        def arm(depth):
            if not depth or self.chance(0.3):
                target = self.one_of(self.y, self.y, self.z)
                value = self.mix(self.near(self.x), f"{target}[i, j]", "j")
                return [f"{target}[i, j] = {value}"]
            otherwise = ["else:", *indented(arm(depth - 1))] * self.chance(0.6)
            return [f"if {self.test()}:", *indented(arm(depth - 1)), *otherwise]

        head = f"{self.one_of('for', 'parallel')} i in range(M):"
        return [head, *indented(["for j in range(N):", *indented([*arm(2), *arm(1)])])]

    def pairs(self):
        term = f"i64({self.x}[0, a]) * {self.x}[M - 1, b] + a"
        span = self.one_of("a", "a + 1, N")
        op = self.one_of("sum", "sum", "prod")
        return [f"{self.v}[0] += {op}({term} for a in range(N) for b in range({span}))"]

    def scatter(self):
        hop, value = self.one_of(1, 1, 3), f"{self.x}[i, j] * {self.x}[0, j] // 7 % 11 + k"
        clauses = self.random.sample(["for k in range(K)", f"for j in range(N - {hop} * K)"], 2)
        place = self.one_of(f"{hop} * k + j", f"{hop} * k + j", f"{self.x}[i, j] % N")
        update = self.one_of("+=", "=", "max=")
        return [f"{self.y}[i, {place}] {update} {value} for i in range(M) {' '.join(clauses)}"]

    def counter(self):
        """A recurrence on a scalar, with work that it does not depend on, and a count."""
        t, value = self.scalar(), self.scalar()
        heavy = f"({self.near(self.x)} * j + 5) // 3 % 17 - {self.x}[i, j] // 5"
        step = [f"{value} = {heavy}", f"{t} = ({t} * 3 + {value}) % 101"]
        step += [f"if {t} > 50: {self.v}[i] += {value}"]
        step += [f"{self.z}[i, j] = {t}"] * self.chance(0.5)
        head = f"{self.one_of('for', 'parallel')} i in range({self.one_of('M', 'M - 1, M')}):"
        return [head, *indented([f"{t} = 0", f"{self.over('j', 'N')}:", *indented(step)])]

    def small(self):
        """A recurrence whose state is a small array, walked by short loops."""
        t, size = self.scalar(), self.one_of(2, 3, 5)
        state, last = f"state_{t}", size - 1
        step = [f"{t} = {self.near(self.x)}", f"{self.over('s', size)}:"]
        step += indented([f"{state}[s] = ({state}[s] * 3 + {t}) % 101", f"{t} = {state}[s] - s"])
        step += [f"if {t} > 30: {state}[{last}], {state}[0] = {state}[0], j"] * self.chance(0.5)
        place = self.one_of("0", last, f"{t} % {size}")
        step += [f"{self.z}[i, j] = {state}[{place}] + sum({state}[s] for s in range({size}))"]
        row = [f"{state}: i64[{size}]", f"{t} = 0", "for j in range(N):", *indented(step)]
        return [f"{self.one_of('for', 'parallel')} i in range(M):", *indented(row)]

    def guarded(self):
        """Reads that the program's own tests keep in range, and a window over a table."""
        y, z = self.y, self.z
        left = f"({z}[i, j - 1] if {self.one_of('j > 0', 'j != 0', 'not j < 1')} else 5)"
        below = f"(7 if {self.one_of('i == M - 1', 'i + 1 >= M')} else {self.x}[i + 1, j])"
        inside = "0 <= j + d < N and d != i"
        window = f"sum({z}[i, j + d] for d in (-2, 0, 1) if {inside})"
        return [f"{y}[i, j] += {self.mix(left, below, window)} for i in range(M) for j in range(N)"]

    def phases(self):
        """A transposed convolution as a gather."""
        step, pad = self.one_of(2, 2, 3, 4), self.one_of(0, 1, 3)
        place = f"(j + {pad} - k)"
        term = f"i64({self.x}[i, {place} // {step}] ?? 0) * {self.left}[i, k]"
        taps = f"for k in range(K) if {place} % {step} == {self.one_of(0, 0, 1)}"
        every = "for i in range(M) for j in range(N)"
        return [f"{self.y}[i, j] += {self.one_of('sum', 'sum', 'prod')}({term} {taps}) {every}"]

    def lookup(self):
        """Gathers from a short row and from a table."""
        table = self.one_of("(3, -1, 4)", "(5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9)", "(2, 7, 2 ** 40)")
        key = f"{self.x}[i, j]"
        value = self.mix(f"{table}[{key} % 3]", f"i64({self.left}[{key} % M, {key} // 3 % K])")
        return [f"{self.y}[i, j] += {value} for i in range(M) for j in range(N)"]

    def reread(self):
        """Each row is compared with a shared one many times, through a private table."""
        t = self.scalar()
        own = f"table_{t}"
        value = f"({own}[j] + {t} + {self.x}[i, j] * {self.right}[k % K, j]) % 97"
        step = [f"{t} = {value}", f"{own}[j] = {t}"]
        loops = ["for k in range(5):", *indented([f"{self.over('j', 'N')}:", *indented(step)])]
        row = [f"{own}: i64[N]", f"{t} = 0", *loops, f"{self.v}[i] = {own}[0] + {t}"]
        return ["parallel i in range(M):", *indented(row)]
