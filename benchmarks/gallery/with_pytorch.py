"""The gallery in PyTorch, by its own fused operators where it has them."""

from __future__ import annotations

from typing import Any

import torch
import torchvision
from torch.nn import functional

from benchmarks.gallery import with_numpy

heat_step, edges = with_numpy.heat_step, with_numpy.edges
sum_first, sum_middle, sum_last = with_numpy.sum_first, with_numpy.sum_middle, with_numpy.sum_last
cumulative_sum, small_matmuls = with_numpy.cumulative_sum, with_numpy.small_matmuls


def softmax(x: Any) -> Any:
    return x.softmax(1)


def layer_norm(x: Any, gain: Any, bias: Any) -> Any:
    return functional.layer_norm(x, gain.shape, gain, bias)


def attention(q: Any, k: Any, v: Any) -> Any:
    return functional.scaled_dot_product_attention(q[None], k[None], v[None])[0]


def gated_gelu(x: Any, bias: Any, gate: Any) -> Any:
    return torch.addcmul(x, functional.gelu(x + bias), gate)


def transpose(x: Any) -> Any:
    return x.T.contiguous()


def max_pool(x: Any) -> Any:
    return functional.max_pool2d(x, 3, 2, 1)


def roi_align(x: Any, boxes: Any) -> Any:
    return torchvision.ops.roi_align(x[None], [boxes], 7, sampling_ratio=2, aligned=True)


def nms(boxes: Any) -> Any:
    scores = -torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device)
    kept = torchvision.ops.nms(boxes, scores, 0.5)
    return torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, kept, True)


def embedding_bag(table: Any, ids: Any, offsets: Any) -> Any:
    return functional.embedding_bag(ids, table, offsets, mode="sum", include_last_offset=True)


def forces(position: Any, mass: Any) -> Any:
    columns = position.T.contiguous()
    apart = columns[:, None, :] - columns[:, :, None]
    squared = apart[0] ** 2 + apart[1] ** 2 + apart[2] ** 2 + 0.01
    return (apart * (mass / (squared * squared.sqrt()))).sum(2).T


def matmul_i8(a: Any, b: Any) -> Any:
    return torch._int_mm(a, b)


def nearest(points: Any, centres: Any) -> Any:
    return torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2).argmin(1)
