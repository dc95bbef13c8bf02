"""Exported cases: folders that hold a model, a batch and PyTorch's answers."""

from __future__ import annotations

import copy
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from gpipe_reference.models import Workload

OWN_CASES = ["gpt2", "bert", "resnet", "skipnet"]


def list_cases(folder: Path) -> list[str]:
    return sorted(path.parent.name for path in folder.glob("*/case.json"))


def read_facts(case: Path) -> dict[str, Any]:
    """A case's `loss`, `batch` and `lr`, and PyTorch's `losses`."""
    facts: dict[str, Any] = json.loads((case / "case.json").read_text())
    return facts


def write_case(name: str, folder: Path) -> None:
    from gpipe_reference import models  # Here, since PyTorch takes seconds to import.

    workload = models.build(getattr(models, name))
    write_workload(workload, folder, optimized_too=name == "gpt2")


def train_in_pytorch(workload: Workload, steps: int, rate: float) -> list[float]:
    import torch

    optimizer, losses = torch.optim.SGD(workload.module.parameters(), rate), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = workload.loss()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def write_workload(workload: Workload, folder: Path, optimized_too: bool = False) -> None:
    """Exports a model with PyTorch's output, gradients and losses over four steps of SGD."""

    folder.mkdir()
    workload.export(folder / "train.onnx", optimize=False)
    if optimized_too:
        workload.export(folder / "model.onnx", optimize=True)
    workload.save_data(folder / "data.npz")
    np.savez(folder / "expected.npz", output=workload.output().detach().numpy())

    workload.loss().backward()
    named = workload.module.named_parameters(remove_duplicate=False)
    gradients = {key: p.grad.numpy() for key, p in named if p.grad is not None}
    np.savez(folder / "gradients.npz", **gradients)

    rate = 0.05 / float(sum(np.square(gradient).sum() for gradient in gradients.values()))
    # A run that diverges magnifies any rounding.
    while max(losses := train_in_pytorch(copy.deepcopy(workload), 4, rate)) > losses[0]:
        rate /= 4
    facts = {
        "loss": workload.loss_name,
        "batch": len(workload.labels),
        "lr": rate,
        "losses": losses,
    }
    (folder / "case.json").write_text(json.dumps(facts))
