"""The gallery in NumPy, where it has a way that is not hopeless."""

from __future__ import annotations

from typing import Any

import numpy as np


def softmax(x: Any) -> Any:
    y = x - x.max(1, keepdims=True)
    np.exp(y, out=y)
    y /= y.sum(1, keepdims=True)
    return y


def layer_norm(x: Any, gain: Any, bias: Any) -> Any:
    y = x - x.mean(1, keepdims=True)
    y /= np.sqrt(np.vecdot(y, y)[:, None] / x.shape[1] + 1e-5)
    y *= gain
    y += bias
    return y


def attention(q: Any, k: Any, v: Any) -> Any:
    scores = q * q.shape[2] ** -0.5 @ k.mT
    return softmax(scores.reshape(-1, k.shape[1])).reshape(scores.shape) @ v


def transpose(x: Any) -> Any:
    return x.T.copy()


def sum_first(x: Any) -> Any:
    return x.sum(0)


def sum_middle(x: Any) -> Any:
    return x.sum(1)


def sum_last(x: Any) -> Any:
    return x.sum(2)


def heat_step(u: Any) -> Any:
    around = u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1] + u[1:-1, :-2, 1:-1] + u[1:-1, 2:, 1:-1]
    return 0.4 * u[1:-1, 1:-1, 1:-1] + 0.1 * (around + u[1:-1, 1:-1, :-2] + u[1:-1, 1:-1, 2:])


def edges(x: Any) -> Any:
    across = (x[:, :-2] + 2 * x[:, 1:-1] + x[:, 2:]) * 0.25
    smooth = (across[:-2] + 2 * across[1:-1] + across[2:]) * 0.25
    right, down = smooth[1:-1, 2:] - smooth[1:-1, :-2], smooth[2:, 1:-1] - smooth[:-2, 1:-1]
    return (right * right + down * down) ** 0.5


def cumulative_sum(x: Any) -> Any:
    return x.cumsum(1)


def small_matmuls(a: Any, b: Any) -> Any:
    return a @ b
