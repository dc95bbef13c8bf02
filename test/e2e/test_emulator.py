"""The emulator catches bugs that are planted in the generated sources of a two-stage program."""

import re
import shutil

import pytest

from gpipe_reference.tools import BIN, Program, attempt, run
from graphs import Graph, assert_close

pytestmark = pytest.mark.cuda


def toolchain(name):
    """One of the commands with which gpipe-compile builds a program."""
    header = (BIN.parent / "generated" / "gpipe" / "ToolchainCommands.h").read_text()
    return re.search(rf'\b{name} = R"list\((.*?)\)list"', header)[1].split(";")


class Project:
    """Emitted sources, which link to the runtime that is already built."""

    def __init__(self, folder, data):
        self.folder, self.data = folder, data
        self.objects = {name: self.compile(folder / name) for name in ["host.c", "kernels.cu"]}

    @staticmethod
    def compile(source):
        command = toolchain("kCompileHost" if source.suffix == ".c" else "kCompileEmulated")
        run(*command, "-c", source, "-o", f"{source}.o")
        return f"{source}.o"

    def link(self, folder, objects):
        run(*toolchain("kLink"), *objects, "-o", folder / "run", *toolchain("kEmulatedLibraries"))
        shutil.copy(self.folder / "program.weights", folder / "run.weights")
        return Program(folder / "run")

    def mutant(self, folder, name, mutate):
        original = (self.folder / name).read_text()
        (folder / name).write_text(mutate(original))
        return self.link(folder, (self.objects | {name: self.compile(folder / name)}).values())

    def error_of(self, program):
        """The one message of an inference that must fail."""
        result = attempt(program.path, "infer", data=self.data, output=f"{program.path}.npz")
        assert result.returncode == 1
        assert result.stderr.count("\n") == 1
        return result.stderr


@pytest.fixture(scope="module")
def graph():
    """Two tensors of different sizes cross the cut, and a whole block shares each long row."""
    g = Graph()
    x = skip = g.op("Tanh", g.op("MatMul", g.batched(g.normal(8, 6)), g.weight(g.normal(6, 10))))
    for rows in [10, 6, 6]:
        x = g.op("Tanh", g.op("MatMul", x, g.weight(g.normal(rows, 6))))
    scores = g.op("MatMul", g.op("Concat", x, skip, axis=1), g.weight(g.normal(16, 2100)))
    return g.output(g.op("Softmax", scores))


@pytest.fixture(scope="module")
def project(graph, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    model, data = graph.save(folder)
    options = {"target": "cuda-emulated", "stages": 2, "batch": 8, "micro_batches": 4}
    run(BIN / "gpipe-compile", model, emit=folder / "sources", cut="MatMul4_0", **options)
    return Project(folder / "sources", data)


@pytest.fixture(scope="module")
def original(project):
    return project.link(project.folder, project.objects.values())


def replace(pattern, replacement, occurrence=0):
    def mutate(text):
        match = list(re.finditer(pattern, text, re.DOTALL))[occurrence]
        return text[: match.start()] + match.expand(replacement) + text[match.end() :]

    return mutate


@pytest.mark.parametrize(
    "variables",
    [
        {"SEED": "1"},
        {"SEED": "2", "GPUS": "1"},
        {"ORDER": "serial"},
        {"ORDER": "serial", "GPUS": "1"},
        {"ORDER": "serial", "QUEUE": "1"},
    ],
    ids=str,
)
def test_the_original_passes(graph, project, original, variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(f"GPIPE_EMULATOR_{name}", value)
    assert_close(original.infer(project.data), graph.expected())


@pytest.mark.parametrize("rank", [0, 1], ids=["before-reusing-a-send", "before-reading-a-receive"])
def test_a_missing_wait_is_caught_in_every_order(project, rank, monkeypatch, tmp_path):
    program = project.mutant(tmp_path, "host.c", without_wait(rank))
    for gpus, order in [(2, "random"), (2, "serial"), (1, "random")]:
        monkeypatch.setenv("GPIPE_EMULATOR_GPUS", str(gpus))
        monkeypatch.setenv("GPIPE_EMULATOR_ORDER", order)
        assert re.search("a race: .* no event orders the two", error := project.error_of(program))
        assert "forward pass of micro-batch" in error


def without_wait(rank):
    """Moves the wait for the second micro-batch to the end, where it holds nothing back."""
    return replace(r"(\{GPIPE_WAIT, 0, 1\},)(.*?)(\}, \d+\})", r"\2\1\3", occurrence=rank)


def test_swapped_sends_of_equal_size_are_caught(project, tmp_path):
    swap = replace(r"(\{GPIPE_POST, 0, 0\},)(.*?\{GPIPE_POST, 0, 1\},)", r"\2\1")
    error = project.error_of(project.mutant(tmp_path, "host.c", swap))
    assert re.search("sends .*micro-batch 1'.* receives .*micro-batch 0'.* different mess", error)


def test_swapped_sends_of_different_sizes_are_caught(project, tmp_path):
    buffer = r"(\s*\{\d+, \d+, \d+\},)"
    swap = replace(r"(\.sends = 1,[^\n]*)" + buffer + buffer, r"\1\3\2")
    error = project.error_of(project.mutant(tmp_path, "host.c", swap))
    sizes = re.search(r"rank 0 sends (\d+) bytes.* rank 1 receives (\d+) bytes", error).groups()
    assert sorted(sizes) == ["48", "80"]


@pytest.mark.parametrize("function", ["GPIPE_KERNEL", "GPIPE_MATMUL"])
def test_a_shrunken_buffer_is_caught(project, function, tmp_path):
    """It lies in the middle of the arena, where an overrun of one element harms nothing."""
    shrink = replace(rf"(\{{{function},.*?\{{GPIPE_F32, )80(, GPIPE_WRITES)", r"\g<1>76\2")
    error = project.error_of(project.mutant(tmp_path, "host.c", shrink))
    assert re.search(r"writes \d+ bytes at offset \d+ of buffer \d .* declared with 76", error)


def test_a_shrunken_arena_is_caught(project, tmp_path):
    shrink = replace(r"\.arena_bytes = \d+", r"\g<0> - 256")
    assert "not within an allocation" in project.error_of(
        project.mutant(tmp_path, "host.c", shrink)
    )


def test_a_dropped_barrier_is_caught(project, tmp_path):
    header = (project.folder / "runtime" / "include" / "gpipe" / "kernels.cuh").read_text()
    drop = replace(r"(partials\[[^\n]*\] = value;\s*)__syncthreads\(\);", r"\1")
    program = project.mutant(
        tmp_path,
        "kernels.cu",
        lambda text: text.replace('#include "gpipe/kernels.cuh"', drop(header)),
    )
    assert re.search("shared memory that thread .* no barrier between", project.error_of(program))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("out-of-memory=4", "cannot spare"),
        ("failed-launch=5", "too many resources"),
        ("failed-kernel=20", "illegal memory access"),
        ("nccl-error=5", "unhandled system error; an injected fault"),
        ("dead-peer=5", "remote process exited"),
        ("stalled-transfer=5", "stalled for 1 s"),
        ("stalled-rank=20", "stalled for 1 s"),
        ("failed-launch=soon", "GPIPE_EMULATOR_FAULTS needs a whole number"),
    ],
)
def test_an_injected_failure_ends_the_run(project, original, fault, message, monkeypatch):
    monkeypatch.setenv("GPIPE_EMULATOR_FAULTS", fault)
    monkeypatch.setenv("GPIPE_TIMEOUT", "1" if "stalled" in fault else "60")
    assert message in project.error_of(original)
