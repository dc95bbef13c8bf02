"""The transformers that are timed on text, in plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional


def attend(query: Tensor, key: Tensor, value: Tensor, head_size: int, causal: bool) -> Tensor:
    """Over tensors of [batch, position, heads * head_size]."""
    query, key, value = (
        x.unflatten(-1, (-1, head_size)).transpose(1, 2) for x in (query, key, value)
    )
    grouped = key.shape[1] != query.shape[1]
    mixed = functional.scaled_dot_product_attention(
        query, key, value, is_causal=causal, enable_gqa=grouped
    )
    return mixed.transpose(1, 2).flatten(2)


class Block(nn.Module):
    """GPT-2's if it is causal, and otherwise ViT's, whose GELU is the exact one."""

    def __init__(self, width: int, heads: int, causal: bool) -> None:
        super().__init__()
        self.width, self.head_size, self.causal = width, width // heads, causal
        self.attention_norm = nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh" if causal else "none"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).split(self.width, -1)
        x = x + self.project(attend(query, key, value, self.head_size, self.causal))
        return x + self.mlp(x)


class Gpt2(nn.Module):
    def __init__(self, width: int, layers: int, heads: int, vocabulary: int, length: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.empty(length, width))
        self.blocks = nn.Sequential(*(Block(width, heads, causal=True) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.blocks(self.tokens(input_ids) + self.positions)
        return functional.linear(self.norm(x), self.tokens.weight)


class Adapted(nn.Module):
    """A frozen matrix in 16 bits, and a low-rank adapter that trains."""

    def __init__(self, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.frozen = nn.Linear(inputs, outputs, bias=False, dtype=torch.bfloat16)
        self.frozen.requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, rank, False), nn.Linear(rank, outputs, False)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(x))


@dataclass(frozen=True)
class LlamaShape:
    width: int
    layers: int
    heads: int
    key_heads: int
    hidden: int
    vocabulary: int
    length: int
    is_tied: bool = False
    adapter_rank: int = 0
    """If it is not 0, each block's matrices have adapters, and nothing else trains."""


class LlamaBlock(nn.Module):
    def __init__(self, shape: LlamaShape) -> None:
        super().__init__()
        linear: Callable[[int, int], nn.Module] = partial(nn.Linear, bias=False)
        if shape.adapter_rank:
            linear = partial(Adapted, rank=shape.adapter_rank)
        width, self.head_size = shape.width, shape.width // shape.heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.query, self.project = (linear(width, width) for _ in range(2))
        self.key, self.value = (linear(width, shape.key_heads * self.head_size) for _ in range(2))
        self.gate, self.up = (linear(width, shape.hidden) for _ in range(2))
        self.down = linear(shape.hidden, width)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x, half = x.unflatten(-1, (-1, self.head_size)), self.head_size // 2
        return (x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin).flatten(2)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        y = self.attention_norm(x)
        query, key = self.rotate(self.query(y), cos, sin), self.rotate(self.key(y), cos, sin)
        x = x + self.project(attend(query, key, self.value(y), self.head_size, causal=True))
        y = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


class Llama(nn.Module):
    def __init__(self, shape: LlamaShape) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(LlamaBlock(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.width, 1e-6)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        if shape.is_tied:
            self.head.weight = self.tokens.weight
        for module in self.modules() if shape.adapter_rank else []:
            if module in (self.tokens, self.head) or isinstance(module, nn.RMSNorm):
                module.requires_grad_(False).bfloat16()
        head_size = shape.width // shape.heads
        frequencies = 10000 ** (-torch.arange(0, head_size, 2) / head_size)
        angles = torch.arange(shape.length)[:, None, None] * frequencies.repeat(2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.tokens(input_ids)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.head(self.norm(x))
