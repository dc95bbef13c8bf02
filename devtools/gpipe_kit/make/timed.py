"""Compiles the timed models without their weights, which the GPU's host draws from a seed."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from gpipe._call import Call
from gpipe._capture.batching import capture
from gpipe._writer import DataFile, Writer
from gpipe_kit import models
from gpipe_reference.tools import BIN, run


def write_without_weights(module: nn.Module, batch: Tensor, folder: Path) -> None:
    folder.mkdir()
    call = Call.of(module.float(), batch[:2], labels=None, loss=None)
    with (folder / "data").open("wb") as file:
        captured = capture(call, trains=True, batch=len(batch))
        Writer(call, captured, DataFile(folder / "data", file)).write(folder / "train.onnx")


def export_model(name: str, small: bool, folder: Path) -> None:
    workload = models.build(name, small, "meta")
    write_without_weights(workload.module, workload.inputs[: workload.batch], folder)
    first = {name: array[: workload.batch] for name, array in workload.arrays().items()}
    np.savez(folder / "example.npz", **first)


def emit_plan(export: Path, folder: Path, **options: object) -> dict[str, Any]:
    """Writes the program's sources, and returns its plan."""
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary:
        dump, plan = Path(temporary, "dump"), Path(temporary, "plan.json")
        run(BIN / "gpipe-plan", export / "train.onnx", dump_ir=dump, plan=plan, **options)
        for flag, source in [("--emit-host", "host.c"), ("--emit-cuda", "kernels.cu")]:
            run(BIN / "gpipe-translate", flag, max(dump.iterdir()), output=folder / source)
        planned: dict[str, Any] = json.loads(plan.read_text())
        return planned


def emit_model(export: Path, folder: Path, device: str, precision: str) -> dict[str, Any]:
    """Writes the program's sources, and returns its plan."""
    example = export / "example.npz"
    options = {"loss": "cross-entropy", "optimizer": "adamw", "precision": precision, "stages": 1}
    options |= {"batch": len(np.load(example)["labels"]), "devices": device, "example": example}
    return emit_plan(export, folder, **options)
