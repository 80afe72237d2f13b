from hypothesis import given
from hypothesis import strategies as st
from kachel.dsl.formulas import formula

from kachel.errors import Source, Where
from kachel.ir import expr as e
from kachel.ir.program import NonZero
from kachel.ir.types import Type

A, B = e.Param("a", Type.INDEX), e.Param("b", Type.INDEX)
DIVISOR = NonZero(B, Where(Source("", ""), 1, 1))
VALUES = [
    A * 3 - B + 1,
    A * B,
    (A + B - 1) // DIVISOR,
    A % DIVISOR + e.maximum(A, 0),
    e.cond(e.apply("lt", A + 1, B), e.minimum(A, B), e.apply("abs", A)),
]
NUMBERS = st.sampled_from([0, 1, -1, 7, -9, 2**32, 2**62, 2**63 - 1, -(2**63)])


def outcome(compute, *arguments):
    try:
        return compute(*arguments)
    except ArithmeticError as error:
        return type(error), str(error)


@given(NUMBERS, NUMBERS, st.booleans())
def test_a_formula_agrees_with_value_of_on_overflow_too(a, b, exact):
    for value in VALUES:
        expected = outcome(e.value_of, value, {A: a, B: b}, exact)
        assert outcome(formula(value, exact), {A: a, B: b}) == expected
