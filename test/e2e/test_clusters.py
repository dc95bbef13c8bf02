"""One process a rank gives the threads' results, and one rank's trouble ends the whole job."""

import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from gpipe_reference.cases import read_facts
from gpipe_reference.launching import Launched, find_mpirun, mpirun
from gpipe_reference.namespaces import can_make_hosts, two_hosts
from gpipe_reference.tools import Program, attempt, checkpoint_weights, flags, run
from graphs import assert_close
from stopping import TOKENS, embedder

pytestmark = pytest.mark.skipif(not find_mpirun(), reason="gpipe was built without MPI")

TIMEOUT = 2
# Far above the time-out, since the machine may be busy, and far below that of TCP.
PATIENCE = 40


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A program of 2 stages by 2 replicas, and its data."""

    @functools.cache
    def build(target="cpu", width=16, **options):
        folder = tmp_path_factory.mktemp(target)
        model, data = embedder(folder, width)
        fixed = {"target": target, "loss": "cross-entropy", "stages": 2, "replicas": 2}
        fixed |= {"batch": 10, "micro_batches": 2, "shard_optimizer": True, "pin": "kind=1"}
        return Program.compile(model, folder / "program", **fixed | options), data

    return build


def errors_in(text):
    return re.findall(r"^\S+: error: (.*)$", text, re.MULTILINE)


def refusal(*commands):
    """Gives each rank its own command. Returns the one error."""
    words = [word for command in commands for word in [":", "-n", 1, *command]]
    result = attempt(*mpirun(*words[1:]))
    assert result.returncode == 1, result.stderr
    (error,) = errors_in(result.stderr)
    return error


class Job:
    """Training without end. Each rank notes its process number."""

    def __init__(self, launcher, program, data, folder, **options):
        self.log, self.messages = folder / "log", folder / "messages"
        noting = ["sh", "-c", 'echo $$ > "$0/rank$OMPI_COMM_WORLD_RANK"; exec "$@"', folder]
        options = flags(data=data, steps=10**9, log=self.log, **options)
        with self.messages.open("w") as messages:
            self.process = subprocess.Popen(
                [*launcher, "-n", "4", *noting, program.path, "train", *options],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=messages,
                env=os.environ | {"GPIPE_TIMEOUT": str(TIMEOUT)},
            )
        self.folder = folder

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.push(self)
            self.await_steps(3)
            stack.pop_all()
        return self

    def __exit__(self, *_):
        for number in self.living_ranks().values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(number, signal.SIGKILL)
        self.process.kill()
        self.process.wait()

    def living_ranks(self):
        living = {}
        for rank in range(4):
            with contextlib.suppress(OSError, ValueError):
                number = int((self.folder / f"rank{rank}").read_text())
                if str(self.log) in Path(f"/proc/{number}/cmdline").read_text():
                    living[rank] = number
        return living

    def steps(self):
        return self.log.read_text().count("\n") if self.log.exists() else 0

    def await_steps(self, count):
        deadline = time.monotonic() + 3 * PATIENCE
        while self.steps() < count:
            assert self.process.poll() is None, self.messages.read_text()
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def signal(self, rank, number):
        os.kill(self.living_ranks()[rank], number)

    def outcome(self):
        """The launcher's status and all messages, once every rank has ended too."""
        status = self.process.wait(PATIENCE)
        deadline = time.monotonic() + PATIENCE
        while self.living_ranks():
            assert time.monotonic() < deadline, "a rank outlives the job"
            time.sleep(0.02)
        return status, self.messages.read_text()


@pytest.mark.parametrize("shards", [False, True])
def test_four_processes_match_pytorch(case_name, target, shards, tmp_path, request):
    sweeps = request.config.getoption("cases") or request.config.getoption("all_plans")
    if not sweeps and (case_name, target, shards) != ("gpt2", "cpu", False):
        pytest.skip("left to --all-plans")
    case = request.getfixturevalue("case")
    facts = read_facts(case)
    options = {"loss": facts["loss"], "batch": facts["batch"], "optimizer": "sgd", "stages": 2}
    options |= {"target": target, "replicas": 2} | ({"shard_optimizer": True} if shards else {})
    program = Program.compile(case / "train.onnx", tmp_path / "program", **options)
    losses = Launched(program.path, 4).train(case / "data.npz", steps=4, lr=facts["lr"])
    np.testing.assert_allclose(losses, facts["losses"], rtol=2e-4)


def test_processes_give_the_bits_of_threads(built, target, tmp_path):
    threads, data = built(target)
    processes = Launched(threads.path, 4)
    results = []
    for number, program in enumerate([threads, processes]):
        saved = tmp_path / f"saved{number}"
        options = {"checkpoint": saved, "clip_norm": 0.1, "lr": 0.01, "threads": 1}
        program.train(data, steps=2, **options)
        log = program.train_log(data, steps=5, resume=True, validate=data, **options)
        results.append(
            {key: np.array([line[key] for line in log]) for key in ["loss", "grad_norm"]}
            | {"val_loss": np.array(log[-1]["val_loss"])}
            | checkpoint_weights(saved)
            | program.infer(data, threads=1, weights=saved)
        )
    assert len(results[0]["loss"]) == 5
    assert_close(results[1], results[0], 0)
    assert processes.call("eval", data=data, threads=1) == threads.call(
        "eval", data=data, threads=1
    )


def test_the_leader_prints_and_traces_for_all(built, tmp_path):
    threads, data = built()
    trace, profile = tmp_path / "trace.json", tmp_path / "profile.json"

    def observe(program):
        printed = program.call("train", data=data, steps=2, trace=trace, profile=profile)
        assert printed.count("step 2/2") == 1
        events = json.loads(trace.read_text())["traceEvents"]
        stages = json.loads(profile.read_text())["stages"]
        return sorted((x["tid"], x["name"]) for x in events), [x["calls"] for x in stages]

    assert observe(Launched(threads.path, 4)) == observe(threads)
    assert sorted(tmp_path.iterdir()) == [profile, trace]


def test_a_rank_that_differs_is_named(built, tmp_path):
    program, data = built()
    usual = [program.path, "train", "--steps=2", f"--data={data}"]

    np.savez(tmp_path / "fewer.npz", **{name: x[:20] for name, x in np.load(data).items()})
    error = refusal(usual, usual, [*usual[:3], f"--data={tmp_path / 'fewer.npz'}"], usual)
    assert error.endswith("rank 2 differs in its number of samples: it has 20, and rank 0 has 24")

    other = [built(width=8)[0].path, *usual[1:]]
    assert "rank 0 differs in its program" in refusal(other, usual, usual, usual)
    assert "rank 3 differs in its flags" in refusal(usual, usual, usual, [*usual, "--lr=1"])
    for count in [3, 5]:
        assert f"has 4 ranks, and {count} processes" in refusal(*[usual] * count)


def test_copies_of_the_data_and_the_weights_are_compared(built, tmp_path):
    program, data = built()
    arrays, weights = dict(np.load(data)), program.initial_weights()
    usual = [program.path, "eval", f"--data={data}"]
    other = [*usual[:2], f"--data={tmp_path / 'copy.npz'}", f"--weights={tmp_path / 'copy'}"]

    def write():
        np.savez_compressed(tmp_path / "copy.npz", **arrays)
        safetensors.numpy.save_file(weights, tmp_path / "copy")

    write()
    assert run(*mpirun("-n", 3, *usual, ":", "-n", 1, *other)) == run(*usual)
    weights["weight2"][-1, -1] += 1
    write()
    assert "rank 3 differs in its weights" in refusal(usual, usual, usual, other)
    arrays["labels"][-1] ^= 1
    write()
    assert "rank 1 differs in its data" in refusal(usual, other, usual, usual)


def test_an_error_in_one_rank_ends_all_and_leaves_no_file(built, target, tmp_path):
    program, data = built(target)
    np.savez(tmp_path / "bad.npz", **dict(np.load(data)) | {"kinds": np.full(24, TOKENS)})
    command = [program.path, "infer", *flags(data=tmp_path / "bad.npz", output=tmp_path / "out")]
    assert re.match(r"rank [123]\b.*out of range", refusal(*[command] * 4))
    assert [path.name for path in tmp_path.iterdir()] == ["bad.npz"]


@pytest.mark.cuda
def test_processes_may_not_share_a_gpu(built, monkeypatch):
    program, data = built("cuda-emulated")
    monkeypatch.setenv("GPIPE_EMULATOR_GPUS", "3")
    error = refusal(*[[program.path, "eval", f"--data={data}"]] * 4)
    assert "rank 3 would share a GPU with rank 0" in error


def test_only_a_launcher_makes_a_program_need_mpi(built, monkeypatch, tmp_path):
    program, data = built()
    assert "mpi" not in run("ldd", program.path)
    monkeypatch.setenv("GPIPE_MPI", str(tmp_path / "missing.so"))
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert "loss" in program.call("eval", data=data)

    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    result = attempt(program.path, "eval", data=data)
    assert result.returncode == 1
    assert "missing.so" in result.stderr
    monkeypatch.setenv("GPIPE_MPI", "off")
    assert "loss" in program.call("eval", data=data)


def test_a_signal_to_one_rank_saves_and_stops_all(built, tmp_path):
    with Job(mpirun(), *built(), tmp_path, checkpoint=tmp_path / "saved") as job:
        job.signal(2, signal.SIGTERM)
        status, messages = job.outcome()
    assert status == 128 + signal.SIGTERM
    assert messages.count(f"holds step {job.steps()}\n") == 1


def test_a_slow_rank_and_a_suspended_job_trip_nothing(built, tmp_path):
    """The leader cannot open its log until there is a reader, and the others wait for it."""
    program, data = built()
    os.mkfifo(slow := tmp_path / "slow")
    noting = ["sh", "-c", 'touch "$0/started$OMPI_COMM_WORLD_RANK"; exec "$@"', tmp_path]
    command = mpirun("-n", 4, *noting, program.path, "train", *flags(data=data, steps=1, log=slow))
    environment = os.environ | {"GPIPE_TIMEOUT": str(TIMEOUT)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        # The launcher's own start, which is slow on a busy host, is no part of the wait.
        while process.poll() is None and len(list(tmp_path.glob("started*"))) < 4:
            time.sleep(0.02)
        time.sleep(3 * TIMEOUT)
        assert process.poll() is None
        assert json.loads(run("cat", slow))["step"] == 1
    assert process.returncode == 0

    with Job(mpirun(), program, data, tmp_path) as job:
        for number in [signal.SIGSTOP, signal.SIGCONT]:
            for rank in range(4):
                job.signal(rank, number)
            time.sleep(1.5 * TIMEOUT if number == signal.SIGSTOP else 0.2)
        job.await_steps(job.steps() + 3)


def test_links_are_timed_among_processes(built, target, tmp_path):
    program = Launched(built(target)[0].path, 3)
    lines = program.call("links", largest="4KiB", output=tmp_path / "link.json").splitlines()
    assert lines[0].startswith("Among 3 ranks")
    rows = {(name, int(size)): x for name, size, *x in map(str.split, lines[2:])}
    assert len(rows) == 7 * 2 + 1
    for name, size, factor in [("all-reduce", 4096, 4 / 3), ("all-gather", 4092, 2 / 3)]:
        microseconds, _, bus = map(float, rows[name, size])
        assert bus == pytest.approx(factor * size / microseconds / 1e3, rel=0.1, abs=1e-3)
    collectives = json.loads((tmp_path / "link.json").read_text())["link"]["collectives"]
    assert {(x["name"], x["bytes"]) for x in collectives} < rows.keys()


@pytest.fixture
def hosts(tmp_path):
    if not can_make_hosts():
        pytest.skip("making network namespaces needs root, iproute2 and util-linux")
    with two_hosts(tmp_path) as made:
        made.launcher = [
            *made.on(0),
            *mpirun(*made.mpirun_flags(slots=2), transports="self,sm,tcp"),
        ]
        yield made


def test_two_hosts_give_the_bits_of_threads(built, hosts, tmp_path):
    program, data = built()
    options = {"data": data, "steps": 4, "threads": 1}
    run(*hosts.launcher, "-n", 4, program.path, "train", checkpoint=tmp_path / "hosts", **options)
    program.call("train", checkpoint=tmp_path / "threads", **options)
    assert_close(*(checkpoint_weights(tmp_path / name) for name in ["hosts", "threads"]), 0)


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (lambda job, _: job.signal(3, signal.SIGKILL), r"rank 3\b"),
        (lambda job, _: job.signal(2, signal.SIGSTOP), r"rank 2, on 'second', has been silent"),
        (lambda job, _: job.signal(0, signal.SIGSTOP), r"rank 0, on 'first', has been silent"),
        (lambda _, hosts: hosts.cut_link(), r"rank 3, on 'second', has been silent for 2 s"),
    ],
    ids=["killed", "stopped", "leader-stopped", "cut"],
)
def test_trouble_on_two_hosts_ends_the_job(built, hosts, trouble, message, tmp_path):
    with Job(hosts.launcher, *built(), tmp_path) as job:
        first, second = (os.readlink(f"/proc/{job.living_ranks()[rank]}/ns/net") for rank in [1, 2])
        assert first != second
        trouble(job, hosts)
        status, messages = job.outcome()
    assert status != 0
    assert re.search(message, messages), messages
