"""Real architectures with random weights, each with a batch of data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torchvision
import transformers
from torch import Tensor, nn
from torch.nn import functional

BATCH = 8


@dataclass
class Workload:
    """A model in evaluation mode, and a batch. Float labels mean the mse loss."""

    module: nn.Module
    inputs: dict[str, Tensor]
    labels: Tensor

    @property
    def loss_name(self) -> str:
        return "mse" if self.labels.is_floating_point() else "cross-entropy"

    def output(self) -> Tensor:
        return self.module(*self.inputs.values())

    def loss(self) -> Tensor:
        if self.loss_name == "mse":
            return functional.mse_loss(self.output(), self.labels)
        return functional.cross_entropy(self.output().flatten(end_dim=-2), self.labels.flatten())

    def save_data(self, path: Path) -> None:
        arrays = {**self.inputs, "labels": self.labels}
        np.savez(path, **{name: tensor.numpy() for name, tensor in arrays.items()})

    def export(self, path: Path, optimize: bool) -> None:
        """Unoptimised, the file's tensors are the module's own parameters, under their names."""
        torch.onnx.export(
            self.module,
            tuple(self.inputs.values()),
            path,
            input_names=list(self.inputs),
            output_names=["output"],
            dynamic_shapes=[{0: "batch"} for _ in self.inputs],
            optimize=optimize,
            verbose=False,
        )


class LanguageModel(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        return self.inner(input_ids=input_ids, attention_mask=attention_mask).logits


class SkipNet(nn.Module):
    """A small U-Net, whose first layer's output crosses every cut."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())
        self.middle = nn.Sequential(
            nn.AvgPool2d(2),
            nn.Conv2d(8, 16, 3, padding=2, dilation=2, groups=2),
            nn.LeakyReLU(),
            nn.ConvTranspose2d(16, 8, 2, stride=2),
        )
        self.last = nn.Conv2d(16, 2, 1)

    def forward(self, image: Tensor) -> Tensor:
        skip = self.first(image)
        return self.last(torch.cat([skip, self.middle(skip)], dim=1))


def text_workload(inner: nn.Module, length: int, masked: bool, whole: bool = False) -> Workload:
    """Sequences end at different places, so micro-batches have different numbers of labels. Those
    that are timed are `whole`, so that gpipe skips nothing that its peers compute."""
    tokens = torch.randint(inner.config.vocab_size, (BATCH, length))
    padding = torch.arange(length) >= torch.randint(
        length if whole else length // 2, length + 1, (BATCH, 1)
    )
    inputs = {"input_ids": tokens} | ({"attention_mask": (~padding).long()} if masked else {})
    return Workload(LanguageModel(inner), inputs, tokens.roll(-1, 1).masked_fill(padding, -100))


def gpt2_of_size(width: int, layers: int, heads: int, vocabulary: int) -> nn.Module:
    config = transformers.GPT2Config(
        vocab_size=vocabulary,
        n_positions=256,
        n_embd=width,
        n_layer=layers,
        n_head=heads,
        use_cache=False,
        bos_token_id=None,
        eos_token_id=None,
    )
    return transformers.GPT2LMHeadModel(config)


def gpt2() -> Workload:
    return text_workload(gpt2_of_size(48, 3, 4, 203), length=20, masked=True)


def gpt2_bench() -> Workload:
    """Without a mask, which lets PyTorch use its fastest attention."""
    return text_workload(gpt2_of_size(384, 8, 6, 8192), length=256, masked=False, whole=True)


def bert() -> Workload:
    config = transformers.BertConfig(
        vocab_size=203,
        hidden_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=100,
        pad_token_id=None,  # ONNX cannot say that this row of the embedding does not train.
    )
    return text_workload(transformers.BertForMaskedLM(config), length=20, masked=True)


def resnet() -> Workload:
    module = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 7)
    images = torch.randn(BATCH, 3, 40, 40)
    with torch.no_grad():
        for _ in range(20):  # Brings the running statistics near those of the data.
            module(images)
    return Workload(module, {"image": images}, torch.randint(7, (BATCH,)))


def skipnet() -> Workload:
    images = torch.randn(BATCH, 3, 12, 20)
    return Workload(SkipNet(), {"image": images}, torch.randn(BATCH, 2, 12, 20))


def wide() -> Workload:
    """Tensors large enough for the kernels of large models, and every depthwise window."""
    layers: list[nn.Module] = [nn.Conv2d(3, 32, 1)]
    for size, stride in [(7, 1), (3, 1), (5, 1), (3, 2), (5, 2)]:
        layers += [nn.Conv2d(32, 32, size, stride, size // 2, groups=32), nn.GELU()]
    layers += [nn.Flatten(2), nn.Linear(16 * 16, 8), nn.Flatten(1), nn.Unflatten(1, (128, 2))]
    layers += [nn.Linear(2, 1024), nn.LayerNorm(1024), nn.Tanh(), nn.Linear(1024, 1)]
    images = torch.randn(BATCH, 3, 64, 64)
    return Workload(nn.Sequential(*layers), {"image": images}, torch.randn(BATCH, 128, 1))


class Experts(nn.Module):
    """Top-2 routing, with experts of several tiles, after a running sum over the tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.router = nn.Linear(8, 72), nn.Linear(72, 6)
        self.up = nn.Parameter(torch.randn(6, 72, 136) / 8)
        self.down = nn.Parameter(torch.randn(6, 136, 8) / 12)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first(x).cumsum(1).tanh()
        weights, chosen = self.router(hidden).softmax(-1).topk(2)
        rows = hidden[:, :, None, None].expand(-1, -1, 2, 1, -1)
        rows = (rows @ self.up[chosen]).tanh() @ self.down[chosen]
        return (rows[:, :, :, 0] * weights[..., None]).sum(2)


def experts() -> Workload:
    return Workload(Experts(), {"x": torch.randn(BATCH, 40, 8)}, torch.randn(BATCH, 40, 8))


def build(make: Callable[[], Workload]) -> Workload:
    torch.manual_seed(0)
    workload = make()
    workload.module.eval()
    # An exporter would merge parameters that start out equal, such as biases of zero.
    for parameter in workload.module.parameters():
        parameter.data += torch.randn_like(parameter) / 100
    return workload
