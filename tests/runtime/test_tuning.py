from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

import kachel
from kachel import hardware
from kachel.cli import main
from kachel.hardware.tuned import Choice, Tuned
from kachel.runtime import tuning
from tests.language.harness import normal

SOURCE = """
op f(x: f32[M, K], w: f32[K, N]) -> (y: f32[M, N]):
    parallel ms in tiles(M, align=4):
        y[m, n] = sum(x[m, k] * w[k, n] for k in K) for m in ms
"""
X, W = normal(48, 40), normal(40, 32)

FORMAT_1 = """
[[tuned]]
op = "f"
arguments = "f32[48,40] by 40,1; f32[40,32] by 32,1; f32[48,32] by 32,1"
tiles = {"ms" = 12}

[[tuned.statements]]
statement = "k m n"
vector = "n"
registers = {"m" = 6, "n" = 8}
tile = {"k" = 20}
packed = {"w" = "for each tile"}
threaded = false
"""


@pytest.fixture(scope="module")
def op():
    return kachel.compile(SOURCE, hardware="avx2")


@pytest.fixture
def saved(tmp_path, op):
    path = tmp_path / "tuned.toml"
    path.write_text(f"{op.hardware}\n{FORMAT_1}")
    return path


@pytest.fixture
def first_candidate_wins(monkeypatch):
    """Fakes the clock: three candidates are timed, and then the winner against the start."""
    times = iter([(2, 1), (1, 3), (1, 3)])
    monkeypatch.setattr(tuning, "_race", lambda *_: next(times, (2, 1)))
    ticks = iter([0, *[0] * 6])
    monkeypatch.setattr(tuning, "perf_counter", lambda: next(ticks, 1e9))


def test_a_stored_record_steers_the_plan(op, saved):
    tuned = op.on(saved)
    plan = tuned.plan(X, W)
    (statement,) = plan.statements
    assert plan.tiles == {"ms": 12}
    assert (statement.registers, statement.tile) == ({"m": 6, "n": 8}, {"k": 20})
    assert statement.packed == {"w": "for each tile"}
    tuned.check(X, W)


def test_a_record_changes_no_other_plan(op, saved):
    assert op.on(saved).plan(X[:20], W) == op.plan(X[:20], W)
    assert op.on(saved).plan(X, W) != op.plan(X, W)


def test_a_description_with_records_prints_and_loads_back(saved, tmp_path):
    machine = hardware.load(saved).with_records(Tuned('odd "name" \U0001d465', "\n"))
    saved.write_text(str(machine), encoding="utf-8")
    assert hardware.load(saved) == machine


def test_a_record_that_makes_no_sense_gives_a_right_result(op, saved):
    (record,) = hardware.load(saved).tuned
    odd = replace(record.statements[0], tile=(("m", 1), ("n", 3), ("z", 9)), threaded=True)
    unknown = Choice("k m n", "k", (("k", 7),), (), (("y", "ahead"),), False)
    for choice in odd, unknown:
        machine = op.hardware.with_records(
            replace(record, tiles=(("ms", 7),), statements=(choice,))
        )
        assert op.on(machine).plan(X, W).tiles["ms"] % 4 == 0
        op.on(machine).check(X, W)


def test_a_malformed_record_names_its_key(saved):
    saved.write_text(saved.read_text().replace("for each tile", "sideways"))
    with pytest.raises(hardware.HardwareError, match=r"tuned\[0\].statements\[0\].packed.w"):
        hardware.load(saved)


def test_each_alternative_is_another_plan(op):
    for record in islice(op._lower((X, W), {}).alternatives(), 6):
        assert op.on(op.hardware.with_records(record)).ir(X, W) != op.ir(X, W)


@pytest.mark.usefixtures("first_candidate_wins")
def test_tuning_keeps_the_fastest_and_leaves_the_op_alone(op, saved):
    before, w = op.plan(X, W), W[:, :16].copy()
    result = op.bind(w=w).tune(X, progress=False)
    assert (result.tried, result.untuned, result.tuned) == (3, 2, 1)
    assert op.plan(X, W) == before
    result.save(saved)
    assert len(hardware.load(saved).tuned) == 2
    assert op.on(saved).bind(w=w).ir(X) != op.bind(w=w).ir(X)


def test_a_wrong_candidate_is_never_kept(op, monkeypatch):
    monkeypatch.setattr(kachel.Op, "on", lambda *_: lambda *_: np.zeros((48, 32), "f4"))
    with pytest.raises(AssertionError, match="differs from its NumPy reference"):
        op.tune(X, W, progress=False)


@pytest.mark.parametrize("text", ["my notes", str(hardware.load("neon"))])
def test_saving_overwrites_nothing_else(op, tmp_path, text):
    path = tmp_path / "other.toml"
    path.write_text(text)
    with pytest.raises(ValueError, match=r"other\.toml"):
        tuning.Tuning(op.hardware, 1, 1, 0).save(path)
    assert [each.read_text() for each in tmp_path.iterdir()] == [text]


def test_a_plan_for_another_chip_is_not_tuned(op):
    with pytest.raises(ValueError, match="ascend910b cannot be tuned"):
        op.on("ascend910b").tune(X, W)


@pytest.mark.usefixtures("first_candidate_wins")
def test_the_command_writes_a_description(tmp_path, capsys):
    source, to = tmp_path / "f.tile", tmp_path / "out.toml"
    source.write_text(SOURCE)
    with pytest.raises(SystemExit, match="0"):
        main(["tune", str(source), *(f"--size={name}=24" for name in "MKN"), "--to", str(to)])
    assert "3 plans tried" in capsys.readouterr().out
    assert [record.op for record in hardware.load(to).tuned] == ["f"]
