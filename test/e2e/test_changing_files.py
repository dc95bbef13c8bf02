"""Files that change during a run, that belong to another, or that cannot be written."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

import gpipe
from gpipe_reference.tools import BIN, Program, attempt, checkpoint_weights, flags, run
from graphs import Graph, assert_close
from helpers import assert_refused
from runs import assert_is_a_good_step, await_steps, compile_layers, running, train


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compile_layers(tmp_path_factory.mktemp("layers"), freeze="w[12]", precision="bf16")


def scramble(path):
    """In place, at the same size, and with the time put back."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(before.st_size // 4))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def cut_short(path):
    os.truncate(path, 0)


@pytest.mark.parametrize("change", [scramble, cut_short])
def test_a_run_owns_the_weights_that_it_loaded(program, change, tmp_path):
    weights, log = shutil.copy(f"{program.path}.weights", tmp_path / "weights"), tmp_path / "log"
    options = {"weights": weights, "validate": program.options["data"]}
    with running(program, tmp_path / "saved", log, **options) as process:
        change(weights)
        await_steps(process, log, 7)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert_is_a_good_step(program, tmp_path / "saved")


def test_adapters_go_on_when_their_base_changes(tmp_path):
    adapted, saved = compile_layers(tmp_path, lora="w*"), tmp_path / "saved"
    weights = shutil.copy(f"{adapted.path}.weights", tmp_path / "weights")
    with running(
        adapted, saved, tmp_path / "log", weights=weights, validate=adapted.options["data"]
    ) as process:
        scramble(weights)
        await_steps(process, tmp_path / "log", 7)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    step = assert_is_a_good_step(adapted, saved)
    assert train(adapted, saved, steps=step + 1, resume=True) == ""


@pytest.mark.parametrize("change", [scramble, cut_short])
def test_data_that_changes_stops_the_run_at_its_last_good_step(program, change, tmp_path):
    data = shutil.copy(program.options["data"], tmp_path / "data.npz")
    with running(program, tmp_path / "saved", tmp_path / "log", data=data) as process:
        change(data)
        assert f"'{data}' has changed while in use" in process.stderr.read()
        assert process.wait() == 1
    assert_is_a_good_step(program, tmp_path / "saved")


def test_data_that_is_linked_or_replaced_has_not_changed(program, tmp_path):
    data, log = shutil.copy(program.options["data"], tmp_path / "data.npz"), tmp_path / "log"
    with running(program, tmp_path / "saved", log, data=data) as process:
        data.chmod(0o400), os.link(data, tmp_path / "backup")
        await_steps(process, log, 7)
        (tmp_path / "new").write_text("other contents"), (tmp_path / "new").replace(data)
        await_steps(process, log, 7)
        process.terminate(), process.wait()
    assert_is_a_good_step(program, tmp_path / "saved")


def test_python_may_save_over_the_weights_that_it_loaded(tmp_path):
    library = compile_layers(tmp_path, name="model.so", library=True, freeze="w1")
    batch = {name: array[:8] for name, array in np.load(library.options["data"]).items()}
    path = shutil.copy(f"{library.path}.weights", tmp_path / "weights")
    model, idle = (gpipe.load(library.path, weights=path) for _ in range(2))
    undisturbed = gpipe.load(library.path)
    assert model.step(batch) == undisturbed.step(batch)
    path.write_bytes(safetensors.numpy.save({"w0": np.zeros(1)}))

    assert_close(model.infer(batch), undisturbed.infer(batch), 0)
    model.save(tmp_path / "saved")
    assert_close(checkpoint_weights(tmp_path / "saved"), undisturbed.get_weights(), 0)
    for call in [idle.get_weights, lambda: idle.infer(batch), lambda: idle.step(batch)]:
        with pytest.raises(gpipe.Error, match="has changed while in use"):
            call()


@pytest.mark.parametrize("change", [{"seed": 1}, {"activation": "Sigmoid"}], ids=str)
def test_another_models_own_weights_are_refused(program, change, tmp_path):
    other = compile_layers(tmp_path, **change)
    command = [other.path, "eval", "--data", other.options["data"]]
    own = run(*command)
    replanned = compile_layers(tmp_path, name="replanned", stages=1, **change)
    shutil.copy(f"{replanned.path}.weights", f"{other.path}.weights")
    assert run(*command) == own

    shutil.copy(f"{program.path}.weights", f"{other.path}.weights")
    assert_refused(tmp_path, command, "was compiled from another model", "--weights")
    assert (run(*command, weights=f"{other.path}.weights") == own) == ("seed" not in change)


@pytest.mark.parametrize("name", ["adapted", "other"])
def test_adapters_know_every_byte_of_their_base(name, tmp_path):
    def build(g):
        model, data = g.save(tmp_path, labels=np.ones((8, 64), np.float32))
        program = Program.compile(model, tmp_path / "program", loss="mse", lora="adapted", stages=1)
        program.options = {"data": data}
        return program

    g, saved = Graph(), tmp_path / "saved"
    x = g.op("MatMul", g.batched(g.normal(8, 64)), g.weight(g.normal(64, 64), "adapted"))
    train(build(g.output(g.op("MatMul", x, g.weight(g.normal(64, 64), "other")))), saved, steps=1)
    g.weights[name][-1, -1] += 1
    assert f"tensor '{name}' differs" in train(build(g), saved, 1, steps=2, resume=True)
    export = [BIN / "gpipe-export", tmp_path / "model.onnx", saved, "-o", tmp_path / "tuned.onnx"]
    assert_refused(tmp_path, export, f"tensor '{name}' differs")


@pytest.mark.parametrize("output", ["closed", "left", "full"])
def test_a_bad_standard_output_spoils_no_file(program, output, tmp_path):
    def call(tool, *words):
        reader, writer = os.pipe()
        os.close(reader)
        with open(writer, "w") as pipe, open("/dev/full", "w") as full:
            closing = (lambda: os.closerange(0, 2)) if output == "closed" else None
            stdout = full if output == "full" else pipe
            return subprocess.run(
                [BIN / tool, *words],
                stdout=stdout,
                stderr=subprocess.PIPE,
                text=True,
                preexec_fn=closing,
            )

    model = program.path.with_name("model.onnx")
    for words in [
        ["gpipe-plan", model, "--plan", tmp_path / "plan.json"],
        ["gpipe-translate", "--import-onnx", model],
        ["gpipe-compile", "--help"],
        [program.path, "info"],
    ]:
        result = call(*words)
        assert (result.returncode, "cannot write to standard output" in result.stderr) == (1, True)
    assert not any(tmp_path.iterdir())

    assert call("gpipe-compile", model, "-o", tmp_path / "new").returncode == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "new.weights"]
    assert_close(Program(tmp_path / "new").initial_weights(), program.initial_weights(), 0)


def test_two_runs_cannot_share_a_log(program, tmp_path):
    log = tmp_path / "log"
    with running(program, tmp_path / "saved", log):
        first = log.read_text()
        assert "another run is logging there" in train(
            program, tmp_path / "other", 1, steps=1, log=log
        )
        assert log.read_text().startswith(first)


def stop_when(command, is_due, stop, scratch):
    """Holds the tool while it is seen to be at work, so that the signal cannot come too late."""
    environment = os.environ | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            while True:
                assert process.poll() is None
                process.send_signal(signal.SIGSTOP)
                if found := is_due(process.pid):
                    break
                process.send_signal(signal.SIGCONT)
                time.sleep(0.001)
            process.send_signal(stop)
            process.send_signal(signal.SIGCONT)
            assert process.wait(30) == -stop
        finally:
            process.kill()
    return found


def test_a_signal_ends_a_build_at_once(tmp_path):
    """The C compiler is stopped, so a tool that waits for it would never end."""

    def stop_child(tool):
        for status in Path("/proc").glob("[0-9]*/status"):
            with contextlib.suppress(OSError):
                text, child = status.read_text(), int(status.parent.name)
                if f"PPid:\t{tool}\n" in text and "gpipe-compile" not in text:
                    os.killpg(child, signal.SIGSTOP)
                    return status

    g = Graph()
    model, _ = g.output(g.op("Mul", g.batched(g.normal(2, 3)), g.weight(g.normal(3)))).save(
        tmp_path
    )
    before = sorted(tmp_path.iterdir())
    options = flags(
        output=tmp_path / "program", emit=tmp_path / "project", plan=tmp_path / "plan.json"
    )
    child = stop_when([BIN / "gpipe-compile", model, *options], stop_child, signal.SIGINT, tmp_path)
    with contextlib.suppress(OSError):
        for _ in range(3000):
            if "zombie" in child.read_text():
                break
            time.sleep(0.01)
        assert "zombie" in child.read_text(), "the compiler outlives the tool"
    assert sorted(tmp_path.iterdir()) == before


def test_a_signal_leaves_no_part_of_an_export(tmp_path):
    g = Graph()
    g.output(g.op("MatMul", g.batched(g.normal(1, 4096)), g.weight(np.ones((4096, 8192), "f"))))
    onnx.save(g.model(), tmp_path / "model.onnx")
    safetensors.numpy.save_file(g.weights, tmp_path / "weights")
    command = [
        BIN / "gpipe-export",
        tmp_path / "model.onnx",
        tmp_path / "weights",
        "-o",
        tmp_path / "tuned.onnx",
    ]
    stop_when(command, lambda _: any(tmp_path.glob("*.partial-*")), signal.SIGHUP, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "weights"]


def test_torchrun_is_refused(program, monkeypatch):
    def evaluate():
        return attempt(program.path, "eval", data=program.options["data"])

    for name, value in {"TORCHELASTIC_RUN_ID": "none", "RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    assert evaluate().returncode == 0
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (evaluate().returncode, "torchrun" in evaluate().stderr) == (1, True)
    monkeypatch.setenv("GPIPE_MPI", "off")
    assert evaluate().returncode == 0
