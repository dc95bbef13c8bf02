"""How a decoder's memory grows with its length and its vocabulary.

The model is a small Llama from Transformers, with a mask and attention dropout. It trains on one
sample, without recomputation. Peaks are the plans', and up to 32,768 tokens also a CPU step's.
"""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import gpipe
from gpipe_reference import growth, uneven
from gpipe_reference.tools import BIN, Program, run

PLAN = {"loss": "causal-lm", "batch": 1, "stages": 1, "recompute": "never"}
DEVICES = [{"devices": "1xcpu"}, {"devices": "1xH100", "precision": "bf16"}]


def export(folder: Path, length: int, **sizes: int) -> Path:
    module = uneven.MODELS["llama"](attention_dropout=0.1, max_position_embeddings=length, **sizes)
    data = uneven.tokens([length], length)
    np.savez(folder / "data.npz", **{name: x.numpy() for name, x in data.items()})
    gpipe.export(module.train(), data, folder / "model.onnx", loss="causal-lm")
    return folder / "model.onnx"


def planned_peak(model: Path, device: dict[str, Any]) -> int:
    plan = model.with_name("plan.json")
    run(BIN / "gpipe-plan", model, plan=plan, **PLAN | device)
    return int(json.loads(plan.read_text())["stages"][0]["peak_bytes"])


def peaks(folder: Path, length: int, **sizes: int) -> list[int]:
    model = export(folder, length, **sizes)
    found = [planned_peak(model, device) for device in DEVICES]
    if length <= 32768:
        program = Program.compile(model, folder / "program", **PLAN)
        found.append(
            growth.measure(program.path, "train", data=folder / "data.npz", steps=1).peak_bytes
        )
    return found


def main() -> None:
    print("| Tokens | Words | Planned for the CPU | For an H100, in bf16 | Measured on the CPU |")
    with tempfile.TemporaryDirectory() as folder:
        for length, words in [
            (2048, 300),
            (8192, 300),
            (32768, 300),
            (131072, 300),
            (8192, 131072),
        ]:
            found = peaks(Path(folder), length, vocab_size=words)
            print(
                f"| {length:,} | {words:,} |", *(f"{x / 1e6:,.0f} MB |" for x in found), flush=True
            )


if __name__ == "__main__":
    main()
