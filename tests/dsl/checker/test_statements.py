import random

import numpy as np
import pytest

from kachel.ir import expr as e
from kachel.ir.nodes import find
from kachel.ir.program import Assign, Block, Declare, For, Parallel, Read, Require
from tests.dsl.checker.support import K, X, op, program, refused, run, y_of

MATRIX = "op f(x: f32[M, N], k: i32[M]) -> (y: f32[M, N]):"


@pytest.mark.parametrize(
    ("line", "order"),
    [
        ("y[i, j] = 1", "ij"),
        ("y[i, j] = 1 for j in N, i in M", "ji"),
        ("y[k[p], c] += 1 for p in M if k[p] >= 0", "pc"),
        ("y[i, j] = 1 for j in N", "ij"),
        ("y[i, j] += 1 for r in 3", "ijr"),
        ("y[i, j] = 1 for i in range(j)", "ji"),
    ],
)
def test_the_order_of_axes(line, order):
    (statement,) = program(op(line, MATRIX)).body
    assert "".join(axis.label for axis in statement.axes) == order


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y[k[p]] += x[p]", [-1, 5.5, 3, 0, -5]),
        ("y[k[p]] = y[k[p]] * 2 + x[p]", [-1, 9.5, 3, 0, -5]),
        ("y[k[p]] = x[p]", [-1, 1.5, 3, 0, -5]),
        ("y[i] = 2; y[i] -= x[i]; y[i] /= 2; y[i] max= 0; y[i] **= 2", [0, 2.25, 0, 0.0625, 12.25]),
        ("t = 45; t //= 2; t %= 8; t <<= 2; t |= 3; t ^= 1; t &= 30; t >>= 1; y[i] = t", [13] * 5),
        ("y[0] = y[1] = t = x[2]; y[2] = t", [4, 4, 4, 0, 0]),
        ("y[i] = x[i]; y[0], y[1] = y[1], y[0]", [-1, 3, 4, 1.5, -5]),
        ("t: f32[N]\nt[i], y[i] = x[i], i; y[i] += t[i]", [3, 0, 6, 4.5, -1]),
        ("t: f32[N] = 7\nt[i], y[i] = x[i], t[i]; y[i] += t[i]", [10, 6, 11, 8.5, 2]),
        ("t: f32[1]\ny[i], t[0] = t[0], x[i]", [0, 3, -1, 4, 1.5]),
        ("t: f32[2] = [x[0], a]; y[i] = t[i] ?? 9", [3, 2, 9, 9, 9]),
        ("t: f32[range(a, 4)] = 1; t[j] += j; y[i] = t[i] ?? 0", [0, 0, 3, 4, 0]),
        ("t: f32[a - 9]; y[i] = len(t) + 1", [1] * 5),
        ("a = a * 2; y[i] = a", [4] * 5),
        ("y[i] += 1 for i in N if i < 4 for j in range(k[i + 1])", [0, 1, 1, 4, 0]),
        ("n = 3\nfor i in n:\n  n += 1\n  y[i] = n", [4, 5, 6, 0, 0]),
        ("y[0] = 1\nfor t in range(1, N): y[t] = y[t - 1] * 2", [1, 2, 4, 8, 16]),
        ("for v in k: y[v] += 1", [1, 2, 1, 0, 1]),
        ("for i in N, j in i if j != 1:\n  if i == 4: break\n  y[i] += 1", [0, 1, 1, 2, 0]),
        ("for ts in tiles(range(1, N, 2)): y[t] = t for t in ts", [0, 1, 0, 3, 0]),
        ("parallel i in N:\n  if x[i] < 0: continue\n  y[i] = 1", [1, 0, 1, 1, 0]),
        ('"""Notes."""\ny[0] = 1\nif a == 2: return\ny[1] = 1', [1, 0, 0, 0, 0]),
    ],
)
def test_statements(body, expected):
    assert y_of(body) == expected


def random_block(chance, depth, in_loop):
    """Lines that mean the same in Python."""
    lines = []
    for _ in range(chance.randint(1, 3)):
        test = f"(t + v) % {chance.randint(2, 4)} == {chance.randint(0, 1)}"
        kind = chance.choice(["if", "if", "for", "while", "set"] if depth else ["set"])
        if kind == "set":
            lines.append(f"t = (t * 3 + {chance.randint(1, 9)}) % 1009")
            continue
        heads = {
            "if": [f"if {test}:", "elif t % 5 < 2:", "else:"][: chance.randint(1, 3)],
            "for": [f"for j{depth} in range(t % 4):"],
            "while": [f"while fuel < 9 and not {test}:\n    fuel += 1"],
        }[kind]
        for head in heads:
            inner = random_block(chance, depth - 1, in_loop or kind != "if")
            lines += [*head.split("\n"), *(f"    {line}" for line in inner)]
    jumps = ["return t + 1", *["break", "continue"] * in_loop]
    return lines + [chance.choice(jumps)] * (depth < 3 and chance.random() < 0.35)


@pytest.mark.parametrize("seed", range(40))
def test_control_flow_agrees_with_python(seed):
    lines = ["t = v", "fuel = 0", *random_block(random.Random(seed), 3, False), "return -t"]
    function = "def g(v):\n" + "".join(f"    {line}\n" for line in lines)
    names = {}
    exec(function, names)
    source = op("y[i] = g(i)", "op f() -> (y: i64[12]):", function)
    assert run(source).tolist() == [names["g"](v) for v in range(12)]


def test_names_are_unique_and_keep_their_labels():
    checked = program(op("parallel ps in tiles(N):\n  y[i] = x[i] for i in ps\ny[i] += 1"))
    (tile,), (loop, last) = checked.tiles, checked.body
    assert (tile.size.label, tile.size.limits) == ("ps", (1, 2**56))
    assert loop.indices[0].step is tile.size
    assert (loop.body[0].axes[0].name, last.axes[0].name) == ("i", "i.1")


def test_only_scalars_that_read_or_change_are_declared():
    body = program(op("u = N * 2; v = x[0]; w = 0.0; w += v; y[i] = u + w")).body
    assert [node.buffer.label for node in find(body, Declare)] == ["v", "w"]


def test_dependent_clauses_nest():
    body = program(op("parallel b in 2, i in M, j in range(k[i]): y[i, j] += 1", MATRIX)).body
    outer, inner = find(body, Parallel)
    assert [len(outer.indices), len(inner.indices)] == [2, 1]
    assert not find(inner.indices[0].stop, Read)[0].subscripts


def test_requirements_on_sizes_are_tested_first():
    checked = program(op("require k[p] < N for p in N, 'data'\nassert N > a, 'size'\ny[i] = 1"))
    assert [node.message for node in checked.requires] == ["size"]
    assert [node.message for node in find(checked.body, Require)] == ["data"]
    with pytest.raises(ValueError, match="size= must be a multiple of align="):
        y_of("for ts in tiles(N, size=3, align=a): y[t] = 1 for t in ts")


DEFS = """
def clip(v: f32, low=0, *, high=2) -> f32:
    if v < low: return low
    elif v > high: return high
    return v

def total(t: T[L], over):
    s = T(0)
    for j in over: s += t[j]
    return s, L

def fill(t, value):
    t[j] = value
    return value + 1

def whole(t):
    if t.dtype == i32: return t[0] >> 1
    return t[0]

def sometimes(v):
    if v: return 1
"""


def test_a_def_without_loops_is_an_expression():
    (statement,) = program(op("y[i] = clip(x[i], high=3)", before=DEFS)).body
    assert isinstance(statement.value, e.Cond)
    assert y_of("y[i] = clip(x[i], high=3)", DEFS) == [3, 0, 3, 1.5, 0]


def test_a_def_that_loops_is_a_block_or_is_spliced():
    assert find(program(op("y[i] = total(x, range(i))[0]", before=DEFS)).body, Block)
    assert y_of("y[i] = total(x, range(i))[0]", DEFS) == [0, 3, 2, 6, 7.5]
    body = program(op("s, n = total(x, N); y[i] = s / n", before=DEFS)).body
    assert [type(node) for node in body] == [Declare, Assign, For, *[Declare, Assign], Assign]


def test_a_def_may_write_tensors_and_depend_on_types():
    assert y_of("y[0] = 5; t = fill(y, y[0] + 1); y[1] = t", DEFS) == [6, 7, 6, 6, 6]
    assert y_of("y[i] = whole(x) + f32(whole(k))", DEFS) == [4] * 5
    assert y_of("def g(j): return x[j] * a\ny[i] = g(i)") == (2 * X).tolist()
    rows = run(op("parallel i in M: fill(y[i], i)", MATRIX, DEFS), np.zeros((5, 2), "f"), K)
    assert rows.tolist() == [[i, i] for i in range(5)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("pass", "the output 'y' is never assigned"),
        ("x[i] = 0", "cannot assign to 'x': it is an input"),
        ("N = N + 1; N = 2", "cannot assign to 'N': it is a size"),
        ("for i in N: i = 1", "cannot assign to 'i'"),
        ("t = [1, 2]; t[0] = 1", "a table is constant"),
        ("y = 0", "'y' has 1 axis"),
        ("y: f32[N]", "already an output"),
        ("y[2 * i] = 0", "the range of 'i' is not known"),
        ("y[i] mux= 0", "did you mean max= or min=?"),
        ("if a: t = 1\ny[i] = t", "a name ends with its block"),
        ("t = k[0]; t = 0.5", "'t' is i32, but this is float"),
        ("t = True; t += True", "'t' is bool"),
        ("t, u = 1, 2, 3", "expected 2 values, not 3"),
        ("t: f32[3] = [1, 2]", "the shape [2]"),
        ("t: f32[N] @ L1 * a", "copies must be a constant"),
        ("x[0] + 1", "this value is not used"),
        ("break", "'break' is not inside a loop"),
        ("parallel i in N: break", "cannot leave a parallel loop"),
        ("return y", "an op returns no value"),
        ("if a: dynamic N", "top level of an op"),
        ("dynamic n", "did you mean 'N'?"),
        ("for ts in tiles(N, size=k[0]): pass", "sizes and attributes alone"),
        ("for ts in tiles(N, align=0): pass", "align= must be between 1"),
        ("y[i] = y[i - 1]", "that another point of the statement may write"),
        ("y[i] = y[0]", "that another point of the statement may write"),
        ("y[i] = 1 for i in N if y[0] > 0", "that another point of the statement may write"),
        ("y[i] = total(y, i)[0]", "that another point of the statement may write"),
        ("y[i] = 1 for i in range(i32(y[0]))", "a range of this statement reads 'y'"),
        ("y[i] = clip()", "'clip' needs the argument 'v'"),
        ("y[i] = clip(1, 2, 3)", "takes 2 arguments by position"),
        ("y[i] = clip(1, hihg=2)", "did you mean 'high'?"),
        ("y[i] = clip(k[i])", "in 'clip', called at <source>:"),
        ("y[i] = sometimes(i)", "can reach its end without returning"),
        ("t: f32[N]\ny[i] = fill(t, 1)", "'fill' writes 't', so it cannot be called here"),
    ],
)
def test_bad_statements(body, message):
    refused(op(body, before=DEFS), message)


@pytest.mark.parametrize(
    ("header", "body", "message"),
    [
        ("(x: f32[N]) -> (y: f32[M])", "", "unknown size 'M'"),
        ("(x: f32[N * N]) -> (y: f32)", "", "the size 'N' cannot be worked out"),
        ("(x: i32[N]) -> (y: f32[M])", "M = x[0]", "cannot read data"),
        ("(n: i32) -> (y: f32[n])", "", "sizes and attributes alone"),
        ("(x: T[N]) -> (y: f32)", "", "unknown type 'T'"),
        ("(x: f32[N]) -> (y: T)", "T in (f32, f64)", "no input has the type T"),
        ("(x: T[N]) -> (y: f32)", "T in (1, 2)", "expected types"),
        ("(x: int[N]) -> (y: f32)", "", "needs a sized type, such as i32 or i64"),
        ("(x) -> (y: f32)", "", "'x' needs a type"),
        ("(y: f32) -> (y: f32)", "", "'y' is declared twice"),
        ("(x: f32[N] = 0) -> (y: f32)", "", "cannot have a default"),
        ("(a: int = 1, x: f32) -> (y: f32)", "", "follows an argument with a default"),
        ("(*, a: int = 0.5) -> (y: f32)", "", "'a' is int, but this is float"),
        ("(*, lambda: float) -> (y: f32)", "", "Python cannot name an argument 'lambda'"),
        ("(x: f32) -> ()", "", "an op needs outputs"),
    ],
)
def test_bad_signatures(header, body, message):
    refused(op(f"{body}\ny = 1", f"op f{header}:"), message)
