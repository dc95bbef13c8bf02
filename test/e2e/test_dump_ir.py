"""`--dump-ir` writes what `gpipe-opt` can replay."""

import os
import subprocess

import pytest

from gpipe_reference.tools import BIN, attempt
from runs import compile_layers


def ir_of(text):
    return [line for line in text.splitlines() if line and not line.startswith("//")]


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "zb-v", "recompute": "always", "precision": "bf16"},
        {"replicas": 2, "shard_optimizer": True, "lora": "w[01]", "lora_rank": 2},
    ],
)
def test_each_file_s_command_makes_it_from_the_one_before(options, tmp_path):
    folder = tmp_path / "it's a dump"
    compile_layers(tmp_path, dump_ir=folder, **options)
    first, *files = sorted(folder.iterdir())
    assert (first.name, files[-1].name[2:]) == ("00-import-onnx.mlir", "-pipe-verify.mlir")
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    for file in files:
        text = file.read_text()
        command = text.splitlines()[1].removeprefix("// ")
        replayed = subprocess.check_output(
            command, shell=True, cwd=folder, env=environment, text=True
        )
        assert ir_of(replayed) == ir_of(text), command


def test_a_dump_replaces_an_earlier_one_and_nothing_else(tmp_path):
    folder = tmp_path / "dump"
    compile_layers(tmp_path, dump_ir=folder, lora="w0")
    (folder / "mine.mlir").write_text("kept")
    compile_layers(tmp_path, dump_ir=folder)
    assert not list(folder.glob("*add-adapters*"))
    assert (folder / "mine.mlir").read_text() == "kept"

    (folder / "00-import-onnx.mlir").write_text("mine too")
    result = attempt(
        BIN / "gpipe-compile", tmp_path / "model.onnx", output=tmp_path / "x", dump_ir=folder
    )
    assert "is in the way of --dump-ir" in result.stderr
    assert (folder / "00-import-onnx.mlir").read_text() == "mine too"
