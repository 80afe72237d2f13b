"""Targets, the pass manager and the verifier, through a toy target."""

import sys

import numpy as np
import pytest

import kachel
import kachel.lowering
from kachel import hardware
from kachel.cli import main
from tests.language.harness import assert_matches, normal

TOY = '''
"""One core with no vector unit, and the smallest tiles."""

from kachel.lowering.report import Report
from kachel.lowering.target import Scheduled, Target
from kachel.lowering.transforms.placement import place_buffers
from kachel.lowering.transforms.tile_sizes import solve_tile_sizes
from kachel.ir.kernel import as_loops
from kachel.plan.records import Cores, LoopPlan


class Toy(Target):
    def schedule(self, passes, source):
        machine = self.hardware
        sizes = passes.run("solve", solve_tile_sizes, machine, source.places, lambda *_: {})
        passes.run("to-loops", lambda kernel: kernel.with_body(BODY))
        passes.run("place", place_buffers, machine)
        return Scheduled(sizes, lambda _: Report(1, [LoopPlan(0, "toy", 1, Cores(1, 1, 1), {})]))


TARGET = Toy
'''
SOURCE = """
op row_sums(x: f32[M, N]) -> (y: f32[M]):
    parallel ms in tiles(M, align=2):
        y[m] = sum(x[m, n] for n in N) for m in ms
"""


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Adds one folder and one description. It takes what the pass `to-loops` makes of a body."""

    def install(body="as_loops(kernel.body)"):
        (tmp_path / "toy").mkdir()
        (tmp_path / "toy" / "__init__.py").touch()
        (tmp_path / "toy" / "target.py").write_text(TOY.replace("BODY", body))
        monkeypatch.setattr(kachel.lowering, "__path__", [*kachel.lowering.__path__, str(tmp_path)])
        (tmp_path / "toy.toml").write_text(f'target = "toy"\n{hardware.load("avx2")}')
        return tmp_path / "toy.toml"

    yield install
    for name in "kachel.lowering.toy", "kachel.lowering.toy.target":
        sys.modules.pop(name, None)


def test_a_target_is_one_folder_and_one_description(toy):
    op, x = kachel.compile(SOURCE, hardware=toy()), normal(5, 7)
    assert_matches(op(x), x.sum(axis=1))
    assert (op.plan(x).tiles, op.plan(x).loops[0].unit) == ({"ms": 2}, "toy")
    assert "vector<" not in op.ir(x, stage="vector")
    assert 'target = "toy"' in str(op.hardware)


def test_an_unknown_target_is_named(tmp_path):
    (tmp_path / "odd.toml").write_text(f'target = "codegen"\n{hardware.load("avx2")}')
    with pytest.raises(kachel.CompileError, match="names the target codegen"):
        kachel.compile(SOURCE, hardware=tmp_path / "odd.toml")(normal(5, 7))


def test_every_pass_has_a_name_a_time_and_a_dump(toy):
    op, x = kachel.compile(SOURCE, hardware=toy()), normal(5, 7)
    names = ["emit", "solve", "to-loops", "place", "reread", "flatten", "stream-stores", "unroll"]
    dumps, times = dict(op.passes(x)), dict(op.pass_times(x))
    assert list(dumps) == list(times) == [*names, "insert-polls", "vectorise", "to-llvm"]
    assert all(dumps.values())
    assert all(0 < seconds < 60 for seconds in times.values())


@pytest.mark.parametrize("use", ["__call__", "plan", "ir", "passes"])
def test_an_exception_in_a_pass_is_reported_as_a_bug_in_kachel(toy, use):
    op = kachel.compile(SOURCE, hardware=toy("{}['k']"))
    message = r"pass 'to-loops' while compiling row_sums \(KeyError: 'k'\). This is a bug in Kachel"
    with pytest.raises(kachel.InternalError, match=message) as caught:
        getattr(op, use)(np.ones((5, 7), "f4"))
    assert isinstance(caught.value.__cause__, KeyError)


def test_the_command_prints_such_a_bug_as_one_error(toy, tmp_path, capsys):
    (tmp_path / "sums.tile").write_text(SOURCE)
    with pytest.raises(SystemExit, match="1"):
        main(["plan", str(tmp_path / "sums.tile"), "--hardware", str(toy("1 / 0"))])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: Kachel failed in the pass 'to-loops' while compiling row_sums")


def test_the_verifier_blames_the_pass_that_breaks_a_rule(toy):
    op = kachel.compile(SOURCE, hardware=toy("kernel.body[-1].body"))  # The loop is dropped.
    with pytest.raises(kachel.InternalError, match=r"'to-loops'.* is used outside its scope"):
        op.plan(normal(5, 7))
