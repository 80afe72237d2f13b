"""Ops in other processes."""

import copy
import pickle
import threading
from dataclasses import replace

import numpy as np

import kachel
from kachel import hardware
from tests.runtime.support import exit_code, start_child

X = np.arange(3, dtype=np.float32)


def test_an_op_takes_its_imports_along(tmp_path):
    (tmp_path / "numbers.tile").write_text("K = 5\n")
    (tmp_path / "main.tile").write_text(
        "import numbers\n"
        "op f(x: T[N]) -> (y: T[N]):\n    T in (f32, f64)\n    y[i] = x[i] + numbers.K\n"
    )
    data = pickle.dumps(kachel.load(tmp_path / "main.tile"))
    (tmp_path / "numbers.tile").write_text("K = 6\n")
    (tmp_path / "main.tile").unlink()
    op = pickle.loads(data)
    assert op(X).tolist() == op.reference(np.float64(X)).tolist() == [5, 6, 7]
    assert pickle.loads(data) is op


def test_a_bound_op_takes_its_arguments_along(add):
    bound = add.bind(a=X, scale=2.0)
    assert bound(X).tolist() == [0, 3, 6]
    for twin in (pickle.loads(pickle.dumps(bound)), copy.deepcopy(bound), copy.copy(bound)):
        assert twin(X + 1).tolist() == [2, 5, 8]
        assert twin.__signature__ == bound.__signature__


def test_an_op_for_the_host_is_planned_for_the_receiver(monkeypatch):
    source = "op moved(x: f32[N]) -> (y: f32[N]): y[i] = x[i]"
    chip = replace(hardware.load("neon"), cores=77)
    data = pickle.dumps([kachel.compile(source), kachel.compile(source, hardware=chip)])
    worker = replace(hardware.host(), cores=hardware.host().cores + 1)
    monkeypatch.setattr(hardware, "host", lambda: worker)
    assert [op.hardware for op in pickle.loads(data)] == [worker, chip]


def test_a_child_forked_while_other_threads_compile_finishes():
    def work(k):
        op = kachel.compile(f"op f(x: f32[N]) -> (y: f32[N]): y[i] = x[i] + {k}")
        assert op(X)[0] == op.reference(X)[0] == k

    work(0)
    threads = [threading.Thread(target=work, args=(k,)) for k in range(1, 4)]
    for thread in threads:
        thread.start()
    children = [start_child(lambda: work(9)) for _ in range(3)]
    for thread in threads:
        thread.join()
    assert list(map(exit_code, children)) == [0] * 3
