"""Writes what users store with a release: `./dev python test/e2e/stored_files.py FOLDER`.

Each run is saved after STEPS steps, and `losses.json` has the losses of as many more.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import gpipe
from gpipe_reference.tools import BIN, Program, run

STEPS = 2
RATE = 0.01
PLAN = {"target": "cpu", "stages": 2, "batch": 4}


def images():
    x = torch.arange(4 * 2 * 5 * 5.0).sin().reshape(4, 2, 5, 5)
    return x, torch.tensor([0, 2, 1, 2])


def filled(module):
    for number, parameter in enumerate(module.parameters()):
        values = (torch.arange(parameter.numel()) * 1.7 + number).cos() / 3
        parameter.data = values.reshape(parameter.shape)
    return module


def convolutional():
    layers = [nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(27, 3)]
    return filled(nn.Sequential(*layers))


def language_model():
    from gpipe_reference.models import gpt2_of_size

    return filled(gpt2_of_size(width=8, layers=2, heads=2, vocabulary=11)).eval()


def tokens():
    return (torch.arange(24).reshape(4, 6) ** 2 % 11,)


# A module, a batch, and the options of `gpipe.compile`.
MODULES = {
    "module": (convolutional, images, {"loss": "cross-entropy"}),
    "module-tied": (language_model, tokens, {"loss": "causal-lm"}),
    "module-adapters": (language_model, tokens, {"loss": "causal-lm", "lora": "*.c_attn.weight"}),
}
# The options of `torch.onnx.export`, and those of `gpipe-compile`.
FILES = {
    "file": ({"optimize": False}, {}),
    "file-adapters": ({"optimize": False}, {"lora": "0.weight", "lora_rank": 2}),
    "merged-by-identity": ({"dynamo": False}, {}),
    "merged-by-metadata": ({}, {}),
}


def write_module(folder, make, batch, options):
    options = options | PLAN | {"plan": folder / "plan.json", "lr": RATE}
    with gpipe.compile(make(), batch()[0], **options) as model:
        for _ in range(STEPS):
            model.step(*batch())
        model.save(folder / "saved")
        shutil.copy(f"{model.path}.weights", folder / "program.weights")
        return [model.step(*batch()) for _ in range(STEPS)]


def write_file(folder, exporting, options):
    import onnx

    torch.manual_seed(0)
    module = nn.Sequential(*(each for _ in range(2) for each in (nn.Linear(4, 4), nn.LayerNorm(4))))
    x, model = torch.randn(4, 4), folder / "model.onnx"
    torch.onnx.export(module.eval(), (x,), model, input_names=["x"], **exporting)
    file = onnx.load(model)
    for node in file.graph.node:  # These hold the paths of the host that exported.
        for entry in node.metadata_props:
            entry.value = "" if entry.key.endswith("stack_trace") else entry.value
    onnx.save(file, model)
    Path(f"{model}.data").unlink(missing_ok=True)
    np.savez(folder / "data.npz", x=x, labels=torch.randn(4, 4))

    options = options | PLAN | {"loss": "mse", "plan": folder / "plan.json"}
    program, data = Program.compile(model, folder / "program", **options), folder / "data.npz"
    program.train(data, steps=STEPS, lr=RATE, checkpoint=folder / "saved")
    losses = program.train(data, steps=2 * STEPS, lr=RATE, profile=folder / "profile.json")
    program.path.unlink()
    Path(f"{program.path}.jsonl").unlink()
    return losses[STEPS:]


def main(root):
    for write, cases in [(write_module, MODULES), (write_file, FILES)]:
        for name, case in cases.items():
            (root / name).mkdir(parents=True)
            (root / name / "losses.json").write_text(json.dumps(write(root / name, *case)))
    run(BIN / "gpipe-calibrate", "-o", root / "host.json", target="cpu", precision="f32", seconds=1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
