"""An installation works without the checkout, and a bundle without anything."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from gpipe_reference.tools import BIN, ROOT, run
from graphs import assert_close
from helpers import assert_refused, needs_namespaces, write_driver
from projects import COMPILE, assert_has_licences, layers, use_our_compiler

WITHOUT_THE_CHECKOUT = """
mount -t tmpfs none "$1"
prefix=$2 python=$3
"$prefix/bin/gpipe-compile" model.onnx --target cpu --loss mse --emit project -o program
./program train --data data.npz --steps 2 --checkpoint tuned
"$prefix/bin/gpipe-export" model.onnx tuned -o tuned.onnx
./program infer --data data.npz --output program.npz

cmake -S application -B application/build -G Ninja -Dgpipe_ROOT="$prefix"
cmake --build application/build
application/build/application application/build/model.so >inputs.txt

PYTHONPATH=$prefix/share/gpipe/python "$python" -c '
import gpipe, numpy
model = gpipe.compile("model.onnx", target="cpu")
numpy.savez("python.npz", **model.infer(numpy.load("data.npz")))'
"""
APPLICATION = {
    "CMakeLists.txt": """
        cmake_minimum_required(VERSION 3.25)
        project(application LANGUAGES C)
        find_package(gpipe 0.1 REQUIRED)
        gpipe_add_model(model ../model.onnx --target cpu)
        add_executable(application main.c)
        target_link_libraries(application PRIVATE gpipe::gpipe)""",
    "main.c": """
        #include <gpipe/gpipe.h>
        #include <stdio.h>
        int main(int argc, char **argv) {
          gpipe_model *model;
          const gpipe_info *info;
          return gpipe_load(argv[1], NULL, &model) || gpipe_get_info(model, &info) ||
                 puts(info->inputs.items[0].name) < 0;
        }""",
}


@needs_namespaces
@pytest.mark.skipif(
    Path(sys.prefix).is_relative_to(ROOT), reason="the toolchain is in the checkout"
)
def test_an_installation_can_move_and_needs_no_checkout(tmp_path, monkeypatch):
    g, model, data = layers(tmp_path)
    use_our_compiler(monkeypatch, tmp_path)
    run("cmake", "--install", BIN.parent, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved away")
    (tmp_path / "application").mkdir()
    for name, text in APPLICATION.items():
        (tmp_path / "application" / name).write_text(text)

    monkeypatch.chdir(tmp_path)
    run("unshare", "-rm", "sh", "-ec", WITHOUT_THE_CHECKOUT, "sh", ROOT, prefix, sys.executable)
    for results in ["program.npz", "python.npz"]:
        assert_close(dict(np.load(results)), g.expected())
    assert Path("inputs.txt").read_text() == "input0\n"
    assert Path("tuned.onnx").read_bytes() != model.read_bytes()
    for file in ["runtime/core/Rank.cpp", "cmake/Program.cmake"]:
        assert Path("project", file).exists()
    assert_has_licences(Path("project"))


@needs_namespaces
def test_a_bundle_runs_with_only_the_c_library(tmp_path, target):
    g, model, data = layers(tmp_path)
    run(COMPILE, model, bundle=tmp_path / "bundle", target=target, stages=2, loss="mse")
    root = tmp_path / "root"
    (root / "proc").mkdir(parents=True)
    program = (tmp_path / "bundle").rename(root / "moved away") / "model"
    for library in re.findall(r"(/.*) \(0x", run("ldd", program)):
        if not Path(library).is_relative_to(root):
            assert re.match(r"ld-linux|lib(c|m|dl|rt|pthread)\.so", Path(library).name), library
            (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, root / library[1:])
    shutil.copy(data, root)

    enter = 'mount --rbind /proc "$0/proc" && exec env -i "$(command -v unshare)" -R "$0" "$@"'
    inside = ["unshare", "-rm", "sh", "-c", enter, root, "/moved away/model"]
    run(*inside, "train", data="data.npz", steps=2, checkpoint="tuned")
    run(*inside, "infer", data="data.npz", output="output.npz")
    assert_close(dict(np.load(root / "output.npz")), g.expected())


@pytest.mark.cuda
def test_a_bundle_for_gpus_starts_with_its_own_libraries(tmp_path, monkeypatch):
    _, model, _ = layers(tmp_path)
    with monkeypatch.context() as compiling:
        write_driver(tmp_path, gpus=1, architecture=80)
        compiling.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
        run(COMPILE, model, bundle=tmp_path / "bundle", target="cuda", stages=1)
    try:
        assert "Inference on 1 stage" in run(tmp_path / "bundle" / "model", "info")
        for name in ["libcudnn_graph.so.9", "libnccl.so.2"]:
            assert (tmp_path / "bundle" / "lib" / name).exists()
    finally:
        shutil.rmtree(tmp_path / "bundle")  # It takes gigabytes.


def test_a_bundle_replaces_nothing(tmp_path):
    g, model, data = layers(tmp_path)
    assert_refused(tmp_path, [COMPILE, model, "--bundle", tmp_path], "a new folder")
    command = [COMPILE, model, "--bundle", tmp_path / "new", "-o", tmp_path / "program"]
    assert_refused(tmp_path, command, "the program's name", status=2)
