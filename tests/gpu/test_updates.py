"""`inout` arrays, in-place statements, swaps and `print` on accelerators, and in a GPU's export."""

import json

import numpy as np
import pytest
from ml_dtypes import float8_e5m2

import kachel
from kachel.runtime.export.gpu import export, save
from kachel.runtime.gpu import loader
from tests.gpu.support import CupyArray, small_gpu
from tests.language.harness import assert_matches, compiled, normal

IN_PLACE = """
op in_place(inout A: f64[N, N], inout u: f32[N], inout z: c64[N], inout calls: u32):
    for k in N:
        p = argmax(abs(A[i, k]) for i in range(k, N))
        A[k, j], A[p, j] = A[p, j], A[k, j]
        A[i, k] /= A[k, k] for i in range(k + 1, N)
        A[i, j] -= A[i, k] * A[k, j] for i in range(k + 1, N), j in range(k + 1, N)
    v: f32[N] = u
    for t in 3:
        v[i] = u[N - 1 - i] * 2
        u, v = v, u
    z[i] *= 1j
    calls += 1
"""
ADD = """
op add(inout y: f32[R, C], x: f32[P, C], rows: i64[P]):
    dynamic P in range(1, 100)
    y[r, c] += 1
    y[rows[p], c] += x[p, c] for p in P
"""
SHOW = """
op show(x: f8e5m2[N], at: i64[N]) -> (y: f32[N]):
    for k in N:
        y[i] += x[at[k] + i // N]
        print("step", k, y[0], y[0] > 1, u64(-1))
"""
SHOWN = f"step 0 0.5 False {2**64 - 1}\nstep 1 2.5 True {2**64 - 1}\n"


@pytest.mark.parametrize("hardware", [small_gpu(), "ascend910b"], ids=["gpu", "ascend"])
def test_arrays_are_updated_where_they_lie(hardware):
    matrix, pairs, calls = normal(19, 19, dtype="f8"), normal(19, 2), np.array(2**32 - 1, "u4")
    z = normal(19, 2, seed=1).view("c8")[::-1, 0]
    expected, moved, turned = matrix.copy(), pairs.copy(), z * np.complex64(1j)
    for k in range(19):
        p = k + abs(expected[k:, k]).argmax()
        expected[[k, p]] = expected[[p, k]]
        expected[k + 1 :, k] /= expected[k, k]
        expected[k + 1 :, k + 1 :] -= np.outer(expected[k + 1 :, k], expected[k, k + 1 :])
    moved[:, 1] = pairs[::-1, 1] * 8
    with kachel.simulate_gpu():
        assert compiled(IN_PLACE, hardware)(matrix, pairs[:, 1], z, calls) is None
    assert_matches(matrix, expected)
    assert (pairs.tolist(), z.tolist(), calls) == (moved.tolist(), turned.tolist(), 0)


def test_a_tensor_is_updated_in_place_and_a_replayed_fault_applies_nothing_twice(driver, cupy):
    op = kachel.compile(ADD, hardware="h100")
    y, x = cupy(np.zeros((3, 2), "f4")), cupy(np.ones((2, 2), "f4"))
    for _ in range(2):
        assert op(y, x, cupy(np.array([0, 0]))) is None
    with pytest.raises(IndexError, match="index 3 is out of range"):
        op(y, x, cupy(np.array([3, 3])))
    driver.wait(77)
    assert y.get()[:, 0].tolist() == [7, 3, 3]
    with pytest.raises(ValueError, match="y overlaps x"):
        op(y, CupyArray(x.shape, x.dtype, y.data, x.strides), cupy(np.array([0, 0])))
    with kachel.simulate_gpu(), pytest.raises(TypeError, match="y, which is inout, cannot be"):
        op(y, x, cupy(np.array([0, 0])))


def test_an_export_updates_views_and_serves_a_whole_range(driver, tmp_path):
    y, op = np.zeros((3, 4), "f4"), kachel.compile(ADD, hardware="h100")
    save(export(op, (y[:, :2], y[:, 2:], np.arange(3)), {}), tmp_path, "add")
    add = loader.load(tmp_path / "add.json")
    for count in (1, 20):
        assert add(y[:, ::2], np.ones((count, 2), "f4"), np.ones(count, "i8")) is None
    assert y.tolist() == [[2, 0, 2, 0], [23, 0, 23, 0], [2, 0, 2, 0]]
    for arrays, message in [
        ((y[:, :2], y[:, 1:3], np.arange(3)), "overlaps another"),
        ((y[:, :2].tolist(), y[:, 2:], np.arange(3)), "must be a writable NumPy array"),
        ((y[:, :2], np.ones((100, 2), "f4"), np.ones(100, "i8")), "for 1 to 99, not 100"),
    ]:
        with pytest.raises(ValueError, match=message):
            add(*arrays)


def test_an_earlier_launch_description_still_opens(driver, tmp_path):
    op = kachel.compile("op twice(x: f32[N]) -> (y: f32[N]): y[i] = 2 * x[i]", hardware="h100")
    _, path, _ = save(export(op, (normal(3),), {}), tmp_path, "twice")
    manifest = json.loads(path.read_text()) | {"format": 2}
    del manifest["log"]
    path.write_text(json.dumps(manifest))
    assert_matches(loader.load(path)(normal(3)), 2 * normal(3))


def test_what_is_printed_ends_at_a_fault(driver, capsys):
    op, x = kachel.compile(SHOW, hardware="h100"), np.array([0.5, 2, 4, 8], float8_e5m2)
    at = np.array([0, 1, 9, 0])
    for run in (op, export(op, (x, at), {}), op.on("ascend910b")):
        with pytest.raises(IndexError, match="index 9"):
            run(x, at)
        assert capsys.readouterr().out == SHOWN
