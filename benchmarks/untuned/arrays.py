"""Kernels from image processing, simulation, linear algebra and signals."""

from __future__ import annotations

from typing import Any

import numpy as np

from benchmarks.untuned.problem import Problem, with_numba


def sauvola() -> Problem:
    """Binarise a scanned page by the mean and the deviation of each 15 by 15 window."""
    import cv2
    from numba import prange

    source = """
    op sauvola(x: u8[H, W]) -> (y: u8[H - 14, W - 14]):
        column[i, j] = sum(x[i + r, j] for r in 15)
        squares[i, j] = sum(x[i + r, j] ** 2 for r in 15)
        mean[i, j] = f32(sum(column[i, j + s] for s in 15)) / 225
        power[i, j] = f32(sum(squares[i, j + s] for s in 15)) / 225
        spread[i, j] = sqrt(max(power[i, j] - mean[i, j] ** 2, 0))
        y[i, j] = 255 if x[i + 7, j + 7] > mean[i, j] * (0.8 + spread[i, j] / 640) else 0
    """
    rng = np.random.default_rng(1)
    ink = rng.random((1754, 1240)) < 0.12
    x = (np.where(ink, 20, 200) + rng.integers(0, 40, ink.shape)).astype("u1")

    def loops(x: Any) -> Any:
        w, y = x.shape[1], np.empty((len(x) - 14, x.shape[1] - 14), np.uint8)
        for i in prange(len(y)):
            column, squares = np.zeros(w, np.int32), np.zeros(w, np.int32)
            for r in range(15):
                for j in range(w):
                    column[j] += x[i + r, j]
                    squares[j] += np.int32(x[i + r, j]) ** 2
            for j in range(w - 14):
                a, b = np.int32(0), np.int32(0)
                for s in range(15):
                    a, b = np.int32(a + column[j + s]), np.int32(b + squares[j + s])
                mean, power = np.float32(a) / np.float32(225), np.float32(b) / np.float32(225)
                spread = np.sqrt(max(power - mean * mean, np.float32(0))) / np.float32(640)
                y[i, j] = 255 if x[i + 7, j + 7] > mean * (np.float32(0.8) + spread) else 0
        return y

    def opencv() -> Any:
        mean, power = (f(x, cv2.CV_32F, (15, 15)) for f in (cv2.boxFilter, cv2.sqrBoxFilter))
        limit = mean * (0.8 + cv2.sqrt(cv2.max(power - mean * mean, 0)) / 640)
        return cv2.compare(x.astype("f4"), limit, cv2.CMP_GT)[7:-7, 7:-7]

    return Problem(source, [x], {"OpenCV": opencv, **with_numba(loops, x)})


def colour_grade() -> Problem:
    """Map each pixel through a colour cube, with trilinear interpolation."""
    import torch
    from numba import prange

    source = """
    op colour_grade(x: f32[H, W, 3], cube: f32[N, N, N, 3]) -> (y: f32[H, W, 3]):
        def split(v):
            low = clamp(i32(v * (N - 1)), 0, N - 2)
            return low, v * (N - 1) - f32(low)
        parallel i in H, j in W:
            r, u = split(x[i, j, 0])
            g, v = split(x[i, j, 1])
            b, w = split(x[i, j, 2])
            y[i, j, c] = sum(cube[b + p, g + q, r + s, c] * (w if p == 1 else 1 - w)
                * (v if q == 1 else 1 - v) * (u if s == 1 else 1 - u) for p in 2, q in 2, s in 2)
    """
    rng = np.random.default_rng(2)
    x, cube = rng.random((480, 854, 3), "f4"), rng.random((33, 33, 33, 3), "f4")

    def loops(x: Any, cube: Any) -> Any:
        y, top, last = np.empty_like(x), np.float32(len(cube) - 1), len(cube) - 2
        for i in prange(len(x)):
            for j in range(x.shape[1]):
                u, v, w = x[i, j, 0] * top, x[i, j, 1] * top, x[i, j, 2] * top
                r, g, b = min(int(u), last), min(int(v), last), min(int(w), last)
                r, g, b = max(r, 0), max(g, 0), max(b, 0)
                u, v, w = u - np.float32(r), v - np.float32(g), w - np.float32(b)
                red = green = blue = np.float32(0)
                for p, wp in ((b, np.float32(1) - w), (b + 1, w)):
                    for q, wq in ((g, np.float32(1) - v), (g + 1, v)):
                        for s, ws in ((r, np.float32(1) - u), (r + 1, u)):
                            red += cube[p, q, s, 0] * (wp * wq * ws)
                            green += cube[p, q, s, 1] * (wp * wq * ws)
                            blue += cube[p, q, s, 2] * (wp * wq * ws)
                y[i, j, 0], y[i, j, 1], y[i, j, 2] = red, green, blue
        return y

    def pytorch() -> Any:
        volume, grid = torch.from_numpy(cube).permute(3, 0, 1, 2), torch.from_numpy(x) * 2 - 1
        y = torch.nn.functional.grid_sample(volume[None], grid[None, None], align_corners=True)
        return y[0, :, 0].permute(1, 2, 0).numpy()

    return Problem(source, [x, cube], {**with_numba(loops, x, cube), "PyTorch": pytorch})


def edge_ridges() -> Problem:
    """Canny's suppression: keep a gradient's magnitude only where it peaks across the edge."""
    from numba import prange

    source = """
    op edge_ridges(gx: i16[H, W], gy: i16[H, W]) -> (y: i16[H, W]):
        m[i, j] = abs(gx[i, j]) + abs(gy[i, j])
        parallel i in range(1, H - 1), j in range(1, W - 1):
            a, b = abs(gx[i, j]), abs(gy[i, j])
            rival = 0
            if 12 * b < 5 * a:
                rival = max(m[i, j - 1], m[i, j + 1])
            elif 12 * a < 5 * b:
                rival = max(m[i - 1, j], m[i + 1, j])
            elif gx[i, j] * gy[i, j] > 0:
                rival = max(m[i - 1, j - 1], m[i + 1, j + 1])
            else:
                rival = max(m[i - 1, j + 1], m[i + 1, j - 1])
            y[i, j] = m[i, j] if m[i, j] >= rival else 0
    """
    gx, gy = np.random.default_rng(3).normal(0, 90, (2, 1080, 1920)).astype("i2")

    def loops(gx: Any, gy: Any) -> Any:
        m, y = np.abs(gx) + np.abs(gy), np.zeros(gx.shape, np.int16)
        for i in prange(len(m) - 2):
            for j in range(m.shape[1] - 2):
                u, v, own = gx[i + 1, j + 1], gy[i + 1, j + 1], m[i + 1, j + 1]
                flat, steep = max(m[i + 1, j], m[i + 1, j + 2]), max(m[i, j + 1], m[i + 2, j + 1])
                falling, rising = max(m[i, j], m[i + 2, j + 2]), max(m[i, j + 2], m[i + 2, j])
                rival = falling if u * v > 0 else rising
                rival = steep if 12 * abs(u) < 5 * abs(v) else rival
                rival = flat if 12 * abs(v) < 5 * abs(u) else rival
                y[i + 1, j + 1] = own if own >= rival else 0
        return y

    return Problem(source, [gx, gy], with_numba(loops, gx, gy))


def semi_lagrangian() -> Problem:
    """Carry smoke along a steady flow for eight steps, by tracing each cell backwards."""
    from numba import prange

    source = """
    op semi_lagrangian(smoke: f32[H, W], u: f32[H, W], v: f32[H, W]) -> (y: f32[H, W]):
        y = smoke
        new: f32[H, W]
        for step in 8:
            parallel i in H, j in W:
                p, q = clamp(i - v[i, j], 0, H - 1), clamp(j - u[i, j], 0, W - 1)
                r, c = min(i32(p), H - 2), min(i32(q), W - 2)
                s, t = p - f32(r), q - f32(c)
                upper = y[r, c] + t * (y[r, c + 1] - y[r, c])
                lower = y[r + 1, c] + t * (y[r + 1, c + 1] - y[r + 1, c])
                new[i, j] = upper + s * (lower - upper)
            y, new = new, y
    """
    smoke = np.random.default_rng(4).random((450, 700), "f4")
    a, b = np.indices(smoke.shape, "f4") / 60
    fields = smoke, 3 * np.sin(b) * np.cos(a), -3 * np.cos(b) * np.sin(a)

    def loops(smoke: Any, u: Any, v: Any) -> Any:
        y, new, (h, w) = smoke.copy(), np.empty_like(smoke), smoke.shape
        for _ in range(8):
            for i in prange(h):
                for j in range(w):
                    p = min(max(np.float32(i) - v[i, j], np.float32(0)), np.float32(h - 1))
                    q = min(max(np.float32(j) - u[i, j], np.float32(0)), np.float32(w - 1))
                    r, c = min(int(p), h - 2), min(int(q), w - 2)
                    s, t = p - np.float32(r), q - np.float32(c)
                    upper = y[r, c] + t * (y[r, c + 1] - y[r, c])
                    lower = y[r + 1, c] + t * (y[r + 1, c + 1] - y[r + 1, c])
                    new[i, j] = upper + s * (lower - upper)
            y, new = new, y
        return y

    return Problem(source, fields, with_numba(loops, *fields))


def structure_factor() -> Problem:
    """The squared structure factor of point charges at each wave vector of an Ewald sum."""
    import torch
    from numba import prange

    source = """
    op structure_factor(at: f32[N, 3], charge: f32[N], waves: f32[K, 3]) -> (y: f32[K]):
        phase[k, n] = sum(waves[k, d] * at[n, d] for d in 3)
        y[k] = abs(sum(charge[n] * exp(1j * phase[k, n]) for n in N)) ** 2
    """
    rng = np.random.default_rng(5)
    at, charge = rng.random((2661, 3), "f4"), np.tile(np.array([-0.8, 0.4, 0.4], "f4"), 887)
    waves = (2 * np.pi * np.mgrid[:6, -5:6, -5:6].reshape(3, -1).T).astype("f4", order="C")

    def loops(at: Any, charge: Any, waves: Any) -> Any:
        y = np.empty(len(waves), np.float32)
        for k in prange(len(waves)):
            real = imag = np.float32(0)
            for n in range(len(at)):
                phase = waves[k, 0] * at[n, 0] + waves[k, 1] * at[n, 1] + waves[k, 2] * at[n, 2]
                real += charge[n] * np.cos(phase)
                imag += charge[n] * np.sin(phase)
            y[k] = real * real + imag * imag
        return y

    def whole(library: Any, at: Any, charge: Any, waves: Any) -> Any:
        phase = waves @ at.T
        return np.asarray((library.cos(phase) @ charge) ** 2 + (library.sin(phase) @ charge) ** 2)

    inputs = at, charge, waves
    peers = {"NumPy": lambda: whole(np, *inputs), **with_numba(loops, *inputs)}
    peers["PyTorch"] = lambda: whole(torch, *map(torch.from_numpy, inputs))
    return Problem(source, inputs, peers)


def epidemic() -> Problem:
    """Daily infections in an SIR model with age groups, for many rates of transmission."""
    from numba import prange

    source = """
    op epidemic(contacts: f64[A, A], rate: f64[B]) -> (cases: f64[B, 365]):
        parallel b in B:
            healthy: f64[A] = 0.999
            ill: f64[A] = 0.001
            for day in 365:
                new[a] = rate[b] * healthy[a] * sum(contacts[a, c] * ill[c] for c in A)
                healthy[a] -= new[a]
                ill[a] += new[a] - 0.2 * ill[a]
                cases[b, day] = sum(new[a] for a in A)
    """
    rng = np.random.default_rng(6)
    contacts, rate = rng.random((17, 17)), rng.uniform(0.02, 0.06, 300)

    def loops(contacts: Any, rate: Any) -> Any:
        n, cases = len(contacts), np.zeros((len(rate), 365))
        for b in prange(len(rate)):
            healthy, ill, new = np.full(n, 0.999), np.full(n, 0.001), np.empty(n)
            for day in range(365):
                for a in range(n):
                    force = 0.0
                    for c in range(n):
                        force += contacts[a, c] * ill[c]
                    new[a] = rate[b] * healthy[a] * force
                for a in range(n):
                    healthy[a] -= new[a]
                    ill[a] += new[a] - 0.2 * ill[a]
                cases[b, day] = new.sum()
        return cases

    def numpy() -> Any:
        healthy, ill = (np.full((len(contacts), len(rate)), share) for share in (0.999, 0.001))
        cases = np.empty((len(rate), 365))
        for day in range(365):
            new = rate * healthy * (contacts @ ill)
            healthy, ill, cases[:, day] = healthy - new, 0.8 * ill + new, new.sum(0)
        return cases

    return Problem(source, [contacts, rate], {"NumPy": numpy, **with_numba(loops, contacts, rate)})


def block_sparse() -> Problem:
    """Multiply a vector by a sparse matrix of 3 by 3 blocks, as in elasticity."""
    from numba import prange
    from scipy.sparse import bsr_array

    source = """
    op block_sparse(a: f64[P, 3, 3], at: i32[P], row: i32[N + 1], x: f64[N, 3]) -> (y: f64[N, 3]):
        y[n, i] = sum(a[p, i, j] * x[at[p], j] for p in range(row[n], row[n + 1]), j in 3)
    """
    rng, n = np.random.default_rng(7), 21_350
    counts = rng.integers(8, 21, n)
    starts = np.r_[0, counts.cumsum()].astype("i4")
    at = ((np.arange(n).repeat(counts) + rng.integers(-800, 800, starts[-1])) % n).astype("i4")
    inputs = rng.standard_normal((len(at), 3, 3)), at, starts, rng.standard_normal((n, 3))
    matrix = bsr_array(inputs[:3], shape=(3 * n, 3 * n))

    def loops(a: Any, at: Any, starts: Any, x: Any) -> Any:
        y = np.empty_like(x)
        for n in prange(len(x)):
            u = v = w = 0.0
            for p in range(starts[n], starts[n + 1]):
                for j in range(3):
                    t = x[at[p], j]
                    u, v, w = u + a[p, 0, j] * t, v + a[p, 1, j] * t, w + a[p, 2, j] * t
            y[n, 0], y[n, 1], y[n, 2] = u, v, w
        return y

    peers = {"SciPy": lambda: (matrix @ inputs[3].ravel()).reshape(n, 3)}
    return Problem(source, inputs, peers | with_numba(loops, *inputs))


def kaczmarz() -> Problem:
    """Fit an overdetermined system by projecting onto each equation in turn, ten times."""
    source = """
    op kaczmarz(a: f64[M, N], b: f64[M]) -> (x: f64[N]):
        norm[i] = sum(a[i, j] ** 2 for j in N)
        for sweep in 10, i in M:
            step = (b[i] - sum(a[i, j] * x[j] for j in N)) / norm[i]
            x[j] += step * a[i, j]
    """
    rng = np.random.default_rng(8)
    a, b = rng.standard_normal((1500, 410)), rng.standard_normal(1500)

    def loops(a: Any, b: Any) -> Any:
        x, norm = np.zeros(a.shape[1]), np.array([a[i] @ a[i] for i in range(len(a))])
        for _ in range(10):
            for i in range(len(a)):
                step = (b[i] - a[i] @ x) / norm[i]
                for j in range(len(x)):
                    x[j] += step * a[i, j]
        return x

    return Problem(source, [a, b], with_numba(loops, a, b, parallel=False))


def vandermonde_solve() -> Problem:
    """Solve many Vandermonde systems by the algorithm of Bjorck and Pereyra."""
    from numba import prange

    source = """
    op vandermonde_solve(x: f64[B, N], f: f64[B, N]) -> (c: f64[B, N]):
        c = f
        parallel b in B:
            for k in N - 1, i in reversed(range(k + 1, N)):
                c[b, i] = (c[b, i] - c[b, i - 1]) / (x[b, i] - x[b, i - k - 1])
            for k in reversed(range(N - 1)), i in range(k, N - 1):
                c[b, i] -= x[b, k] * c[b, i + 1]
    """
    rng = np.random.default_rng(9)
    f = rng.standard_normal((25_000, 12))
    x = np.cos((np.arange(12) + rng.uniform(0.3, 0.7, f.shape)) * np.pi / 12)

    def loops(x: Any, f: Any) -> Any:
        c, n = f.copy(), f.shape[1]
        for b in prange(len(c)):
            for k in range(n - 1):
                for i in range(n - 1, k, -1):
                    c[b, i] = (c[b, i] - c[b, i - 1]) / (x[b, i] - x[b, i - k - 1])
            for k in range(n - 2, -1, -1):
                for i in range(k, n - 1):
                    c[b, i] -= x[b, k] * c[b, i + 1]
        return c

    return Problem(source, [x, f], with_numba(loops, x, f))


def phase_unwrap() -> Problem:
    """Remove the jumps of a whole turn from each channel's phase."""
    from numba import prange

    source = """
    op phase_unwrap(x: f64[C, N]) -> (y: f64[C, N]):
        parallel c in C:
            turns = 0.0
            y[c, 0] = x[c, 0]
            for n in range(1, N):
                turns += round((x[c, n] - x[c, n - 1]) / (2 * pi))
                y[c, n] = x[c, n] - 2 * pi * turns
    """
    x = np.random.default_rng(10).normal(0.4, 0.6, (24, 44_100)).cumsum(1) % (2 * np.pi) - np.pi

    def loops(x: Any) -> Any:
        y = np.empty_like(x)
        for c in prange(len(x)):
            turns, y[c, 0] = 0.0, x[c, 0]
            for n in range(1, x.shape[1]):
                turns += np.rint((x[c, n] - x[c, n - 1]) / (2 * np.pi))
                y[c, n] = x[c, n] - 2 * np.pi * turns
        return y

    return Problem(source, [x], {"NumPy": lambda: np.unwrap(x), **with_numba(loops, x)})


def preamble_metric() -> Problem:
    """Schmidl and Cox's timing metric, which peaks where 32 samples repeat at once."""
    from numba import prange

    source = """
    op preamble_metric(x: c64[N]) -> (y: f32[N - 63]):
        match[d] = sum(conj(x[d + m]) * x[d + m + 32] for m in 32)
        energy[d] = sum(x[d + m + 32].real ** 2 + x[d + m + 32].imag ** 2 for m in 32)
        y[d] = (match[d].real ** 2 + match[d].imag ** 2) / energy[d] ** 2
    """
    x = np.random.default_rng(11).standard_normal(2 * 307_200, "f4").view("c8")

    def loops(x: Any) -> Any:
        a, b, y = x.real.copy(), x.imag.copy(), np.empty(len(x) - 63, np.float32)
        for d in prange(len(y)):
            real = imag = energy = np.float32(0)
            for m in range(32):
                p, q = np.uint64(d + m), np.uint64(d + m + 32)
                real += a[p] * a[q] + b[p] * b[q]
                imag += a[p] * b[q] - b[p] * a[q]
                energy += a[q] * a[q] + b[q] * b[q]
            y[d] = (real * real + imag * imag) / (energy * energy)
        return y

    return Problem(source, [x], with_numba(loops, x))


def plucked_strings() -> Problem:
    """Karplus and Strong's synthesis: each string feeds back the mean of two delayed samples."""
    from numba import prange

    source = """
    op plucked_strings(noise: f32[V, L], period: i32[V], *, N: int) -> (y: f32[V, N]):
        parallel v in V:
            p = period[v]
            y[v, n] = noise[v, n] for n in p + 1
            for n in range(p + 1, N):
                y[v, n] = 0.498 * (y[v, n - p] + y[v, n - p - 1])
    """
    noise = np.random.default_rng(12).standard_normal((37, 600), "f4")
    period = (48_000 / (82.4 * 2 ** (np.arange(37) / 12))).astype("i4")

    def loops(noise: Any, period: Any, length: int) -> Any:
        y = np.empty((len(noise), length), np.float32)
        for v in prange(len(noise)):
            lag = np.uint64(period[v] + 1)
            y[v, :lag] = noise[v, :lag]
            for n in range(length - period[v] - 1):
                y[v, np.uint64(n) + lag] = np.float32(0.498) * (y[v, n + 1] + y[v, n])
        return y

    return Problem(source, [noise, period], with_numba(loops, noise, period, 48_000), {"N": 48_000})


PROBLEMS = [
    sauvola,
    colour_grade,
    edge_ridges,
    semi_lagrangian,
    structure_factor,
    epidemic,
    block_sparse,
    kaczmarz,
    vandermonde_solve,
    phase_unwrap,
    preamble_metric,
    plucked_strings,
]
