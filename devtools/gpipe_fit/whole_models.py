"""Predicts eager PyTorch's runs of whole models, as the sum of their ONNX nodes' launches."""

import csv
import functools
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gpipe_fit import exports, timings
from gpipe_fit.errors import Outcome
from gpipe_fit.model import Array
from gpipe_reference.tools import BIN, run

# What eager PyTorch does too: nothing is fused across nodes, and nothing is computed twice.
SIMPLIFY = ["--nn-lower-modes", "--canonicalize", "--cse", "--nn-recognize"]
TRAIN = ["--nn-attach-loss=loss=mse", "--nn-autodiff", "--nn-apply-optimizer=optimizer=sgd"]
LOWER = ["--nn-decompose", "--cse", "--nn-legalize-views", "--nn-fuse=per-node"]


@functools.cache
def launches_of(model: Path, batch: int, trains: bool, gpus: str) -> list[timings.Row]:
    # The locations are the nodes' names, which keep their kernels apart.
    flags = ["--import-onnx", "--mlir-print-debuginfo", *(["--for-training"] if trains else [])]
    imported = run(BIN / "gpipe-translate", model, *flags, micro_batch_size=batch)
    passes = [*SIMPLIFY, *(TRAIN if trains else []), *LOWER, f"--pipe-print-costs=devices={gpus}"]
    command = [str(BIN / "gpipe-opt"), *passes]
    table = subprocess.run(command, input=imported, capture_output=True, text=True, check=True)
    return [
        launch
        for launch in csv.DictReader(table.stderr.splitlines(), delimiter="\t")
        if launch["program"] == ("train" if trains else "infer") and launch["phase"] != "update"
    ]


def predict(row: timings.Row, sheets: dict[str, timings.Row], folder: Path, work: Path) -> Array:
    """The model's time and the roofline's, extended to all layers from two shallow exports."""
    config = folder / "model_configs" / f"{row['model']}.json"
    trains, gpu = row["mode"] == "train", row["gpu"]
    pretrains = trains and row["arch"] == "bert"
    period = exports.period_of(json.loads(config.read_text()))

    def time_with(layers: int) -> Array:
        path = work / f"{row['model']}-{layers}-{row['seq']}{'-pretraining' * pretrains}.onnx"
        if not path.exists():
            exports.export(config, layers, pretrains, int(row["seq"]), path)
        launches = launches_of(path, int(row["batch"]), trains, ",".join(sheets))
        columns = [[float(launch[key]) for key in (gpu, "flops", "bytes")] for launch in launches]
        times, flops, moved = np.array(columns).T
        return np.array([times.sum(), timings.roofline_us(sheets[gpu], "f32", flops, moved).sum()])

    shallow, deeper = time_with(period), time_with(2 * period)
    return np.asarray(shallow + (deeper - shallow) * (int(row["layers"]) / period - 1))


def measure(folder: Path, work: Path) -> Iterator[Outcome]:
    """`work` keeps the exports from one call to the next."""
    work.mkdir(parents=True, exist_ok=True)
    sheets = timings.read_sheets(folder)
    for row in timings.read_rows(folder / "end_to_end.csv"):
        if row["option"] == "eager" and row["gpu"] in sheets:
            times = np.array([float(row["time_us"]), *predict(row, sheets, folder, work)])
            measured, predicted, roofline = times[:, None]
            yield Outcome("Whole models, all runs", "all", measured, predicted, roofline)
            for key in ("gpu", "model", "mode"):
                yield Outcome(f"Whole models, by {key}", row[key], measured, predicted, roofline)
