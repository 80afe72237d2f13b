"""The in-place check, against a brute-force search of every pair of points."""

import random
from itertools import product

import pytest

from kachel.errors import CompileError
from tests.dsl.checker.support import op, program, refused

HEADER = "op f(k: i64[N], x: f32[M], *, a: int, b: int) -> (y: f32[N] = 0, A: f32[N, N] = 0):"


@pytest.mark.parametrize(
    "body",
    [
        "for t in N: A[i, j] -= A[i, t] * A[t, j] for i in range(t + 1, N), j in range(t + 1, N)",
        "for t in N: A[i, j] -= A[i, t] * A[t, j] for i in N, j in N if i > t and j > t",
        "for t in N: A[i, j] -= A[t, j] if i != t else 0 for i in N if i != t",
        "for t in M: y[i * M + j] -= y[i * M + t] * y[t * M + j] for i in M, j in M if i > t < j",
        "for i in N: y[i] = (1 - sum(A[i, j] * y[j] for j in i)) / A[i, i]",
        "for j in N: A[i, j] -= sum(A[i, t] * A[j, t] for t in j) for i in range(j, N)",
        "y[0] = sum(y[j] for j in N)",
        "for c in 2: A[i, j] = A[i - 1, j] + A[i, j + 1] for i in N, j in N if (i + j) % 2 == c",
        "A[i, j] = A[i - 1, j] + A[i, j + 1] for i in N, j in N if (i + j) & 1",
        "for c in 2: A[i, j] = A[i - 1, j] + A[i, j + 1] for i in N, j in range((i + c) % 2, N, 2)",
        "A[a, j], A[b, j] = A[b, j], A[a, j]",
        "r = k[0]\nA[r, j], A[k[1], j] = A[k[1], j], A[r, j]",
        "A[i, j] = A[j, i] for i in N, j in i",
        "A[i, j] = A[j, i] for i in N, j in N if j <= i",
        "A[i, j], A[j, i] = A[j, i], A[i, j] for i in N, j in i",
        "y[i], y[N - 1 - i] = y[N - 1 - i], y[i] for i in N // 2",
        "y[i] = y[N - 1 - i] for i in (N + 1) // 2",
        "y[i] = y[i - a] for i in range(a, 2 * a)",
        "y[i] += y[i + 2 * a] for i in a",
        "for s in 9: y[i] += y[i + (1 << s)] for i in 1 << s",
        "if a != b: A[a, j] = A[b, N - 1 - j]",
        "r, s = k[0], k[1]\nis_other = r != s\nif is_other: A[r, j] = A[s, 0]",
        "for r in N:\n  if r == a: continue\n  A[r, j] -= A[a, j] * A[a, 0]",
        "require a + M <= b\ny[a + i] = y[b + i] for i in M",
        "require k[0] >= M\ny[i] = y[k[0] + i] for i in M",
        "y[i] = y[0] if i > 0 else 0 for i in range(1, N)",
        "y[i] = y[min(i, 4)] for i in range(5, N)",
        "y[k[i]] = 2 * y[k[i]] for i in N",
        "A[k[i], 0] += A[k[N - 1 - i], 1] for i in N",
    ],
)
def test_reads_that_no_other_point_writes(body):
    program(op(body, HEADER))


@pytest.mark.parametrize(
    "body",
    [
        "for t in N: A[i, j] -= A[i, t] * A[t, j] for i in range(t, N), j in range(t + 1, N)",
        "y[i] = sum(y[j] for j in i)",
        "A[i, j] = A[j, i]",
        "A[a, j] = A[b, N - 1 - j]",
        "y[i], y[N - 1 - i] = y[N - 1 - i], y[i]",
        "y[k[i]] = y[i] for i in N",
        "y[2 * i] = y[2 * i + 1] + y[k[0]] for i in N",
        "r = k[0]\nif r != a:\n  r = k[1]\n  A[r, j] = A[a, 0]",
        "r = k[0]\nif r != a:\n  for t in N:\n    A[r, j] = A[a, 0]\n    r += 1",
        "if a > 0: require a >= N\ny[i] = y[i + a] ?? 0",
        # All of these meet only by wrapping.
        "A[i * 2 ** 62, 0] = A[0, 0] for i in N if i % 4 == 0",
        "require a >= N\ny[i] = y[i + 2 * a] ?? 0",
        "y[i] = y[0] for i in N if i + a > a + 2 ** 62 + 2 ** 62",
    ],
)
def test_reads_that_another_point_may_write(body):
    message = refused(op(body, HEADER), "that another point of the statement may write")
    assert "put the statement in a loop" in message
    assert "read a copy" in message


def test_the_check_is_exact_for_affine_statements():
    chance, accepted = random.Random(0), 0

    def subscript():
        terms = [f"{chance.choice([0, 1, 1, 2, -1])} * {name}" for name in "ij"]
        whole = f"({' + '.join(terms)} + {chance.randint(0, 9)})"
        return chance.choice(["{}", "{}", "{} // 2", "{} % 5", "min({}, 7)"]).format(whole)

    for _ in range(50):
        write, read = (f"{subscript()}, {subscript()}" for _ in range(2))
        inner = chance.choice(["range(4)", "range(i)", "range(i % 2, 5, 2)", "range(i + 1, 4)"])
        test = chance.choice(["True", "(i + j) % 2 == 0", "i != j", "i < 2 or j > 2"])
        clauses = f"for i in range(4) for j in {inner} if {test}"
        points = eval(f"[(({write}), ({read})) {clauses}]")
        pairs = product(enumerate(points), repeat=2)
        meets = any(m != n and one[0] == other[1] for (m, one), (n, other) in pairs)
        try:
            program(op(f"A[{write}] = A[{read}] {clauses}", HEADER))
        except CompileError:
            assert meets, (write, read, clauses)
        else:
            assert not meets or write == read, (write, read, clauses)
            accepted += 1
    assert 10 < accepted < 45
