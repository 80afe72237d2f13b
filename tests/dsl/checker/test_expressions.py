import math

import numpy as np
import pytest

from kachel.ir import expr as e
from kachel.ir.nodes import find
from kachel.ir.program import Buffer, Declare, NonZero, Role
from kachel.ir.types import Type
from tests.dsl.checker.support import K, X, op, program, refused, run, y_of

TYPED = (
    "op f(h: f16, x: f32, d: f64, b: i8, k: i32, l: i64, c: bool[1], v: f32[N], *, s: float)"
    " -> (y: f64[N]):"
)


@pytest.mark.parametrize(
    "text",
    [
        "x[i] ** 2 - x[i] ** 3 + x[i] ** -1 + abs(x[i]) ** 0.5 + abs(x[i]) ** 1.5",
        "i ** 5 + 2 ** i + 3 ** i + 10 ** -2 + pow(i, 2)",
        "(i - 3) // a + (i - 3) % a + -7 // 2 + i / a + x[i] // 2 + x[i] % 2",
        "(i << 3 | 5) ^ ~i & 0xF0 >> a",
        "0 < i <= 3 != a",
        "(i in range(1, 4)) + 2 * (i not in (0, 4)) + 4 * (i in range(4, 0, -a))",
        "(x[i] > 0) * x[i] + (not i) + (i > 1 and k[i] > 1 or i == 0)",
        "max(i, 2, x[i]) - min(x[i], 0) + max((1, i))",
        "sum(x[j] for j in range(i)) + sum(j for j in range(N - 1, i, -2))",
        "sum(j * l for j in range(i) if j != 1 for l in range(0, j, a))",
        "sum(v * v for v in x) + sum(v for v in (1, 2.5)) + len(x) + len(range(a, i))",
        "any(x[j] > 3 for j in range(i)) + 2 * all(k[j] for j in reversed(range(i)))",
        "[[1, 2], [3, 4.5]][i % 2][k[i] % 2] + (x[0], i, 7)[i % 3] + x.shape[-1]",
        "int(x[i]) + float(k[i]) + bool(k[i]) + divmod(i, 3)[1] + pi + (x[i] < float('inf'))",
    ],
)
def test_expressions_mean_what_they_do_in_python(text):
    names = {"x": X, "k": K.tolist(), "a": 2, "N": 5, "pi": math.pi}
    expected = [float(eval(text, {**names, "i": i})) for i in range(5)]
    assert y_of(f"y[i] = {text}") == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("text", "type"),
    [
        ("h * 2", "f32"),
        ("h * x * s * N * i", "f32"),
        ("x + d", "f64"),
        ("b + b", "i64"),
        ("b * x", "f32"),
        ("k * k", "i32"),
        ("k * N", "i64"),
        ("k + 1", "i64"),
        ("k + l", "i64"),
        ("k + i", "index"),
        ("k / k", "f64"),
        ("k * 0.5 * x", "f32"),
        ("sqrt(k) * x", "f32"),
        ("c[0] + c[0]", "index"),
        ("c[0] * k", "i64"),
        ("c[0] & (k > 0)", "bool"),
        ("f16(d)", "f32"),
        ("wide(i8)(x)", "i32"),
        ("bitcast(x, i32)", "i32"),
        ("bitcast(h, i16)", "i64"),
        ("x if c[0] else 0", "f32"),
    ],
)
def test_types_of_operations(text, type):
    body = program(op(f"for i in N:\n  t = {text}\n  y[i] = f64(t)", TYPED)).body
    assert find(body, Declare)[0].buffer.type == type


@pytest.mark.parametrize(
    ("lines", "type"),
    [
        ("t = 0.0; t += x", "f32"),
        ("t = 0; t = t + h", "f32"),
        ("t = 0; t += k", "i64"),
        ("t = 0; t += 1", "index"),
        ("t = 0; t /= 2", "f64"),
        ("t = 0; u = 0; t = u; u = d", "f64"),
        ("t = x; t = d", "f32"),
        ("t: f16 = 0; t += x", "f16"),
    ],
)
def test_a_weak_scalar_takes_the_type_assigned_later(lines, type):
    body = program(op(f"{lines}; y[i] = f64(t)", TYPED)).body
    assert find(body, Declare)[0].buffer.type == type


def test_bools_cost_no_64_bit_arithmetic():
    body = program(op("y[i] = (x[i] > 0) * x[i] + (1 if k[i] else 0.5) * x[i]")).body
    assert {node.type for node in find(body[0].value, e.Apply | e.Cond)} == {Type.F32, Type.BOOL}


def test_subscripts_and_comparisons_do_not_wrap_at_32_bits():
    assert y_of("y[i] = x[k[i] * a * a // a // a]", a=2**20) == X[K].tolist()
    assert y_of("y[i] = (k[i] < a) + (k[i] == 4294967296)", a=2**32) == [1] * 5


def test_divisors_that_may_be_zero_are_marked():
    assert len(find(program(op("y[i] = i // 2 + i % a + i // 0 + i / a")).body, NonZero)) == 2


def test_a_guard_covers_only_its_own_subscript():
    assert y_of("y[i] = x[i - a] ?? x[i + 4] ?? -1") == [-5, -1, 3, -1, 4]
    assert y_of("y[i] = [1, 2][i] ?? x[i]") == [1, 2, 4, 1.5, -5]
    assert y_of("y[i] = (x[4], x[3])[i] ?? 0") == [-5, 1.5, 0, 0, 0]
    with pytest.raises(IndexError, match="axis 0 of k"):
        y_of("y[i] = x[k[i + 1]] ?? 0")


def test_positions_of_the_best():
    assert y_of("y[i] = argmax(x[j] for j in range(i, 4))") == [2, 2, 2, 3, -1]
    assert y_of("y[i] = argmin(k[j] for j in range(4, i, -1))") == [1, 3, 3, 4, -1]


def test_an_empty_reduction_of_a_narrow_type_gives_its_identity():
    header = "op f(b: i8[N]) -> (s: i8, t: i8):"
    source = op("s = max(b[j] for j in N); t = min(b[j] for j in N)", header)
    assert run(source, np.int8([])) == (-128, 127)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("2 * j - l + 1 for j in N, l in 3", [-1, 10]),
        ("j - l for j in range(2, 2), l in 9", None),
        ("j % 7 for j in N", [0, 5]),
        ("j * j - 4 * j for j in N", [-4, 1]),
        ("j + l for j in N, l in range(N - j)", [0, 5]),
        ("k[j] for j in N if j > 1", [1, 5]),
        ("k[j] for j in N if j > 9", None),
    ],
)
def test_span_is_the_smallest_range(values, expected):
    found = y_of(f"r = span({values}); y[0], y[1], y[2] = r.start, r.stop, len(r)")
    assert found[:2] == expected if expected else found[2] == 0


def test_tables():
    before = "B: f32[2, 2] = [[1, 0], [0.5, 2]]\nROWS, COLUMNS = 2, 2"
    source = op("y[i] = B[1, 0] * sum(B[i % ROWS, j] for j in COLUMNS)", before=before)
    (table,) = [x for x in find(program(source).body, Buffer) if x.role is Role.TABLE]
    assert (table.label, table.type, len(table.values)) == ("B", Type.F32, 4)
    assert run(source, X, K).tolist() == [0.5, 1.25, 0.5, 1.25, 0.5]
    header = "op f(*, s: int[3] = (1, 2, 3)) -> (y: i32[3]):"
    assert run(op("a, b, c = s; y[i] = s[i] * c", header)).tolist() == [3, 6, 9]


def test_builtin_names_are_free_to_use():
    body = "max = max(x[len] for len in N); size = 1; y[pi] = max(max, size) + pi"
    assert y_of(body) == [4, 5, 6, 7, 8]


def test_an_unknown_name_gets_a_suggestion():
    source = "op f(x: f32[N], bias: f32[N]) -> (y: f32[N]):\n    y[i] = x[i] + bais[i]"
    assert refused(source, "") == (
        "<source>:2:19: unknown name 'bais'; did you mean 'bias'?\n"
        "    2 |     y[i] = x[i] + bais[i]\n"
        "      |                   ^^^^"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x[j]", "an index variable must be in a subscript on the left"),
        ("x", "'x' has 1 axis, but is given 0 subscripts"),
        ("x[i, i]", "'x' has 1 axis, but is given 2 subscripts"),
        ("x[i] * k[i]", "cannot mix f32 and i32: convert the integer with f32(...)"),
        ("k[i]", "'y' is f32, but this is i32: convert it with f32(...)"),
        ("x[i / 2]", "expected an integer, not float"),
        ("f32(k[i] ?? 0.5)", "'k' is i32, but this is float"),
        ("x[i] & 1", "bit operations need integers"),
        ("a[0]", "expected a tensor"),
        ("a ?? 0", "'??' must follow a subscript"),
        ("x(i)", "expected a function, not a tensor"),
        ("f(x)", "the op 'f' calls itself"),
        ("exp(1, 2)", "exp takes 1 argument, not 2"),
        ("sum(x)", "expected a generator"),
        ("argmax(x[j] for j in N, l in N)", "runs over one variable"),
        ("sum(1 for t in tiles(N))", "only a 'for' or 'parallel' loop"),
        ("sum(1 for j in range(0, N, 0))", "cannot be 0"),
        ("bitcast(x[i], f64)", "sizes differ"),
        ("range(N).end", "a range has no 'end'"),
        ("[[1], [1, 2]][i, 0]", "differ in length"),
        ("'one'", "expected a number, not a string"),
    ],
)
def test_bad_expressions(text, message):
    refused(op(f"y[i] = {text}"), message)
