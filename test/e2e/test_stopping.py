"""An error or a signal stops all ranks in the middle of a step."""

import functools
import json
import signal
import subprocess

import numpy as np
import pytest

from gpipe_reference.tools import Program, checkpoint_weights, flags
from graphs import assert_close
from helpers import UNSAVED
from stopping import PATIENCE, TOKENS, embedder, interrupt

MICRO_BATCHES = 400


@pytest.fixture(scope="module")
def with_long_steps(tmp_path_factory):
    """Padding is computed like any sample, so a huge batch needs no data."""

    @functools.cache
    def build(target):
        folder = tmp_path_factory.mktemp(target)
        width, samples = (1024, 4096) if target == "cpu" else (128, 256)
        model, data = embedder(folder, width)
        options = {"batch": samples * MICRO_BATCHES, "micro_batches": MICRO_BATCHES, "stages": 2}
        options |= {"target": target, "loss": "cross-entropy", "schedule": "1f1b"}
        return Program.compile(model, folder / "program", **options), data

    return build


@pytest.mark.parametrize("command", ["train", "infer"])
def test_a_signal_abandons_a_long_step(with_long_steps, target, command, tmp_path):
    program, data = with_long_steps(target)
    options = {"steps": 1} if command == "train" else {"output": tmp_path / "out.npz"}
    trace = tmp_path / "trace.json"
    message = interrupt(
        program, command, tmp_path / "log", 0, 0.3, data=data, trace=trace, **options
    )
    assert message == "program: interrupted"
    assert {path.name for path in tmp_path.iterdir()} == {"log", "trace.json"}
    assert (tmp_path / "log").read_text() == ""
    runs = [e for e in json.loads(trace.read_text())["traceEvents"] if e.get("cat") == "run"]
    assert len(runs) < MICRO_BATCHES


def test_an_abandoned_first_step_saves_the_initial_weights(with_long_steps, target, tmp_path):
    (program, data), saved = with_long_steps(target), tmp_path / "saved"
    options = {"data": data, "steps": 1, "checkpoint": saved}
    assert interrupt(program, "train", tmp_path / "log", 0, 0.3, **options).endswith("step 0")
    assert_close(checkpoint_weights(saved), program.initial_weights(), 0)

    # They never take the place of an earlier run's work, though.
    index = json.loads((saved / "checkpoint.json").read_text()) | {"version": 1, "step": 7}
    del index["crc32"]
    (saved / "checkpoint.json").write_text(json.dumps(index))
    message = interrupt(program, "train", tmp_path / "again", 0, overwrite=True, **options)
    assert message == "program: interrupted"
    assert json.loads((saved / "checkpoint.json").read_text()) == index


@pytest.mark.parametrize("name", ["tokens", "kinds"])
def test_an_error_abandons_a_long_step(with_long_steps, target, name, tmp_path):
    program, data = with_long_steps(target)
    np.savez(tmp_path / "bad.npz", **dict(np.load(data)) | {name: np.full(24, TOKENS)})
    options = flags(data=tmp_path / "bad.npz", steps=1, threads=1, trace=tmp_path / "trace.json")
    words = [program.path, "train", *options]
    result = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 1
    (message,) = result.stderr.removeprefix(UNSAVED).splitlines()
    assert "out of range" in message
    assert ("'kind'" in message) == (name == "kinds")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.npz"]


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_resuming_after_signals_gives_the_same_bits(target, precision, tmp_path):
    """The signals land anywhere in a step: before, between and after the ranks' updates."""
    model, data = embedder(tmp_path, 128 if target == "cpu" else 16)
    options = {"loss": "cross-entropy", "stages": 3, "batch": 8, "micro_batches": 4}
    options |= {"target": target, "precision": precision, "schedule": "1f1b"}
    program = Program.compile(model, tmp_path / "program", **options)
    log, saved, steps = tmp_path / "program.jsonl", tmp_path / "saved", 0
    options = {"data": data, "checkpoint": saved, "resume": True}
    for attempt in range(8):
        stop = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1][attempt % 4]
        message = interrupt(program, "train", log, steps + 1, stop=stop, steps=10**8, **options)
        steps = json.loads((saved / "checkpoint.json").read_text())["step"]
        assert message == f"program: interrupted; '{saved}' holds step {steps}"

    resumed = program.train(steps=steps + 1, threads=1, **options)
    straight = program.train(data, steps=steps + 1, threads=1, checkpoint=tmp_path / "straight")
    assert resumed == straight
    assert_close(checkpoint_weights(saved), checkpoint_weights(tmp_path / "straight"), 0)
