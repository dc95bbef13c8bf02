"""Emitted projects build and run away from the checkout."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import gpipe
from gpipe_reference.cases import read_facts
from gpipe_reference.tools import ROOT, Program, attempt, configured, run
from graphs import assert_close
from helpers import assert_refused
from projects import COMPILE, assert_has_licences, builds_the_runtime, layers, use_our_compiler


def build(project, *settings, target="program"):
    """Returns all that the build printed."""
    run("cmake", "-S", project, "-B", project / "build", "-G", "Ninja", *settings)
    result = attempt("cmake", "--build", project / "build", "-j", os.cpu_count(), "-t", target)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def assert_no_spills(output, generations=("80", "90", "100")):
    pattern = (
        r"Compiling entry function '(\w+)' for '(\w+)'.*?(\d+) bytes spill stores, (\d+) bytes"
    )
    kernels = re.findall(pattern, output, re.DOTALL)
    known = configured("GPIPE_NVCC_ARCHITECTURES").split(";")
    assert "80" in known
    expected = {f"sm_{number}" for number in generations if number in known}
    assert {kernel[1] for kernel in kernels} - {"sm_90a"} == expected
    assert "wgmma.mma_async instructions are serialized" not in output
    assert [kernel for kernel in kernels if kernel[2:] != ("0", "0")] == []


def emit_and_move(model, folder, **options):
    """Nothing may lead back to where the project was written, or to the checkout."""
    run(COMPILE, model, emit=folder / "emitted", stages=2, loss="mse", **options)
    project = (folder / "emitted").rename(folder / "moved away")
    for file in filter(Path.is_file, project.rglob("*")):
        assert not file.is_symlink()
        assert bytes(ROOT / "runtime") not in file.read_bytes(), file
    return project


@builds_the_runtime
@pytest.mark.cuda
def test_one_project_builds_for_the_emulator_and_for_gpus(gpu_host, pytestconfig, tmp_path):
    g, model, data = layers(tmp_path)
    project = emit_and_move(model, tmp_path, target="cuda")
    assert "the last node" in (project / "host.c").read_text()
    assert_has_licences(project)

    libraries = "-DCMAKE_PREFIX_PATH=" + ";".join(map(str, gpu_host))
    build(project, libraries, "-DGPIPE_EMULATED=ON")
    program = Program(project / "build" / "program")
    # NumPy checks the output's checksums, which the host's zlib computed.
    assert_close(program.infer(data), g.expected())
    np.savez_compressed(tmp_path / "compressed.npz", **np.load(data))
    assert_close(program.infer(tmp_path / "compressed.npz"), g.expected())

    settings = ["-DGPIPE_EMULATED=OFF", "-DCMAKE_CUDA_FLAGS=--resource-usage"]
    if pytestconfig.getoption("all_toolchains"):
        assert_no_spills(build(project, *settings))
    else:
        assert_no_spills(build(project, *settings, "-DCMAKE_CUDA_ARCHITECTURES=80-real"), ["80"])
    loaded = run("ldd", program.path)
    assert "not found" not in loaded
    for package in gpu_host:
        assert f"=> {package}/lib/lib{package.name}.so" in loaded
    assert "Training on 2 stages" in run(program.path, "info")


@builds_the_runtime
def test_a_project_for_the_cpu_builds(monkeypatch, tmp_path):
    g, model, data = layers(tmp_path)
    project = emit_and_move(model, tmp_path, target="cpu")
    use_our_compiler(monkeypatch, tmp_path)
    build(project)
    assert_close(Program(project / "build" / "program").infer(data), g.expected())
    build(project, target="program_library")
    assert_close(gpipe.load(project / "build" / "program.so").infer(np.load(data)), g.expected())
    assert (project / "build" / "lib" / "libgpipe.so").exists()


@pytest.mark.cuda
def test_no_kernel_spills_registers(case, gpu_host, pytestconfig, tmp_path):
    facts = read_facts(case)
    options = {"target": "cuda", "stages": 1, "loss": facts["loss"], "batch": facts["batch"]}
    for precision in ["bf16", "f32"] if pytestconfig.getoption("cases") else ["bf16"]:
        run(COMPILE, case / "train.onnx", emit=tmp_path / "project", precision=precision, **options)
        settings = ["-DCMAKE_CUDA_FLAGS=--resource-usage"]
        if pytestconfig.getoption("cases") or pytestconfig.getoption("all_toolchains"):
            assert_no_spills(build(tmp_path / "project", *settings, target="program_kernels"))
        else:
            settings.append("-DCMAKE_CUDA_ARCHITECTURES=90-real")
            assert_no_spills(
                build(tmp_path / "project", *settings, target="program_kernels"), ["90"]
            )
    assert "-fmad=false" in (tmp_path / "project" / "build" / "build.ninja").read_text()


def test_emitting_again_replaces_only_the_project(tmp_path):
    g, model, data = layers(tmp_path)
    project = tmp_path / "project"
    project.mkdir()
    run(COMPILE, model, emit=project, target="cuda")
    assert {path.name for path in tmp_path.iterdir()} == {"model.onnx", "data.npz", "project"}

    (project / "build").mkdir()
    for name in ["notes.txt", "host.c", "runtime/Old.cpp"]:
        (project / name).write_text("mine")
    program = Program.compile(model, tmp_path / "program", emit=f"{project}/")
    assert_close(program.infer(data), g.expected())
    assert (project / "notes.txt").read_text() == "mine"
    assert "gpipe_main" in (project / "host.c").read_text()
    assert (project / "kernels.o").exists()
    for stale in ["build", "kernels.cu", "runtime/Old.cpp"]:
        assert not (project / stale).exists()
    assert list(tmp_path.glob("project*")) == [project]


def test_emit_destroys_nothing(monkeypatch, tmp_path):
    _, model, data = layers(tmp_path)
    project = tmp_path / "project"
    run(COMPILE, model, emit=project, target="cpu")
    shutil.copy(model, project / "runtime")

    def refused(phrase, *words, status=1):
        assert_refused(tmp_path, [COMPILE, "--target=cpu", *words], phrase, status=status)

    refused("--emit did not write it", model, "--emit", tmp_path)
    refused("not a folder", model, "--emit", data)
    refused("does not exist", model, "--emit", tmp_path / "no" / "such")
    refused("outside that folder", project / "runtime" / "model.onnx", "--emit", project, status=2)
    refused("outside that folder", model, "--emit", project, "-o", project / "host.c", status=2)
    refused("does not exist", model, "--emit", project, "-o", tmp_path / "no" / "such")
    monkeypatch.chdir(project)
    refused("from outside that folder", model, "--emit", ".", status=2)
