"""What a program says of its own run: `--trace`, `--profile` and `--timings`."""

import collections
import functools
import itertools
import json

import numpy as np
import pytest

from gpipe_reference.tools import Program, attempt
from graphs import Graph, assert_close
from helpers import UNSAVED

LAYERS, SAMPLES, BATCH, MICRO_BATCHES, WIDTH = 6, 203, 8, 2, 32
BATCHES = -(-SAMPLES // BATCH)
OPTIONS = {"loss": "mse", "batch": BATCH, "micro_batches": MICRO_BATCHES, "schedule": "1f1b"}


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """Equal layers. The first one's result is an output too, so two ranks write outputs."""
    g, folder = Graph(), tmp_path_factory.mktemp("chain")
    layers = [g.batched(g.normal(SAMPLES, WIDTH))]
    for _ in range(LAYERS):
        layers.append(
            g.op("Tanh", g.op("MatMul", layers[-1], g.weight(g.normal(WIDTH, WIDTH) / 5)))
        )
    g.labels = g.normal(SAMPLES, WIDTH)
    model, g.data_path = g.output(layers[-1], layers[1]).save(folder, labels=g.labels)

    @functools.cache
    def program(target, stages=3):
        path = folder / f"{target}-{stages}"
        options = {"target": target, "stages": stages, "plan": f"{path}.json", **OPTIONS}
        return Program.compile(model, path, recompute="never", **options)

    g.program = program
    return g


def slices(path):
    """A trace's slices, by rank and in order."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert names == {rank: f"rank {rank}" for rank in range(len(names))}
    return [[e for e in events if e["ph"] == "X" and e["tid"] == rank] for rank in names]


def end_of(event):
    return event["ts"] + event["dur"]


def runs_of(track, kind):
    runs = [event for event in track if event["args"]["kind"] == kind]
    return {(run["args"]["step"], run["args"]["micro_batch"]): run for run in runs}


def test_a_trace_holds_every_action_in_its_order(chain, target, tmp_path):
    program, trace = chain.program(target), tmp_path / "trace.json"
    losses = program.train(chain.data_path, steps=3, trace=trace)
    assert losses == program.train(chain.data_path, steps=3)

    tracks = slices(trace)
    pieces = list(itertools.product([1, 2, 3], range(MICRO_BATCHES)))
    for rank, track in enumerate(tracks):
        assert all(end_of(a) <= b["ts"] + 0.002 for a, b in itertools.pairwise(track))
        assert list(runs_of(track, "forward")) == list(runs_of(track, "backward")) == pieces
        assert [step for step, _ in runs_of(track, "update")] == [1, 2, 3]
        for category in ("transfer", "wait"):
            messages = [e["args"] for e in track if e["cat"] == category]
            messages = [m for m in messages if m["bytes"] > 4]  # Not the count of samples.
            counts = collections.Counter((m["kind"], m["peer"], m["bytes"]) for m in messages)
            peers = {rank - 1, rank + 1} & {0, 1, 2}
            ends = itertools.product(["send", "receive"], peers, [BATCH // 2 * WIDTH * 4])
            assert counts == dict.fromkeys(ends, len(pieces))

    # The tracks share one clock. A GPU's own is tied to it only by what the host has seen.
    if target == "cpu":
        for (earlier, later), piece in itertools.product(itertools.pairwise(tracks), pieces):
            for kind, first, second in [("forward", earlier, later), ("backward", later, earlier)]:
                assert end_of(runs_of(first, kind)[piece]) <= runs_of(second, kind)[piece]["ts"]


@pytest.mark.parametrize("command", ["infer", "eval"])
def test_batches_stream_through(chain, target, command, tmp_path):
    program, trace, expected = chain.program(target), tmp_path / "trace.json", chain.expected()
    if command == "infer":
        assert_close(program.infer(chain.data_path, trace=trace, log=tmp_path / "log"), expected)
        lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
        assert [line["step"] for line in lines] == list(range(1, BATCHES + 1))
    else:
        loss = json.loads(program.call("eval", data=chain.data_path, trace=trace))["loss"]
        errors = next(iter(expected.values())) - chain.labels
        assert loss == pytest.approx(np.mean(errors**2), rel=1e-5)

    def batches_ahead(count):
        """The batches that the first rank began before the last had finished `count` earlier."""
        first, _, last = (runs_of(track, "forward") for track in slices(trace))
        steps = range(1 + count, BATCHES + 1)
        return [s for s in steps if first[s, 0]["ts"] < end_of(last[s - count, MICRO_BATCHES - 1])]

    # A busy host may run the ranks in turn, so an overlap need only show in one of several runs.
    for _ in range(10):
        # Sends are unbuffered, so nothing piles up between the ranks.
        assert target != "cpu" or not batches_ahead(4)
        if batches_ahead(1):
            return
        output = {"output": tmp_path / "again.npz"} if command == "infer" else {}
        program.call(command, data=chain.data_path, trace=trace, **output)
    pytest.fail("no batch began before the one before it had finished")


def test_a_profile_counts_each_routine_under_a_key_that_lasts(chain, target, tmp_path):
    def calls_by_key(stages):
        path = tmp_path / f"{stages}.json"
        chain.program(target, stages).train(chain.data_path, steps=4, profile=path, threads=1)
        profile = json.loads(path.read_text())
        assert (profile["version"], profile["ranks"], profile["steps"]) == (1, stages, 3)
        assert profile["device"]
        assert profile["threads"] == (1 if target == "cpu" else 0)
        for rank in range(stages):
            routines, runs = (
                sum(entry["total_us"] for entry in profile[table] if entry["rank"] == rank)
                for table in ("routines", "stages")
            )
            assert 0 < routines <= runs
        calls = collections.Counter()
        for routine in profile["routines"]:
            for key in routine.get("members") or [routine["key"]]:
                calls[key] += routine["calls"]
        return {key: count for key, count in calls.items() if key.startswith("matmul")}

    # Each layer has a product and two gradients, but nothing needs that of the model's input.
    assert sum(calls_by_key(3).values()) == 3 * MICRO_BATCHES * (3 * LAYERS - 1)
    assert calls_by_key(1) == calls_by_key(3)


def test_timings_stand_beside_the_plan(chain, target):
    program = chain.program(target)
    result = attempt(program.path, "train", data=chain.data_path, steps=3, timings=True)
    plan = json.loads(program.path.with_name(f"{program.path.name}.json").read_text())
    rows = [line.split() for line in result.stderr.removeprefix(UNSAVED).splitlines()]
    times = {(row[0], row[2]): [float(cell) for cell in row[3:]] for row in rows[1:] if row[5:6]}
    assert times["all", "step"][2] == pytest.approx(plan["step_us"] / 1000, abs=0.001)
    for rank, (stage, memory) in enumerate(zip(plan["stages"], rows[-3:], strict=True)):
        runs, measured, predicted = times[str(rank), "forward"]
        assert runs == 2 * MICRO_BATCHES
        assert measured > 0
        assert predicted == pytest.approx(stage["forward_us"] / 1000, abs=0.001)
        assert 0 < int(memory[1]) <= int(memory[2]) == stage["peak_bytes"]


def test_info_has_an_empty_trace(chain, tmp_path):
    chain.program("cpu").call("info", trace=tmp_path / "trace.json")
    assert slices(tmp_path / "trace.json") == []


@pytest.mark.parametrize("flag", ["trace", "profile"])
def test_a_bad_path_is_refused_before_any_step(chain, flag, tmp_path):
    log = tmp_path / "log"
    for path, status, phrase in [
        (tmp_path / "missing" / "file.json", 1, "folder does not exist"),
        (chain.data_path, 2, "would destroy an input"),
        (log, 2, "two outputs"),
    ]:
        options = {"data": chain.data_path, "steps": 1, "log": log, flag: path}
        result = attempt(chain.program("cpu").path, "train", **options)
        assert (result.returncode, phrase in result.stderr) == (status, True)
        assert not any(tmp_path.iterdir())
