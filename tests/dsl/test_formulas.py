import pytest
from hypothesis import given
from hypothesis import strategies as st

from kachel.errors import Source, Where
from kachel.ir import expr as e
from kachel.ir.nodes import substitute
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


@given(NUMBERS, NUMBERS.filter(bool))
def test_a_formula_agrees_with_constant_folding(a, b):
    for value in VALUES:
        folded = substitute(value, {A: e.index(a), B: e.index(b)})
        assert e.value_of(value, {A: a, B: b}) == folded.value


@pytest.mark.parametrize("value", VALUES[:2])
def test_an_exact_formula_refuses_to_wrap(value):
    with pytest.raises(OverflowError):
        e.formula(value, True)({A: 2**62, B: 4})


def test_a_zero_divisor_raises():
    with pytest.raises(ZeroDivisionError, match="integer division by zero"):
        e.value_of(A // DIVISOR, {A: 1, B: 0})
