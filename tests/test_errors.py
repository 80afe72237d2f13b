"""A hint offers a name only if it could be what was meant."""

import pytest

from kachel.dsl.checker.builtins import SCOPE
from kachel.errors import suggestion

KNOWN = [*SCOPE.values, "weights", "Total", "sizes", "x1"]
MEANT = {
    "sqr": "sqrt", "sqtr": "sqrt", "sigmiod": "sigmoid", "weight": "weights",
    "total": "Total", "size": "sizes", "f23": "f32", "fp16": "f16", "float32": "f32",
    "uint16": "u16", "int64": "i64", "bfloat16": "bf16", "arctan2": "atan2", "clip": "clamp",
}  # fmt: skip
DIFFERENT = "asinh atanh acosh sinc cot exp10 erfcx ctz softmax mean relu i128 u4 f8 f128 c32 x2"


@pytest.mark.parametrize(("word", "meant"), MEANT.items())
def test_a_slip_or_a_synonym_gets_a_hint(word, meant):
    assert suggestion(word, KNOWN) == f"; did you mean '{meant}'?"


@pytest.mark.parametrize("word", DIFFERENT.split())
def test_another_word_gets_none(word):
    assert suggestion(word, KNOWN) == ""
