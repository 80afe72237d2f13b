"""Ops through the disk cache."""

import os
import resource
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import kachel
from kachel import hardware
from kachel.runtime import cache, variants
from tests.runtime.support import exit_code, start_child

SHIFT = """
op shift(x: T[N], *, k: int = 1) -> (y: T[N]):
    T in (f32, f64)
    y[i] = x[i] + k
"""
X = np.arange(3, dtype=np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KACHEL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("KACHEL_CACHE_BYTES")
    return tmp_path / "cache" / f"user-{os.geteuid()}"


@pytest.fixture
def lowered(monkeypatch):
    """Gains an item whenever an op is lowered."""
    calls, lower = [], variants.lower
    monkeypatch.setattr(variants, "lower", lambda *args: calls.append(args) or lower(*args))
    return calls


def shifts(k=1):
    assert kachel.compile(SHIFT)(X, k=k).tolist() == [k, k + 1, k + 2]


def test_a_second_process_imports_no_parser_no_pass_and_no_mlir():
    script = """
import signal, sys, numpy as np
from kachel import ops
caught = []
signal.signal(signal.SIGUSR1, lambda *_: caught.append("caught"))
x, weight = np.ones((1, 8, 8), "f2"), np.ones((8, 8, 3), "f2")
print(*(float(ops.conv(x, weight).sum()) for _ in range(2)))
signal.raise_signal(signal.SIGUSR1)
heavy = "lark", "mlir", "kachel.lowering.transforms", "torch"
print(*caught, *(name for name in heavy if name in sys.modules))
"""
    cold, warm = (subprocess.check_output([sys.executable, "-c", script], text=True) for _ in "12")
    assert cold.split() == [
        "1152.0",
        "1152.0",
        "caught",
        "lark",
        "mlir",
        "kachel.lowering.transforms",
    ]
    assert warm.split() == ["1152.0", "1152.0", "caught"]


def test_cached_code_prepares_calls_libm_and_reports_faults(lowered):
    source = (
        "op pick(w: f64[N], rows: i64[P]) -> (y: f64[P]):\n"
        "    total: f64[N]\n"
        "    total[i] = sum(sin(w[j]) for j in N if j <= i)\n"
        "    y[p] = total[rows[p]]\n"
    )
    w = np.arange(4.0)
    for _ in range(2):
        op = kachel.compile(source).bind(w=w)
        np.testing.assert_allclose(op(np.array([3, 1])), np.sin(w).cumsum()[[3, 1]])
        with pytest.raises(IndexError, match=r"<source>:4:\d+: index 7 is out of range\(0, 4\)"):
            op(np.array([0, 7]))
    assert len(lowered) == 1


def test_whatever_shapes_the_code_is_in_the_key(lowered):
    other = replace(hardware.host(), cores=hardware.host().cores + 1)
    calls = [
        (lambda: kachel.compile(SHIFT)(X), [1, 2, 3]),
        (lambda: kachel.compile(SHIFT)(X, k=2), [2, 3, 4]),
        (lambda: kachel.compile(SHIFT)(X[:2]), [1, 2]),
        (lambda: kachel.compile(SHIFT)(X[::2]), [1, 3]),
        (lambda: kachel.compile(SHIFT)(np.float64(X)), [1, 2, 3]),
        (lambda: kachel.compile(SHIFT).bind(x=X)(k=1), [1, 2, 3]),
        (lambda: kachel.compile(SHIFT, hardware=other)(X), [1, 2, 3]),
        (lambda: kachel.compile(SHIFT.replace("+", "-"))(X), [-1, 0, 1]),
    ]
    for call, expected in calls * 2:
        assert call().tolist() == expected
    assert len(lowered) == len(calls)


def test_an_edited_import_is_never_answered_from_the_cache(tmp_path, monkeypatch):
    source = "from near import K\nop f(x: f32[N]) -> (y: f32[N]):\n    y[i] = x[i] + K\n"
    monkeypatch.chdir(tmp_path)
    Path("near.tile").write_text("from far import K\n")
    Path("main.tile").write_text(source)
    for value in (1, 2, 1):
        Path("far.tile").write_text(f"K = {value}\n")
        os.utime("far.tile", (0, 0))
        assert kachel.load("main.tile")(X)[0] == kachel.compile(source).reference(X)[0] == value
    Path("far.tile").unlink()
    with pytest.raises(kachel.CompileError, match=r"cannot import far\.tile"):
        kachel.load("main.tile")


def test_an_edited_compiler_finds_nothing_and_a_stale_one_writes_nothing(tmp_path, monkeypatch):
    cache.put(("key",), 1)
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(cache._PACKAGE, tmp_path / "kachel", ignore=ignored)
    monkeypatch.setattr(cache, "_PACKAGE", package)
    assert cache._compiler() == cache._COMPILER
    with (package / "lowering" / "prelude.tile").open("a") as file:
        file.write("\n")
    cache.put(("key",), 2)
    assert cache.get(("key",)) == 1
    monkeypatch.setattr(cache, "_COMPILER", cache._compiler())
    assert cache.get(("key",)) is None


def test_a_damaged_cache_costs_one_compilation(folder, lowered):
    shifts()
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:-9] + bytes(9))
    shifts()
    shifts()
    assert len(lowered) == 2


def test_a_full_disk_leaves_no_part_of_an_entry(folder):
    def on_a_full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        shifts()

    assert exit_code(start_child(on_a_full_disk)) == 0
    assert list(folder.iterdir()) == []


def test_a_cache_that_cannot_be_written(folder, lowered):
    folder.parent.write_text("a file")
    shifts()
    folder.parent.unlink()
    shifts()
    folder.chmod(0o500)
    shifts()
    shifts(2)
    assert len(lowered) == 3


def test_an_op_runs_from_its_engine_if_its_object_cannot_be_had(folder, monkeypatch, lowered):
    monkeypatch.setattr("kachel.runtime.jit.engine.Engine.object_code", lambda _: b"")
    shifts()
    shifts()
    assert len(lowered) == 2


def test_it_can_be_turned_off(folder, monkeypatch):
    monkeypatch.setenv("KACHEL_CACHE_BYTES", "0")
    shifts()
    assert not folder.parent.exists()
    monkeypatch.setenv("KACHEL_CACHE_BYTES", "1 GB")
    with pytest.raises(ValueError, match="KACHEL_CACHE_BYTES must be a whole number"):
        shifts()


def test_eight_processes_fill_one_cache(add, folder, lowered):
    add(X, X)  # The children need not import MLIR.
    children = [start_child(lambda k=k: shifts(k % 2)) for k in range(8)]
    assert list(map(exit_code, children)) == [0] * 8
    lowered.clear()
    shifts(0)
    shifts(1)
    assert not lowered
    assert not list(folder.glob("*.part"))
