"""The floats that a model's quantised matrices stand for. The manual describes their parts."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from gpipe._arrays import Array
from gpipe._model import Model

_PART = re.compile(r"((.*)\.int([48])(_t)?)\.(codes|scales|zero_points|values)", re.DOTALL)


@dataclass(frozen=True)
class Matrix:
    prefix: str
    """Of its parts' names."""
    bits: int
    is_transposed: bool
    shape: tuple[int, ...]

    def read(self, model: Model) -> Array:
        def part(name: str) -> Array | None:
            full = f"{self.prefix}.{name}"
            return model.get_weights([full])[full] if full in model.weights else None

        codes, scales, zero_points = part("codes"), part("scales"), part("zero_points")
        if codes is None or scales is None:
            return np.asarray(part("values"))
        if self.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], -1)
        middle = 1 << (self.bits - 1) if zero_points is None else zero_points[..., None]
        steps: Array = codes.reshape(*scales.shape, -1).astype(np.float32) - middle
        held: Array = (steps * scales[..., None]).reshape(len(scales), -1)
        return held.T if self.is_transposed else held


def is_part(name: str) -> bool:
    return bool(_PART.fullmatch(name))


def matrices_of(model: Model) -> dict[str, Matrix]:
    matrices = {}
    for found in filter(None, map(_PART.fullmatch, model.weights)):
        prefix, weight, bits, transposed, part = found.groups()
        shape = model.weights[found.string].shape
        if part == "codes":
            shape = (shape[0], shape[1] * 8 // int(bits))[:: -1 if transposed else 1]
        if part in ("codes", "values"):
            matrices[weight] = Matrix(prefix, int(bits), bool(transposed), shape)
    return matrices
