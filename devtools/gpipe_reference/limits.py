"""What this host can do at best, and the memory that a program takes of it."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gpipe_reference.tools import Program, read_log, run

MB = 10**6


def gemm_rate() -> float:
    """The best operations a second of a program that only calls oneDNN on large matrices."""
    rows, width, products, batches = 2048, 1024, 16, 10
    names = [f"x{number}" for number in range(products + 1)]
    nodes = [helper.make_node("MatMul", [names[n], "w"], [names[n + 1]]) for n in range(products)]
    random = np.random.default_rng(0)
    weight = random.standard_normal((width, width), np.float32) / np.float32(width**0.5)
    ports = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width])
        for name in (names[0], names[-1])
    ]
    graph = helper.make_graph(
        nodes, "products", ports[:1], ports[1:], [numpy_helper.from_array(weight, "w")]
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(helper.make_model(graph), folder / "model.onnx")
        np.savez(
            folder / "data.npz", x0=random.standard_normal((batches * rows, width), np.float32)
        )
        options = {"stages": 1, "batch": rows, "micro_batches": 1}
        program = Program.compile(folder / "model.onnx", folder / "program", **options)
        program.infer(folder / "data.npz", log=folder / "log.jsonl")
        seconds = min(line["seconds"] for line in read_log(folder / "log.jsonl"))
    return float(2 * rows * width * width * products / seconds)


def peak_memory(*command: object, **options: object) -> int:
    """In bytes. A small process starts it, since a child's peak includes its parent's size."""
    measure = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return 1024 * int(run(sys.executable, "-S", "-c", measure, *command, **options))
