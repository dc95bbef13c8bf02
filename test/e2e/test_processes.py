"""`--processes` runs a cluster's job on one host, without MPI, and NCCL's own needs are met."""

import functools
import json
import os
import signal
import subprocess
import time

import pytest

from gpipe_kit.nccl import children_of
from gpipe_reference.tools import Program, attempt, checkpoint_weights, configured, flags
from graphs import Graph, assert_close
from planner import write_plan
from stopping import embedder

MIB = 1 << 20


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A program of 2 stages by 2 replicas, and its data."""

    @functools.cache
    def build(target="cpu"):
        folder = tmp_path_factory.mktemp(target)
        model, data = embedder(folder, 16)
        options = {"target": target, "loss": "cross-entropy", "stages": 2, "replicas": 2}
        options |= {"batch": 10, "micro_batches": 2, "shard_optimizer": True}
        return Program.compile(model, folder / "program", **options), data

    return build


def error_of(program, data, **options):
    result = attempt(program.path, "eval", data=data, **options)
    assert result.returncode == 1
    (error,) = [line for line in result.stderr.splitlines() if ": error: " in line]
    return error


def test_processes_on_one_gpu_give_the_bits_of_threads(built, target, monkeypatch, tmp_path):
    program, data = built(target)
    monkeypatch.setenv("GPIPE_MPI", str(tmp_path / "missing.so"))
    monkeypatch.setenv("GPIPE_EMULATOR_GPUS", "1")
    monkeypatch.setenv("GPIPE_EMULATOR_REPORT", str(tmp_path / "counts"))
    results = []
    for number, mode in enumerate([{}, {"processes": True}]):
        saved, options = tmp_path / f"saved{number}", {"threads": 1, **mode}
        program.train(data, steps=3, checkpoint=saved, validate=data, **options)
        results.append(checkpoint_weights(saved) | program.infer(data, weights=saved, **options))
        if target != "cpu":
            used = json.loads((tmp_path / "counts").read_text())["peak-device-bytes"]
            assert (used > 10 * MIB) == bool(mode), "only processes have NCCL's buffers"
    assert_close(results[1], results[0], 0)


@pytest.mark.cuda
@pytest.mark.parametrize("version", ["22809", "23003"])
def test_sharing_a_gpu_is_said_and_either_way_is_taken(built, version, monkeypatch):
    program, data = built("cuda-emulated")
    monkeypatch.setenv("GPIPE_EMULATOR_GPUS", "1")
    monkeypatch.setenv("GPIPE_EMULATOR_NCCL", version)
    monkeypatch.setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    result = attempt(program.path, "eval", data=data, processes=True)
    assert result.stderr.count("4 processes share 1 GPU") == 1
    assert result.stdout == program.call("eval", data=data)


@pytest.mark.cuda
def test_the_emulator_refuses_two_processes_of_one_host_on_a_gpu(built, monkeypatch):
    program, data = built("cuda-emulated")
    monkeypatch.setenv("GPIPE_EMULATOR_GPUS", "1")
    # With this, gpipe cannot tell NCCL that each process is a host.
    stub = program.path.with_name("stub.so")
    source = "int setenv(const char *name, const char *value, int overwrite) { return 0; }"
    command = [configured("CMAKE_C_COMPILER"), "-shared", "-fPIC", "-xc", "-", "-o", stub]
    subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.setenv("LD_PRELOAD", str(stub))
    assert "are on one GPU" in error_of(program, data, processes=True)


def start_training(program, data, folder, **options):
    log = folder / "log"
    words = flags(data=data, steps=10**9, log=log, processes=True, **options)
    job = subprocess.Popen(
        [program.path, "train", *words],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    while job.poll() is None and not (log.exists() and log.read_text()):
        time.sleep(0.02)
    return job, children_of(job.pid)


@pytest.mark.parametrize(
    ("victim", "number", "status", "phrase"),
    [
        (None, signal.SIGTERM, 143, "holds step"),
        (None, signal.SIGKILL, -9, ""),
        (0, signal.SIGKILL, 137, "rank 0 was ended by signal 9"),
        (2, signal.SIGKILL, 137, "rank 2 was ended by signal 9"),
    ],
)
def test_a_signal_ends_every_process(built, victim, number, status, phrase, tmp_path):
    job, ranks = start_training(*built(), tmp_path, checkpoint=tmp_path / "saved")
    try:
        assert len(ranks) == 4
        os.kill(job.pid if victim is None else ranks[victim], number)
        # The pipe stays open while any rank lives.
        _, messages = job.communicate(timeout=60)
    finally:
        job.kill()
    assert job.returncode == status
    assert phrase in messages


def test_processes_are_not_started_twice(built, monkeypatch):
    program, data = built()
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    result = attempt(program.path, "eval", data=data, processes=True)
    assert result.returncode == 2
    assert "leave out --processes" in result.stderr


@pytest.mark.cuda
def test_one_ranks_lack_of_memory_reaches_peers_that_its_abort_waits_for(monkeypatch, tmp_path):
    g = Graph()
    x = g.op("Tanh", g.op("MatMul", g.batched(g.normal(4, 8)), g.weight(g.normal(8, 8))))
    g.output(g.op("MatMul", x, g.weight(g.normal(8, 80_000))))
    model, data = g.save(tmp_path)
    options = {"target": "cuda-emulated", "stages": 2, "batch": 2000, "micro_batches": 1}
    program = Program.compile(model, tmp_path / "program", **options)
    monkeypatch.setenv("GPIPE_EMULATOR_MEMORY", "400")
    # The first rank would wait for this long, and then end the job with another error.
    monkeypatch.setenv("GPIPE_TIMEOUT", "60")
    result = attempt(program.path, "infer", data=data, output=tmp_path / "out", processes=True)
    assert result.returncode == 1
    assert "cannot spare" in result.stderr
    assert "stalled" not in result.stderr


@pytest.mark.cuda
def test_an_old_nccl_is_refused_and_its_errors_have_their_cause(built, monkeypatch):
    program, data = built("cuda-emulated")
    monkeypatch.setenv("GPIPE_EMULATOR_MEMORY", "200")
    assert "unhandled cuda error; out of memory" in error_of(program, data)
    monkeypatch.setenv("GPIPE_EMULATOR_NCCL", "22304")
    assert "NCCL 2.24 or later, and this program has loaded 2.23.4" in error_of(program, data)


@pytest.mark.cuda
def test_nccl_stays_within_what_the_plan_leaves_it(monkeypatch, tmp_path):
    """Every stage trades with the last, which is more peers than have all their channels."""
    g, results = Graph(), []
    x = g.batched(g.normal(4, 8))
    for _ in range(7):
        results.append(x := g.op("Tanh", g.op("MatMul", x, g.weight(g.normal(8, 8)))))
    g.output(g.op("Concat", *results, axis=1))
    model, data = g.save(tmp_path, labels=g.normal(4, 56))
    options = {"target": "cuda-emulated", "loss": "mse", "batch": 4, "micro_batches": 1}
    options |= {"devices": "7xH100", "stages": 7, "schedule": "1f1b", "plan": tmp_path / "plan"}
    program = Program.compile(model, tmp_path / "program", **options)
    alone, _ = write_plan(tmp_path / "alone.json", model, devices="H100")
    stage = json.loads((tmp_path / "plan").read_text())["stages"][-1]

    monkeypatch.setenv("GPIPE_EMULATOR_REPORT", str(tmp_path / "counts"))
    program.train(data, steps=1)
    used = json.loads((tmp_path / "counts").read_text())["peak-device-bytes"]
    assert (
        500 * MIB
        < used - stage["peak_bytes"]
        <= alone["stages"][0]["memory_bytes"] - stage["memory_bytes"]
    )
