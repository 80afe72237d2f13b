"""Attention in plain NumPy, a head at a time."""

from __future__ import annotations

import numpy as np

from kachel.runtime.memory import Array


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: int | None = None,
    lengths: Array | None = None,
    scale: float | None = None,
) -> Array:
    if q.ndim == 3:
        options = {"causal": causal, "window": window, "lengths": lengths, "scale": scale}
        first: Array = attention(q[None], k[None], v[None], **options)[0]  # type: ignore[arg-type]
        return first
    batch, heads, count, width = q.shape
    scale = max(width, 1) ** -0.5 if scale is None else scale
    y = np.zeros((batch, heads, count, v.shape[-1]))
    for b, h in np.ndindex(batch, heads):
        length = k.shape[2] if lengths is None else int(lengths[b])
        keys, values = (x[b, h * k.shape[1] // heads, :length].astype(np.float64) for x in (k, v))
        behind = np.arange(count)[:, None] + max(length - count, 0) - np.arange(length)
        sees = (behind >= 0 if causal else True) & (abs(behind) < (window or np.inf))
        rows = sees.any(1)
        scores = np.where(sees, q[b, h].astype(np.float64) @ keys.T * scale, -np.inf)[rows]
        weights = np.exp(scores - scores.max(1, keepdims=True, initial=-np.inf))
        y[b, h, rows] = weights / weights.sum(1, keepdims=True) @ values
    return y.astype(q.dtype)
