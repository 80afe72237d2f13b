"""The examples of the language's manual, each with an independent NumPy version in f64."""

import numpy as np

LINEAR = """
op linear(x: f32[M, K], w: f32[K, N], bias: f32[N]) -> (y: f32[M, N]):
    y[m, n] = max(sum(x[m, k] * w[k, n] for k in K) + bias[n], 0)
"""

BLUR = """
op blur(x: T[H, W], w: T[R, S], *, stride: int = 1, pad: int = 0) -> (y: T[OH, OW]):
    T in (f16, bf16, f32, f64)
    OH = (H + 2 * pad - R) // stride + 1
    OW = (W + 2 * pad - S) // stride + 1
    require OH > 0 and OW > 0, "the kernel is larger than the padded input"
    y[i, j] = sum((x[i * stride + r - pad, j * stride + s - pad] ?? 0) * w[r, s] for r in R, s in S)
"""

GATHER_MATMUL = """
op gather_matmul(x: f32[N, C], rows: i32[P], w: f32[C, O]) -> (y: f32[P, O]):
    dynamic N, P
    parallel ps in tiles(P):
        picked: f32[ps, C]
        picked[p, c] = x[rows[p], c]
        y[p, o] = sum(picked[p, c] * w[c, o] for c in C) for p in ps
"""

SEGMENT_SUM = """
op segment_sum(values: f32[P, C], ids: i64[P], *, segments: int) -> (y: f32[segments, C]):
    dynamic P, segments
    y[ids[p], c] += values[p, c] for p in P if ids[p] >= 0
"""

ATTENTION = """
op attention(q: f32[B, Q, D], k: f32[B, L, D], v: f32[B, L, E], *, scale: float) -> (
    y: f32[B, Q, E]
):
    parallel b in B, qs in tiles(Q):
        top: f32[qs] = -inf
        total: f32[qs]
        acc: f32[qs, E]
        for ls in tiles(L):
            s: f32[qs, ls]
            new: f32[qs]
            keep: f32[qs]
            s[i, j] = scale * sum(q[b, i, d] * k[b, j, d] for d in D)
            new[i] = max(top[i], max(s[i, j] for j in ls))
            keep[i] = exp(top[i] - new[i])
            s[i, j] = exp(s[i, j] - new[i])
            total[i] = total[i] * keep[i] + sum(s[i, j] for j in ls)
            acc[i, e] = acc[i, e] * keep[i] + sum(s[i, j] * v[b, j, e] for j in ls)
            top[i] = new[i]
        y[b, i, e] = acc[i, e] / total[i] for i in qs
"""

CONV1D_STAGED = """
op conv1d_staged(x: f16[C, W], w: f16[O, C, S], *, pad: int = 1) -> (y: f16[O, OW]):
    OW = W + 2 * pad - S + 1
    parallel os in tiles(O, align=16), ws in tiles(OW, align=16):
        acc: f32[ws, os] @ L0C
        for cs in tiles(C, align=16):
            fmap: f16[cs, span(j + s - pad for j in ws, s in S)] @ L1
            fmap[c, v] = x[c, v] ?? 0
            for s in S:
                a: f16[ws, cs] @ L0A * 2
                b: f16[cs, os] @ L0B * 2
                a[j, c] = fmap[c, j + s - pad]
                b[c, o] = w[o, c, s]
                acc[j, o] += sum(a[j, c] * b[c, o] for c in cs)
        y[o, j] = acc[j, o] for o in os, j in ws
"""


def linear(x, w, bias):
    return np.maximum(x.astype(float) @ w + bias, 0)


def blur(x, w, stride=1, pad=0):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x.astype(float), pad), w.shape)
    return (windows[::stride, ::stride] * w.astype(float)).sum((2, 3))


def gather_matmul(x, rows, w):
    return x[rows].astype(float) @ w


def segment_sum(values, ids, segments):
    """In f32, since the order of the additions is promised."""
    y = np.zeros((segments, values.shape[1]), np.float32)
    np.add.at(y, ids[ids >= 0], values[ids >= 0])
    return y


def attention(q, k, v, scale):
    scores = scale * q.astype(float) @ k.swapaxes(1, 2)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    with np.errstate(invalid="ignore"):
        return weights @ v / weights.sum(-1, keepdims=True)


def conv1d(x, w, pad=1):
    padded = np.pad(x.astype(float), ((0, 0), (pad, pad)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2], axis=1)
    return np.einsum("cjs,ocs->oj", windows, w.astype(float))
