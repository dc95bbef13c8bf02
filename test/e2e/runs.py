"""A small model to train, and ways to run it and to look at what it has saved."""

import contextlib
import json
import subprocess
import time

import numpy as np

from gpipe_reference.tools import Program, attempt, flags
from graphs import Graph

SAMPLES = 21


def compile_layers(folder, activation="Tanh", layers=4, name="program", seed=0, **options):
    g = Graph(seed=seed)
    x = g.batched(g.normal(SAMPLES, 32), "x")
    labels = g.random.integers(32, size=SAMPLES)
    for layer in range(layers):
        x = g.op(activation, g.op("MatMul", x, g.weight(g.normal(32, 32) / 6, f"w{layer}")))
        x = g.op("Dropout", x, 0.2, np.array(True))
    model, data = g.output(x).save(folder, labels=labels)
    options = {"loss": "cross-entropy", "stages": 2, "batch": 8, "micro_batches": 4, **options}
    program = Program.compile(model, folder / name, **options)
    program.options = {"data": data, "threads": 1, "lr": 0.01}
    return program


def train(program, folder, status=0, **options):
    """Returns its warnings and errors."""
    result = attempt(program.path, "train", checkpoint=folder, **program.options | options)
    assert result.returncode == status, result.stderr
    return result.stderr


def manifest_of(folder):
    return json.loads((folder / "checkpoint.json").read_text())


def bits_of(folder):
    manifest = manifest_of(folder)
    return [(folder / manifest[key]).read_bytes() for key in ("weights", "optimizer_state")]


def contents_of(folder):
    return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def losses_in(log):
    return [(x["step"], x["loss"]) for x in map(json.loads, log.read_text().splitlines())]


@contextlib.contextmanager
def running(program, folder, log, launcher=(), **options):
    """Trains without end, and has taken some steps."""
    options = program.options | {"steps": 10**9, "checkpoint": folder, "log": log} | options
    words = [*launcher, program.path, "train", *flags(**options)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(words, text=True, **pipes) as process:
        try:
            await_steps(process, log, 3)
            yield process
        finally:
            process.kill()


def await_steps(process, log, more):
    def count():
        return log.read_text().count("\n") if log.exists() else 0

    goal = count() + more
    while count() < goal:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


def assert_is_a_good_step(program, folder, **options):
    """The folder has the bits of a run to the same step that met no trouble."""
    step, straight = manifest_of(folder)["step"], folder.with_name("straight")
    train(program, straight, steps=step, overwrite=True, **options)
    assert bits_of(folder) == bits_of(straight)
    return step
