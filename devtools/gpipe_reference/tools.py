"""Runs gpipe's tools and compiled programs, as a user would."""

from __future__ import annotations

import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpipe_reference import tensors
from gpipe_reference.tensors import Arrays

ROOT = Path(__file__).resolve().parents[2]
BIN = ROOT / "build" / "bin"
TIME_LIMIT = 900


def configured(variable: str) -> str:
    """A value in the CMake cache of gpipe's own build. Empty if CMake found none."""
    cache = (BIN.parent / "CMakeCache.txt").read_text()
    found = re.search(rf"^{variable}:\w+=(.*)$", cache, re.MULTILINE)
    return found[1] if found and not found[1].endswith("NOTFOUND") else ""


def flags(**options: object) -> list[str]:
    """Spells `micro_batches=2` as `--micro-batches 2`, and `resume=True` as `--resume`. A list
    repeats its flag."""
    words = []
    for name, value in options.items():
        for item in value if isinstance(value, list) else [value]:
            words.append("--" + name.replace("_", "-"))
            if item is not True:
                words.append(str(item))
    return words


def attempt(*command: object, **options: object) -> subprocess.CompletedProcess[str]:
    words = [*map(str, command), *flags(**options)]
    return subprocess.run(words, capture_output=True, text=True, timeout=TIME_LIMIT)


def run(*command: object, **options: object) -> str:
    result = attempt(*command, **options)
    if result.returncode != 0:
        raise RuntimeError(f"{result.args} exited with {result.returncode}:\n{result.stderr}")
    return result.stdout


def read_log(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def checkpoint_weights(folder: Path) -> Arrays:
    index = json.loads((folder / "checkpoint.json").read_text())
    return tensors.load(folder / index["weights"])


@dataclass
class Program:
    path: Path

    @classmethod
    def compile(cls, model: Path, path: Path, **options: object) -> Program:
        run(BIN / "gpipe-compile", model, "-o", path, **{"target": "cpu", **options})
        return cls(path)

    def initial_weights(self) -> Arrays:
        return tensors.load(Path(f"{self.path}.weights"))

    def call(self, command: str, **options: object) -> str:
        return run(self.path, command, **options)

    def infer(self, data: Path, **options: object) -> Arrays:
        output = Path(f"{self.path}.npz")
        self.call("infer", data=data, output=output, **options)
        with np.load(output) as arrays:
            return dict(arrays)

    def generate(self, data: Path, **options: object) -> np.ndarray:
        output = Path(f"{self.path}.npz")
        self.call("generate", data=data, output=output, **options)
        with np.load(output) as arrays:
            tokens: np.ndarray = arrays["tokens"]
            return tokens

    def train_log(self, data: Path, **options: object) -> list[dict[str, Any]]:
        log = Path(f"{self.path}.jsonl")
        self.call("train", data=data, log=log, **options)
        return read_log(log)

    def train(self, data: Path, **options: object) -> list[float]:
        return [line["loss"] for line in self.train_log(data, **options)]

    def gradients(self, data: Path, **options: object) -> Arrays:
        """Reads them off one step of SGD, so long that the weights' own rounding is lost in it."""
        rate, folder = 2.0**20, Path(f"{self.path}.gradients")
        self.train(
            data, steps=1, lr=rate, no_shuffle=True, checkpoint=folder, overwrite=True, **options
        )
        before, after = self.initial_weights(), checkpoint_weights(folder)
        return {name: (before[name].astype(float) - after[name]) / rate for name in after}
