"""Quantised linear layers in plain NumPy."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from kachel.runtime.memory import Array


def quantise(weight: Array, *, bits: int = 8, group: int | None = 32) -> tuple[Array, Array]:
    rows, columns = weight.shape
    count = max(1, columns // group) if group else 1
    groups = weight.astype(np.float32).reshape(rows, count, columns // count)
    high, low = groups.max(-1, initial=0), groups.min(-1, initial=0)
    if bits == 8:
        scales, limits = np.maximum(high, -low) / np.float32(127), (-127, 127)
    else:
        scales, limits = np.where(high > -low, high, low) / np.float32(-8), (-8, 7)
    with np.errstate(all="ignore"):
        levels = np.clip(np.round(groups / scales[..., None]), *limits)
    codes = np.nan_to_num(levels).astype(np.int8).reshape(rows, columns)
    if bits == 8:
        return codes, scales
    nibbles = (codes + 8).astype(np.uint8)
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4, scales


def _restored(codes: Array, scales: Array) -> Array:
    levels = codes.astype(np.float64)
    if codes.dtype == np.uint8:
        levels = (
            np.stack([levels % 16, levels // 16], -1).reshape(len(codes), 2 * codes.shape[1]) - 8
        )
    scales = scales[:, None] if scales.ndim == 1 else scales
    restored: Array = levels * np.repeat(
        scales.astype(np.float64), levels.shape[1] // scales.shape[1], 1
    )
    return restored


def quantised_linear(
    x: Array,
    weight: Array,
    scales: Array,
    bias: Array | None = None,
    *,
    quantise_input: bool = False,
) -> Array:
    w = _restored(weight, scales)
    rows = x.reshape(int(np.prod(x.shape[:-1])), w.shape[1])
    if quantise_input:
        group = w.shape[1] // scales.shape[1] if scales.ndim == 2 else None
        rows = _restored(*quantise(rows, group=group))
    y: Array = rows.astype(np.float64) @ w.T + (0 if bias is None else bias.astype(np.float64))
    return y.astype(x.dtype).reshape(*x.shape[:-1], len(w))


def prepare_quantised_linear(
    weight: Array, scales: Array, bias: Array | None = None, *, quantise_input: bool = False
) -> Callable[[Array], Array]:
    bias = None if bias is None else bias.copy()
    layer = {"weight": weight.copy(), "scales": scales.copy(), "bias": bias}
    return partial(quantised_linear, **layer, quantise_input=quantise_input)  # type: ignore[arg-type]
