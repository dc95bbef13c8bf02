"""The models that are timed, in plain PyTorch, so that a GPU host needs nothing else."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

BATCH = 8


def attend(query: Tensor, key: Tensor, value: Tensor, head_size: int) -> Tensor:
    """Causal attention over tensors of [batch, position, heads * head_size]."""
    query, key, value = (
        x.unflatten(-1, (-1, head_size)).transpose(1, 2) for x in (query, key, value)
    )
    grouped = key.shape[1] != query.shape[1]
    mixed = functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, enable_gqa=grouped
    )
    return mixed.transpose(1, 2).flatten(2)


class Gpt2Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.width, self.head_size = width, width // heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.attention_norm(x)).split(self.width, -1)
        x = x + self.project(attend(query, key, value, self.head_size))
        return x + self.mlp(x)


class Gpt2(nn.Module):
    def __init__(self, width: int, layers: int, heads: int, vocabulary: int, length: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.empty(length, width))
        self.blocks = nn.Sequential(*(Gpt2Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(self.tokens(tokens) + self.positions)
        return functional.linear(self.norm(x), self.tokens.weight)


class LlamaBlock(nn.Module):
    def __init__(self, width: int, heads: int, key_heads: int) -> None:
        super().__init__()
        self.head_size, hidden = width // heads, width * 8 // 3
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.query, self.project = (nn.Linear(width, width, bias=False) for _ in range(2))
        narrow = key_heads * self.head_size
        self.key, self.value = (nn.Linear(width, narrow, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x, half = x.unflatten(-1, (-1, self.head_size)), self.head_size // 2
        return (x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin).flatten(2)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        y = self.attention_norm(x)
        query, key = self.rotate(self.query(y), cos, sin), self.rotate(self.key(y), cos, sin)
        x = x + self.project(attend(query, key, self.value(y), self.head_size))
        y = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


class Llama(nn.Module):
    def __init__(self, width: int, layers: int, heads: int, vocabulary: int, length: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(LlamaBlock(width, heads, heads // 3) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width, 1e-6), nn.Linear(width, vocabulary, bias=False)
        head_size = width // heads
        frequencies = 10000 ** (-torch.arange(0, head_size, 2) / head_size)
        angles = torch.arange(length)[:, None, None] * frequencies.repeat(2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.head(self.norm(x))


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs, momentum=1.0),
    )


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *(convolution(inputs, width, 1), nn.ReLU(inplace=True)),
            *(convolution(width, width, 3, stride), nn.ReLU(inplace=True)),
            convolution(width, 4 * width, 1),
        )
        same = inputs == 4 * width and stride == 1
        self.shortcut = nn.Identity() if same else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.branch(x) + self.shortcut(x), inplace=True)


def resnet(width: int, depths: list[int], classes: int) -> nn.Module:
    layers = [convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = width
    for level, depth in enumerate(depths):
        for index in range(depth):
            layers.append(Bottleneck(channels, width << level, 2 if level and not index else 1))
            channels = 4 * width << level
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)
    )


@dataclass
class Workload:
    """A model in evaluation mode, so batch norms use their running statistics, and a batch."""

    module: nn.Module
    inputs: Tensor
    labels: Tensor
    # Moves the loss clearly in ten steps of AdamW, and keeps its path smooth.
    learning_rate: float


def text(kind: type[nn.Module], *shape: int) -> Workload:
    """`shape` is the width, layers, heads, vocabulary and length."""
    module, (vocabulary, length) = kind(*shape), shape[-2:]
    for parameter in module.parameters():
        if parameter.dim() > 1:
            nn.init.normal_(parameter, std=0.02)
    tokens, labels = torch.randint(vocabulary, (2, BATCH, length))
    return Workload(module, tokens, labels, 1e-4)


def images(width: int, depths: list[int], side: int) -> Workload:
    classes, pixels = 10, torch.randn(BATCH, 3, side, side)
    module = resnet(width, depths, classes)
    with torch.no_grad():
        for block in module:
            # Weak branches, as in a trained network. Strong ones magnify every rounding.
            if isinstance(block, Bottleneck):
                block.branch[-1][-1].weight.fill_(0.2)
        module(pixels)  # Gives the batch norms their statistics.
    return Workload(module, pixels, torch.randint(classes, (BATCH,)), 1e-6)


# Each at full size, and small enough for the emulator.
MODELS: dict[str, tuple[Callable[[], Workload], Callable[[], Workload]]] = {
    "gpt2": (lambda: text(Gpt2, 384, 8, 6, 8192, 256), lambda: text(Gpt2, 32, 1, 2, 64, 8)),
    "llama": (lambda: text(Llama, 384, 8, 6, 8192, 256), lambda: text(Llama, 48, 1, 6, 64, 8)),
    "resnet": (lambda: images(64, [3, 4, 6, 3], 224), lambda: images(4, [1, 1], 16)),
    "gpt2-124m": (
        lambda: text(Gpt2, 768, 12, 12, 50304, 1024),
        lambda: text(Gpt2, 16, 2, 1, 40, 16),
    ),
}


def build(name: str, small: bool) -> Workload:
    torch.manual_seed(0)
    workload = MODELS[name][small]()
    workload.module.eval()
    # An exporter would merge parameters that start out equal, such as biases of zero.
    for parameter in workload.module.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) / 100
    return workload
