"""Trains one model in PyTorch, as a process of its own: python -m gpipe_kit.peer MODEL PEER ...

It compiles, prints `ready`, and waits for a line, which says that the GPU is its own. Only then
does it run anything, so that it tunes its kernels undisturbed. It logs each step's loss and seconds
as gpipe's programs do, and the most memory that its tensors have taken.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from itertools import cycle
from pathlib import Path

import torch
import torch._dynamo
import torch._functorch.config
from torch import Tensor
from torch.nn import functional

from gpipe_kit import models

PEERS = ["eager", "compile", "reduce-overhead", "max-autotune"]
# The last takes many minutes for a large model.
DEFAULT_PEERS = PEERS[:-1]


class Trainer:
    """Its batches stay on the device, which spares it the upload that gpipe's step has."""

    def __init__(self, workload: models.Workload, peer: str, device: str) -> None:
        self.device, self.module = device, workload.module
        inputs, labels = workload.inputs.to(device), workload.labels.to(device)
        if inputs.dim() == 4:
            self.module.to(memory_format=torch.channels_last)
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        # Views would differ in their offsets, for which the model is compiled again.
        parts = ([x.clone() for x in whole.split(workload.batch)] for whole in (inputs, labels))
        self.batches = cycle(list(zip(*parts, strict=True)))
        trained = [x for x in self.module.parameters() if x.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, workload.learning_rate, fused=True)
        self.forward = self.loss
        if peer != "eager":
            # A rehearsal traces the model, and spares the minutes that generating code takes.
            mode = None if peer == "compile" else peer
            options = {"mode": mode} if device == "cuda" else {"backend": "aot_eager"}
            self.forward = torch.compile(self.loss, fullgraph=True, **options)

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.module(inputs).flatten(end_dim=-2), labels.flatten())

    def step(self) -> float:
        self.optimizer.zero_grad()
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(self.device, torch.bfloat16):
            loss = self.forward(*next(self.batches))
        loss.backward()
        self.optimizer.step()
        return float(loss.item())


def wait_for_turn() -> None:
    print("ready", flush=True)
    if not sys.stdin.readline():
        os._exit(0)


def wait_without_weights(module: torch.nn.Module, build: Callable[[], models.Workload]) -> None:
    """The weights of all peers would not fit one GPU beside a step."""
    sizes = [(x.untyped_storage(), x.untyped_storage().nbytes()) for x in module.parameters()]
    for storage, _ in sizes:
        storage.resize_(0)
    torch.cuda.empty_cache()
    wait_for_turn()
    for storage, size in sizes:
        storage.resize_(size)
    for own, fresh in zip(module.parameters(), build().module.parameters(), strict=True):
        own.data.copy_(fresh.data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models.MODELS)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--emulated", action="store_true")
    arguments = parser.parse_args()

    device = "cpu" if arguments.emulated else "cuda"
    build = partial(models.build, arguments.model, arguments.emulated, device)
    torch.backends.cudnn.benchmark = True
    torch._functorch.config.force_non_lazy_backward_lowering = True
    if arguments.peer == "eager":
        wait_for_turn()
    trainer = Trainer(build(), arguments.peer, device)
    wait_once = cache(partial(wait_without_weights, trainer.module, build))
    torch._dynamo.on_compile_end(lambda _: wait_once())

    lines = []
    for step in range(1, arguments.steps + 1):
        start = time.perf_counter()
        lines.append({"step": step, "loss": trainer.step(), "seconds": time.perf_counter() - start})
        if device == "cuda" and step == 1:  # Which has tuned its kernels on buffers of its own.
            torch.cuda.reset_peak_memory_stats()
    lines[-1]["peak_bytes"] = torch.cuda.max_memory_allocated() if device == "cuda" else 0
    arguments.log.write_text("".join(json.dumps(line) + "\n" for line in lines))
    os._exit(0)  # Tearing PyTorch down takes seconds, while the next in line waits.


if __name__ == "__main__":
    main()
