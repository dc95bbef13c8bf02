"""The jobs that are timed. They need only PyTorch. Weights and images come from a seed."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpipe_kit.language_models import Gpt2, Llama, LlamaShape
from gpipe_kit.vision_models import Vit, convnext, resnet

IGNORED = -100
# A model learns a single batch by heart, and a loss near 0 cannot be compared.
BATCHES_OF_TEXT = 10


@dataclass
class Workload:
    """A model, and the samples that its steps go through in order, which are on the host."""

    module: nn.Module
    inputs: Tensor
    labels: Tensor
    batch: int
    # Moves the loss clearly in ten steps of AdamW, and keeps its path smooth.
    learning_rate: float

    def arrays(self) -> dict[str, Any]:
        """The samples, as a data file has them."""
        inputs, labels = self.inputs.numpy(), self.labels.numpy()
        if self.inputs.is_floating_point():
            return {"input": inputs, "labels": labels}
        # The mask only tells the planner the lengths.
        return {"input_ids": inputs, "labels": labels, "attention_mask": labels != IGNORED}


def words(vocabulary: int, samples: int, length: int) -> Tensor:
    """Python's manual, with each word or run of signs hashed to a token."""
    found = re.findall(r"\w+|[^\w\s]+", " ".join(topics.values()))[: samples * length]
    tokens = np.array([zlib.crc32(word.encode()) % vocabulary for word in found])
    return torch.from_numpy(np.resize(tokens, (samples, length)))


def text(module: nn.Module, vocabulary: int, lengths: list[int]) -> Workload:
    """Samples are padded to the longest."""
    for parameter in module.parameters():
        if parameter.dim() > 1:
            nn.init.normal_(parameter, std=0.02)
    tokens = words(vocabulary, BATCHES_OF_TEXT * len(lengths), max(lengths) + 1)
    labels = tokens[:, 1:].clone()
    for sample, length in zip(labels, BATCHES_OF_TEXT * lengths, strict=True):
        sample[length:] = IGNORED
    return Workload(module, tokens[:, :-1].clone(), labels, len(lengths), 1e-4)


def gpt2(width: int, layers: int, heads: int, vocabulary: int, length: int) -> Workload:
    return text(Gpt2(width, layers, heads, vocabulary, length), vocabulary, [length] * 8)


def llama(shape: LlamaShape, batch: int) -> Workload:
    return text(Llama(shape), shape.vocabulary, [shape.length] * batch)


def lora(shape: LlamaShape) -> Workload:
    """Half of the batch is padding."""
    lengths = [shape.length * sixteenths // 16 for sixteenths in (16, 8, 5, 3)]
    return replace(text(Llama(shape), shape.vocabulary, lengths), learning_rate=1e-5)


def images(module: nn.Module, batch: int, side: int) -> Workload:
    pixels = torch.randn(batch, 3, side, side, device="cpu")
    return Workload(module, pixels, torch.randint(10, (batch,), device="cpu"), batch, 1e-5)


LLAMA_1B = LlamaShape(2048, 16, 32, 8, 8192, 128_256, 4096, is_tied=True)
LLAMA_8B = LlamaShape(4096, 32, 32, 8, 14_336, 128_256, 2048, adapter_rank=16)
TINY_LLAMA = LlamaShape(48, 1, 6, 2, 128, 64, 16)

# Each at full size, and small enough for the emulator.
MODELS: dict[str, tuple[Callable[[], Workload], Callable[[], Workload]]] = {
    "gpt2": (lambda: gpt2(384, 8, 6, 8192, 256), lambda: gpt2(32, 1, 2, 64, 8)),
    "llama": (
        lambda: llama(LlamaShape(384, 8, 6, 2, 1024, 8192, 256), 8),
        lambda: llama(TINY_LLAMA, 8),
    ),
    "gpt2-124m": (lambda: gpt2(768, 12, 12, 50304, 1024), lambda: gpt2(16, 2, 1, 40, 16)),
    "llama-1b": (lambda: llama(LLAMA_1B, 4), lambda: llama(replace(TINY_LLAMA, is_tied=True), 2)),
    "lora-8b": (lambda: lora(LLAMA_8B), lambda: lora(replace(TINY_LLAMA, adapter_rank=8))),
    "layers-8b": (
        lambda: llama(replace(LLAMA_8B, layers=4, vocabulary=8192, adapter_rank=0), 4),
        lambda: llama(replace(TINY_LLAMA, layers=2), 4),
    ),
    "vit-l": (
        lambda: images(Vit(1024, 24, 16, 224, 1000), 128, 224),
        lambda: images(Vit(16, 1, 2, 32, 10), 4, 32),
    ),
    "resnet-50": (
        lambda: images(resnet(64, [3, 4, 6, 3], 1000), 256, 224),
        lambda: images(resnet(4, [1, 1], 10), 8, 16),
    ),
    "convnext-t": (
        lambda: images(convnext(96, [3, 3, 9, 3], 1000), 256, 224),
        lambda: images(convnext(8, [1, 1], 10), 4, 16),
    ),
}


FP8_MODELS = ["llama-1b", "layers-8b"]


def build(name: str, small: bool, device: str) -> Workload:
    """The same in each process, for one kind of device."""
    torch.manual_seed(0)
    with torch.device(device):
        return MODELS[name][small]()
