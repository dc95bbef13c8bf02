"""Reads measured times of single ops, as the workloads that the cost model takes."""

import csv
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpipe_fit.model import ARITHMETICS, Array

type Row = dict[str, str]
# The op, the workload's columns, its flops and bytes, and the time.
type Sample = tuple[str, list[float], float, float, float]

NVIDIA = {"maxwell", "pascal", "volta", "turing", "ampere", "ada", "hopper", "blackwell"}
TWO_INPUTS = {"add", "mul", "div", "pow", "silu_mul"}
PASSES = {"softmax": 3, "layernorm": 2, "rmsnorm": 2}


def read_rows(path: Path) -> Iterator[Row]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        yield from csv.DictReader(file)


def is_held_out(*key: float) -> bool:
    """Picks a fifth of all shapes, the same ones for every GPU."""
    return zlib.crc32(repr([int(number) for number in key]).encode()) % 5 == 0


@dataclass(frozen=True)
class Series:
    """The times that one source measured for one op on one GPU."""

    family: str
    source: str
    gpu: str
    dtype: str
    op: str
    table: Array
    times: Array
    roofline: Array
    held_out: NDArray[np.bool_]

    @property
    def group(self) -> str:
        """The coefficients that it measures."""
        units = "plain" if self.dtype == "f32" else "tensor"
        groups = {"matmul": units, "convolution": f"{units}_convolution", "kernel": "kernel"}
        return groups[self.family]

    def select(self, rows: NDArray[np.bool_] | NDArray[np.int64]) -> "Series":
        return replace(
            self,
            table=self.table[rows],
            times=self.times[rows],
            roofline=self.roofline[rows],
            held_out=self.held_out[rows],
        )

    def thinned(self, most: int) -> "Series":
        return self.select(np.random.default_rng(0).permutation(len(self.times))[:most])


def element_bytes(row: Row) -> int:
    return 4 if row["dtype"] == "f32" else 2


def matmul_samples(row: Row) -> Iterator[Sample]:
    # Large products of this series run at a quarter of the speed of the same GPU's other series.
    if (row["gpu"], row["op"], row["split"]) == ("P4", "linear", "train"):
        return
    batch, m, n, k = (float(row[name]) for name in ("batch", "m", "n", "k"))
    op = row["op"]
    transposed = [False, op == "linear"]
    if op.startswith("gemm"):
        # These are column-major.
        m, n, op, transposed = n, m, "gemm", [op[-1] == "t", op[-2] == "t"]
    if op == "gemm" and row["dtype"] == "f16":
        # DeepBench pads its shapes for tensor cores.
        m, n, k = (-(-side // 8) * 8 for side in (m, n, k))
    # NeuSight's two splits are random shapes, and those of real models.
    op += " of models" if row["split"] == "test" else ""
    moved = batch * (m * k + k * n + m * n) * element_bytes(row)
    columns = [batch, m, n, k, *transposed, ARITHMETICS.index(row["dtype"])]
    yield op, columns, 2 * batch * m * n * k, moved, float(row["time_us"])


def convolution_samples(row: Row) -> Iterator[Sample]:
    n, c, h, w, k, r, s = (int(row[name]) for name in ("batch", "c", "h", "w", "k", "r", "s"))
    down, across = int(row["stride_h"]), int(row["stride_w"])
    p = (h + 2 * int(row["pad_h"]) - r) // down + 1
    q = (w + 2 * int(row["pad_w"]) - s) // across + 1
    moved = (n * c * h * w + k * c * r * s + n * k * p * q) * element_bytes(row)
    shape = [n, c, k, h, w, p, q, r, s, down, across, ARITHMETICS.index(row["dtype"])]
    passes = {"forward": "time_us", "input_grad": "bwd_data_us", "filter_grad": "bwd_filter_us"}
    for number, (op, column) in enumerate(passes.items()):
        if row[column]:
            yield op, [number, *shape], 2 * n * k * p * q * c * r * s, moved, float(row[column])


def kernel_samples(row: Row) -> Iterator[Sample]:
    # These come from the whole-model runs, which are only for testing.
    if row["split"] == "model":
        return
    op, length = row["op"], float(row["cols"])
    points = float(row["rows"]) * length
    written = points * element_bytes(row)
    read = written * (2 if op in TWO_INPUTS else 1)
    # One operation a point, which the fit scales to what the source's kernel executes.
    columns = [points, length if op in PASSES else 1, PASSES.get(op, 1), read, written, points]
    yield op, columns, 0, read + written, float(row["time_us"])


def read_sheets(folder: Path) -> dict[str, Row]:
    return {row["gpu"]: row for row in read_rows(folder / "gpus.csv") if row["arch"] in NVIDIA}


def roofline_us(sheet: Row, dtype: str, flops: Array, moved: Array) -> Array:
    compute = flops / (1e6 * float(sheet[f"{dtype}_tflops"]))
    return np.asarray(np.maximum(compute, moved / (1e3 * float(sheet["mem_gbps"]))))


def read_series(folder: Path) -> list[Series]:
    sheets = read_sheets(folder)
    files: list[tuple[str, str, Callable[[Row], Iterator[Sample]]]] = [
        ("matmul", "gemm.csv", matmul_samples),
        ("convolution", "conv.csv", convolution_samples),
        ("kernel", "memory_bound.csv", kernel_samples),
    ]
    grouped = defaultdict(list)
    for family, name, samples_of in files:
        for row in read_rows(folder / name):
            if row["gpu"] in sheets:
                for op, *sample in samples_of(row):
                    grouped[family, row["source"], row["gpu"], row["dtype"], op].append(sample)

    series = []
    for (family, source, gpu, dtype, op), samples in sorted(grouped.items()):
        table, flops, moved, times = (np.array(x, np.float64) for x in zip(*samples, strict=True))
        roofline = roofline_us(sheets[gpu], dtype, flops, moved)
        held_out = np.array([is_held_out(*row[:4]) for row in table.tolist()])
        series.append(Series(family, source, gpu, dtype, op, table, times, roofline, held_out))
    return series
