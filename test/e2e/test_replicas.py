"""Copies of the pipeline on disjoint samples train as one device does."""

import itertools
import json

import numpy as np
import pytest

from gpipe_reference import tensors
from gpipe_reference.cases import read_facts
from gpipe_reference.tools import BIN, Program, checkpoint_weights, run
from graphs import Graph, assert_close
from stopping import interrupt
from tied import STEPS, TOKENS, WIDTH, Tied, check_with_clipping, column

SHARDED = {"shard_optimizer": True}


@pytest.fixture
def tied(tmp_path):
    return Tied(tmp_path)


def pytest_generate_tests(metafunc):
    if "shards" in metafunc.fixturenames:
        sweeps = metafunc.config.getoption("cases") or metafunc.config.getoption("all_plans")
        every = itertools.product(["cpu", "cuda-emulated"], [False, True])
        metafunc.parametrize(("target", "shards"), list(every) if sweeps else [("cpu", True)])


def test_two_by_two_matches_pytorch(case, target, shards, tmp_path):
    facts, data = read_facts(case), case / "data.npz"
    options = {"loss": facts["loss"], "batch": facts["batch"], "optimizer": "sgd"}
    options |= {"target": target, "stages": 2, "replicas": 2} | (SHARDED if shards else {})
    program = Program.compile(case / "train.onnx", tmp_path / "program", **options)

    losses = program.train(data, steps=4, lr=facts["lr"])
    np.testing.assert_allclose(losses, facts["losses"], rtol=2e-4)
    assert json.loads(program.call("eval", data=data))["loss"] == pytest.approx(losses[0], rel=1e-5)
    assert_close(program.infer(data), dict(np.load(case / "expected.npz")))


@pytest.mark.parametrize(
    ("target", "optimizer", "options"),
    [
        ("cpu", "adamw", {"replicas": 3}),
        ("cpu", "lamb", {"replicas": 3, **SHARDED}),
        ("cpu", "sgd-momentum", {"replicas": 2, "offload_optimizer": True, **SHARDED}),
        ("cuda-emulated", "lamb", {"replicas": 2, **SHARDED}),
    ],
)
def test_uneven_batches_and_clipping_match_pytorch(tied, target, optimizer, options, monkeypatch):
    check_with_clipping(tied, monkeypatch, target=target, optimizer=optimizer, **options)


def test_equal_replicas_give_the_same_bits_in_every_plan(tied):
    plans = [
        {"stages": 1},
        {"stages": 3, "schedule": "zero-bubble", "recompute": "except-last", **SHARDED},
        {"stages": 2, "schedule": "interleaved", **SHARDED},
    ]
    saved, trace = tied.folder / "plan.json", tied.folder / "trace.json"
    runs = [tied.train(tied.compile(replicas=3, plan=saved, **plan)) for plan in plans]

    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"replicas_adjacent": True}))
    runs.append(tied.train(tied.compile(from_plan=saved), trace=trace))
    assert "rank 1 (stage 0 of replica 1)" in trace.read_text()
    for log, changes in runs[1:]:
        assert column(log, "loss") == column(runs[0][0], "loss")
        assert_close(changes, runs[0][1], 0)


def test_a_sharded_checkpoint_resumes_with_other_replicas(tied):
    losses, _, changes = tied.in_pytorch("adamw")
    plans = [{"replicas": 2, **SHARDED}, {"replicas": 1}, {"replicas": 3, "stages": 1, **SHARDED}]
    for steps, plan in zip([1, 2, STEPS], plans, strict=True):
        log, actual = tied.train(tied.compile(**plan), steps=steps, resume=True, epsilon=1e-3)
    np.testing.assert_allclose(column(log, "loss"), losses, rtol=2e-4)
    assert_close(actual, changes, 1e-3)
    index = json.loads((tied.folder / "saved" / "checkpoint.json").read_text())
    state = tensors.load(tied.folder / "saved" / index["optimizer_state"])
    assert state["exp_avg/table"].shape == (TOKENS, WIDTH)


def test_sharded_filters_survive_signals_with_the_same_bits(target, tmp_path):
    """A filter is held transposed, and in bf16 its master copy is sharded too."""
    g = Graph()
    x = g.batched(g.normal(8, 5, 4, 4))
    for inputs, outputs in [(5, 9), (9, 7)]:
        x = g.op(
            "Tanh", g.op("Conv", x, g.weight(g.normal(outputs, inputs, 3, 3) / 8), pads=[1] * 4)
        )
    model, data = g.output(x).save(tmp_path, labels=g.normal(8, 7, 4, 4))
    plan = {"loss": "mse", "batch": 8, "stages": 2, "replicas": 2, "micro_batches": 2}
    plan |= {"target": target, "precision": "bf16"}

    program, saved = Program.compile(model, tmp_path / "p", **plan | SHARDED), tmp_path / "saved"
    options, steps = {"data": data, "checkpoint": saved, "resume": True}, 0
    for _ in range(4):
        interrupt(program, "train", tmp_path / "p.jsonl", steps + 1, steps=10**8, **options)
        steps = json.loads((saved / "checkpoint.json").read_text())["step"]

    whole, straight = Program.compile(model, tmp_path / "p", **plan), tmp_path / "straight"
    resumed = whole.train(steps=steps + 1, threads=1, **options)
    assert resumed == whole.train(data, steps=steps + 1, threads=1, checkpoint=straight)
    assert_close(checkpoint_weights(saved), checkpoint_weights(straight), 0)


@pytest.mark.parametrize(("target", "options"), [("cpu", {}), ("cuda-emulated", SHARDED)])
def test_gradients_that_travel_in_bf16_lose_only_its_rounding(tied, target, options):
    losses, _, changes = tied.in_pytorch("sgd")
    options = {"target": target, "replicas": 2, "reduce_precision": "bf16", **options}
    log, actual = tied.train(tied.compile(optimizer="sgd", **options))
    assert log[0]["loss"] == pytest.approx(losses[0], rel=1e-6)
    assert_close(actual, changes, 2**-7)
    assert np.abs(actual["up0"] - changes["up0"]).max() > 2**-12 * np.abs(changes["up0"]).max()


def test_all_replicas_skip_a_step_that_overflows(tied, target):
    """Here the master weights are sharded too, and only their rounded copies are gathered."""
    losses, _, changes = tied.in_pytorch("lamb")
    program = tied.compile(target=target, optimizer="lamb", precision="f16", replicas=2, **SHARDED)
    log, actual = tied.train(program, loss_scale=64, epsilon=1e-3)
    np.testing.assert_allclose(column(log, "loss"), losses, rtol=2e-3)
    for name, change in changes.items():
        assert np.linalg.norm(actual[name] - change) < 0.01 * np.linalg.norm(change), name

    log, actual = tied.train(program, "overflowed", loss_scale=2**40)
    assert all(column(log, "skipped"))
    assert not any(change.any() for change in actual.values())


def test_dropout_and_batch_norm_follow_the_samples_and_not_the_replicas(tmp_path):
    g = Graph()
    x = g.op("MatMul", g.batched(2 + g.normal(10, 3, 40)), g.weight(g.normal(40, 40) / 6))
    stored = [g.weight(1 + np.abs(g.normal(3))) for _ in range(4)]
    x, _, _ = g.op("BatchNormalization", x, *stored, training_mode=1, outputs=3)
    g.output(g.op("Dropout", g.op("Tanh", x), 0.5, True))
    model, data = g.save(tmp_path, labels=g.normal(10, 3, 40))

    results = []
    for plan in [{"micro_batches": 3}, {"replicas": 3, "micro_batches": 1, **SHARDED}]:
        program = Program.compile(model, tmp_path / "p", loss="mse", batch=6, stages=2, **plan)
        saved = tmp_path / f"saved{len(results)}"
        losses = program.train(data, steps=4, lr=0.01, checkpoint=saved)
        results.append({"losses": np.array(losses), **checkpoint_weights(saved)})
    assert_close(results[1], results[0], 1e-5)


def test_buckets_start_while_the_last_backward_pass_runs(tied):
    program, trace = tied.compile(replicas=2, schedule="1f1b"), tied.folder / "trace.json"
    program.train(tied.data, steps=1, trace=trace)
    events = [x for x in json.loads(trace.read_text())["traceEvents"] if x["ph"] == "X"]

    def kinds_on(rank):
        own = sorted((x for x in events if x["tid"] == rank), key=lambda x: x["ts"])
        return [x["args"]["kind"] for x in own if x["cat"] != "wait"]

    def last(kinds, kind):
        return len(kinds) - 1 - kinds[::-1].index(kind)

    first_stage = kinds_on(0)
    assert first_stage.index("all-reduce") < last(first_stage, "backward")
    # Elsewhere, the gradient that the stage before waits for goes first.
    last_stage = kinds_on(3)
    assert last_stage[last(last_stage, "backward") + 1 :][:2] == ["send", "all-reduce"]


def test_each_replica_holds_its_share_of_the_optimizer_state(tied):
    def stage(**options):
        path = tied.folder / "plan.json"
        options |= {"target": "cpu", "stages": 1, "batch": 8, "micro_batches": 1, "replicas": 4}
        run(BIN / "gpipe-plan", tied.model, loss="cross-entropy", plan=path, **options)
        return json.loads(path.read_text())["stages"][0]

    state = 2 * sum(weight.nbytes for weight in tied.graph.weights.values())
    whole, sharded = stage(), stage(**SHARDED)
    for key in ("peak_bytes", "optimizer_bytes"):
        assert whole[key] - sharded[key] == pytest.approx(state * 3 / 4, rel=0.05)
