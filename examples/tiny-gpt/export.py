"""Writes tiny-gpt.onnx, an untrained GPT over bytes: ./dev python examples/tiny-gpt/export.py."""

from __future__ import annotations

from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

BYTES, CONTEXT, WIDTH, HEADS, LAYERS = 256, 64, 64, 4, 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend_norm, self.feed_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attend_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(
            heads[0], heads[1], heads[2], is_causal=True
        )
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.feed(self.feed_norm(x))


class TinyGpt(nn.Module):
    """Its output layer is the embedding, so the first and the last stage share that weight."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(BYTES, WIDTH) / 20)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH) / 20)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        x = nn.functional.embedding(tokens, self.table) + self.positions
        return self.blocks(x) @ self.table.T


def main() -> None:
    torch.manual_seed(0)
    exported = torch.onnx.export(
        TinyGpt().eval(),
        (torch.zeros(2, CONTEXT, dtype=torch.int64),),
        input_names=["tokens"],
        output_names=["logits"],
        dynamic_shapes=[{0: "batch"}],
        optimize=False,  # Optimising would merge equal weights, and copy the shared one.
    )
    model = exported.model_proto
    # Stack traces would put the exporting machine's paths in the file.
    del model.graph.metadata_props[:]
    for node in model.graph.node:
        del node.metadata_props[:]
    onnx.save(model, Path(__file__).with_name("tiny-gpt.onnx"))


if __name__ == "__main__":
    main()
