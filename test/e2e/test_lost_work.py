"""No slip and no error costs a run more than the step that it was taking."""

import os
import resource
import shutil
import signal
import subprocess

import numpy as np
import pytest

import gpipe
from gpipe_reference.launching import find_mpirun, mpirun
from gpipe_reference.tools import Program, attempt, flags, read_log
from graphs import Graph
from helpers import UNSAVED, assert_refused
from runs import (
    assert_is_a_good_step,
    await_steps,
    bits_of,
    compile_layers,
    contents_of,
    manifest_of,
    running,
    train,
)
from stopping import TOKENS, embedder

SETTINGS = {"lr": 1e-4, "betas": "0.8,0.9", "clip_norm": 0.05, "weight_decay": 0.3}
SETTINGS |= {
    "no_decay": ["w1", "[w ,]2"],
    "warmup_steps": 2,
    "lr_schedule": "cosine",
    "final_lr": 1e-5,
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    program = compile_layers(tmp_path_factory.mktemp("layers"))
    del program.options["lr"]
    return program


@pytest.fixture(scope="module")
def library(program):
    return compile_layers(program.path.parent, name="model.so", library=True).path


@pytest.fixture
def batch(program):
    return {name: array[:8] for name, array in np.load(program.options["data"]).items()}


def test_a_new_run_replaces_an_earlier_one_only_if_asked(program, tmp_path):
    saved, log = tmp_path / "saved", tmp_path / "log"
    train(program, saved, steps=6, checkpoint_every=1, log=log)
    command = [program.path, "train", *flags(checkpoint=saved, steps=2, log=log, **program.options)]
    assert_refused(tmp_path, command, "holds step 6", "--resume", "--overwrite")
    assert_refused(tmp_path, [*command, "--resume", "--overwrite"], "--resume", status=2)
    (saved / "checkpoint.json").write_text("{")
    assert_refused(tmp_path, command, "a damaged checkpoint")
    (saved / "checkpoint.json").unlink()
    assert_refused(tmp_path, command, "holds step 5")

    assert train(program, saved, steps=2, overwrite=True) == ""
    assert assert_is_a_good_step(program, saved) == 2
    assert not (saved / "earlier").exists()


def test_the_library_pushes_out_only_its_own_checkpoints(program, library, batch, tmp_path):
    best, last, other = (tmp_path / name for name in ["best", "last", "other"])
    train(program, other, steps=4)
    first = gpipe.load(library)
    for folder in [best, last, best]:
        first.step(batch)
        first.save(folder)

    second, before = gpipe.load(library), contents_of(tmp_path)
    for folder in [best, other]:
        with pytest.raises(gpipe.Error, match=r"holds step \d of another run"):
            second.save(folder)
    assert contents_of(tmp_path) == before
    second.restore(last)
    second.save(best)
    second.restore(other)
    second.save(other)
    gpipe.load(library).save(best, overwrite=True)
    assert (manifest_of(best)["step"], (best / "earlier").exists()) == (0, False)


def test_a_resumed_run_has_the_checkpoints_settings(program, tmp_path):
    whole, log = tmp_path / "whole", tmp_path / "log"
    train(program, whole, steps=9, checkpoint_every=3, checkpoint_keep=5, log=log, **SETTINGS)
    rates = [line["lr"] for line in read_log(log)]

    def resume(name, **options):
        shutil.copytree(min((whole / "earlier").iterdir()), tmp_path / name)
        return train(program, tmp_path / name, resume=True, log=log, **options)

    # It stops early once, which must not move the end of the schedule.
    assert resume("same", steps=5) == train(program, tmp_path / "same", steps=9, resume=True) == ""
    assert bits_of(tmp_path / "same") == bits_of(whole)
    assert len(list((tmp_path / "same" / "earlier").iterdir())) == 3

    assert "--lr 0.5" in resume("faster", steps=4, lr=0.5, final_lr=0.05)
    assert read_log(log)[-1]["lr"] == pytest.approx(5000 * rates[3])
    assert "grad_norm" in read_log(log)[-1]
    resume("level", steps=5, lr_schedule="constant")
    assert read_log(log)[-1]["lr"] == pytest.approx(1e-4)
    assert "now falls until step 20" in resume("longer", steps=20)


def test_settings_that_another_optimizer_lacks_are_dropped(tmp_path):
    saved = tmp_path / "saved"
    train(compile_layers(tmp_path, optimizer="sgd-momentum"), saved, steps=1, nesterov=True)
    plain = compile_layers(tmp_path, optimizer="sgd")
    assert "this run has '--lr 0.01'" in train(plain, saved, steps=2, resume=True)


def test_the_library_restores_the_settings_too(library, batch, tmp_path):
    options = SETTINGS | {"betas": (0.8, 0.9), "decay_steps": 6}
    first, second = gpipe.load(library, **options), gpipe.load(library)
    first.step(batch), first.set_learning_rate(3e-4), first.step(batch), second.step(batch)
    first.save(tmp_path / "saved")
    second.restore(tmp_path / "saved")
    for _ in range(3):
        first.step(batch), second.step(batch)
        assert first.last_step == second.last_step
    assert first.last_step.gradient_norm > 0.05


def test_resuming_on_other_data_counts_on_or_refuses(program, tmp_path):
    saved, fewer = tmp_path / "saved", tmp_path / "fewer.npz"
    np.savez(fewer, **{name: x[:7] for name, x in np.load(program.options["data"]).items()})
    train(program, saved, epochs=2)
    assert "epoch 3 starts" in train(program, saved, epochs=3, resume=True, data=fewer)
    assert manifest_of(saved)["step"] == 2 * 3 + 1
    assert "no step to take" in train(program, saved, status=1, epochs=3, resume=True)
    result = attempt(program.path, "train", checkpoint=saved, epochs=3, resume=True, data=fewer)
    assert (result.returncode, "no step is left" in result.stdout) == (0, True)


def test_a_run_that_saves_nothing_says_so(program):
    assert attempt(program.path, "train", steps=1, **program.options).stderr == UNSAVED


@pytest.mark.parametrize("flag", ["data", "validate"])
def test_a_bad_token_is_found_before_the_first_step(flag, tmp_path):
    g = Graph()
    tokens = g.input(g.random.integers(-9, 9, size=(3, 20), dtype=np.int32), "tokens", [3, "batch"])
    rows = g.op("Gather", g.weight(g.normal(9, 4)), g.op("Transpose", tokens), name="embed")
    model, data = g.output(rows).save(tmp_path, labels=g.normal(20, 3, 4))
    program = Program.compile(model, tmp_path / "program", loss="mse", batch=4, dim="batch=4")
    program.train(data, steps=1, validate=data)
    arrays = dict(np.load(data))
    arrays["tokens"][1, 17] = 9
    np.savez(tmp_path / "bad.npz", **arrays)
    options = flags(
        **{"data": data, flag: tmp_path / "bad.npz"}, steps=9, checkpoint=tmp_path / "saved"
    )
    phrases = ["bad.npz' holds the index 9 in sample 17", "node 'embed'"]
    assert_refused(tmp_path, [program.path, "train", *options], *phrases)


@pytest.mark.parametrize(
    "where", ["cpu", pytest.param("cuda-emulated", marks=pytest.mark.cuda), "mpi"]
)
def test_the_last_good_step_is_saved_before_an_error(where, tmp_path):
    if where == "mpi" and not find_mpirun():
        pytest.skip("gpipe was built without MPI")
    model, data = embedder(tmp_path, 16)
    options = {"loss": "cross-entropy", "stages": 2, "batch": 4, "micro_batches": 2}
    program = Program.compile(
        model, tmp_path / "program", target=where.replace("mpi", "cpu"), **options
    )
    program.options = {"data": data, "threads": 1, "no_shuffle": True}
    launcher = mpirun("-n", 2) if where == "mpi" else []
    arrays, bad, saved = dict(np.load(data)), tmp_path / "bad.npz", tmp_path / "saved"
    arrays["kinds"][18] = TOKENS
    np.savez(bad, **arrays)

    for trouble, step, phrase in [
        ({"data": bad}, 4, f"at step 5, which has samples 16, 17, 18, 19 of '{bad}'"),
        ({"validate": bad}, 6, "in the data of --validate"),
        ({"log": "/dev/full"}, 1, "No space left"),
    ]:
        given = program.options | {"steps": 9, "checkpoint": saved, "overwrite": True} | trouble
        result = attempt(*launcher, program.path, "train", **given)
        assert (result.returncode, result.stderr.count("error: ")) == (1, 1), result.stderr
        assert phrase in result.stderr and f"holds step {step}\n" in result.stderr
        assert assert_is_a_good_step(program, saved) == step


def test_the_step_before_a_loss_of_nan_is_saved(program, tmp_path):
    arrays = dict(np.load(program.options["data"]))
    arrays["x"][17, 3] = np.nan
    np.savez(tmp_path / "bad.npz", **arrays)
    error = train(
        program, tmp_path / "saved", 1, steps=9, no_shuffle=True, data=tmp_path / "bad.npz"
    )
    assert "holds NaN in sample 17" in error
    assert assert_is_a_good_step(program, tmp_path / "saved", no_shuffle=True) == 2


def test_validation_writes_nothing_to_disk(tmp_path):
    """No file may be larger than a small part of the weight."""
    g = Graph()
    x = g.op("MatMul", g.batched(g.normal(4, 1024)), g.weight(g.normal(1024, 1024)))
    model, data = g.output(x).save(tmp_path, labels=g.normal(4, 1024))
    program = Program.compile(model, tmp_path / "program", loss="mse", stages=1)
    options = flags(data=data, validate=data, validate_every=2, steps=5, log=tmp_path / "log")
    subprocess.run(
        [program.path, "train", *options],
        check=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16)),
    )
    assert (tmp_path / "log").read_text().count("val_loss") == 3


def test_a_hangup_under_nohup_stops_nothing(program, tmp_path):
    with running(program, tmp_path / "saved", tmp_path / "log", launcher=["nohup"]) as process:
        os.kill(process.pid, signal.SIGHUP)
        await_steps(process, tmp_path / "log", 50)
