import sys

import pytest

from kachel.dsl import limits
from kachel.dsl.module import parse_module
from kachel.errors import CompileError
from tests.dsl.checker.support import X, op, refused, y_of


def chain(count, body):
    """Functions that each call the one before."""
    lines = [f"def g{n + 1}(v): return {body.format(f'g{n}')}\n" for n in range(count)]
    return "def g0(v): return v + 1\n" + "".join(lines)


TOO_LARGE = {
    "source": ("#" * (limits.SOURCE_CHARACTERS + 1), "longer than 250,000 characters"),
    "sum": (op("y[i] = " + " + ".join(["x[i]"] * 1000)), "nested more than 200"),
    "signs": (op("y[i] = " + "-" * 2000 + "x[i]"), "nested more than 200"),
    "comparisons": (op("y[i] = " + " < ".join(["a"] * 2000)), "nested more than 200"),
    "blocks": (op("".join(" " * n + "if a:\n" for n in range(150))), "nested more than 100"),
    "clauses": (op("for " + "i in N, " * 500 + ": pass"), "nested more than 100"),
    "scalars": (
        op("t0 = 0.5 * a\n" + "".join(f"t{n + 1} = t{n} * t{n}\n" for n in range(300))),
        "more than 200 deep once it is inlined",
    ),
    "branches": (
        op("y[i] = g(i)", before="def g(v):\n t = 0\n" + " if v > 3: t = 1\n" * 300 + " return t"),
        "more than 200 deep once it is inlined",
    ),
    "deep calls": (op("y[i] = g300(x[i])", before=chain(300, "{}(v)")), "nested more than 100"),
    "wide calls": (op("y[i] = g40(i)", before=chain(40, "{0}(v) + {0}(v)")), "over 2,000 calls"),
    "recursion": (op("y[i] = g(i)", before="def g(v): return g(v)"), "'g' calls itself"),
    "constants": (op("y[i] = A", before="A = B\nB = A"), "depends on itself"),
    "rank": (op(f"t: f32[{'1, ' * 33}]"), "the most is 32"),
    "table": (
        op("t0 = (1, 2)\n" + "".join(f"t{n + 1} = (t{n}, t{n})\n" for n in range(60))),
        "at most 16,384 elements",
    ),
    "integer": (op("y[i] = 18446744073709551616"), "does not fit in 64 bits"),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_source_past_a_limit_is_refused(name):
    before = sys.getrecursionlimit()
    refused(*TOO_LARGE[name])
    assert sys.getrecursionlimit() == before


def test_a_source_near_the_limits_runs():
    assert y_of("y[i] = " + " + ".join(["x[i]"] * 190)) == (190 * X).tolist()
    assert y_of("y[i] = g90(x[i])", before=chain(90, "{}(v) + 1")) == (X + 91).tolist()
    nest = "".join(" " * n + f"if x[0] > -{n}:\n" for n in range(95))
    assert y_of(nest + " " * 95 + "y[i] = 1") == [1] * 5


def test_a_long_chain_of_imports_is_refused(tmp_path):
    for number in range(100):
        (tmp_path / f"m{number}.tile").write_text(f"import m{number + 1}")
    with pytest.raises(CompileError, match="more than 64 files"):
        parse_module("import m0", folder=tmp_path)
