"""Reads and writes safetensors files with NumPy alone, for hosts without that package."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

Arrays = dict[str, np.ndarray]

# NumPy has no such type, so this one only holds its bits.
BFLOAT16 = np.dtype([("bfloat16", "<u2")])
TYPES = {"BOOL": np.dtype(bool), "BF16": BFLOAT16} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in [("i", [1, 2, 4, 8]), ("u", [1, 2, 4, 8]), ("f", [2, 4, 8])]
    for size in sizes
}


def load(path: Path) -> Arrays:
    contents: np.ndarray = np.fromfile(path, np.uint8)
    start = 8 + int.from_bytes(contents[:8].tobytes(), "little")
    header, data = json.loads(contents[8:start].tobytes()), contents[start:]
    header.pop("__metadata__", None)
    return {
        name: data[slice(*entry["data_offsets"])]
        .view(TYPES[entry["dtype"]])
        .reshape(entry["shape"])
        for name, entry in header.items()
    }


def save(arrays: Arrays, path: Path) -> None:
    # The format allows no padding, so only this order keeps every element aligned.
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    names = {dtype: name for name, dtype in TYPES.items()}
    header, offset = {}, 0
    for name, array in ordered:
        span = [offset, offset := offset + array.nbytes]
        header[name] = {"dtype": names[array.dtype], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, array in ordered:
            array.tofile(file)
