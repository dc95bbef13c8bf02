"""Measures how closely CPU programs keep to their planned memory, and how soon Ctrl-C stops them.

./dev python bench/runtime_limits.py CASES
"""

import argparse
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from gpipe_reference.cases import list_cases, read_facts
from gpipe_reference.tools import Program, flags

MB = 10**6


def start(program: Program, command: str, **options: object) -> subprocess.Popen[bytes]:
    words = [str(program.path), command, *flags(threads=1, **options)]
    return subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def memory_cells(program: Program, command: str, **options: object) -> list[str]:
    """The ranks' planned peaks and allocations, and the process's peak resident memory."""
    profile = program.path.with_name("profile.json")
    _, status, usage = os.wait4(start(program, command, profile=profile, **options).pid, 0)
    if status != 0:
        raise RuntimeError(f"{program.path} {command} failed")
    ranks = json.loads(profile.read_text())["memory"]
    sums = [sum(rank[key] for rank in ranks) for key in ("peak_bytes", "allocated_bytes")]
    return [f"{size / MB:.0f}" for size in [*sums, usage.ru_maxrss * 1024]]


def seconds_to_stop(program: Program, delay: float, **options: object) -> float:
    """From a signal, sent `delay` seconds after the first step, to the exit."""
    log = program.path.with_name("log.jsonl")
    log.write_text("")
    process = start(program, "train", steps=10**6, log=log, **options)
    while process.poll() is None and not log.read_text():
        time.sleep(0.01)
    time.sleep(delay)
    sent = time.perf_counter()
    process.send_signal(signal.SIGINT)
    if process.wait() != 128 + signal.SIGINT:
        raise RuntimeError(f"{program.path} did not stop cleanly")
    return time.perf_counter() - sent


def measure(case: Path, folder: Path, options: dict[str, object]) -> None:
    data, saved = case / "data.npz", folder / "saved"
    loss = read_facts(case)["loss"]
    program = Program.compile(
        case / "train.onnx", folder / "program", example=data, loss=loss, **options
    )
    cells = memory_cells(program, "train", data=data, steps=1, checkpoint=saved)
    cells += memory_cells(program, "infer", data=data, weights=saved, output=folder / "out.npz")
    for saving in ({}, {"checkpoint": saved, "overwrite": True}):
        worst = max(seconds_to_stop(program, delay, data=data, **saving) for delay in (0.1, 0.5))
        cells.append(f"{worst:.2f}")
    print("|", " | ".join([case.name, *cells]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, help="a folder of exported cases")
    parser.add_argument("--stages", type=int, default=2)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--micro-batches", type=int, default=4)
    options = vars(parser.parse_args())
    cases = options.pop("cases")
    sizes = "planned MB | allocated | resident"
    print(f"| Model | Training: {sizes} | Inference: {sizes} | Stops in, s | With a checkpoint |")
    print("|---" * 9 + "|")
    for name in list_cases(cases):
        with tempfile.TemporaryDirectory() as folder:
            measure(cases / name, Path(folder), options)


if __name__ == "__main__":
    main()
