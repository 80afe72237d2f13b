"""The PTX that LLVM generates, and what it needs from libdevice."""

import re

import numpy as np
import pytest
from numpy import zeros

from kachel.lowering.gpu import ptx
from kachel.runtime.gpu.loader import GpuError
from tests.gpu.conftest import driver  # noqa: F401
from tests.gpu.support import assemble, needs_cuda
from tests.language.harness import compiled


@needs_cuda
def test_arithmetic_is_ieee_and_names_are_plain():
    source = """
        TÄBLE = [1.5, 2, 4]
        op größe(x: f32[N], z: f64[N]) -> (y: f32[N], w: f64[N]):
            y[i] = sqrt(x[i] * x[i] + x[i]) / x[i] + floor(x[i]) + TÄBLE[i % 3]
            w[i] = erf(z[i]) % z[i] + z[i] ** z[i]
    """
    code = compiled(source, "h100").ir(zeros(9, "f4"), zeros(9, "f8"), stage="asm")
    plain = compiled(source.replace("w[i] =", "w[i] = 0  #"), "h100")
    first = plain.ir(zeros(9, "f4"), zeros(9, "f8"), stage="asm")
    kinds = set(re.findall(r"\s((?:add|mul|fma|div|sqrt)\.\S*f32)", first))
    assert kinds == {"add.rn.f32", "mul.rn.f32", "div.rn.f32", "sqrt.rn.f32"}
    assert ".extern .func" not in code
    assert assemble(code) == 0


@needs_cuda
def test_a_shift_keeps_the_test_on_its_count():
    source = "op f(a: i64[N], b: i64[N]) -> (y: i64[N]): y[i] = (a[i] << b[i]) + a[i]"
    code = compiled(source, "h100").ir(zeros(9, "i8"), zeros(9, "i8"), stage="asm")
    assert re.search(r"setp\.\w+\.u64\s+%p\d+, %rd\d+, 6[34];", code)
    assert "ld.global.nc.b32" not in code
    assert assemble(code) == 0


@pytest.mark.usefixtures("driver")
def test_only_some_maths_needs_libdevice(monkeypatch):
    monkeypatch.setattr(ptx, "libdevice", lambda: None)
    op = compiled(
        "op f(x: T[N]) -> (y: T[N]):\n  T in (f32, f64)\n  y[i] = erf(sqrt(x[i]))", "h100"
    )
    assert "sqrt.rn.f32" in op.ir(zeros(9, "f4"), stage="asm")
    assert not op(zeros(9, "f4")).any()
    with pytest.raises(GpuError, match=r"^erf on a GPU needs NVIDIA's libdevice"):
        op(zeros(9, "f8"))


def test_a_long_product_spills_no_register():
    source = """
    op f(x: f32[M, K], w: f32[K, N]) -> (y: f32[M, N]):
        y[m, n] = sum(x[m, k] * w[k, n] for k in K)
    """
    square = np.zeros((4096, 4096), "f4")
    assert assemble(compiled(source, "h100").ir(square, square, stage="asm")) == 0
