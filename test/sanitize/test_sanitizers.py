"""Runs programs on the CPU runtime as `./dev sanitize` builds it, under each sanitizer."""

import functools
import re
import shutil
import signal

import numpy as np
import pytest

from gpipe_reference.cases import write_case
from gpipe_reference.tools import BIN, Program, attempt, run
from stopping import TOKENS, embedder, interrupt
from test_emulator import toolchain

PLANS = [
    {"stages": 1, "schedule": "1f1b"},
    {"stages": 2, "schedule": "gpipe", "recompute": "except-last"},
    {"stages": 4, "schedule": "1f1b", "precision": "f16"},
    {"stages": 2, "schedule": "interleaved", "recompute": "always"},
    {"stages": 3, "schedule": "zero-bubble"},
    {"stages": 2, "schedule": "zb-v", "precision": "bf16"},
    {"stages": 2, "tensor_parallel": 2, "context_parallel": 2, "shard_weights": True},
]


@pytest.fixture(params=["thread", "address"])
def sanitizer(request):
    return request.param


@pytest.fixture
def build(sanitizer, tmp_path):
    """Compiles a model, and links it to the sanitized runtime. A finding makes it fail."""

    def build(model, **options):
        sources, program = tmp_path / "sources", tmp_path / "program"
        run(BIN / "gpipe-compile", model, emit=sources, target="cpu", **options)
        run(*toolchain("kCompileHost"), "-c", sources / "host.c", "-o", sources / "host.o")
        folder = BIN.parent / f"sanitize-{sanitizer}" / "lib"
        libraries = [
            re.sub(r".*/(libgpipe_\w+\.a)$", lambda match: str(folder / match[1]), word)
            for word in toolchain("kCpuLibraries")
        ]
        objects = [sources / "host.o", sources / "kernels.o"]
        run(*toolchain("kLink"), f"-fsanitize={sanitizer}", *objects, "-o", program, *libraries)
        shutil.copy(sources / "program.weights", f"{program}.weights")
        return Program(program)

    return build


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(name):
        folder = tmp_path_factory.mktemp("case") / name
        write_case(name, folder)
        return folder / "train.onnx", folder / "data.npz"

    return export


def threads_under(sanitizer):
    """GCC's OpenMP library is not instrumented, so ThreadSanitizer cannot see its barriers."""
    return [1] if sanitizer == "thread" else [1, 2]


@pytest.mark.parametrize("plan", PLANS, ids=lambda plan: "-".join(map(str, plan.values())))
@pytest.mark.parametrize("name", ["gpt2", "resnet"])
def test_every_command(exported, name, plan, build, sanitizer, tmp_path):
    model, data = exported(name)
    program = build(model, example=data, loss="cross-entropy", batch=4, micro_batches=4, **plan)
    for threads in threads_under(sanitizer):
        options = {"data": data, "threads": threads, "trace": tmp_path / "trace.json"}
        saving = {"checkpoint": tmp_path / f"saved-{threads}", "resume": True}
        program.train(steps=2, profile=tmp_path / "profile.json", **options, **saving)
        saving |= {"validate": data, "validate_every": 1}
        assert np.isfinite(program.train(steps=4, clip_norm=1, **options, **saving)).all()
        program.call("eval", weights=saving["checkpoint"], **options)
        assert program.infer(log=tmp_path / "log", **options)


def test_ranks_that_help_each_other_and_stop(build, tmp_path):
    model, data = embedder(tmp_path, 512)
    options = {"loss": "cross-entropy", "stages": 2, "batch": 256, "micro_batches": 4}
    program = build(model, schedule="1f1b", **options)
    for number, stop in enumerate([signal.SIGINT, signal.SIGTERM] * 2):
        options = {"data": data, "steps": 10**8, "trace": tmp_path / "trace.json"}
        options |= {"checkpoint": tmp_path / f"saved-{number}"} if number < 2 else {}
        log = tmp_path / f"log-{number}"
        assert "interrupted" in interrupt(program, "train", log, 2, stop=stop, **options)

    np.savez(tmp_path / "bad.npz", **dict(np.load(data)) | {"kinds": np.full(24, TOKENS)})
    for command, options in [("train", {"steps": 1}), ("eval", {})]:
        result = attempt(program.path, command, data=tmp_path / "bad.npz", threads=1, **options)
        (error,) = [line for line in result.stderr.splitlines() if not line.startswith("warning: ")]
        assert result.returncode == 1 and "out of range" in error
