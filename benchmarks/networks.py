"""The PyTorch modules that `models.py` needs. It imports this only when it runs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn


class FirstResult(nn.Module):
    """A model of `transformers`, as a function from tensors to a tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Any:
        return self.model(x, attention_mask=mask)[0]


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        widen, narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mix = nn.Sequential(nn.LayerNorm(width), widen, nn.GELU(), narrow)

    def forward(self, x: Tensor) -> Tensor:
        heads = [
            part.unflatten(2, (-1, 64)).transpose(1, 2) for part in self.project(x).chunk(3, 2)
        ]
        y = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.merge(y.transpose(1, 2).flatten(2))
        return x + self.mix(x)


class Gpt(nn.Module):
    """It gives a row of scores for each token."""

    def __init__(self, words: int, width: int, layers: int, length: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(length, width)
        blocks = [_Block(width) for _ in range(layers)]
        self.layers = nn.Sequential(
            *blocks, nn.LayerNorm(width), nn.Linear(width, words, bias=False)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1]))
        return self.layers(x).flatten(0, 1)
