"""Complex numbers."""

import numpy as np
import pytest

import kachel
from tests.dsl.checker.support import op, refused
from tests.language.harness import compiled, normal


def numbers(*shape, dtype=np.complex64, seed=0):
    return (normal(*shape, seed=seed) + 1j * normal(*shape, seed=seed + 9)).astype(dtype)


@pytest.mark.parametrize(
    ("size", "dtype"), [(0, np.complex64), (1, np.complex128), (37, np.complex64)]
)
def test_arithmetic(size, dtype):
    source = """
    op f(a: T[N], b: T[N], gain: T = 1j) -> (y: T[10, N], size: f64[N], is_same: bool[N]):
        T in (c64, c128)
        y[0, i] = a[i] * b[i] + gain
        y[1, i] = 2 - a[i] / b[i]
        y[2, i] = conj(a[i]) * b[i].real - 1.5j
        y[3, i] = exp(a[i])
        y[4, i] = complex(a[i].imag, -b[i].real) ** 3
        y[5, i] = sqrt(a[i]) + log(b[i])
        y[6, i] = -a[i] if b[i].real > 0 else 1 / (b[i + 1] ?? 1)
        y[7] = a
        y[7, i] *= b[i]
        y[7, i] -= y[7, i] * 1j
        y[8].real = a.imag
        y[8, i].imag = 3
        y[9, i] = a[i] ** b[i] * (1, 1j, -1)[i % 3]
        size[i] = abs(a[i])
        is_same[i] = a[i] == a[0]
    """
    a, b = numbers(size, dtype=dtype), numbers(size, dtype=dtype, seed=1)
    y = [
        *(a * b + 1j, 2 - a / b, a.conj() * b.real - 1.5j, np.exp(a), (a.imag - 1j * b.real) ** 3),
        *(np.sqrt(a) + np.log(b), np.where(b.real > 0, -a, 1 / np.append(b, 1)[1:])),
        *(a * b * (1 - 1j), a.imag + 3j, a**b * np.resize([1, 1j, -1], size)),
    ]
    for call in compiled(source), compiled(source).reference:
        got = call(a, b)
        assert got.y.dtype == dtype
        np.testing.assert_allclose(got.y, y, rtol=200 * np.finfo(dtype).eps)
        np.testing.assert_allclose(got.size, abs(a), rtol=1e-6)
        np.testing.assert_array_equal(got.is_same, np.arange(size) == 0)


def test_sums_scalars_and_buffers():
    source = """
    op scaled(x: c64[N], by: c64) -> (y: c64[N]):
        y[i] = x[i] * by

    op f(a: c64[M, K], b: c64[K, N]) -> (c: c64[M, N], dft: c128[K], total: c64 = 1j, y: c64[K]):
        c[m, n] = sum(a[m, k] * b[k, n] for k in K)
        dft[n] = sum(c128(a[0, k]) * exp(-2j * pi * k * n / K) for k in K)
        product = 1
        for k in 3:
            product = product * a[1, k]
        parallel k in K:
            total += b[k, 0]
        total += product
        t[k] = a[0, k] * b[k, 0]
        u = scaled(b[:, 1], 2j)
        for n in 3:
            t, u = u, t
        y = scaled(t, a[0, 0])
    """
    a, b = numbers(5, 19), numbers(19, 7)[:, ::-1]
    f = kachel.compile(source, "f")
    total = 1j + b[:, 0].sum() + a[1, :3].prod()
    expected = a @ b, np.fft.fft(a[0].astype(complex)), total, b[:, 1] * 2j * a[0, 0]
    for call in f, f.reference:
        for got, wanted in zip(call(a, b), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=2e-5)


def test_division_and_magnitude_do_not_overflow():
    source = (
        "op f(a: c64[N], b: c64[N]) -> (y: c64[N], r: f32[N]): y[i], r[i] = a[i] / b[i], abs(b[i])"
    )
    a, b = np.complex64([3e30 + 1e30j, 1e-30j]), np.complex64([1e30 - 2e30j, 3e-30 + 1e-31j])
    y, r = compiled(source)(a, b)
    np.testing.assert_allclose(y, a.astype(complex) / b, rtol=1e-6)
    np.testing.assert_allclose(r, abs(b.astype(complex)), rtol=1e-6)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[i] = x[i] * 1j", "take its .real, its .imag or its abs(...)"),
        ("y[i] = 1j < x[i]", "expected a real number"),
        ("y[i] = abs(1j % 2)", "complex numbers have no '%'"),
        ("y[i] = abs(prod(1j for n in N))", "multiply in a 'for' loop"),
    ],
)
def test_refusals_name_the_way_out(body, message):
    refused(op(body), message)
