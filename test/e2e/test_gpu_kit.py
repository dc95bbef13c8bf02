"""The GPU kit builds, runs and reports away from the checkout."""

import json
import re
import sys

import pytest
import torch
from torch import nn

from gpipe_kit import suites
from gpipe_kit.report import Report
from gpipe_kit.sanitizer import judge
from gpipe_reference import models, tensors
from gpipe_reference.cases import write_workload
from gpipe_reference.tools import ROOT, attempt, run
from projects import builds_the_runtime

RACE = "Error: Race reported between Read access at"


def write_perceptron(folder, width):
    def make():
        module = nn.Sequential(
            nn.Linear(8, width),
            nn.GELU(),
            nn.Linear(width, width),
            nn.LayerNorm(width),
            nn.Linear(width, 5),
        )
        return models.Workload(module, {"x": torch.randn(8, 8)}, torch.randint(5, (8,)))

    write_workload(models.build(make), folder)


@builds_the_runtime
@pytest.mark.cuda
def test_the_gpu_kit_rehearses(gpu_host, monkeypatch, tmp_path):
    kit, cases = tmp_path / "kit", tmp_path / "cases"
    cases.mkdir()
    write_perceptron(cases / "large", 80)
    # ctest runs the suites of `routines`. The full rehearsal has the other parts too.
    parts = [
        "nccl",
        "bits",
        "generate",
        "bundle",
        "memory",
        "time",
        "check",
        "sanitize",
        "calibrate",
    ]
    options = {"cases": cases, "models": "llama", "small": True, "weight_budget": 0.01}
    with monkeypatch.context() as checkout:
        checkout.setenv("PYTHONPATH", f"{ROOT / 'python'}:{ROOT / 'devtools'}")
        run(sys.executable, "-m", "gpipe_kit.make", kit, "--parts", *parts, **options)
    assert (kit / "cases" / "large" / "weights.safetensors").stat().st_size < 4 * 80 * 80

    for package in ["onnx", "safetensors", "torchvision", "transformers"]:
        (tmp_path / "site" / f"{package}.py").write_text("raise ModuleNotFoundError")

    def rehearse(*words, status):
        finished = attempt(sys.executable, kit / "run.py", "--emulated", "--cases=large", *words)
        assert finished.returncode == status, (kit / "results" / "results.txt").read_text()
        document = json.loads((kit / "results" / "results.json").read_text())
        assert document["commit"] == json.loads((kit / "kit.json").read_text())["commit"]
        return {result["name"]: result for result in document["results"]}

    monkeypatch.setenv("GPIPE_EMULATOR_GPUS", "2")
    results = rehearse("--peers", "eager", status=0)
    assert list(json.loads((kit / "results" / "results.json").read_text())["part_seconds"]) == parts
    for name in [
        "the communicator's conformance",
        "large 2-by-2 gradients",
        "large 2-shards in threads",
        "a killed rank",
        "links",
        "large same bits in both plans",
        "llama with -fmad=true",
        "t5-2-stages sampled tokens",
        "decoding 16 in int4",
        "large in bf16",
        "large 2-stages",
        "llama with PyTorch eager",
        "large f32-1-stage inference",
        "large bf16 losses",
        "bf16 GEMM",
    ]:
        assert results[name]["status"] == "ok"
    assert results["large bf16 memcheck"]["status"] == "skipped"
    assert results["large f32-1-stage losses"]["figures"]["source"] == "the CPU target"
    assert re.search("emulated .* predicted", results["llama gpipe"]["summary"])
    assert f"{gpu_host[0]}/lib/libcudnn.so.9" in (kit / "build" / "CMakeCache.txt").read_text()

    # With one weight wrong and one program that does not build, it still reports all the rest.
    file = kit / "cases" / "large" / "weights.safetensors"
    weights = tensors.load(file)
    weights["0.weight"] *= -1
    tensors.save(weights, file)
    (kit / "programs" / "check-large-bf16" / "kernels.cu").write_text("#error")
    results = rehearse("--parts", "check", status=1)
    assert "was not built" in results["large bf16 losses"]["summary"]
    assert [result["status"] for result in results.values()] == ["FAILED"] * 8


@pytest.mark.parametrize(
    ("status", "output", "verdict"),
    [
        (0, "[  PASSED  ] 3 tests.", "ok"),
        (0, "[  PASSED  ] 0 tests.", "FAILED"),
        (1, "[  PASSED  ] 2 tests.\n[  FAILED  ] Suite.Test", "FAILED"),
        (-11, "[ RUN      ] Suite.Test", "FAILED"),
    ],
)
def test_the_kit_reads_a_suite(status, output, verdict, tmp_path):
    with Report(tmp_path, False, {}).check("suite") as result:
        suites.judge(status, output)
    assert result.status == verdict


@pytest.mark.parametrize(
    ("status", "lines", "verdict"),
    [
        (0, ["ERROR SUMMARY: 0 errors"], "ok"),
        (99, ["Invalid __global__ write of size 4 bytes", "ERROR SUMMARY: 1 error"], "FAILED"),
        (1, ["Target application returned an error", "ERROR SUMMARY: 0 errors"], "FAILED"),
        (0, [], "FAILED"),
        (99, [f"{RACE} cudnn_sdpa+0x10", "RACECHECK SUMMARY: 1 hazard (1 error)"], "ok"),
        (-11, [f"{RACE} cudnn_sdpa+0x10", "RACECHECK SUMMARY: 1 hazard (1 error)"], "FAILED"),
        (
            99,
            [f"{RACE} cudnn_sdpa", f"{RACE} gpipe::pool", "RACECHECK SUMMARY: 2 errors"],
            "FAILED",
        ),
        (99, ["Error: Device not supported. Please refer to", "ERROR SUMMARY: 1 error"], "skipped"),
    ],
)
def test_the_kit_reads_the_sanitizer(status, lines, verdict, tmp_path):
    with Report(tmp_path, False, {}).check("case") as result:
        judge(status, "".join(f"========= {line}\n" for line in ["COMPUTE-SANITIZER", *lines]))
    assert result.status == verdict
