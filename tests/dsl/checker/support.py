"""Checking and evaluating small sources."""

import textwrap

import numpy as np
import pytest

from kachel.dsl.binding import bind_call
from kachel.dsl.evaluator import evaluate
from kachel.dsl.module import parse_module
from kachel.errors import CompileError

HEADER = "op f(x: f32[N], k: i32[N], *, a: int = 2) -> (y: f32[N]):"
X, K = np.float32([3, -1, 4, 1.5, -5]), np.int32([2, 0, 1, 1, 4])


def op(body, header=HEADER, before=""):
    return f"{textwrap.dedent(before)}\n{header}\n{textwrap.indent(textwrap.dedent(body), '    ')}"


def program(source):
    return parse_module(source).op().program()


def run(source, *args, **kwargs):
    outputs = evaluate(bind_call(parse_module(source).op(), args, kwargs))
    return outputs[0] if len(outputs) == 1 else outputs


def y_of(body, before="", **attributes):
    """The output of an op with the usual header."""
    return run(op(body, before=before), X, K, **attributes).tolist()


def refused(source, message):
    with pytest.raises(CompileError) as error:
        parse_module(source).op()
    assert message in str(error.value)
    return str(error.value)
