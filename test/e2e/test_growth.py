"""Jobs far above the usual size. `bench/growth.py` times them."""

import json
import os
import sys

import onnx
import pytest

from gpipe_reference import growth
from gpipe_reference.tools import BIN, Program, checkpoint_weights, run
from graphs import assert_close
from helpers import assert_refused
from planner import write_plan


def test_replicas_wait_in_proportion_to_their_number(tmp_path):
    model, data = growth.write_mlp(tmp_path, layers=2, samples=200)
    results = []
    for plan in [{"replicas": 100}, {"micro_batches": 100}]:
        program = Program.compile(
            model, tmp_path / "program", loss="mse", batch=200, stages=1, **plan
        )
        saved = tmp_path / str(len(results))
        usage = growth.measure(program.path, "train", data=data, steps=2, checkpoint=saved)
        assert usage.waits < 200 * 100
        results.append(checkpoint_weights(saved))
    assert_close(*results, 1e-5)


def test_more_ranks_than_a_process_can_run_are_refused(tmp_path):
    model, data = growth.write_mlp(tmp_path, layers=2)
    program = Program.compile(
        model, tmp_path / "program", replicas=100_000, stages=1, memory="1MiB"
    )
    command = [program.path, "infer", "--data", data, "--output", tmp_path / "out.npz"]
    assert_refused(tmp_path, command, "100000 ranks", "mpirun")


def test_stages_that_together_exceed_the_host_do_not_start(tmp_path):
    with open("/proc/meminfo") as lines:
        host = 1024 * sum(
            int(x.split()[1]) for x in lines if x.startswith(("MemTotal", "SwapTotal"))
        )
    # Each stage keeps four layers' results for the whole batch, and needs two thirds of the host.
    model, data = growth.write_mlp(tmp_path, layers=16, width=1024)
    options = {"loss": "mse", "stages": 4, "schedule": "gpipe", "recompute": "never"}
    options |= {"memory": 2 * host, "batch": min(host // (6 * 4096), 2**24), "micro_batches": 64}
    program = Program.compile(model, tmp_path / "program", **options)
    assert_refused(
        tmp_path, [program.path, "train", "--data", data, "--steps=1"], "of memory together"
    )


def test_threads_stop_spinning_on_cores_that_they_share(tmp_path):
    """A thread that sleeps gives up its core, and one that spins has it taken away."""
    if len(cores := sorted(os.sched_getaffinity(0))[:2]) < 2:
        pytest.skip("needs two cores")
    model, data = growth.write_mlp(tmp_path, layers=4, width=256, samples=256)
    program = Program.compile(model, tmp_path / "program", loss="mse", stages=1, batch=256)
    command = ["taskset", "-c", ",".join(map(str, cores)), program.path, "train"]
    for usage in growth.measure_copies(2, *command, data=data, steps=300):
        assert usage.waits > usage.preemptions


def test_exporting_holds_a_model_once(tmp_path):
    model, _ = growth.write_mlp(tmp_path, layers=48, width=1024)
    weights = growth.write_doubled_weights(model, tmp_path / "weights")
    usage = growth.measure(BIN / "gpipe-export", model, weights, output=tmp_path / "tuned.onnx")
    assert usage.peak_bytes < 1.4 * model.stat().st_size
    before, after = onnx.load(model), onnx.load(tmp_path / "tuned.onnx")
    for tensor in before.graph.initializer:
        tensor.raw_data = (2 * onnx.numpy_helper.to_array(tensor)).tobytes()
    assert after == before


@pytest.mark.parametrize("kind", ["plain", "compressed"])
def test_more_shards_than_a_process_may_map(kind, tmp_path):
    """Compressed arrays are mapped once they have used up the memory for scratch data."""
    count, width = (70_000, 4) if kind == "plain" else (17_500, 1024)
    model, data = growth.write_mlp(tmp_path, layers=1, width=width, samples=7)
    program = Program.compile(model, tmp_path / "program", loss="mse", stages=1, batch=700)
    shards = growth.write_shards(data, tmp_path / "shards", count, compresses=kind != "plain")
    whole, sharded = (json.loads(program.call("eval", data=x)) for x in (data, shards))
    assert sharded == {"loss": pytest.approx(whole["loss"], 1e-5), "samples": count}


def test_a_long_recurrence_is_planned(tmp_path):
    options = {"loss": "mse", "stages": 2, "micro_batches": 2, "schedule": "1f1b"}
    plan, _ = write_plan(tmp_path / "plan.json", growth.write_lstm(tmp_path, 2000), **options)
    assert plan["lower_bound_us"] <= plan["bottleneck_us"]


FORKS = """
import os, sys, threading, numpy as np, gpipe
model = gpipe.compile(sys.argv[1], loss="mse", batch=64)
batch, steps = dict(np.load(sys.argv[2])), threading.Event()
def train():
    while not steps.is_set():
        model.step(batch)
(thread := threading.Thread(target=train)).start()
for _ in range(5):
    if os.fork() == 0:
        try:
            model.step(batch)
        except gpipe.Error as error:
            model.close()
            os._exit("fork" not in str(error))
        os._exit(1)
    assert os.wait()[1] == 0
steps.set(), thread.join()
assert model.path.exists()
model.close()
assert not os.listdir(os.environ["TMPDIR"])
"""


def test_a_fork_during_a_step_neither_hangs_nor_removes_files(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    run(
        "timeout",
        120,
        sys.executable,
        "-c",
        FORKS,
        *growth.write_mlp(tmp_path, layers=4, samples=64),
    )
