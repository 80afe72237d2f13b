import json
import os
import tomllib
from pathlib import Path

import numpy as np
import pytest

from kachel import hardware
from kachel.cli import main

SOURCE = """import empty
op f(x: f32[N]) -> (y: f32[N], z: f32[N]):
    y[i] = 2 * x[i]
    z[i] = x[i]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("f.tile").write_text(SOURCE)
    Path("empty.tile").touch()
    Path("mine.toml").write_text(str(hardware.load("avx2")))
    np.save("x.npy", np.ones(3, np.float32))


def status_of(line):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    return stop.value.code


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(line, capsys, message="will not be overwritten"):
    before = contents()
    assert status_of(line) == 1
    assert message in capsys.readouterr().err
    assert contents() == before


@pytest.mark.parametrize("name", ["f.tile", "empty.tile", "mine.toml", "x.npy"])
def test_no_input_is_replaced_under_any_name(name, capsys):
    Path("soft").symlink_to(name)
    os.link(name, "hard")
    Path("sub").mkdir()
    job = "f.tile --hardware mine.toml --input x=x.npy"
    assert_refused(f"run {job} --output y=new.npy --output z=sub/../{name}", capsys)
    assert_refused(f"plan {job} --header soft", capsys)
    assert_refused(f"plan {job} --json hard", capsys)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("export f.tile --name f", "f.h"),
        ("export f.tile --name f", "f.o"),
        ("export f.tile --name f --hardware h100", "f.ptx"),
        ("export f.tile --name f --hardware h100", "f.json"),
        ("export f.tile --name f --hardware h100", "kachel_loader.py"),
        ("dump f.tile --to .", "00-emit.mlir"),
        ("plan f.tile --header new.h --html index.html", "index.html"),
        ("plan f.tile --header f.h", "f.h"),
    ],
)
def test_a_file_of_the_users_is_not_replaced(line, name, capsys):
    Path(name).write_text("/* By hand, for kachel_f. */\n")
    assert_refused(f"{line} --size N=3", capsys)


@pytest.mark.parametrize(
    "line",
    [
        "export f.tile",
        "export f.tile --hardware h100",
        "dump f.tile --to passes",
        "dump f.tile --to passes --hardware h100",
        "plan f.tile --header f.h --html f.html",
        "plan f.tile --json f.json",
        "run f.tile --output y=y.npy --hardware h100 --simulate",
    ],
)
def test_earlier_outputs_are_replaced(line):
    assert status_of(f"{line} --size N=3") == 0
    before = contents()
    assert status_of(f"{line} --size N=5") == 0
    assert contents() != before


def test_an_array_of_the_users_is_replaced_only_by_its_equal(capsys):
    assert_refused("run f.tile --size N=3 --output y=x.npy", capsys)
    np.save("y.npy", np.full(3, 2, np.float32))
    assert status_of(f"run f.tile --input x=x.npy --output y=y.npy --output z={os.devnull}") == 0
    assert np.load("y.npy", mmap_mode="r").tolist() == [2, 2, 2]
    assert_refused("run f.tile --input x=y.npy --output y=y.npy", capsys)
    assert_refused("run f.tile --size N=3 --output y=a --output z=./a", capsys, "two outputs")


def test_tuning_keeps_comments():
    Path("mine.toml").write_text(text := f"# Mine.\n{hardware.host()}  # Measured.\n")
    assert status_of("tune f.tile --size N=3 --seconds 0 --to mine.toml") == 0
    assert Path("mine.toml").read_text().startswith(text)


@pytest.mark.parametrize("name", ["Büro-PC", "कंप्यूटर 机器 🖥", '*/ </title><b> "a" ??/ \\'])
def test_a_descriptions_name_stays_text(name):
    text = Path("mine.toml").read_text().replace('"avx2"', json.dumps(name, ensure_ascii=False), 1)
    Path("mine.toml").write_text(text, encoding="utf-8")
    assert tomllib.loads(str(hardware.load("mine.toml")))["name"] == name
    for size in 3, 5:
        assert (
            status_of(f"plan f.tile --size N={size} --hardware mine.toml --header h --html p") == 0
        )
    first = Path("h").read_text(encoding="utf-8").splitlines()[0]
    assert (first.count("*/"), "??" in first, name in first) == (1, False, "*" not in name)
    assert Path("p").read_text(encoding="utf-8").count("</title>") == 1
