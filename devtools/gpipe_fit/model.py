"""Calls the compiler's cost model, which `./dev build` makes a library of."""

import ctypes
import functools
import itertools
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.float64]
type Values = Mapping[str, float]

ROOT = Path(__file__).resolve().parents[2]
COEFFICIENTS = ROOT / "lib" / "Cost" / "Gpu" / "coefficients.json"

# Each is in the order of its C++ counterpart.
FAMILIES = ("matmul", "convolution", "attention", "kernel")
ARITHMETICS = ("f32", "tf32", "bf16", "f16")
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
RING: tuple[str, ...] = ("launch_us", "step_us", "eager_bytes_per_us", "setup_us", "bytes_per_us")
LINK = ("latency_us", "bytes_per_us")


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(ROOT / "build" / "lib" / "libgpipe_fit_model.so"))
    loaded.gpipe_coefficient_name.restype = ctypes.c_char_p
    loaded.gpipe_predict.restype = ctypes.c_bool
    return loaded


@functools.cache
def coefficient_names() -> list[str]:
    names = (library().gpipe_coefficient_name(ctypes.c_size_t(i)) for i in itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def pointer(array: Array) -> ctypes.c_void_p:
    """It keeps the array, or its contiguous copy, alive."""
    address: ctypes.c_void_p = np.ascontiguousarray(array, np.float64).ctypes.data_as(
        ctypes.c_void_p
    )
    return address


def predict(gpu: str, values: Values | None, family: str, table: Array) -> Array:
    """The microseconds of each row, with these coefficients or else with the built-in ones.

    matmul: batch, m, n, k, whether a and b are transposed, arithmetic.
    convolution: pass, samples, channels in and out, then the height and width of the input, the
        output, the filter and the stride, and the arithmetic.
    kernel: points, row length, passes, bytes read and written, operations.
    """
    times = np.empty(len(table))
    given = values and pointer(np.array([values[name] for name in coefficient_names()]))
    index, rows, columns = map(ctypes.c_size_t, (FAMILIES.index(family), *table.shape))
    arguments = (gpu.encode(), given, index, pointer(table), rows, columns, pointer(times))
    if not library().gpipe_predict(*arguments):
        raise ValueError(f"the catalogue has no GPU named {gpu}")
    return times


def predict_collectives(ring: Values, table: Array) -> Array:
    """Each row is an index into COLLECTIVES, the bytes and the ranks."""
    times = np.empty(len(table))
    values = pointer(np.array([ring[name] for name in RING]))
    rows = ctypes.c_size_t(len(table))
    library().gpipe_predict_collectives(values, pointer(table), rows, pointer(times))
    return times


def predict_transfers(link: Values, sizes: Array) -> Array:
    times = np.empty(len(sizes))
    values = pointer(np.array([link[name] for name in LINK]))
    rows = ctypes.c_size_t(len(sizes))
    library().gpipe_predict_transfers(values, pointer(sizes), rows, pointer(times))
    return times
