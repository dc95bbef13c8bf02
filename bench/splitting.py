"""Measures tensor parallelism on two CPU cores, and plans the jobs that need split ops.

The plans' figures are predictions, all but the time to plan."""

from __future__ import annotations

import json
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpipe_reference import bench_models, models
from gpipe_reference.llama import SHAPES, write_llama
from gpipe_reference.tools import BIN, Program, run
from gpipe_reference.turns import Turns

# The Llama, its tokens, the H100s and the batch.
JOBS = [("405B", 8192, 512, 256), ("70B", 131_072, 64, 8), ("70B", 8192, 64, 16)]


def time_two_ranks(folder: Path) -> None:
    workload, model, data = models.build(bench_models.llama), folder / "m.onnx", folder / "d.npz"
    workload.export(model, optimize=False)
    workload.save_data(data)
    options = {"loss": workload.loss_name, "batch": 1, "stages": 1}
    rivals = {}
    for name, ranks in [("one", 1), ("two", 2)]:
        program = Program.compile(model, folder / name, tensor_parallel=ranks, **options)
        rivals[name] = partial(program.train_log, data, steps=24, threads=1)
    turns = Turns.take(rivals, rounds=7, warm_up=8)
    print(f"Tensor parallel 2 over one rank of one thread: {turns.speed_up('two', over='one')}")


def plan_jobs(folder: Path) -> None:
    print("| Llama | Tokens | H100s | Batch | Mesh | Tokens a second a GPU | Planned in |")
    for size, length, devices, batch in JOBS:
        model = write_llama(folder / "llama.onnx", replace(SHAPES[size], length=length))
        options = {"loss": "cross-entropy", "precision": "bf16", "plan": folder / "plan.json"}
        start = time.perf_counter()
        run(BIN / "gpipe-plan", model, devices=f"{devices}xH100", batch=batch, **options)
        seconds, plan = time.perf_counter() - start, json.loads((folder / "plan.json").read_text())
        mesh = [len(plan["stages"]), plan["replicas"]]
        mesh += [plan["tensor_parallel"], plan["context_parallel"]]
        sharded = [x for x in ["weights", "optimizer"] if plan.get(f"shard_{x}")]
        print(
            f"| {size} | {length:,} | {devices} | {batch} | {', '.join(map(str, mesh + sharded))} "
            f"| {plan['tokens_per_second'] / devices:,.0f} | {seconds:.0f} s |",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        time_two_ranks(Path(name))
        plan_jobs(Path(name))
