"""Times a step of greedy decoding in plain PyTorch: a static cache, and on a GPU one CUDA graph."""

from __future__ import annotations

import statistics
import time

import torch
from torch import Tensor
from torch.nn import functional

from gpipe_kit.language_models import Llama, LlamaShape


def lengths_of(shape: LlamaShape) -> tuple[int, int]:
    """Of a prompt, and of what follows it."""
    return shape.length // 8, max(shape.length // 32, 4)


def decode(module: Llama, tokens: Tensor, caches: Tensor) -> Tensor:
    """The new key is each cache's last, so attention needs no mask."""
    position = caches.shape[-2] - 1
    x, cos, sin = module.tokens(tokens), module.cos[position], module.sin[position]
    for block, (keys, values) in zip(module.blocks, caches, strict=True):
        y = block.attention_norm(x)
        query, key = (block.rotate(z(y), cos, sin) for z in (block.query, block.key))
        query, key, value = (
            z.unflatten(-1, (-1, block.head_size)).transpose(1, 2)
            for z in (query, key, block.value(y))
        )
        keys[:, :, position:], values[:, :, position:] = key, value
        mixed = functional.scaled_dot_product_attention(query, keys, values, enable_gqa=True)
        x = x + block.project(mixed.transpose(1, 2).flatten(2))
        y = block.mlp_norm(x)
        x = x + block.down(functional.silu(block.gate(y)) * block.up(y))
    return module.head(module.norm(x)).argmax(-1)


@torch.inference_mode()  # type: ignore[untyped-decorator]
def step_ms(shape: LlamaShape, requests: int, device: str) -> float:
    """At the mean length of the timed requests. Each step's tokens are read on the host."""
    prompt, count = lengths_of(shape)
    with torch.device(device):
        module, tokens = Llama(shape).bfloat16(), torch.zeros(requests, 1, dtype=torch.long)
        sizes = (requests, shape.key_heads, prompt + count // 2, shape.width // shape.heads)
        caches = torch.zeros(shape.layers, 2, *sizes, dtype=torch.bfloat16)

    def step() -> None:
        tokens.copy_(decode(module, tokens, caches))

    step()
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
    times = []
    for _ in range(count):
        start = time.perf_counter()
        graph.replay() if device == "cuda" else step()
        tokens.tolist()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)
