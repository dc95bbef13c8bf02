"""The fit of the GPU cost model, and what the planner makes of a host's real GPUs."""

import json
import os
import subprocess

import numpy as np
import pytest

from gpipe_fit import gpus, links, model
from gpipe_fit.timings import Series
from gpipe_reference.tools import BIN, ROOT
from helpers import write_driver


def products(rows: int) -> np.ndarray:
    sides = 8 * np.round(2 ** np.random.default_rng(0).uniform(0, 11, (rows, 3)))
    return np.array([[1, *row, 0, 1, model.ARITHMETICS.index("bf16")] for row in sides])


@pytest.mark.parametrize("gpu", ["H100-SXM", "RTX4090"])
def test_the_committed_coefficients_are_the_built_in_ones(gpu):
    stored = json.loads(model.COEFFICIENTS.read_text())
    values = dict.fromkeys(gpus.CORRECTIONS, 1.0)
    for group, members in (stored["any_gpu"] | stored["gpus"].get(gpu, {})).items():
        items = members.items() if isinstance(members, dict) else enumerate(members)
        values |= {f"{group}/{name}": value for name, value in items}
    assert set(values) == set(model.coefficient_names()) == set(gpus.START)
    table = products(50)
    built_in = model.predict(gpu, None, "matmul", table)
    np.testing.assert_array_equal(model.predict(gpu, values, "matmul", table), built_in)


def test_the_fit_recovers_a_gpu_and_keeps_the_harness_out_of_it():
    truth = gpus.START | {"tensor/efficiency": 0.6, "tensor/memory_efficiency": 0.7}
    table = products(600)
    times = model.predict("A10", truth, "matmul", table)
    noisy = (times + 12) * np.random.default_rng(1).lognormal(0, 0.02, len(times))
    held_out = np.arange(len(times)) % 3 == 0
    series = Series("matmul", "deepbench", "A10", "bf16", "gemm", table, noisy, times, held_out)
    fitted = gpus.fit_one_gpu("A10", [series.select(~held_out)], gpus.START)
    assert fitted["deepbench/matmul/gemm/overhead_us"] == pytest.approx(12, rel=0.1)
    predicted = model.predict("A10", fitted, "matmul", table[held_out])
    assert np.mean(np.abs(predicted / times[held_out] - 1)) < 0.03


def test_the_fit_recovers_a_link():
    sizes = 2.0 ** np.arange(10, 28)
    table = np.array([[0, size, 2] for size in sizes])
    fitted = links.fit(links.Messages("", "", 2, False, True, table, 7 + sizes / 2e4))
    assert fitted == pytest.approx({"latency_us": 7, "bytes_per_us": 2e4}, rel=0.01)


def test_plans_for_the_gpus_that_the_driver_names(tmp_path):
    write_driver(tmp_path, gpus=2, architecture=89)
    onnx = ROOT / "examples/tiny-gpt/tiny-gpt.onnx"
    plan = tmp_path / "plan.json"
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    subprocess.run([BIN / "gpipe-plan", onnx, "--plan", plan], env=environment, check=True)
    stages = json.loads(plan.read_text())["stages"]
    assert [stage["device"] for stage in stages] == ["RTX4090", "NVIDIA Unheard Of"]

    command = [BIN / "gpipe-plan", onnx, "--plan", plan, "--stages", "4"]
    subprocess.run(command, env=environment, check=True)
    shared = json.loads(plan.read_text())["stages"]
    # Ranks that share GPUs leave no room for NCCL, which over PCIe is 48 MiB for a peer.
    whole = sum(stage["memory_bytes"] + (48 << 20) for stage in stages)
    assert sum(stage["memory_bytes"] for stage in shared) == pytest.approx(whole, abs=4)
