"""Inputs of any size, and what it takes to run a command on them."""

from __future__ import annotations

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from onnx import helper, numpy_helper

from gpipe_reference.tensors import Arrays
from gpipe_reference.tools import run


@dataclass
class Usage:
    seconds: float
    peak_bytes: int
    waits: int
    """How often a thread gave up its core."""
    preemptions: int


# A child starts with its parent's peak memory, so a small process must come between.
_METER = """
import os, sys
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
print(usage.ru_maxrss * 1024, usage.ru_nvcsw, usage.ru_nivcsw)
sys.exit(status != 0)
"""


def measure(*command: object, **options: object) -> Usage:
    start = time.perf_counter()
    counts = run(sys.executable, "-S", "-c", _METER, *command, **options)
    return Usage(time.perf_counter() - start, *map(int, counts.split()))


def measure_copies(count: int, *command: object, **options: object) -> list[Usage]:
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: measure(*command, **options), range(count)))


def _save(path: Path, nodes: list[onnx.NodeProto], shape: list[int], weights: Arrays) -> Path:
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", *shape])
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "model", [x], [onnx.ValueInfoProto(name="y")], tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), path)
    return path


def write_mlp(folder: Path, layers: int, width: int = 16, samples: int = 8) -> tuple[Path, Path]:
    """Returns the model and its data."""
    random, nodes, weights = np.random.default_rng(0), [], {}
    names = ["x", *(f"x{layer}" for layer in range(1, layers)), "y"]
    for layer, (before, after) in enumerate(zip(names, names[1:], strict=False)):
        weights[f"w{layer}"] = random.standard_normal((width, width), np.float32) / width**0.5
        weights[f"b{layer}"] = random.standard_normal(width, np.float32)
        nodes.append(helper.make_node("Gemm", [before, f"w{layer}", f"b{layer}"], [f"z{layer}"]))
        nodes.append(helper.make_node("Tanh", [f"z{layer}"], [after]))
    x, labels = random.standard_normal((2, samples, width), np.float32)
    np.savez(folder / "data.npz", x=x, labels=labels)
    return _save(folder / "model.onnx", nodes, [width], weights), folder / "data.npz"


def write_lstm(folder: Path, steps: int) -> Path:
    random = np.random.default_rng(0)
    weights = {name: random.standard_normal((1, 32, 8), np.float32) for name in "wr"}
    node = helper.make_node("LSTM", ["x", "w", "r"], ["y"], hidden_size=8, layout=1)
    return _save(folder / "lstm.onnx", [node], [steps, 8], weights)


def write_doubled_weights(model: Path, path: Path) -> Path:
    tensors = onnx.load(model).graph.initializer
    safetensors.numpy.save_file({x.name: 2 * numpy_helper.to_array(x) for x in tensors}, path)
    return path


def write_shards(data: Path, folder: Path, count: int, compresses: bool = False) -> Path:
    """Each has one sample of `data`, in turn, and is a link to the first that has it."""
    folder.mkdir()
    arrays = dict(np.load(data))
    samples = len(arrays["x"])
    for number in range(count):
        if number < samples:
            save = np.savez_compressed if compresses else np.savez
            save(folder / f"{number}.npz", **{k: x[number : number + 1] for k, x in arrays.items()})
        else:
            os.link(folder / f"{number % samples}.npz", folder / f"{number}.npz")
    return folder
