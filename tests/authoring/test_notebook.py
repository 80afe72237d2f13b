import pickle
import sys

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

CELL = """\
op twice(x: f32[N]) -> (y: f32[N]):
    y[i] = 2 * x[i]

op padded(x: f32[N]) -> (y: f32[N]):
    y[i] = x[i + 1] ?? 0
"""


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it.
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}))
    assert shell.run_cell("%load_ext kachel").success
    return shell


def test_each_op_becomes_a_variable(shell):
    assert shell.run_cell("%%kachel --hardware avx2\n" + CELL).success
    x, twice, padded = np.float32([1, 2]), shell.user_ns["twice"], shell.user_ns["padded"]
    assert twice(x).tolist() == [2, 4]
    assert pickle.loads(pickle.dumps(padded)).reference(x).tolist() == [2, 0]
    assert twice.hardware.name == "avx2"


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%kachel\n" + CELL.replace("?? 0", "?? z"), "<cell>:6:24: "),
        ("%%kachel --hardware none\n" + CELL, "none"),
        ("%%kachel\nX = 1", "the cell has no op"),
    ],
)
def test_a_fault_is_shown_without_a_traceback_and_defines_nothing(cell, message, shell, capsys):
    assert not shell.run_cell(cell).success
    shown = "".join(capsys.readouterr())
    assert message in shown
    assert "Traceback" not in shown
    assert "twice" not in shell.user_ns
