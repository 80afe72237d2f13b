import numpy as np
import pytest

import kachel
from kachel.dsl import printing

SOURCE = """
op show(x: f32[N], rows: i64[P], *, lines: int = 0) -> (y: f32[P]):
    dynamic lines in range(100)
    print("100%", N, x[0] > 0, u64(-1), x[1] / 10, f64(x[1]) / 3)
    parallel p in P:
        print("row", rows[p])
        y[p] = x[rows[p]] + x[rows[0]]
    for line in lines:
        print(line, -line)
    print(sum(y[p] for p in P))
"""
X = np.arange(5, dtype=np.float32)
HEAD = "100% 5 False 18446744073709551615 0.1 0.3333333333333333"


@pytest.fixture(scope="module")
def show():
    return kachel.compile(SOURCE)


@pytest.mark.parametrize(
    ("rows", "lines"),
    [
        ([1, 2, 3], ["row 1", "row 2", "row 3", "9.0"]),
        ([1, 7, 3], ["row 1", "row 7"]),
        ([9, 1, 1], ["row 9"]),
    ],
)
def test_each_line_comes_once_and_none_after_a_fault(show, capsys, rows, lines):
    kachel.set_num_threads(3)
    for call in (show, show, show.reference, show.check):
        if max(rows) < len(X):
            call(X, np.array(rows))
        else:
            with pytest.raises(IndexError, match=f"index {max(rows)} is"):
                call(X, np.array(rows))
        assert capsys.readouterr().out.splitlines() == [HEAD, *lines]


def test_tuning_prints_nothing(show, capsys):
    show.tune(X, np.arange(3), seconds=0, progress=False)
    assert not capsys.readouterr().out


def test_a_full_log_says_so(capsys, monkeypatch):
    monkeypatch.setattr(printing, "LOG_WORDS", 100)
    assert kachel.compile(SOURCE)(X, np.arange(3), lines=80).tolist() == [0, 1, 2]
    *kept, note = capsys.readouterr().out.splitlines()[4:]
    assert kept == [f"{line} {-line}" for line in range(25)]
    assert note == printing.LOG_FULL
