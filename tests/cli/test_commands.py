import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kachel
from kachel import hardware
from kachel.cli import main
from kachel.cli.jobs import Choices, job_for
from kachel.cli.options import read_value
from kachel.ir.types import Type

SOURCE = """
op linear(x: f32[M, K], w: f32[K, N], bias: f32[N]) -> (y: f32[M, N]):
    y[m, n] = max(sum(x[m, k] * w[k, n] for k in K) + bias[n], 0)

op blur(x: T[H, W], w: T[R, S], *, stride: int = 1) -> (y: T[OH, OW]):
    T in (f32, f16, bf16)
    OH = (H - R) // stride + 1
    OW = (W - S) // stride + 1
    require OH > 0 and OW > 0, "the kernel is larger than the input"
    y[i, j] = sum(x[i * stride + r, j * stride + s] * w[r, s] for r in R, s in S)

op spmv(starts: i32[M + 1], columns: i32[P], values: f32[P], x: f32[N]) -> (y: f32[M]):
    y[m] = sum(values[p] * x[columns[p]] for p in range(starts[m], starts[m + 1]))

op segment_sum(values: f32[P], ids: i64[P], *, segments: int) -> (y: f32[segments]):
    y[ids[p]] += values[p] for p in P

op far(x: f32[N], rows: i64[P]) -> (y: f32[P]):
    y[p] = x[rows[p] + N]

op ratio(a: i32[N], b: i32[N], *, scale: float) -> (y: f32[N], total: i32):
    y[i] = f32(a[i] // b[i]) * scale
    total = sum(a[i] for i in N)
"""
SMALL = "--size M=5 --size K=7 --size N=9"
SMALL_CONV = "conv2d --size C=3 --size O=4 --size H=6 --size W=5"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ops.tile").write_text(SOURCE)
    Path("bad.tile").write_text("op f(x: f32[N]) -> (y: f32[N]):\n    y[i] = z[i]\n")
    np.save("ints.npy", np.zeros(3, np.int32))
    np.save("x.npy", np.ones((5, 7), np.float32))
    before = kachel.get_num_threads()
    monkeypatch.setattr("kachel.cli.commands._RUN_SECONDS", 0)
    yield
    kachel.set_num_threads(before)


@pytest.fixture
def command(capsys):
    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        return err if status else out

    return run


def error_in(text):
    return float(re.search(r"error against NumPy: (\S+)", text)[1])


def job(op, *, sizes=(), settings=(), types=(), inputs=()):
    return job_for(op, "host", Choices.read(sizes, settings, types, inputs), runs=True)


@pytest.mark.parametrize("op", [f"ops.tile:linear {SMALL}", f"{SMALL_CONV} --set stride=2,1"])
def test_run_prints_the_plan_the_error_and_the_speed(command, op):
    text = command(f"run {op} --threads 1")
    assert "plan for" in text
    assert error_in(text) < 1e-5
    assert re.search(r"time: [\d.]+ \w?s on 1 thread, [\d.e-]+ GFLOP/s", text)


def test_run_reads_inputs_and_writes_outputs(command, rng):
    x, w = (rng.standard_normal(shape).astype(Type.BF16.dtype) for shape in ((6, 8), (1, 1)))
    np.save("x.npy", x)
    np.save("w.npy", w)
    command("run ops.tile:blur --input x=x.npy --input w=w.npy --set stride=2 --output y=result")
    assert np.load("result").tobytes() == (x[::2, ::2] * w).tobytes()


def test_run_writes_one_of_several_outputs(command):
    np.save("a.npy", np.array([4, 5], np.int32))
    text = command(
        "run ops.tile:ratio --input a=a.npy --set scale=2 --output total=t.npy --no-check"
    )
    assert np.load("t.npy") == 9
    assert "NumPy" not in text


@pytest.mark.parametrize("op", ["spmv --size P=40", "segment_sum --size segments=3"])
def test_made_up_indices_are_valid(command, op):
    assert error_in(command(f"run ops.tile:{op}")) < 1e-5


def test_made_up_sizes_and_types():
    assert (
        job("ops.tile:linear").title == "linear(x: f32[256, 256], w: f32[256, 256], bias: f32[256])"
    )
    assert job("ops.tile:blur", types=["T=f16"]).title == "blur(x: f16[1024, 1024], w: f16[3, 3])"
    assert job("ops.tile:linear", inputs=["x=x.npy"], sizes=["N=2"]).inputs["w"].shape == (7, 2)
    spmv = job("ops.tile:spmv", inputs=["starts=ints.npy"], sizes=["N=4"])
    assert spmv.op.reference(*spmv.args).shape == (2,)
    assert set(spmv.inputs["columns"]) == {0, 1, 2, 3}
    assert (np.diff(job("ops.tile:spmv").inputs["starts"]) >= 0).all()


def test_a_library_operator_takes_its_sizes_and_type_from_the_inputs():
    np.save("image.npy", np.ones((2, 3, 9, 8), np.float16))
    weight = job("conv2d", inputs=["x=image.npy"], sizes=["O=5"]).inputs["weight"]
    assert (weight.shape, weight.dtype) == ((5, 3, 3, 3), np.float16)


@pytest.mark.parametrize("op", ["ops.tile:linear", "conv1d"])
def test_a_wrong_result_is_noticed(op):
    made = job(op, sizes=["N=2"] + ["W=4"] * (op == "conv1d"))
    shape = (2, 384, 4) if op == "conv1d" else (len(made.inputs["x"]), 2)
    with pytest.raises(AssertionError, match="NumPy"):
        made.check([np.zeros(shape, np.float32)])


def test_dump_prints_a_stage(command):
    assert "linalg.generic" in command(f"dump ops.tile:linear {SMALL}")
    assert "llvm.func" in command(f"dump {SMALL_CONV} --stage llvm")


def test_dump_writes_every_pass(command):
    paths = command(f"dump ops.tile:linear {SMALL} --to passes/linear").split()
    assert paths == sorted(map(str, Path("passes/linear").iterdir()))
    assert len(paths) > 4
    assert "linalg.generic" in Path(paths[0]).read_text()
    assert "kachel_run" in Path(paths[-1]).read_text()


def test_plan(command):
    plan = json.loads(command("plan ops.tile:linear --hardware avx2 --json"))
    assert plan["hardware"] == "avx2"
    assert {"tiles", "cores", "levels", "workspace_bytes"} <= plan.keys()
    assert "on neon" in command("plan conv2d --hardware neon")


def test_plan_for_scratchpads_in_every_form(command):
    line = f"plan ops.tile:linear {SMALL} --hardware ascend910b"
    assert "L0C" in command(f"{line} --html plan.html")
    assert 'data-stage="llvm"' in Path("plan.html").read_text(encoding="utf-8")
    assert command(f"{line} --header tiling.h") == ""
    assert Path("tiling.h").read_text() == command(f"{line} --header")
    assert json.loads(command(f"{line} --json"))["levels"]["L0C"]["used"] == 16 * 16 * 4


def test_bench_times_each_number_of_threads(command):
    kachel.set_num_threads(3)
    text = command(f"bench ops.tile:linear {SMALL} --seconds 0")
    assert error_in(text) < 1e-5
    assert [line.split()[0] for line in text.splitlines()[-4:]] == ["threads", "1", "2", "3"]


def test_hardware_prints_what_loads_back(command):
    for line, name in (("hardware", "host"), ("hardware avx2", "avx2")):
        Path("copy.toml").write_text(command(line))
        assert hardware.load("copy.toml") == hardware.load(name)


@pytest.mark.parametrize("name", ["", "run", "dump", "plan", "bench", "hardware"])
def test_help_has_examples(command, name):
    assert re.search(rf"Examples:\n +kachel {name}", command(f"{name} --help"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run bad.tile", r"^bad.tile:2:12: .*'z'.*\n.*\n.*\^"),
        ("run ops.tile", "name one: linear, blur"),
        ("run ops.tile:nothing", "no op 'nothing'"),
        ("run conv4d", "neither a file nor a library operator .*conv2d"),
        ("run .", "directory"),
        ("run ops.tile:linear --size Q=3", "--size Q: unknown name; the names are M, K, N"),
        ("run ops.tile:linear --size M", "takes NAME=VALUE"),
        ("run ops.tile:linear --size M=-1", "whole number"),
        ("run ops.tile:linear --size M=1 --size M=2", "gives M twice"),
        ("run ops.tile:linear --size M=99999999999999", "allocate"),
        ("run ops.tile:linear --size M=4 --input x=x.npy", "axis 0 of x|the inputs make it 5"),
        ("run ops.tile:linear --input x=ops.tile", "not a .npy array"),
        ("run ops.tile:linear --input x=missing.npy", "missing.npy"),
        ("run ops.tile:linear --input bias=ints.npy", "bias must be f32"),
        ("run ops.tile:linear --output z=z.npy", "--output z: unknown name"),
        ("run ops.tile:linear --threads 0", "number of threads"),
        ("run ops.tile:blur --type T=f64", "one of f32, f16, bf16, not f64"),
        ("run ops.tile:blur --type T=f16 --input x=x.npy", "--type does not agree"),
        ("run ops.tile:blur --set stride=fast", "stride must be an integer"),
        ("run ops.tile:blur --set stride=0", "division by zero"),
        ("run ops.tile:blur --size H=2", "the kernel is larger"),
        ("run ops.tile:ratio", "--set scale=VALUE"),
        ("run ops.tile:ratio --set scale=1 --input b=ints.npy", "division by zero"),
        ("run ops.tile:far", r"(?s)out of range.*--input rows=FILE"),
        ("run conv2d --set groups=5", "groups"),
        ("run conv2d --input bias=ints.npy", "must have one type"),
        ("dump conv2d --stage ptx", "stage must be one of"),
        ("dump conv2d --stage tile --to passes", "leave out --stage"),
        ("plan conv2d --hardware avx3", "avx3"),
        ("plan conv2d --json --header", "not both"),
        ("plan conv2d plan.json", "goes with --json or --header"),
        ("plan conv2d --header ops.tile", "will not be overwritten"),
        (f"plan ops.tile:linear {SMALL} --html missing/plan.html", "missing/plan.html"),
        ("bench conv2d --seconds nan", "--seconds"),
        ("hardware ops.tile", "ops.tile"),
    ],
)
def test_errors_name_their_cause(command, line, message):
    assert re.search(message, command(line, status=1))


def test_the_module_is_the_command_and_shows_no_traceback():
    command = [sys.executable, "-m", "kachel", "run", "bad.tile"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert done.stderr.startswith("bad.tile:2:")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-2", -2),
        ("1e-3", 1e-3),
        ("-inf", -np.inf),
        ("true", True),
        ("None", None),
        ("1,(2,3)", (1, (2, 3))),
        ("same", "same"),
        ("(" * 500, "(" * 500),
    ],
    ids=range(8),
)
def test_values_of_settings(text, value):
    assert read_value(text) == value
    assert type(read_value(text)) is type(value)


@pytest.mark.parametrize("words", ["run", "dump", "tune --seconds 0"])
def test_an_attribute_may_precede_an_input_or_have_the_name_of_an_option(words, command):
    Path("odd.tile").write_text(
        "op f(flag: bool, x: f32[N], *, stage: int, seconds: int) -> (y: f32[N]):\n"
        "    y[i] = x[i] * f32(stage * seconds) if flag else 0\n"
    )
    out = command(f"{words} odd.tile --size N=4 --set flag=true --set stage=7 --set seconds=6")
    assert ("42.0" if words == "dump" else "stage=7") in out


COMPOSED = """
op append(inout cache: T[*B, S, D], row: T[*B, D], at: i64, bias: T[D] = None):
    T in (f32, f8e5m2)
    dynamic S in range(1, 9)
    cache[*b, at, d] += row[*b, d] + (0 if bias is None else bias[d])

def halved(x, levels):
    if levels == 0:
        return x[0]
    half[i] = x[2 * i] + x[2 * i + 1]
    return halved(half, levels - 1)

op pyramid(z: c64[N], *, levels: int = 2) -> (y: f32):
    y = halved(z.imag, levels)
"""


def test_ranks_ranges_and_optional_inputs_are_chosen_or_made_up():
    Path("new.tile").write_text(COMPOSED)
    assert job("new.tile:append", sizes=["B=2,3", "D=4"]).title == (
        "append(inout cache: f32[2, 3, 8, 4], row: f32[2, 3, 4], at: i64[], bias: f32[4])"
    )
    assert job("new.tile:append", inputs=["cache=x.npy"], settings=["bias=none", "at=1"]).title == (
        "append(inout cache: f32[5, 7], row: f32[7], bias=None, at=1)"
    )
    assert job("new.tile:append", sizes=["B=none"]).inputs["row"].ndim == 1
    pyramid = job("new.tile:pyramid", sizes=["N=8"])
    expected = pyramid.inputs["z"].imag[:4].sum()
    assert expected
    assert pyramid.op.reference(*pyramid.args) == pytest.approx(expected)


def test_every_call_of_a_command_updates_a_copy(command):
    Path("new.tile").write_text(COMPOSED)
    one = Type.F8E5M2.dtype.type(1)
    np.save("cache.npy", np.full((2, 3), one).view("V1"))
    np.save("row.npy", np.full(3, one).view("V1"))
    line = "new.tile:append --input cache=cache.npy --input row=row.npy --set at=1 --set bias=none"
    line += " --type T=f8e5m2"
    assert error_in(command(f"bench {line} --seconds 0 --threads 1")) == 0
    assert error_in(command(f"run {line} --output cache=after.npy")) == 0
    assert np.load("after.npy").view(one.dtype).tolist() == [[1] * 3, [2] * 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--size D=2,3", "--size D takes one number"),
        ("--size B=2 --input cache=x.npy", "*B has 1 axis, but cache would give it 0"),
        ("--set row=none", "row is an array that the op needs"),
        ("--set at=1 --input at=x.npy", "at is given by both"),
        ("--size S=9", "range(1, 9)"),
    ],
)
def test_bad_choices_of_rank_and_of_inputs(command, options, message):
    Path("new.tile").write_text(COMPOSED)
    assert message in command(f"plan new.tile:append {options}", status=1)


def test_grad_prints_an_op_that_compiles(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["grad", "ops.tile:linear", "w", "--saved", "y"])
    back = kachel.compile(capsys.readouterr().out)
    x, w, y = np.ones((2, 3), "f4"), np.ones((3, 1), "f4"), np.float32([[1], [0]])
    assert back.reference(x, w, w[0], grad_y=2 * x[:, :1], y=y).tolist() == [[2]] * 3
