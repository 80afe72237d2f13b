"""The text of the stages: it parses back, and upstream agrees on what it means."""

from pathlib import Path

import numpy as np
import pytest

import kachel
from kachel.dialect.context import parse
from kachel.dialect.reader import read
from kachel.dialect.writer import write
from tests.fuzz.other_ways import by_upstream_loops
from tests.fuzz.trial import Trial
from tests.language import examples
from tests.language.harness import assert_matches, compiled, integers, normal

CASES = {
    "linear": (examples.LINEAR, (normal(150, 130), normal(170, 130).T, normal(170)), {}),
    "blur": (examples.BLUR, (normal(19, 23), normal(3, 3)), {"stride": 2, "pad": 1}),
    "gather_matmul": (
        examples.GATHER_MATMUL.replace("dynamic N, P", "pass"),
        (normal(9, 40), integers(0, 9, 70), normal(40, 33)),
        {},
    ),
    "attention": (
        examples.ATTENTION.replace("scale * ", "").replace(", *, scale: float", ""),
        (normal(2, 37, 8), normal(2, 41, 8), normal(2, 41, 5)),
        {},
    ),
}


def test_the_smallest_op():
    op = kachel.compile("op double(x: f32[N]) -> (y: f32[N]):\n    y[i] = x[i] * 2\n")
    assert op.ir(normal(8), stage="tile") == Path(__file__).with_name("smallest.mlir").read_text()


@pytest.mark.parametrize("name", CASES)
def test_every_pass_leaves_text_that_parses(name):
    source, inputs, attributes = CASES[name]
    passes = dict(compiled(source).passes(*inputs, **attributes))
    assert all(parse(text).operation.verify() for text in passes.values())
    assert '"tile.' not in passes["place-buffers"]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("stage", ["tile", "linalg"])
def test_reading_and_writing_change_nothing(seed, stage):
    trial = Trial(seed)
    op = compiled(trial.program.source, trial.hardware)
    kernel = read(parse(op.ir(**trial.arrays, **trial.program.attributes, stage=stage)))
    text = write(kernel)
    assert write(read(parse(text))) == text
    assert read(parse(str(parse(text)))) == read(parse(text))


@pytest.mark.parametrize("name", CASES)
def test_upstream_loops_give_the_same_result_from_the_linalg_stage(name):
    source, inputs, attributes = CASES[name]
    op = compiled(source)
    expected = op(*inputs, **attributes)
    result = np.full_like(expected, np.nan)
    by_upstream_loops(op, op.__signature__.bind(*inputs, **attributes).arguments, (result,))
    assert_matches(result, expected)


@pytest.mark.parametrize("name", ["arith.extui", "arith.extsi"])
def test_a_widening_keeps_its_kind_of_sign(name):
    op = compiled("op f(x: i16[N]) -> (y: i32[N]): y[i] = x[i]")
    text = op.ir(integers(0, 9, 4, dtype=np.int16), stage="tile").replace("arith.extsi", name)
    assert name in write(read(parse(text)))
