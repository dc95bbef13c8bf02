"""The CUDA target builds against NVIDIA's libraries, and its runtime holds up under emulation."""

import subprocess

import numpy as np
import pytest

import test_ops
from gpipe_reference.tools import Program, attempt, run
from graphs import Graph, assert_close

pytestmark = pytest.mark.cuda


def has_gpu():
    return subprocess.run("nvidia-smi -L", shell=True, capture_output=True).returncode == 0


def test_nvcc_builds_every_op_and_links_the_real_libraries(tmp_path):
    g = Graph()
    families = [family(g, g.weight) for family in test_ops.DIFFERENTIABLE]
    results = [g.op("Reshape", result, [-1]) for family in families for result in family]
    g.output(g.op("Concat", *results, axis=0), *test_ops.discrete(g, g.input))
    model, data = g.save(tmp_path)
    program = Program.compile(model, tmp_path / "program", target="cuda", stages=1, loss="mse")

    libraries = run("ldd", program.path)
    assert "not found" not in libraries
    for library in ["libcudart.so", "libcublasLt.so", "libcudnn.so", "libnccl.so"]:
        assert library in libraries
    assert "Training on 1 stage" in run(program.path, "info")

    if has_gpu():
        assert_close(program.infer(data), g.expected())
        return
    result = attempt(program.path, "infer", data=data, output=tmp_path / "out.npz")
    assert result.returncode == 1
    assert "needs an NVIDIA GPU" in result.stderr
    assert result.stderr.count("\n") == 1
    assert not (tmp_path / "out.npz").exists()


@pytest.fixture(scope="module")
def skips(tmp_path_factory):
    """Four stages, where the first sends to every other and shares its weight with the last."""
    g, folder = Graph(), tmp_path_factory.mktemp("skips")
    table = g.weight(g.normal(9, 6))
    x = first = g.op("Gather", table, g.batched(g.random.integers(9, size=(8, 5)), "tokens"))
    for _ in range(4):
        x = g.op("Add", first, g.op("Tanh", g.op("MatMul", x, g.weight(g.normal(6, 6)))))
    g.output(g.op("MatMul", x, g.op("Transpose", table)))
    model, data = g.save(folder, labels=g.random.integers(9, size=(8, 5)))
    program = Program.compile(
        model, folder / "program", target="cuda-emulated", stages=4, loss="cross-entropy"
    )
    return program, data


def test_the_order_in_which_streams_run_changes_nothing(skips, monkeypatch):
    program, data = skips
    runs = []
    for order in range(8):
        monkeypatch.setenv("GPIPE_EMULATOR_SEED", str(order))
        runs.append(program.train(data, steps=4, lr=0.01))
    assert runs == [runs[0]] * len(runs)
    assert runs[0][-1] < runs[0][0]


def test_too_few_gpus(skips, monkeypatch):
    program, data = skips
    monkeypatch.setenv("GPIPE_EMULATOR_GPUS", "3")
    result = attempt(program.path, "eval", data=data)
    assert result.returncode == 1
    assert "this host has 3" in result.stderr


def test_an_index_out_of_range_stops_every_rank(skips, tmp_path):
    program, data = skips
    np.savez(tmp_path / "bad.npz", labels=np.load(data)["labels"], tokens=np.full((8, 5), 9))
    result = attempt(program.path, "train", data=tmp_path / "bad.npz", steps=2)
    assert result.returncode == 1
    assert result.stderr.count("error: ") == 1
    assert "out of range" in result.stderr
