import random
from itertools import product

import pytest

from kachel.errors import CompileError
from kachel.ir.nodes import find
from kachel.ir.program import Parallel
from tests.dsl.checker.support import op, program, refused

HEADER = "op f(x: f32[N, S], k: i32[N], *, a: int) -> (y: f32[N], z: f32[N, S] = 0, s: f32 = 0):"


def accumulated(body):
    loop = find(program(op(f"y[0] = 0\n{body}", HEADER)).body, Parallel)[0]
    return {buffer.name: update for buffer, update in loop.accumulated}


@pytest.mark.parametrize(
    "body",
    [
        "parallel i in N: y[i] += y[i]",
        "parallel i in N: y[i + 1] = 1",
        "parallel i in N: y[N - 1 - i + a] = 1",
        "parallel i in range(k[0], k[1], 3): y[i] = y[i + 2]",
        "parallel i in N: y[2 * i] = y[2 * i + 1]",
        "parallel i in N: y[i * S + j] = 1 for j in S",
        "parallel i in N: y[i * a + a - 1 - j] = 1 for j in a",
        "parallel i in N: y[i * 4 + k[i] % 4] = 1",
        "parallel i in N: y[i * S + k[i] % S] = 1",
        "parallel i in N: y[(i * S + j) * a + l] = 1 for j in S, l in a",
        "parallel i in N, j in S: y[i * S + j] = 1",
        "parallel i in N, j in S, l in a: y[(i * S + j) * a + l] = 1",
        "parallel i in N, j in range(i): z[i, j] = 1",
        "parallel i in N: z[k[j], i] = z[k[j], i] + 1 for j in N",
        "parallel i in N: y[k[j] * N + i] = 1 for j in S",
        "parallel i in N: y[i + k[0]] = y[i + k[0]] + 1",
        "parallel i in N: y[i * (S // a) + j] = 1 for j in S // a",
        "require a > 0\nparallel i in N: y[i * a] = 1",
        "parallel ps in tiles(N), p in ps: y[p] = 1",
        "parallel ps in tiles(N): y[ps.start] = 1",
        "parallel ps in tiles(range(k[0], k[1])): y[p] = 1 for p in ps",
        "parallel ps in tiles(N): y[2 * p + j] = 1 for p in ps, j in 2",
        "parallel ps in tiles(N): y[a * p + j] = 1 for p in ps, j in a",
        "parallel ps in tiles(N), js in tiles(S): y[S * p + j] = 1 for p in ps, j in js",
        "parallel ps in tiles(N):\n  for qs in tiles(ps): y[q] = 1 for q in qs",
        "parallel ps in tiles(N):\n  for p in range(ps.start, min(ps.stop, k[0])): y[p] = 1",
        "parallel i in N:\n  t: f32[S]\n  t[0] = 1\n  u = 0\n  u = t[1]\n  y[i] = u",
    ],
)
def test_owned(body):
    assert accumulated(body) == {}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("parallel i in N: y[k[i]] += 1; y[0] -= 1", {"y": "add"}),
        ("parallel i in N, j in S: y[i] max= x[i, j]; z[i, j] += 1", {"y": "max"}),
        ("parallel i in N: s *= x[i, 0]", {"s": "mul"}),
        ("t = 0\nparallel i in N: t |= k[i]", {"t": "or"}),
        ("parallel i in N: y[i + j] += 1 for j in 3", {"y": "add"}),
    ],
)
def test_accumulated(body, expected):
    assert accumulated(body) == expected


@pytest.mark.parametrize(
    "body",
    [
        "parallel i in N: y[0] = 1",
        "parallel i in N: y[k[i]] = 1",
        "parallel i in N: y[i // 2] = 1",
        "parallel i in N: y[i * a] = 1",
        "parallel i in N: y[i * k[i]] = 1",
        "parallel i in N: y[i] = y[i + 1]",
        "parallel i in N: y[i] = y[i - 1] ?? 0",
        "parallel i in N: y[i] = 1; y[2 * i] = 1",
        "parallel i in N: z[i, 1] = 1; z[0, i] = 1",
        "parallel i in N: y[i * S + j] = 1 for j in S + 1",
        "parallel i in N: y[j * S + i] = 1 for j in S",
        "parallel i in N, j in S: y[i] = 1",
        "parallel i in N, j in S: y[i + j] = 1",
        "parallel i in N:\n  t = k[i]\n  y[i + t] = 1",
        "parallel i in N:\n  for j in S: y[i + j] = 1",
        "parallel i in N: y[i] = 1; z[i, j] = 1 for j in range(i32(y[0]))",
        "parallel ps in tiles(N): y[p] = 1",
        "parallel ps in tiles(N): y[ps.stop] = 1; y[ps.start] = 1",
        "parallel ps in tiles(N): y[p + j] = 1 for p in ps, j in 2",
        "parallel ps in tiles(N): y[p * a] = 1 for p in ps",
        "parallel i in N: y[0] += 1; y[1] *= 2",
        "parallel i in N: y[0] += y[0]",
        "parallel i in N:\n  y[k[i]] += 1\n  if y[0] > 0: pass",
        "parallel i in N: s = s + 1",
        "parallel i in N: s += 1; y[i] = s",
        "t = 0\nparallel i in N: t = i",
        "if a > 0:\n  require a > 1\nparallel i in N: y[i * a] = 1",
    ],
)
def test_races_are_refused(body):
    refused(op(body, HEADER), "race on")


def test_an_accepted_loop_never_shares_an_element():
    chance = random.Random(0)
    parts = ["j", "j", "1", "S", "a", "S - 1", "-j", "j // 2", "j % 2", "min(j, 1)", "j * j", "0"]
    accepted = 0
    for _ in range(120):
        scale, stop = (
            chance.choice(["1", "2", "3", "S", "a", "-S", "S + 1"]),
            chance.choice("123Sa"),
        )
        form = chance.choice(
            ["({0}) * p + {1}", "({0}) * p + {1}", "N * ({1}) + p", "({0}) * j + p"]
        )
        places = [form.format(scale, chance.choice(parts)) for _ in range(chance.randint(1, 2))]
        is_tiled = chance.random() < 0.5
        head = "parallel ps in tiles(N):\n for p in ps," if is_tiled else "parallel p in N:\n for"
        try:
            program(op(f"{head} j in {stop}: " + "".join(f"y[{x}] = 1;" for x in places), HEADER))
        except CompileError:
            continue
        accepted += 1
        codes = [compile(place, "", "eval") for place in places]
        for S, a, size in product(range(4), range(-2, 4), (1, 2) if is_tiled else (1,)):
            owners, names = {}, {"N": 5, "S": S, "a": a}
            for p, j, code in product(range(5), range(eval(stop, dict(names))), codes):
                element = eval(code, {**names, "p": p, "j": j})
                assert owners.setdefault(element, p // size) == p // size, (places, stop, S, a)
    assert 20 < accepted < 100
