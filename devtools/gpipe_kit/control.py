"""Trains a GEMM and cuDNN's attention in PyTorch: python control.py DEVICE KEY.

The key is that of a routine in a program's profile.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.nn import attention, functional


def main(device: str, key: str) -> None:
    fields = dict(word.split("=") for word in key.split()[1:])

    for depth in ["depth", "value_depth"]:  # cuDNN takes only multiples of 8.
        fields[depth] = str(-(-int(fields[depth]) // 8) * 8)

    def draw(*sizes: str) -> torch.Tensor:
        shape = [int(fields.get(size, 1)) for size in ["samples", *sizes]]
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    operands = [
        draw("heads", "queries", "depth").requires_grad_(),
        draw("key_heads", "keys", "depth").requires_grad_(),
        draw("key_heads", "keys", "value_depth").requires_grad_(),
    ]
    # PyTorch takes no causal flag beside a bias.
    options: dict[str, Any] = {"is_causal": "causal" in fields}
    if "biased" in fields:
        options = {"attn_mask": draw("", "queries", "keys")}
    options["enable_gqa"] = fields["heads"] != fields["key_heads"]
    backends = attention.SDPBackend
    with attention.sdpa_kernel(backends.CUDNN_ATTENTION if device == "cuda" else backends.MATH):
        output = functional.scaled_dot_product_attention(*operands, **options)
        output = output @ draw("value_depth", "value_depth")[0]
        output.backward(torch.randn_like(output))
    print("The gradients' sums:", *(x.grad.sum().item() for x in operands))


if __name__ == "__main__":
    main(*sys.argv[1:])
