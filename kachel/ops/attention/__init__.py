"""Scaled dot-product attention."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np

from kachel.ops.arguments import array, choice, float_type, integer, same_type
from kachel.ops.sources import Invocation, hardware_key, library_op
from kachel.runtime.memory import Array
from kachel.runtime.op import Target
from kachel.runtime.tensors import replayable


@replayable
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: int | None = None,
    lengths: Array | None = None,
    scale: float | None = None,
    hardware: Target = "host",
) -> Array:
    """`softmax(scale * q @ k.T) @ v` for each head, over the keys that each query sees.

    `q` is [B, H, S, D], `k` is [B, G, L, D] and `v` is [B, G, L, E], where G divides H. The batch
    axis may be left out. Sequence b has `lengths[b]` keys, of which the queries are the last S.
    `causal` hides later keys, and `window` those that are so many places away or more.
    """
    options = {"causal": causal, "window": window, "lengths": lengths, "scale": scale}
    op, operands, attributes = invocation(q, k, v, **options, hardware=hardware)
    y: Array = op(*operands, **attributes)
    return y if q.ndim == 4 else y[0]


def invocation(q: Array, k: Array, v: Array, *, hardware: Target, **options: Any) -> Invocation:
    """The op that `attention` calls, and the arguments of that call."""
    q, k, v = array("q", q), array("k", k), array("v", v)
    float_type("q", q.dtype)
    float_type("k", k.dtype)
    same_type("v", v.dtype, "k", k.dtype)
    shapes = f"{q.shape}, {k.shape} and {v.shape}"
    if not (q.ndim == k.ndim == v.ndim and q.ndim in (3, 4)):
        raise ValueError(f"q, k and v must all have 4 axes, or 3 with no batch, not {shapes}")
    if q.ndim == 3:
        q, k, v = q[None], k[None], v[None]
    if (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]) or k.shape[:3] != v.shape[:3]:
        raise ValueError(
            f"q, k and v must be [B, H, S, D], [B, G, L, D] and [B, G, L, E], not {shapes}"
        )
    if not k.shape[1] or q.shape[1] % k.shape[1]:
        raise ValueError(f"the {k.shape[1]} heads of k must divide the {q.shape[1]} of q")
    causal, window, lengths, scale = map(options.get, ("causal", "window", "lengths", "scale"))
    choice("causal", causal, (False, True))
    if scale is not None and not isinstance(scale, Real):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}")
    attributes = {
        "causal": bool(causal),
        "window": 0 if window is None else integer("window", window, 1),
    }
    operands = q, k, v, _lengths(lengths, len(q)), None if scale is None else float(scale)
    return (
        library_op("attention/attention.tile", "attention", hardware_key(hardware)),
        operands,
        attributes,
    )


def _lengths(value: object, batch: int) -> Array | None:
    if value is None:
        return None
    lengths = array("lengths", np.asarray(value) if isinstance(value, list | tuple) else value)
    if lengths.dtype.kind != "i" or lengths.itemsize < 4:
        raise TypeError(f"lengths must be int32 or int64, not {lengths.dtype.name}")
    if lengths.shape != (batch,):
        raise ValueError(
            f"lengths must have shape {(batch,)}, one for each sequence, not {lengths.shape}"
        )
    return lengths
