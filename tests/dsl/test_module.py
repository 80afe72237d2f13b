import random
import re
from pathlib import Path

import numpy as np
import pytest

from kachel.dsl.binding import bind_call
from kachel.dsl.evaluator import evaluate
from kachel.dsl.module import load_module, parse_module
from kachel.errors import CompileError
from kachel.ir import expr as e
from kachel.ir.types import Type

MANUAL = (Path(__file__).parents[2] / "docs" / "language.md").read_text(encoding="utf-8")
EXAMPLES = [text for text in re.findall(r"(?s)```tile\n(.*?)```", MANUAL) if "import" not in text]
USER = "op f(x: f32[N]) -> (y: f32[N]):\n    y[i] = {}\n"


@pytest.mark.parametrize("source", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_examples_in_the_manual_are_valid(source):
    module = parse_module(source)
    assert all(module.op(name).program().body for name in module.op_names)
    assert module.op_names


def test_damaged_sources_raise_only_compile_errors():
    chance = random.Random(0)
    sources = [re.findall(r"\s+|\w+|\"[^\"]*\"|\?\?|->|[^\w\s]", text) for text in EXAMPLES]
    words = [token for tokens in sources for token in tokens if token[0].isalnum()]
    valid = 0
    for _ in range(800):
        tokens = list(chance.choice(sources))
        at = chance.choice([at for at, token in enumerate(tokens) if not token.isspace()])
        tokens[at] = chance.choice(words if tokens[at][0].isalnum() else ["", *"+*,[]()=:.<"])
        try:
            parse_module("".join(tokens)).op()
        except CompileError:
            continue
        valid += 1
    assert 20 < valid < 400


@pytest.mark.parametrize(
    ("line", "call"),
    [
        ("import parts.maths", "maths.scale(x[i])"),
        ("import parts.maths as m", "m.GAINS[1] * x[i]"),
        ("from parts.maths import scale, GAINS", "scale(x[i])"),
        ("from parts.maths import (scale as s,)", "s(x[i])"),
        ("from parts.maths import *\nfrom parts.base import GAINS", "scale(x[i])"),
    ],
)
def test_imports(tmp_path, line, call):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "base.tile").write_bytes(b"\xef\xbb\xbfGAINS = [1, 3]\r\n")
    maths = "from base import GAINS\ndef scale(v): return GAINS[1] * v"
    (tmp_path / "parts" / "maths.tile").write_text(maths)
    (tmp_path / "main.tile").write_text(f"{line}\n{USER.format(call)}")
    definition = load_module(tmp_path / "main.tile").op()
    assert evaluate(bind_call(definition, [np.float32([1, 2])], {}))[0].tolist() == [3, 6]


@pytest.mark.parametrize(
    ("other", "line", "message"),
    [
        (b"import main", "import other", "form a cycle"),
        (b"", "import missing", "cannot import"),
        (b"gain = 1", "from other import gains", "other has no 'gains'; did you mean 'gain'"),
        (b"f = 1", "from other import f", "'f' is defined twice"),
        (b"\xff\xfe", "import other", "other.tile is not UTF-8"),
        (b"a = = 1", "import other", "other.tile:1:5: syntax error"),
        (b"", "if True: pass", "a file holds only"),
    ],
)
def test_bad_files(tmp_path, other, line, message):
    (tmp_path / "other.tile").write_bytes(other)
    (tmp_path / "main.tile").write_text(f"{line}\n{USER.format('x[i]')}")
    with pytest.raises(CompileError, match=message):
        load_module(tmp_path / "main.tile")


def test_choosing_an_op():
    module = parse_module(USER.format("1") + USER.format("2").replace("op f", "op g"))
    assert module.op_names == ("f", "g")
    assert module.op("g") is module.op("g")
    with pytest.raises(CompileError, match="several ops, so name one: f, g"):
        module.op()
    with pytest.raises(CompileError, match="no op 'h'"):
        module.op("h")
    with pytest.raises(CompileError, match="has no op"):
        parse_module("").op()


def test_a_definition_describes_its_op():
    definition = parse_module("""
        op f(x: T[N], n: int, *, pad: int[2] = 1, gain=0.5) -> (y: wide(T)[N], count: i64):
            T in (f16, f64)
            y[i] = x[i]
            count = n
    """).op()
    assert str(definition.signature) == "(x, n, *, pad=(1, 1), gain=0.5)"
    assert (definition.input_names, definition.output_names) == (("x",), ("y", "count"))
    assert definition.type_choices == {"T": (Type.F16, Type.F64)}
    assert definition.program().outputs[0].type is Type.F32
    assert definition.program({"T": Type.F64}) is definition.program({"T": Type.F64})


def test_a_def_is_a_plain_expression():
    module = parse_module("def f(v):\n  if v < 0: return 0\n  t = v * 2\n  t += 1\n  return t")
    v = e.Param("v", Type.F32)
    zero, one, two = (e.const(number, Type.F32) for number in range(3))
    doubled = e.apply("add", e.apply("mul", v, two), one)
    assert module.function("f", v) is e.cond(e.apply("lt", v, zero), zero, doubled)
