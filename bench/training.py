"""Times a training step of a 17M-parameter GPT-2 in gpipe and in eager PyTorch, on the same cores.

A step is forward, backward and AdamW in float32, on 8 sequences of 256 tokens. The two take turns,
step by step, so that a machine whose speed drifts affects both alike, and their losses must agree.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from gpipe_reference import models
from gpipe_reference.tools import Program, flags

LEARNING_RATE = 1e-4
WARM_UP_STEPS = 2
# PyTorch's threads spin for 0.2 s after their last work.
SETTLING_SECONDS = 0.3

Steps = Generator[tuple[float, float], None, None]


def pytorch_steps(workload: models.Workload) -> Steps:
    """Yields each step's loss and seconds."""
    optimizer = torch.optim.AdamW(workload.module.parameters(), LEARNING_RATE, fused=True)
    while True:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = workload.loss()
        loss.backward()
        optimizer.step()
        yield loss.item(), time.perf_counter() - start


def gpipe_steps(program: Program, data: Path, steps: int) -> Steps:
    """Likewise. Between steps the program is stopped, so that it leaves the cores to PyTorch."""
    options = flags(data=data, steps=steps, lr=LEARNING_RATE, no_shuffle=True, log="/dev/stderr")
    with subprocess.Popen(
        [program.path, "train", *options], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as process:
        assert process.stderr is not None
        try:
            start = time.perf_counter()
            for line in process.stderr:
                process.send_signal(signal.SIGSTOP)
                yield json.loads(line)["loss"], time.perf_counter() - start
                time.sleep(SETTLING_SECONDS)
                start = time.perf_counter()
                process.send_signal(signal.SIGCONT)
        finally:
            process.kill()


def compare(ours: Steps, theirs: Steps, steps: int) -> list[float]:
    """Returns the speed-up of each step after the warm-up."""
    print("step    gpipe  PyTorch eager  speed-up")
    ratios = []
    for step in range(1 - WARM_UP_STEPS, steps + 1):
        (our_loss, our_seconds), (their_loss, their_seconds) = next(ours), next(theirs)
        np.testing.assert_allclose(our_loss, their_loss, rtol=2e-4)
        if step > 0:
            ratios.append(their_seconds / our_seconds)
            row = f"{step:4}  {our_seconds:7.3f}  {their_seconds:13.3f}  {ratios[-1]:7.2f}x"
            print(row, flush=True)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--steps", type=int, default=11, help="timed steps of each")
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
        total = WARM_UP_STEPS + arguments.steps
        with closing(gpipe_steps(program, folder / "data.npz", total)) as ours:
            ratios = compare(ours, pytorch_steps(workload), arguments.steps)
    print(
        f"The losses agree. gpipe is {statistics.median(ratios):.2f} times as fast as eager "
        f"PyTorch {torch.__version__} (median; {min(ratios):.2f} to {max(ratios):.2f})."
    )


if __name__ == "__main__":
    main()
