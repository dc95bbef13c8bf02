"""Fixtures for running models through the built tools."""

import functools
import json
import os
from pathlib import Path

import numpy as np
import pytest

from gpipe_reference.tools import BIN


@functools.cache
def cuda_is_built():
    return "GPIPE_HAS_CUDA:INTERNAL=ON" in (BIN.parent / "CMakeCache.txt").read_text()


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=6, help="random graphs to try")
    parser.addoption("--cases", type=Path, help="a folder of exported cases, instead of our own")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))
    if "case_name" in metafunc.fixturenames:
        folder = metafunc.config.getoption("cases")
        names = ["gpt2", "bert", "resnet", "skipnet"]
        if folder:
            names = sorted(path.parent.name for path in folder.glob("*/case.json"))
        # Each case stays on one worker, which exports it once.
        grouped = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in names]
        metafunc.parametrize("case_name", grouped)


def pytest_runtest_setup(item):
    target = getattr(item, "callspec", None) and item.callspec.params.get("target")
    if (item.get_closest_marker("cuda") or target == "cuda-emulated") and not cuda_is_built():
        assert not os.environ.get("GPIPE_REQUIRE_CUDA"), "gpipe was built without CUDA"
        pytest.skip("gpipe was built without a CUDA toolkit")


@pytest.fixture(params=["cpu", "cuda-emulated"])
def target(request):
    return request.param


def write_case(name, folder):
    """Exports a model with PyTorch's output, gradients and losses over four steps of SGD."""
    import torch  # Here, since importing it takes seconds that most tests need not wait.

    from gpipe_reference import models

    workload = models.build(getattr(models, name))
    folder.mkdir()
    workload.export(folder / "train.onnx", optimize=False)
    if name == "gpt2":
        workload.export(folder / "model.onnx", optimize=True)
    workload.save_data(folder / "data.npz")
    np.savez(folder / "expected.npz", output=workload.output().detach().numpy())

    workload.loss().backward()
    named = workload.module.named_parameters(remove_duplicate=False)
    gradients = {key: p.grad.numpy() for key, p in named if p.grad is not None}
    np.savez(folder / "gradients.npz", **gradients)

    rate = 0.05 / float(sum(np.square(gradient).sum() for gradient in gradients.values()))
    optimizer, losses = torch.optim.SGD(workload.module.parameters(), rate), []
    for _ in range(4):
        optimizer.zero_grad()
        loss = workload.loss()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    facts = {"loss": workload.loss_name, "batch": models.BATCH, "lr": rate, "losses": losses}
    (folder / "case.json").write_text(json.dumps(facts))


@pytest.fixture
def case(case_name, pytestconfig, tmp_path_factory):
    """The folder of an exported model, with PyTorch's answers."""
    folder = (pytestconfig.getoption("cases") or tmp_path_factory.getbasetemp()) / case_name
    if not folder.exists():
        write_case(case_name, folder)
    return folder
