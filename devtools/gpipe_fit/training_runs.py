"""Plans published training runs with their own layouts, and compares the steps."""

from __future__ import annotations

import csv
import json
import re
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from pathlib import Path

from gpipe_reference.llama import Shape, write_llama
from gpipe_reference.tools import BIN, run

Run = dict[str, str]

SWEEPS = "ultrascale-playbook"


def shape_of(row: Run) -> Shape:
    sizes = (int(row[x]) for x in ["layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "seq"])
    layers, width, heads, key_heads, hidden, vocabulary, length = sizes
    is_gpt, is_tied = row["family"] != "llama", row["tied"] == "yes"
    return Shape(
        layers, width, heads, key_heads, hidden, vocabulary, length, is_gpt=is_gpt, is_tied=is_tied
    )


def cuts_of(row: Run) -> list[str]:
    """Whole layers, as evenly as the last stage's leave them. The sweeps' cuts are not known."""
    layers, stages = int(row["layers"]), int(row["pp"])
    if row["source"] == SWEEPS or stages == 1:
        return []
    last = re.search(r"last_stage_layers=(\d+)", row["note"])
    others = layers - (int(last[1]) if last else layers // stages)
    starts = (others * stage // (stages - 1) for stage in range(1, stages))
    return [f"/model/layers.{n}/*" if n < layers else "/model/norm/*" for n in starts]


def flags_of(row: Run) -> dict[str, object]:
    chunks = int(row["vpp"] or 1)
    flags: dict[str, object] = {
        "devices": f"{row['gpus']}x{row['gpu']}",
        # Other frameworks keep other values, so only the time is compared.
        "memory": "16TiB",
        "loss": "cross-entropy",
        "precision": "f16" if row["precision"] == "fp16" else "bf16",
        "stages": row["pp"],
        "replicas": row["dp"],
        "tensor_parallel": row["tp"],
        "context_parallel": row["cp"],
        "batch": row["global_batch"],
        "micro_batches": int(row["global_batch"]) // int(row["dp"]) // int(row["micro_batch"]),
        "schedule": "interleaved" if chunks > 1 else "1f1b",
        "chunks": chunks,
        "cut": cuts_of(row) if chunks == 1 else [],
        "recompute": "always" if row["recompute"] == "full" else "never",
    }
    if row["sharding"] != "none":
        flags["shard_weights" if row["sharding"] == "full" else "shard_optimizer"] = True
    if "amp_bf16" in row["note"]:
        flags["reduce_precision"] = "bf16"
    if re.search(r"method=(vocab|interlaced)", row["note"]):
        flags["split_vocabulary"] = True
    return flags


def predict(row: Run) -> float:
    """The predicted step over the measured one."""
    with tempfile.TemporaryDirectory() as name:
        model, plan = write_llama(Path(name, "model.onnx"), shape_of(row)), Path(name, "plan.json")
        run(BIN / "gpipe-plan", model, plan=plan, **flags_of(row))
        return float(json.loads(plan.read_text())["step_us"]) / 1e6 / float(row["step_seconds"])


def compare(
    file: Path, chooses: Callable[[Run], bool], columns: Sequence[str]
) -> dict[tuple[str, ...], list[tuple[Run, float]]]:
    """The chosen runs with their ratios, grouped by those columns."""
    with file.open(newline="") as lines:
        rows = [row for row in csv.DictReader(lines) if chooses(row)]
    groups = defaultdict(list)
    with ThreadPoolExecutor(cpu_count()) as pool:
        for row, ratio in zip(rows, pool.map(predict, rows), strict=True):
            groups[tuple(row[column] for column in columns)].append((row, ratio))
    return groups


def print_errors(file: Path) -> None:
    groups = compare(
        file, lambda row: row["grade"] == "A" and row["flash_attention"] == "yes", ["source", "gpu"]
    )
    groups["all",] = [pair for pairs in groups.values() for pair in pairs]
    for key, pairs in groups.items():
        errors = [ratio - 1 for _, ratio in pairs]
        print(
            f"{' '.join(key)}: {len(errors)} runs, mean error",
            f"{statistics.mean(map(abs, errors)):.1%}, bias {statistics.mean(errors):+.1%}",
        )


def print_rankings(file: Path) -> None:
    groups = compare(file, lambda row: row["source"] == SWEEPS, ["layers", "hidden", "gpus"])
    losses = []
    for key, pairs in groups.items():
        measured = [float(row["step_seconds"]) / int(row["global_batch"]) for row, _ in pairs]
        first = min(range(len(pairs)), key=lambda i: measured[i] * pairs[i][1])
        losses.append(measured[first] / min(measured) - 1)
        print("{} layers of {} on {} GPUs:".format(*key), f"{len(pairs)} runs, {losses[-1]:.1%}")
    print(f"The first in rank is behind the best by a median of {statistics.median(losses):.1%}")
