"""A file from PyTorch's exporters trains as its module does, as far as the file shows how."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import gpipe
from eager import PLAN, RATE, WIDTH, Net, rows, seeded
from gpipe_reference.tools import BIN, run

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def check_file(module, path, **options):
    """Returns the model, after three steps with PyTorch's losses."""
    reference = copy.deepcopy(module)
    optimizer = torch.optim.SGD(reference.parameters(), RATE)
    model = gpipe.compile(path, loss="mse", batch=8, micro_batches=2, **PLAN | options)
    for _ in range(3):
        x, y = rows(3), rows(3)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(reference(x), y)
        loss.backward()
        optimizer.step()
        assert model.step(x, y) == pytest.approx(loss.item(), rel=1e-5)
    return model, reference


def export(module, folder, dynamo=True):
    batch = {"dynamic_shapes": [{0: "batch"}]} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    path = folder / "model.onnx"
    torch.onnx.export(module.eval(), (rows(3),), path, input_names=["x"], dynamo=dynamo, **batch)
    return path


def tuned_output(model, path, x):
    model.save(path.with_name("saved"))
    tuned = path.with_name("tuned.onnx")
    run(BIN / "gpipe-export", path, path.with_name("saved"), "-o", tuned, "--for-inference")
    return onnxruntime.InferenceSession(tuned).run(None, {"x": x.numpy()})[0]


@pytest.mark.parametrize("dynamo", [False, True])
def test_weights_that_start_equal_train_apart_and_tied_ones_do_not(dynamo, tmp_path):
    block = seeded(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Tanh()))
    tied = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))
    module = nn.Sequential(block, copy.deepcopy(block), tied, nn.Tanh(), tied)
    path = export(module, tmp_path, dynamo)
    model, reference = check_file(module, path)
    assert len(model.trained_weights) == len(list(module.parameters()))
    x = rows(3)
    np.testing.assert_allclose(tuned_output(model, path, x), reference(x).detach(), atol=1e-5)


class Distils(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        h = self.student(x)
        return h * h.detach().tanh() + self.teacher(x).detach()


def test_a_stop_gradient_in_the_metadata_is_honoured(tmp_path):
    module = seeded(Distils)
    model, _ = check_file(module, export(module, tmp_path))
    assert len(model.plan["trained"]) == len(model.trained_weights) == 2


def test_the_gradient_passes_straight_through_quantisation(tmp_path):
    def quantized(net, h):
        return torch.fake_quantize_per_tensor_affine(h, 0.01, 0, -128, 127)

    module = seeded(lambda: Net(quantized))
    check_file(module, export(module, tmp_path, dynamo=False))


def test_gpipe_s_own_export_keeps_what_onnx_cannot_say(tmp_path):
    def between(net, h):
        if net.training:
            net.steps += 1
        return h * h.detach() / net.steps if net.training else h.sin()

    module, path = seeded(lambda: Net(between, steps=torch.tensor(0.0))), tmp_path / "model.onnx"
    gpipe.export(module, rows(3), path)
    model, reference = check_file(module, path, stages=2)
    x = rows(3)
    expected = reference.eval()(x).detach()
    np.testing.assert_allclose(tuned_output(model, path, x), expected, atol=1e-5)
