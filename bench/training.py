"""Times a training step of a 17M-parameter GPT-2 in gpipe and in eager PyTorch, on the same cores.

A step is forward, backward and AdamW in float32, on 8 sequences of 256 tokens. The two take turns
for several rounds, so that a drifting machine affects both alike, and their losses must agree.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from gpipe_reference import models
from gpipe_reference.tools import Program

LEARNING_RATE = 1e-4
WARM_UP_STEPS = 2


def pytorch_steps(steps: int) -> tuple[list[float], list[float]]:
    workload = models.build(models.gpt2_bench)
    optimizer = torch.optim.AdamW(workload.module.parameters(), LEARNING_RATE, fused=True)
    losses, seconds = [], []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = workload.loss()
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    return losses, seconds


def measure_round(program: Program, data: Path, steps: int) -> tuple[float, float]:
    """Returns the median seconds a step of gpipe and of PyTorch."""
    log = program.train_log(data, steps=WARM_UP_STEPS + steps, lr=LEARNING_RATE, no_shuffle=True)
    losses, seconds = pytorch_steps(WARM_UP_STEPS + steps)
    np.testing.assert_allclose([line["loss"] for line in log], losses, rtol=2e-4)
    ours = [line["seconds"] for line in log]
    return statistics.median(ours[WARM_UP_STEPS:]), statistics.median(seconds[WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="timed steps a round")
    arguments = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(cores)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        workload = models.build(models.gpt2_bench)
        workload.export(folder / "gpt2.onnx", optimize=False)
        workload.save_data(folder / "data.npz")
        program = Program.compile(
            folder / "gpt2.onnx",
            folder / "gpt2",
            loss=workload.loss_name,
            batch=models.BATCH,
            stages=arguments.stages,
        )
        print(f"gpt2, {arguments.stages} stages, {cores} cores; seconds a step")
        print("round    gpipe  PyTorch eager  speed-up")
        ratios = []
        for number in range(1, arguments.rounds + 1):
            ours, theirs = measure_round(program, folder / "data.npz", arguments.steps)
            ratios.append(theirs / ours)
            print(f"{number:5}  {ours:7.3f}  {theirs:13.3f}  {ratios[-1]:7.2f}x", flush=True)
    print(
        f"The losses agree. gpipe is {statistics.median(ratios):.2f} times as fast as eager "
        f"PyTorch {torch.__version__} ({min(ratios):.2f} to {max(ratios):.2f})."
    )


if __name__ == "__main__":
    main()
