"""Times jobs at their usual size and at ten times that, with their peak memory.

./dev python bench/growth.py
"""

import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from gpipe_reference import growth
from gpipe_reference.growth import Usage, measure
from gpipe_reference.tools import BIN, Program, read_log


def replicas(folder: Path, count: int) -> Usage:
    model, data = growth.write_mlp(folder, layers=3, samples=1000)
    program = Program.compile(model, folder / "program", loss="mse", stages=1, replicas=count)
    return measure(program.path, "train", data=data, steps=200)


def planned_replicas(folder: Path, count: int) -> Usage:
    model, _ = growth.write_mlp(folder, layers=3)
    return measure(
        BIN / "gpipe-compile",
        model,
        output=folder / "program",
        loss="mse",
        replicas=count,
        memory="1MiB",
    )


def layers(folder: Path, count: int) -> Usage:
    model, data = growth.write_mlp(folder, count)
    program = Program.compile(model, folder / "program", loss="mse")
    usage = measure(program.path, "train", data=data, steps=50, log=folder / "log")
    usage.seconds = statistics.median(line["seconds"] for line in read_log(folder / "log"))
    return usage


def export(folder: Path, megabytes: int) -> Usage:
    model, _ = growth.write_mlp(folder, layers=megabytes, width=500)
    weights = growth.write_doubled_weights(model, folder / "weights")
    return measure(BIN / "gpipe-export", model, weights, output=folder / "tuned.onnx")


def shards(folder: Path, count: int) -> Usage:
    model, data = growth.write_mlp(folder, layers=1)
    program = Program.compile(model, folder / "program", loss="mse", stages=1)
    return measure(
        program.path, "train", data=growth.write_shards(data, folder / "shards", count), epochs=1
    )


def recurrence(folder: Path, steps: int) -> Usage:
    model = growth.write_lstm(folder, steps)
    return measure(BIN / "gpipe-compile", model, output=folder / "program", loss="mse")


def copies(folder: Path, count: int) -> Usage:
    model, data = growth.write_mlp(folder, layers=4, width=256, samples=256)
    program = Program.compile(model, folder / "program", loss="mse", stages=1, batch=256)
    usages = growth.measure_copies(count, program.path, "train", data=data, steps=1000)
    return max(usages, key=lambda usage: usage.seconds)


JOBS: list[tuple[str, Callable[[Path, int], Usage], int, int]] = [
    ("200 steps, by CPU replicas", replicas, 8, 80),
    ("Compiling, by replicas", planned_replicas, 10_000, 100_000),
    ("A step of an MLP, by layers", layers, 300, 3000),
    ("Compiling an LSTM, by steps", recurrence, 400, 4000),
    ("Exporting, by megabytes", export, 100, 1000),
    ("An epoch, by shards", shards, 7000, 70_000),
    ("1,000 steps, by programs that share the cores", copies, 1, 2),
    ("The same", copies, 1, 10),
]


def main() -> None:
    print(
        f"On {len(os.sched_getaffinity(0))} cores.\n\n| Job | Sizes | Seconds | Growth | Peak MB |"
    )
    print("|---|---|---|--:|---|")
    for title, job, *sizes in JOBS:
        if sys.argv[1:] and job.__name__ not in sys.argv[1:]:
            continue
        results = []
        for size in sizes:
            with tempfile.TemporaryDirectory() as folder:
                results.append(job(Path(folder), size))
        usual, large = results
        print(
            f"| {title} | {sizes[0]:,} and {sizes[1]:,}",
            f"| {usual.seconds:.3g} and {large.seconds:.3g}",
            f"| {large.seconds / usual.seconds:.1f}",
            f"| {usual.peak_bytes / 1e6:.0f} and {large.peak_bytes / 1e6:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
