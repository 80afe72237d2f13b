"""Ops that are built from Python."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import kachel
from kachel.build import Builder, choose, from_program, names, over
from kachel.dsl import module
from kachel.ir import expr as e
from kachel.ir.nodes import substitute, transform
from kachel.ir.program import For, Parallel
from kachel.runtime.export import export

f16, f32, i64, T, B, N, b, i, j, exp, total, largest = names("f16 f32 i64 T B N b i j exp sum max")
X = np.float32([[3, -1, 0.5, 7, -2], [1, 0.25, 0, 1, 4]])


def copying(name="f"):
    op = Builder(name)
    return op, op.input("x", f32[N]), op.output("y", f32[N])


def test_a_built_op_is_never_parsed_and_is_like_any_other(monkeypatch):
    op, (top, shifted, int_) = Builder("softmax"), names("top shifted int")
    x, y = op.input("x", T[*B, N]), op.output("y", T[*B, N])
    shift = op.attribute("shift", int_, 1)
    op.types(T, f32, f16)
    op.require(N > 0, 'no "empty"\nrows')
    op.assign(top[*b], "=", largest(over(x[*b, j], {j: N})))
    op.assign(shifted[*b, j], "=", exp(x[*b, j + shift].or_else(-np.inf) - top[*b]), {j: N})
    op.assign(y[*b, j], "=", np.float32(2) * shifted[*b, j] / total(over(shifted[*b, i], {i: N})))
    with monkeypatch.context() as patch:
        patch.setattr(module, "parse", None)
        built = op.finish()
    powers = np.pad(np.exp(X[:, 1:]), ((0, 0), (0, 1)))
    expected = 2 * powers / powers.sum(1, keepdims=True)
    np.testing.assert_allclose(built(X), expected, rtol=1e-6)
    np.testing.assert_allclose(built.reference(np.float16(X[0])), expected[0], rtol=1e-2, atol=1e-6)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(built)).reference(X), built.reference(X)
    )
    assert "int softmax(" in export(built, (X,), {}, "softmax").header
    with pytest.raises(ValueError, match='no "empty"\nrows'):
        built(X[:, :0])


def test_blocks_views_and_calls():
    op = Builder("f")
    x, count = op.input("x", f32[B, N], inout=True), op.output("count", i64[B])
    sort = op.use("kachel.std", "sort")
    with op.parallel({b: B}), op.loop({i: N}, where=i > 0), op.when(x[b, i] > x[b, i - 1]):
        op.assign(count[b], "+=", choose(i % 2 == 0, 10, 1))
    op.assign(x[0, 1:], "=", sort(x[1, :0:-1]))
    given = X.copy()
    assert op.finish().reference(given).tolist() == [11, 11]
    assert given[0].tolist() == [3, 0, 0.25, 1, 4]


def test_errors_point_into_the_text():
    op, x, y = copying()
    op.assign(y[i], "=", (first := x[i]) * first + x[i + 1])
    with pytest.raises(
        IndexError, match=r"<built>:2:26: .*\n.*y\[i\] = x\[i\] \* x\[i\] \+ x\[i \+ 1\]"
    ):
        op.finish().reference(X[0])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda op, x, y: op.assign(y[i], "=", y[N - 1 - i]), "may write"),
        (lambda op, x, y: op.assign(x[i], "=", y[i]), "it is an input"),
        (lambda op, x, y: op.assign(y[i], "=", x[j]), "unknown name 'j'"),
        (lambda op, x, y: op.declare("t\n    y[0] = 1 #", f32), "cannot be a name"),
        (lambda op, x, y: op.declare("for", f32), "cannot be a name"),
    ],
)
def test_a_built_op_is_checked(write, message):
    op, x, y = copying()
    write(op, x, y)
    with pytest.raises(kachel.CompileError, match=message):
        op.finish()


@pytest.mark.parametrize(("step", "times"), [(lambda v: v * v + v, 60), (lambda v: v + 1, 5000)])
def test_a_term_that_is_too_large_is_refused(step, times):
    op, x, y = copying()
    value = x[i]
    for _ in range(times):
        value = step(value)
    op.assign(y[i], "=", value)
    with pytest.raises(kachel.CompileError, match="the source would be"):
        op.finish()


def test_misuse_is_refused_at_once():
    op, x, y = copying()
    with pytest.raises(TypeError, match="has no value yet"):
        bool(x[i] > 0)
    with pytest.raises(TypeError, match="expected a Term"):
        x[i] + X
    with pytest.raises(ValueError, match="sign must be"):
        op.assign(y[i], "==", 1)


PREFIXES = kachel.compile(
    "op f(x: f32[N]) -> (y: f32[N]):\n for i in N: y[i] = exp(x[i]) + (y[i - 1] ?? 0)"
).definition


def test_a_transformed_program_is_an_op():
    def rule(node):
        return (
            e.apply("tanh", *node.args) if isinstance(node, e.Apply) and node.op == "exp" else None
        )

    program = replace(PREFIXES.program(), body=transform(PREFIXES.program().body, rule))
    np.testing.assert_allclose(from_program(program).reference(X[0]), np.tanh(X[0]).cumsum(), 1e-5)


def test_a_transformed_program_is_checked():
    program = PREFIXES.program()
    (loop,) = program.body
    assert isinstance(loop, For)
    with pytest.raises(kachel.CompileError, match="race on 'y'"):
        from_program(replace(program, body=(Parallel((loop.index,), loop.body),)))
    with pytest.raises(kachel.CompileError, match="'i' is not defined"):
        from_program(replace(program, body=loop.body))
    stranger = {program.inputs[0]: program.inputs[0].but(name="z")}
    with pytest.raises(kachel.CompileError, match="'z' is not defined"):
        from_program(replace(program, body=substitute(program.body, stranger)))
