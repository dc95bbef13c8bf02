"""The CUDA target builds against NVIDIA's libraries, and its runtime holds up under emulation."""

import json
import os
import re
import subprocess

import numpy as np
import pytest

from gpipe_reference.tools import Program, attempt, checkpoint_weights, read_log, run
from graphs import Graph, assert_close, check_inference
from helpers import write_driver
from op_families import DIFFERENTIABLE, discrete

pytestmark = pytest.mark.cuda


def has_gpu():
    return subprocess.run("nvidia-smi -L", shell=True, capture_output=True).returncode == 0


def test_nvcc_builds_every_op_and_links_the_real_libraries(monkeypatch, tmp_path):
    g = Graph()
    families = [family(g, g.weight) for family in DIFFERENTIABLE]
    results = [g.op("Reshape", result, [-1]) for family in families for result in family]
    g.output(g.op("Concat", *results, axis=0), *discrete(g, g.input))
    model, data = g.save(tmp_path)
    with monkeypatch.context() as compiling:
        # Each architecture takes nvcc as long again, so this takes only the oldest of the default
        # ones. test_library.py builds a small model for all of them.
        if not has_gpu():
            write_driver(tmp_path, gpus=1, architecture=75)
            compiling.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
        program = Program.compile(model, tmp_path / "program", target="cuda", stages=1, loss="mse")

    libraries = run("ldd", program.path)
    assert "not found" not in libraries
    for library in ["libcudart.so", "libcublasLt.so", "libcudnn.so", "libnccl.so"]:
        assert library in libraries
    assert "Training on 1 stage" in run(program.path, "info")
    # Contracted products gave other bits in other plans. The binary records ptxas's flags.
    assert b"-fmad false" in program.path.read_bytes()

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
    x = first = g.op("Gather", table, g.batched(g.random.integers(9, size=(19, 5)), "tokens"))
    for _ in range(4):
        x = g.op("Add", first, g.op("Tanh", g.op("MatMul", x, g.weight(g.normal(6, 6)))))
    g.output(g.op("MatMul", x, g.op("Transpose", table)))
    model, data = g.save(folder, labels=g.random.integers(9, size=(19, 5)))
    options = {"stages": 4, "loss": "cross-entropy", "batch": 8, "micro_batches": 4}
    options |= {"schedule": "1f1b"}
    Program.compile(model, folder / "on-cpu", **options)
    return Program.compile(model, folder / "program", target="cuda-emulated", **options), data


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Two stages with one transfer, and inputs and outputs too large for the copying kernel."""
    g, folder = Graph(), tmp_path_factory.mktemp("wide")
    x = g.op("Tanh", g.op("MatMul", g.batched(g.normal(9, 17000)), g.weight(g.normal(17000, 2))))
    g.output(g.op("MatMul", x, g.weight(g.normal(2, 17000))))
    model, g.data_path = g.save(folder)
    options = {"target": "cuda-emulated", "stages": 2, "batch": 4, "micro_batches": 4}
    g.program = Program.compile(model, folder / "program", **options)
    return g


def failure(program, command, **options):
    """Returns the one error of a run that must fail."""
    result = attempt(program.path, command, **options)
    assert result.returncode == 1
    assert result.stderr.count("error: ") == 1
    return result.stderr


def test_the_order_in_which_streams_run_changes_nothing(skips, monkeypatch):
    program, data = skips
    runs = []
    for order in range(6):
        monkeypatch.setenv("GPIPE_EMULATOR_SEED", str(order))
        runs.append(program.train(data, steps=4, lr=0.01))
    assert runs == [runs[0]] * len(runs)


def test_each_step_gets_its_own_prefetched_batch(skips, tmp_path):
    """Over shuffled epochs that end in a short batch. The CPU reads its batches in place."""
    program, data = skips
    on_cpu, options = Program(program.path.with_name("on-cpu")), {"lr": 0.01, "seed": 3}
    straight = program.train(data, steps=7, **options)
    np.testing.assert_allclose(straight, on_cpu.train(data, steps=7, **options), rtol=1e-4)
    program.train(data, steps=4, checkpoint=tmp_path, **options)
    assert program.train(data, steps=7, checkpoint=tmp_path, resume=True, **options) == straight

    losses = [json.loads(run(each.path, "eval", data=data))["loss"] for each in (program, on_cpu)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_large_inputs_and_outputs(wide):
    assert_close(wide.program.infer(wide.data_path), wide.expected(), 1e-3)


@pytest.mark.parametrize("graphs", [{}, {"no_graphs": True}])
def test_outputs_travel_beside_the_next_run_in_any_order_of_streams(wide, graphs, monkeypatch):
    for order in range(4):
        monkeypatch.setenv("GPIPE_EMULATOR_SEED", str(order))
        log = wide.program.path.with_name("steps.jsonl")
        assert_close(wide.program.infer(wide.data_path, log=log, **graphs), wide.expected(), 1e-3)
        assert [line["step"] for line in read_log(log)] == [1, 2, 3]


@pytest.fixture
def counts(tmp_path, monkeypatch):
    """Returns what the emulator counted in the latest run."""
    monkeypatch.setenv("GPIPE_EMULATOR_REPORT", str(tmp_path / "report.json"))
    return lambda: json.loads((tmp_path / "report.json").read_text())


@pytest.mark.parametrize("gpus", [1, 2, 3])
def test_stages_that_share_gpus_give_the_same_bits(skips, gpus, counts, monkeypatch, tmp_path):
    program, data = skips
    apart = program.train(data, steps=4, lr=0.01, checkpoint=tmp_path / "apart")
    assert counts()["nccl-message"] > 0
    monkeypatch.setenv("GPIPE_EMULATOR_GPUS", str(gpus))
    monkeypatch.setenv("GPIPE_EMULATOR_SEED", str(gpus))
    assert program.train(data, steps=4, lr=0.01, checkpoint=tmp_path / "shared") == apart
    assert "nccl-message" not in counts()
    assert_close(checkpoint_weights(tmp_path / "shared"), checkpoint_weights(tmp_path / "apart"), 0)


def test_every_run_is_replayed_as_a_graph_with_the_same_bits(skips, counts):
    program, data = skips
    replayed = program.train(data, steps=3, lr=0.01)
    runs_a_step = 4 * (4 + 4 + 1)  # Each rank's forward and backward passes, and its update.
    assert counts()["graph-launch"] == 3 * runs_a_step
    assert counts()["graph-instantiate"] <= runs_a_step
    assert program.train(data, steps=3, lr=0.01, no_graphs=True) == replayed
    assert counts()["graph-launch"] == 0


def test_runs_beyond_the_most_graphs_are_launched_directly(counts, tmp_path):
    g = Graph()
    g.output(g.op("Tanh", g.batched(g.normal(300, 2))))
    check_inference(g, tmp_path, target="cuda-emulated", stages=1, batch=300, micro_batches=300)
    assert counts()["graph-launch"] == 256


@pytest.mark.parametrize("gpus", [1, 4])
def test_an_index_out_of_range_stops_every_rank(skips, gpus, monkeypatch, tmp_path):
    program, data = skips
    monkeypatch.setenv("GPIPE_EMULATOR_GPUS", str(gpus))
    np.savez(tmp_path / "bad.npz", labels=np.load(data)["labels"], tokens=np.full((19, 5), 9))
    assert "out of range" in failure(program, "train", data=tmp_path / "bad.npz", steps=2)


def test_the_watchdog_names_the_transfer_that_stalls(wide, monkeypatch, tmp_path):
    monkeypatch.setenv("GPIPE_TIMEOUT", "1")
    # Each message has two ends, and the rehearsal's comes first.
    monkeypatch.setenv("GPIPE_EMULATOR_FAULTS", f"stalled-transfer={2 + 2 * 3 + 1}")
    error = failure(wide.program, "infer", data=wide.data_path, output=tmp_path / "out.npz")
    assert "rank 0, in the send to rank 1 of micro-batch 3" in error
    assert "rank 1, in the receive from rank 0 of micro-batch 3" in error
    assert "GPIPE_TIMEOUT" in error
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("gpus", "fault", "message"),
    [
        (4, "nccl-error=100", r"rank \d, in the .*: NCCL failed"),
        (4, "dead-peer=100", r"rank \d, in the .*: NCCL failed"),
        (4, "failed-kernel=500", r"CUDA failed"),
        (1, "failed-kernel=500", r"CUDA failed"),
        (1, "failed-launch=500", r"CUDA failed"),
        (1, "stalled-rank=500", r"stalled for 1 s: .*rank \d, in the"),
        (2, "out-of-memory=3", r"GPU \d cannot spare \d+ bytes for rank \d"),
    ],
)
def test_a_fault_on_one_rank_stops_them_all(skips, gpus, fault, message, monkeypatch):
    program, data = skips
    monkeypatch.setenv("GPIPE_TIMEOUT", "1" if "stalled" in fault else "60")
    monkeypatch.setenv("GPIPE_EMULATOR_GPUS", str(gpus))
    monkeypatch.setenv("GPIPE_EMULATOR_FAULTS", fault)
    assert re.search(message, failure(program, "train", data=data, steps=20))


@pytest.mark.parametrize("size", ["lots", "-1", "3parsecs", "99999999999TiB"])
def test_a_bad_workspace_size(skips, size):
    program, data = skips
    result = attempt(program.path, "eval", f"--workspace={size}", data=data)
    assert result.returncode == 2
    assert "--workspace" in result.stderr
