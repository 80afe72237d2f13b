"""The gallery as loops for Numba, which may reorder their arithmetic."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import prange

F = np.float32


def softmax(x: Any) -> Any:
    y = np.empty_like(x)
    for i in prange(len(x)):
        top, total = x[i].max(), F(0)
        for j in range(x.shape[1]):
            y[i, j] = math.exp(x[i, j] - top)
            total += y[i, j]
        for j in range(x.shape[1]):
            y[i, j] /= total
    return y


def layer_norm(x: Any, gain: Any, bias: Any) -> Any:
    y, n = np.empty_like(x), x.shape[1]
    for i in prange(len(x)):
        total, squares = F(0), F(0)
        for j in range(n):
            total += x[i, j]
        mean = total / F(n)
        for j in range(n):
            squares += (x[i, j] - mean) * (x[i, j] - mean)
        scale = F(1 / math.sqrt(squares / n + 1e-5))
        for j in range(n):
            y[i, j] = (x[i, j] - mean) * scale * gain[j] + bias[j]
    return y


def transpose(x: Any) -> Any:
    m, n = x.shape
    y = np.empty((n, m), F)
    for block in prange((m + 31) // 32):
        for j in range(n):
            for i in range(32 * block, min(32 * block + 32, m)):
                y[j, i] = x[i, j]
    return y


def sum_first(x: Any) -> Any:
    y = np.zeros(x.shape[1:], F)
    for b in prange(x.shape[1]):
        for a in range(len(x)):
            for c in range(x.shape[2]):
                y[b, c] += x[a, b, c]
    return y


def sum_middle(x: Any) -> Any:
    y = np.zeros((len(x), x.shape[2]), F)
    for a in prange(len(x)):
        for b in range(x.shape[1]):
            for c in range(x.shape[2]):
                y[a, c] += x[a, b, c]
    return y


def sum_last(x: Any) -> Any:
    y = np.empty(x.shape[:2], F)
    for a in prange(len(x)):
        for b in range(x.shape[1]):
            total = F(0)
            for c in range(x.shape[2]):
                total += x[a, b, c]
            y[a, b] = total
    return y


def max_pool(x: Any) -> Any:
    batch, channels, height, width = x.shape
    y = np.empty((batch, channels, (height + 1) // 2, (width + 1) // 2), F)
    for plane in prange(batch * channels):
        image, out = x[plane // channels, plane % channels], y[plane // channels, plane % channels]
        for i in range(len(out)):
            for j in range(out.shape[1]):
                top = F(-np.inf)
                for r in range(max(2 * i - 1, 0), min(2 * i + 2, height)):
                    for s in range(max(2 * j - 1, 0), min(2 * j + 2, width)):
                        top = max(top, image[r, s])
                out[i, j] = top
    return y


def heat_step(u: Any) -> Any:
    y = np.empty((len(u) - 2, u.shape[1] - 2, u.shape[2] - 2), F)
    for d in prange(len(y)):
        for i in range(y.shape[1]):
            for j in range(y.shape[2]):
                around = u[d, i + 1, j + 1] + u[d + 2, i + 1, j + 1] + u[d + 1, i, j + 1]
                around += u[d + 1, i + 2, j + 1] + u[d + 1, i + 1, j] + u[d + 1, i + 1, j + 2]
                y[d, i, j] = F(0.4) * u[d + 1, i + 1, j + 1] + F(0.1) * around
    return y


def edges(x: Any) -> Any:
    height, width = x.shape
    smooth, y = np.empty((height - 2, width - 2), F), np.empty((height - 4, width - 4), F)
    for i in prange(height - 2):
        for j in range(width - 2):
            left = x[i, j] + F(2) * x[i + 1, j] + x[i + 2, j]
            middle = x[i, j + 1] + F(2) * x[i + 1, j + 1] + x[i + 2, j + 1]
            right = x[i, j + 2] + F(2) * x[i + 1, j + 2] + x[i + 2, j + 2]
            smooth[i, j] = (left + F(2) * middle + right) * F(1 / 16)
    for i in prange(height - 4):
        for j in range(width - 4):
            across = smooth[i + 1, j + 2] - smooth[i + 1, j]
            down = smooth[i + 2, j + 1] - smooth[i, j + 1]
            y[i, j] = math.sqrt(across * across + down * down)
    return y


def nms(boxes: Any) -> Any:
    left, top, right, bottom = boxes.T.copy()
    area, keep = (right - left) * (bottom - top), np.ones(len(boxes), np.bool_)
    for i in range(len(boxes)):
        for j in range(i + 1, len(boxes) if keep[i] else 0):
            width = max(min(right[i], right[j]) - max(left[i], left[j]), F(0))
            shared = width * max(min(bottom[i], bottom[j]) - max(top[i], top[j]), F(0))
            keep[j] &= not shared / (area[i] + area[j] - shared) > F(0.5)
    return keep


def embedding_bag(table: Any, ids: Any, offsets: Any) -> Any:
    y = np.zeros((len(offsets) - 1, table.shape[1]), F)
    for b in prange(len(y)):
        for p in range(offsets[b], offsets[b + 1]):
            row = table[ids[p]]
            for c in range(len(row)):
                y[b, c] += row[c]
    return y


def cumulative_sum(x: Any) -> Any:
    y = np.empty_like(x)
    for i in prange(len(x)):
        total = F(0)
        for j in range(x.shape[1]):
            total += x[i, j]
            y[i, j] = total
    return y


def forces(position: Any, mass: Any) -> Any:
    y, columns = np.empty_like(position), position.T.copy()
    for i in prange(len(mass)):
        fx = fy = fz = F(0)
        for j in range(len(mass)):
            dx, dy = columns[0, j] - position[i, 0], columns[1, j] - position[i, 1]
            dz = columns[2, j] - position[i, 2]
            squared = dx * dx + dy * dy + dz * dz + F(0.01)
            pull = mass[j] / (squared * math.sqrt(squared))
            fx, fy, fz = fx + dx * pull, fy + dy * pull, fz + dz * pull
        y[i, 0], y[i, 1], y[i, 2] = fx, fy, fz
    return y


def matmul_i8(a: Any, b: Any) -> Any:
    y, columns = np.empty((len(a), b.shape[1]), np.int32), b.T.copy()
    for m in prange(len(a)):
        for n in range(len(columns)):
            total = np.int32(0)
            for k in range(len(b)):
                total = np.int32(total + np.int32(a[m, k]) * np.int32(columns[n, k]))
            y[m, n] = total
    return y


def small_matmuls(a: Any, b: Any) -> Any:
    y = np.zeros((len(a), a.shape[1], b.shape[2]), F)
    for i in prange(len(a)):
        for m in range(a.shape[1]):
            for k in range(a.shape[2]):
                for n in range(b.shape[2]):
                    y[i, m, n] += a[i, m, k] * b[i, k, n]
    return y


def nearest(points: Any, centres: Any) -> Any:
    y = np.empty(len(points), np.int64)
    for n in prange(len(points)):
        least = F(np.inf)
        for k in range(len(centres)):
            squared = F(0)
            for d in range(points.shape[1]):
                squared += (points[n, d] - centres[k, d]) * (points[n, d] - centres[k, d])
            if squared < least:
                least, y[n] = squared, k
    return y
