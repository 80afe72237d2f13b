from pathlib import Path

import pytest
from typer.testing import CliRunner

import kachel
from kachel.cli.application import app

GOOD = "op copy(x: f32[N]) -> (y: f32[N]):\n    y[i] = x[i]\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Write the files and check them. It gives the status and the lines of standard error."""
    monkeypatch.chdir(tmp_path)

    def run(*others, **files):
        for name, text in files.items():
            Path(f"{name}.tile").write_bytes(text if isinstance(text, bytes) else text.encode())
        paths = [*others, *(f"{name}.tile" for name in files)]
        result = CliRunner().invoke(app, ["check", *paths], catch_exceptions=False)
        assert not result.stdout
        return result.exit_code, result.stderr.splitlines()

    return run


def test_sound_files_print_nothing(run):
    library = str(Path(kachel.__file__).parent / "ops" / "layouts" / "layouts.tile")
    saved = b"\xef\xbb\xbf" + GOOD.replace("\n", "\r\n").replace("    ", "\t").encode()
    assert run(library, good=GOOD, saved=saved, helpers="def one():\n    return 1\n") == (0, [])


def test_every_op_of_every_file_is_reported(run):
    two = GOOD.replace("x[i]", "z[i]") + GOOD.replace("copy", "other").replace("x[i]", "x[i, i]")
    status, lines = run("absent.tile", two=two, good=GOOD, syntax="op f(", latin=b"# \xe9")
    assert status == 1
    assert [line.partition(" error: ")[0] for line in lines if not line.startswith(" ")] == [
        "absent.tile:1:1:",
        "two.tile:2:12:",
        "two.tile:4:12:",
        "syntax.tile:1:5:",
        "latin.tile:1:1:",
    ]
    assert lines[0] == "absent.tile:1:1: error: No such file or directory"
    assert lines[2:4] == ["    2 |     y[i] = z[i]", "      |            ^"]


def test_a_fault_that_only_a_later_type_has_is_found(run):
    source = "op f(x: T[N]) -> (y: T[N]):\n    T in (i32, f32)\n    y[i] = x[i] >> 1\n"
    status, lines = run(shift=source)
    assert (status, lines[-1]) == (1, "  with T = f32")
    assert lines[0].startswith("shift.tile:3:12: error: ")


def test_a_fault_in_an_import_is_reported_there_once(run):
    _, lines = run(a="import bad\n" + GOOD, bad="\nX = $\n")
    assert [line for line in lines if "error" in line] == [
        "bad.tile:2:5: error: syntax error: stray '$'"
    ]


@pytest.mark.parametrize(
    ("statement", "note"),
    [("y[*b] = x[*b] + bias", "bias = None"), ("y[i] = x[i]", "0 axes for *B")],
)
def test_a_fault_that_only_another_rank_or_an_absent_input_has_is_found(run, statement, note):
    status, lines = run(f=f"op f(x: f32[*B], bias: f32 = None) -> (y: f32[*B]): {statement}")
    assert (status, lines[-1]) == (1, f"  with {note}")
