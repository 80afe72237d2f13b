"""`kachel export`, called from C."""

import ctypes
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import kachel
from kachel import ops
from kachel.cli import main
from kachel.runtime.export import export, variants

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

STRICT = ["-Wall", "-Wextra", "-pedantic", "-Werror"]

PICK = """
op double(x: f32[N, 3], int: i64[P + 1], *, cut: int = 0, scale: float = 1) -> (
    y: f32[max(P - cut, 0)], größe: f32
):
    dynamic N, P, cut
    require cut >= 0 and scale < 100, "100% too much */ %s %n"
    y[p] = scale * x[int[p + cut], 1]
    größe = sum(x[n, 0] for n in N)
"""

PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include "kachel_conv2d.h"

static float *from_input(size_t count) {
    float *values = malloc(count * sizeof(float));
    return fread(values, sizeof(float), count, stdin) == count ? values : NULL;
}

int main(void) {
    int64_t x_shape[] = {2, 30, 31, 16}, w_shape[] = {24, 16, 3, 3}, b_shape[] = {24}, y_shape[4];
    float *x = from_input(2 * 30 * 31 * 16), *w = from_input(24 * 16 * 9), *b = from_input(24);
#ifdef _OPENMP
    kachel_context context = kachel_openmp(3);
#else
    kachel_context context = {0};
#endif
    if (kachel_conv2d_shapes(x_shape, w_shape, b_shape, y_shape, &context)) return 1;
    size_t count = y_shape[0] * y_shape[1] * y_shape[2] * y_shape[3];
    float *y = malloc(count * sizeof(float));
    if (kachel_conv2d(x, x_shape, w, w_shape, b, b_shape, y, y_shape, &context)) return 2;
    fwrite(y, sizeof(float), count, stdout);
    x_shape[3] = 17;
    int status = kachel_conv2d(x, x_shape, w, w_shape, b, b_shape, y, y_shape, &context);
    fputs(context.message, stderr);
    return status != KACHEL_VALUE_ERROR;
}
"""


class Context(ctypes.Structure):
    _fields_ = (("threads", ctypes.c_int64 * 3), ("message", ctypes.c_char * 1024))


def command(*words):
    with pytest.raises(SystemExit) as exit:
        main(["export", *map(str, words)])
    return exit.value.code


def shared_library(folder, name):
    """A linker that is asked for a shared library insists on position-independent code."""
    subprocess.check_call(["cc", "-shared", "-o", "op.so", f"{name}.o", "-lm"], cwd=folder)
    subprocess.check_call(["cc", *STRICT, "-std=c99", "-fsyntax-only", f"{name}.h"], cwd=folder)
    return ctypes.CDLL(str(folder / "op.so"))


def loaded(exported, folder, name):
    (folder / f"{name}.o").write_bytes(exported.object)
    (folder / f"{name}.h").write_text(exported.header)
    return getattr(shared_library(folder, name), name)


def call(function, *arguments):
    """The status and the message. An array stands for its data and its shape."""
    words, context = [], Context()
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            words += [argument.ctypes, argument.ctypes.shape][: 1 + bool(argument.ndim)]
        elif isinstance(argument, int | float):
            words.append((ctypes.c_int64 if type(argument) is int else ctypes.c_double)(argument))
        else:
            words.append(argument)
    return function(*words, ctypes.byref(context)), context.message.decode()


@pytest.fixture(scope="module")
def pick(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pick")
    (folder / "pick.tile").write_text(PICK, encoding="utf-8")
    sizes = "--size", "N=50", "--size", "P=20", "--range", "P=1:9999", "--range", "cut=-5:9"
    assert command(folder / "pick.tile", "--to", folder, *sizes) == 0
    return shared_library(folder, "kachel_double")


def test_a_c_program_gets_the_same_bits_as_python(tmp_path, rng):
    sizes = [word for size in ("N=2", "C=16", "O=24", "H=30", "W=31") for word in ("--size", size)]
    options = "--set", "channels_last=true", "--range", "N=2:5", "--to", tmp_path
    assert command("conv2d", *sizes, *options) == 0
    (tmp_path / "main.c").write_text(PROGRAM)
    arrays = [rng.standard_normal(each, "f4") for each in ((2, 30, 31, 16), (24, 16, 3, 3), 24)]
    expected = ops.conv(*arrays, padding=1, channels_last=True)
    build = ["cc", *STRICT, "main.c", "kachel_conv2d.o", "-lm"]
    has_openmp = not subprocess.call(
        ["cc", "-fopenmp", "-E", "-o", "-", "kachel_conv2d.h"],
        cwd=tmp_path,
        stdout=subprocess.DEVNULL,
    )
    for flags in [[], ["-fopenmp"]][: 1 + has_openmp]:
        subprocess.check_call(build + flags, cwd=tmp_path)
        given = b"".join(array.tobytes() for array in arrays)
        done = subprocess.run(tmp_path / "a.out", input=given, capture_output=True, check=True)
        assert done.stdout == expected.tobytes()
        assert done.stderr == b"kachel_conv2d: axis 3 of x must be 16, not 17"


@pytest.mark.parametrize(
    ("N", "P", "cut"), [(50, 20, 0), (1, 1, 0), (70_000, 3000, 2), (5, 4, 9), (0, 1, 1)]
)
def test_dynamic_sizes(pick, rng, N, P, cut):
    x, rows = np.float32(rng.integers(-9, 9, (N, 3))), rng.integers(0, N or 1, P + 1)
    shape = (ctypes.c_int64 * 1)()
    shapes = x.ctypes.shape, rows.ctypes.shape
    assert call(pick.kachel_double_shapes, *shapes, cut, 0.5, shape) == (0, "")
    y, total = np.full(shape[0], np.nan, "f4"), np.array(np.nan, "f4")
    assert call(pick.kachel_double, x, rows, cut, 0.5, y, total) == (0, "")
    assert (y.tolist(), total) == ((x[rows[cut:P], 1] / 2).tolist(), x[:, 0].sum())


def test_errors_are_statuses_with_messages(pick):
    x, rows, y = np.ones((50, 3), "f4"), np.zeros(21, "i8"), np.ones(20, "f4")
    good = {"x": x, "rows": rows, "cut": 0, "scale": 1.0, "y": y, "total": np.array(0, "f4")}
    for change, status, message in [
        ({"x": np.ones((50, 2), "f4")}, 1, "axis 1 of x must be 3, not 2"),
        ({"y": y[:19]}, 1, "axis 0 of y must be 20, not 19"),
        ({"rows": rows[:0]}, 1, "axis 0 of int must be 1, not 0"),
        ({"rows": np.zeros(10_001, "i8")}, 1, "P must be from 1 to 9999, not 10000"),
        ({"cut": 10}, 1, "cut must be from -9 to 9, not 10"),
        ({"cut": -1}, 1, "pick.tile:6:13: 100% too much */ %s %n"),
        ({"scale": 100.0}, 1, "too much"),
        ({"y": x.reshape(-1)[130:]}, 1, "y overlaps x"),
        ({"y": np.zeros(81, "u1")[1:].view("f4")}, 1, "y is misaligned"),
        ({"total": None}, 1, "größe is null"),
        ({"rows": rows + 50}, 2, "index 50 is out of range(0, 50) on axis 0 of x"),
    ]:
        found, text = call(pick.kachel_double, *(good | change).values())
        assert (found, message in text) == (status, True), text
    negative, shapes = (ctypes.c_int64 * 2)(-1, 3), pick.kachel_double_shapes
    assert "of x is -1" in call(shapes, negative, rows.ctypes.shape, 0, 1.0, y.ctypes.shape)[1]
    assert shapes(None, None, ctypes.c_int64(0), ctypes.c_double(1), None, None) == 1


def test_few_magnitudes_are_each_exported_with_the_bits_of_python(tmp_path, rng):
    op = kachel.compile(
        "op mean(x: f32[N]) -> (y: f32):\n    dynamic N\n    y = sum(x[i] for i in N) / N\n"
    )
    exported = export(op, (np.ones(5, "f4"),), {}, "mean", {"N": (10, 5000)})
    assert exported.variants == 3
    mean, y = loaded(exported, tmp_path, "mean"), np.array(0, "f4")
    for size in (17, 999, 9999):
        x = rng.standard_normal(size, "f4")
        assert call(mean, x, y) == (0, "")
        assert y.tobytes() == op(x).tobytes()


def test_an_object_for_another_architecture(double):
    op = kachel.Op(double.definition, "neon")
    code = export(op, (np.ones((2, 3), "f4"),), {}, "twice").object
    assert code[18:20] == (183).to_bytes(2, "little") or code[4:8] == b"\x0c\0\0\x01"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--name", "a-b"], "cannot be the name of the C function"),
        (["--name", "int"], "cannot be the name of the C function"),
        (["--name", "memset"], "cannot be the name of the C function"),
        (["--name", "erf"], "cannot be the name of the C function"),
        (["--hardware", "ascend910b"], "emits no code for ascend910b"),
        (["--range", "N=5"], "takes LOW:HIGH"),
        (["--range", "N=5:1"], "must ascend"),
        (["--range", "scale=1:2"], "those are N, P, cut"),
        (["--range", "cut=-5:-2"], "accepts no values"),
    ],
)
def test_bad_options(tmp_path, capsys, words, message):
    (tmp_path / "pick.tile").write_text(PICK, encoding="utf-8")
    assert command(tmp_path / "pick.tile", "--to", tmp_path / "out", *words) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_what_cannot_be_exported(add, monkeypatch):
    x = np.ones(3, "f4")
    with pytest.raises(ValueError, match="bound inputs"):
        export(add.bind(a=x), (x,), {}, "f")
    cube = kachel.compile("op f(x: f32[N]) -> (y: f32[N * N * N]):\n    dynamic N\n    y[i] = 1\n")
    with pytest.raises(ValueError, match="could overflow"):
        export(cube, (x,), {}, "f")
    monkeypatch.setattr(variants, "MAX_VARIANTS", 2)
    with pytest.raises(ValueError, match="needs over 2 variants"):
        export(add, (x, x), {}, "f")


def test_the_layout_of_the_example_does_not_reach_the_function(tmp_path):
    op = kachel.compile("op copy(x: f32[M, N]) -> (y: f32[M, N]): y[i, j] = x[i, j]")
    x, y = np.arange(16, dtype="f4").reshape(4, 4), np.empty((4, 4), "f4")
    exported = export(op, (np.asfortranarray(x),), {}, "copy")
    assert call(loaded(exported, tmp_path, "copy"), x, y) == (0, "")
    assert y.tolist() == x.tolist()
    with pytest.raises(ValueError, match="h100 is a GPU"):
        export(op.on("h100"), (x,), {}, "copy")


def test_an_array_of_doubles_is_passed_as_a_pointer_and_an_attribute_as_a_number(tmp_path):
    op = kachel.compile("op scale(x: f64[N], *, by: float) -> (y: f64[N]): y[i] = x[i] * by")
    x, y = np.arange(5.0), np.empty(5)
    exported = export(op, (x,), {"by": 1.0}, "scale")
    assert call(loaded(exported, tmp_path, "scale"), x, 0.1, y) == (0, "")
    assert y.tolist() == (x * 0.1).tolist()


def test_any_names_will_do_for_arguments(tmp_path):
    op = kachel.compile(
        "op f(out: f32[N], *, a: float[2], a_0: float) -> (y: f32[N]): y[i] = out[i] * a[1] + a_0"
    )
    x, y = np.arange(5, dtype="f4"), np.empty(5, "f4")
    function = loaded(export(op, (x,), {"a": 1, "a_0": 1}, "f"), tmp_path, "f")
    assert call(function, x, 1.0, 2.0, 3.0, y) == (0, "")
    assert y.tolist() == (2 * x + 3).tolist()


def test_a_shape_may_divide_by_a_dynamic_value(tmp_path):
    op = kachel.compile(
        "op f(x: f32[N], *, s: int) -> (y: f32[N // s]):\n    dynamic s\n    y[i] = x[i * s]\n"
    )
    x, y = np.arange(12, dtype="f4"), np.empty(4, "f4")
    function = loaded(export(op, (x,), {"s": 2}, "f", {"s": (0, 9)}), tmp_path, "f")
    assert call(function, x, 3, y) == (0, "")
    assert y.tolist() == [0, 3, 6, 9]
    assert call(function, x, 0, y)[0] == 3


def test_a_header_lists_no_exact_sizes_if_the_example_is_out_of_range(monkeypatch):
    monkeypatch.setattr(variants, "MAX_EXACT", 1)
    op = kachel.compile("op f(x: f32[N]) -> (y: f32[N]):\n    dynamic N\n    y[i] = x[i]\n")
    header = export(op, (np.ones(5, "f4"),), {}, "f", {"N": (10, 999)}).header
    assert "The code is general" in header


STEP = """
op step(inout z: c64[*B, S], by: u16[S], at: i64, bias: f32 = None):
    dynamic S in range(1, 4097)
    z[*b, s] = z[*b, s] * by[s] * 1j + (0 if bias is None else bias)
    z[*b, at] = 0
"""


def test_an_inout_of_any_rank_has_one_variant_for_a_range(tmp_path):
    z, by, at = np.ones((2, 3, 7), "c8"), np.arange(7, dtype="u2"), np.array(0)
    exported = export(kachel.compile(STEP), (z, by, at), {}, "step")
    assert exported.variants == 1
    assert (
        "    float *z_data,\n    const int64_t z_shape[3],\n    const uint16_t" in exported.header
    )
    assert "bias_data" not in exported.header
    step = loaded(exported, tmp_path, "step")
    for size in (1, 4096):
        z, by = np.ones((2, 3, size), "c8"), np.arange(size, dtype="u2")
        assert call(step, z, by, at) == (0, "")
        assert (z == by * 1j).all()
    assert call(step, z, z.view("u2").ravel()[-4096:], at) == (1, "step: z overlaps by")
    assert "S in range(1, 4097)" in call(step, z[..., :0], by[:0], at)[1]
    assert (z == by * 1j).all()


def test_a_fault_on_several_threads_applies_nothing_twice(tmp_path):
    source = "op bump(inout y: f32[N], x: f32[N], at: i32[N]): y[i] += x[at[i]]"
    y, x, at = np.zeros(1 << 20, "f4"), np.ones(1 << 20, "f4"), np.zeros(1 << 20, "i4")
    op = kachel.compile(source, hardware=replace(kachel.hardware.load("host"), cores=2))
    bump = loaded(export(op, (y, x, at), {}, "bump"), tmp_path, "bump")
    at[-1], forks = -1, []

    @ctypes.CFUNCTYPE(None, ctypes.CFUNCTYPE(None, ctypes.c_void_p), ctypes.c_void_p)
    def fork(task, data):
        forks.append(task(data))

    number = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
    context = Context((2, *(ctypes.cast(each, ctypes.c_void_p).value for each in (fork, number))))
    words = [word for array in (y, x, at) for word in (array.ctypes, array.ctypes.shape)]
    assert (bump(*words, ctypes.byref(context)), len(forks), y.max()) == (2, 1, 1)
    assert b"index -1 is out of range" in context.message


def test_print_goes_to_standard_output_and_ends_at_a_fault(tmp_path, capfd):
    source = """
op show(x: f32[N], at: i64[N]) -> (y: f32):
    for k in N:
        y += x[at[k]]
        print("100% %s", -k, y, f64(y) / 3, y > 1, u64(-1))
"""
    x, at, y = np.float32([0.75, 3, 0]), np.array([0, 1, 9]), np.array(0, "f4")
    show = loaded(export(kachel.compile(source), (x, at), {}, "show"), tmp_path, "show")
    assert call(show, x, at, y)[0] == 2
    ctypes.CDLL(None).fflush(None)
    lines = [f"100% %s {part} {2**64 - 1}" for part in ("0 0.75 0.25 False", "-1 3.75 1.25 True")]
    assert capfd.readouterr().out.splitlines() == lines
