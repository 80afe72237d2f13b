"""Files that the first release wrote. Every later one must open them. Never write them again."""

import pickle
from pathlib import Path

import numpy as np

import kachel
from kachel import hardware, ops

HERE = Path(__file__).parent
X, W = np.ones((1, 2), "f4"), np.arange(6, dtype="f4").reshape(2, 3)


def unpickled(name):
    return pickle.loads((HERE / f"{name}.pickle").read_bytes())


def test_an_op_with_a_bound_input():
    assert unpickled("op")(X).tolist() == [[9, 15, 21]]


def test_an_op_with_a_description():
    op = unpickled("op_for_neon")
    assert op.hardware == hardware.load("neon")
    assert op(X, W).tolist() == [[9, 15, 21]]


def test_a_prepared_convolution():
    assert unpickled("conv")(np.ones((1, 2, 4), "f4")).tolist() == [[[5, 7, 7, 5]]]


def test_a_rulebook():
    y = ops.sparse_conv3d(
        np.ones((3, 1), "f4"), np.ones((3, 3, 3, 1, 1), "f4"), unpickled("rulebook")
    )
    assert y[:, 0].tolist() == [2, 2, 1]


def test_a_description_with_a_tuning_record():
    op = kachel.load(HERE / "scale.tile", hardware=HERE / "tuned.toml")
    plan = op.plan(np.ones((64, 96), "f4"), np.ones((96, 80), "f4"))
    assert plan.statements[0].registers == {"m": 5, "n": 16}
