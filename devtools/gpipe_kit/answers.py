"""What a case's program must compute, in a form that stays small, and how close it must come."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpipe_kit.report import Failure
from gpipe_reference import tensors
from gpipe_reference.tensors import Arrays

OUTPUT_TOLERANCE, LOSS_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 2e-4, 0.01
MIXED_PRECISION_TOLERANCE = 0.02
SKETCH_SIZE = 256


def sketch(array: np.ndarray) -> np.ndarray:
    """Sums the elements, with seeded signs, into 256 numbers. It is linear and keeps lengths to
    about 4%, so two sketches differ by as much as their arrays do."""
    padded = np.pad(array.ravel(), (0, -array.size % SKETCH_SIZE)).reshape(-1, SKETCH_SIZE)
    # Unlike default_rng, RandomState gives the same numbers in every version of NumPy.
    signs = 2 * np.random.RandomState(0).randint(2, size=padded.shape, dtype=np.int8) - 1
    sums: np.ndarray = (padded * signs).sum(0, dtype=np.float64)
    return sums


def within(error: float, tolerance: float, what: str) -> str:
    summary = f"{what} {error:.1e} (limit {tolerance:g})"
    if not error <= tolerance:
        raise Failure(summary)
    return summary


def compare_losses(actual: list[float], expected: list[float], tolerance: float) -> str:
    errors = [abs(ours / theirs - 1) for ours, theirs in zip(actual, expected, strict=True)]
    try:
        return within(float(np.max(errors)), tolerance, "losses off by")
    except Failure as failure:
        raise Failure(f"{failure}\n{actual}, not {expected}") from None


@dataclass
class Answers:
    """`sketches` has the first step's gradients, under the names that the program stores."""

    source: str
    lr: float
    losses: list[float]
    output: Arrays
    sketches: Arrays

    def save(self, folder: Path) -> None:
        facts = {"source": self.source, "lr": self.lr, "losses": self.losses}
        (folder / "answers.json").write_text(json.dumps(facts))
        tensors.save(self.output, folder / "output.safetensors")
        sketches: Arrays = {name: array.astype(np.float32) for name, array in self.sketches.items()}
        tensors.save(sketches, folder / "sketches.safetensors")

    @classmethod
    def load(cls, folder: Path) -> Answers:
        return cls(
            **json.loads((folder / "answers.json").read_text()),
            output=tensors.load(folder / "output.safetensors"),
            sketches=tensors.load(folder / "sketches.safetensors"),
        )

    def compare_output(self, actual: Arrays) -> str:
        errors = []
        for name, array in self.output.items():
            if actual[name].shape != array.shape:
                raise Failure(f"{name} has the shape {actual[name].shape}, not {array.shape}")
            errors.append(np.abs(actual[name] - array).max() / np.abs(array).max())
        return within(float(np.max(errors)), OUTPUT_TOLERANCE, "output off by")

    def compare_gradients(self, actual: Arrays) -> str:
        for name in actual.keys() - self.sketches.keys():
            if actual[name].any():
                raise Failure(f"{name} must not train")
        norms = {name: np.linalg.norm(array) for name, array in self.sketches.items()}
        # Some gradients, such as that of a key's bias, are zero but for rounding.
        floor = 1e-6 * max(norms.values()) / GRADIENT_TOLERANCE
        errors = {
            name: float(np.linalg.norm(sketch(actual[name]) - array) / (norms[name] + floor))
            for name, array in self.sketches.items()
        }
        worst = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=np.inf))
        return within(errors[worst], GRADIENT_TOLERANCE, f"{worst} is worst, off by")
