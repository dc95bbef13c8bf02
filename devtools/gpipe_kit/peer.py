"""Trains one model in PyTorch, as a process of its own: python -m gpipe_kit.peer MODEL PEER ...

It compiles, prints `ready`, and waits for a line, which says that the machine is quiet. Then it
trains from the initial weights, and logs each step's loss and seconds as gpipe's programs do.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from gpipe_kit import models

PEERS = ["eager", "compile", "reduce-overhead"]


class Trainer:
    def __init__(self, workload: models.Workload, peer: str, device: str) -> None:
        self.device, self.module = device, workload.module.to(device)
        self.batch = [workload.inputs, workload.labels]
        if workload.inputs.dim() == 4:
            self.module.to(memory_format=torch.channels_last)
            self.batch[0] = workload.inputs.contiguous(memory_format=torch.channels_last)
        if device == "cuda":
            self.batch = [tensor.pin_memory() for tensor in self.batch]
        self.optimizer = torch.optim.AdamW(
            self.module.parameters(), workload.learning_rate, fused=True
        )
        self.forward, self.replays_graphs = self.loss, peer == "reduce-overhead"
        if peer != "eager":
            # A rehearsal traces the model, and spares the minutes that generating code takes.
            mode = None if peer == "compile" else peer
            options = {"mode": mode} if device == "cuda" else {"backend": "aot_eager"}
            self.forward = torch.compile(self.loss, fullgraph=True, **options)

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.module(inputs).flatten(end_dim=-2), labels.flatten())

    def differentiate(self) -> Tensor:
        self.optimizer.zero_grad()
        if self.replays_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        inputs, labels = (tensor.to(self.device, non_blocking=True) for tensor in self.batch)
        with torch.autocast(self.device, torch.bfloat16):
            loss = self.forward(inputs, labels)
        loss.backward()
        return loss.detach()

    def step(self) -> float:
        loss = self.differentiate()
        self.optimizer.step()
        return float(loss.item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models.MODELS)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--emulated", action="store_true")
    arguments = parser.parse_args()

    torch.backends.cudnn.benchmark = True
    workload = models.build(arguments.model, small=arguments.emulated)
    trainer = Trainer(workload, arguments.peer, "cpu" if arguments.emulated else "cuda")
    if arguments.peer != "eager":
        trainer.differentiate().item()
        trainer.optimizer.zero_grad()
        torch.cuda.empty_cache()  # The other peers wait on the same GPU.
    print("ready", flush=True)
    if not sys.stdin.readline():
        return

    lines = []
    for step in range(1, arguments.steps + 1):
        start = time.perf_counter()
        lines.append({"step": step, "loss": trainer.step(), "seconds": time.perf_counter() - start})
    arguments.log.write_text("".join(json.dumps(line) + "\n" for line in lines))
    os._exit(0)  # Tearing PyTorch down takes seconds, while the next in line waits.


if __name__ == "__main__":
    main()
