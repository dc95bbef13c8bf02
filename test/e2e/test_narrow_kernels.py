"""What a GPU computes in another way when it has 16 bits still gives PyTorch's answers."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import gpipe
from gpipe_reference.tools import Program, attempt
from graphs import Graph

pytestmark = pytest.mark.cuda
F16 = {"target": "cuda-emulated", "precision": "f16", "stages": 1}


def assert_same_step(module, batch, plain_loss, *labels, **options):
    """One step of SGD shows each gradient."""
    plain = copy.deepcopy(module)
    expected = plain_loss(plain)
    expected.backward()
    options = F16 | {"optimizer": "sgd", "lr": 1, "loss_scale": 16} | options
    with gpipe.compile(module, batch, **options) as model:
        assert model.step(batch, *labels) == pytest.approx(expected.item(), rel=2e-3)
        model.copy_to(module)
    for (name, after), before in zip(module.named_parameters(), plain.parameters(), strict=True):
        assert (before - after - before.grad).norm() < 1e-2 * before.grad.norm() + 1e-6, name


@pytest.mark.parametrize(
    ("channels", "sides", "size", "stride", "padding"),
    [
        (3, (16, 16), 7, 2, 3),
        (3, (15, 18), (7, 5), 2, (3, 1)),
        (1, (14, 13), 4, 4, 0),
        (2, (45,), 11, 4, 2),
        (1, (40,), 10, 5, 5),
        (3, (9, 2), 5, 1, 2),
    ],
)
def test_a_first_layer_with_its_taps_folded(channels, sides, size, stride, padding):
    torch.manual_seed(0)
    kind = nn.Conv2d if len(sides) == 2 else nn.Conv1d
    module = nn.Sequential(kind(channels, channels, 1), kind(channels, 8, size, stride, padding))
    x = torch.randn(3, channels, *sides)
    y = torch.randn_like(module(x))
    assert_same_step(module, x, lambda m: nn.functional.mse_loss(m(x), y), y, loss="mse")


@pytest.mark.parametrize("odd", [np.inf, np.nan])
def test_a_pixel_that_is_not_finite_reaches_only_its_windows(odd):
    torch.manual_seed(0)
    module, x = nn.Conv2d(3, 8, 7, 2, 3).eval(), torch.randn(2, 3, 20, 20)
    x[0, 1, 8, 8] = x[1, 2, 11, 5] = odd
    with gpipe.compile(module, torch.ones_like(x), **F16) as model:
        (output,) = model.infer(x).values()
    np.testing.assert_allclose(output, module(x).detach(), atol=5e-3)


def normed_convolutions():
    torch.manual_seed(0)
    layers = [nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()]
    for vector in [*layers[1].parameters(), layers[1].running_mean, layers[1].running_var]:
        nn.init.uniform_(vector, 0.5, 1.5)
    return nn.Sequential(*layers, nn.Conv2d(8, 16, 1), nn.ReLU()).eval(), torch.randn(3, 8, 9, 9)


def test_a_norm_and_a_relu_are_a_convolutions_epilogue(tmp_path):
    module, x = normed_convolutions()
    gpipe.export(module, x, tmp_path / "model.onnx")
    np.savez(tmp_path / "x.npz", input=x)
    options = F16 | {"precision": "bf16", "batch": 3}
    program = Program.compile(tmp_path / "model.onnx", tmp_path / "p", **options)
    (output,) = program.infer(tmp_path / "x.npz").values()
    np.testing.assert_allclose(output, module(x).detach(), atol=3e-2)
    methods = attempt(
        program.path, "infer", data=tmp_path / "x.npz", output=tmp_path / "y.npz", verbose=True
    )
    assert (methods.stdout + methods.stderr).count("fused epilogue") == 2


def test_gradients_pass_through_a_convolutions_epilogue():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1))
    x, y = torch.randn(3, 8, 9, 9), torch.randn(3, 8, 7, 7)
    assert_same_step(module, x, lambda m: nn.functional.mse_loss(m(x), y), y, loss="mse")


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_hoppers_attention_on_padded_text_with_a_window(attention, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 40}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    config = transformers.MistralConfig(
        sliding_window=50, initializer_range=0.2, attn_implementation=attention, **sizes, **heads
    )
    positions = torch.arange(90)
    mask = torch.stack([positions >= 0, positions < 9, positions < 70, positions % 7 != 3]).long()
    batch = {"input_ids": torch.randint(40, (4, 90)), "attention_mask": mask}
    labels = batch["input_ids"].masked_fill(mask == 0, -100)
    module = transformers.MistralForCausalLM(config)
    assert_same_step(module, batch, lambda m: m(**batch, labels=labels).loss, loss="causal-lm")

    gpipe.export(module, batch, tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **batch)
    program = Program.compile(tmp_path / "model.onnx", tmp_path / "p", loss="causal-lm", **F16)
    result = attempt(program.path, "train", data=tmp_path / "data.npz", steps=1, verbose=True)
    assert (result.stdout + result.stderr).count("Hopper kernels") == 2


def test_the_quick_erf_keeps_its_bound_and_its_limits(tmp_path):
    g = Graph()
    x = torch.cat([torch.linspace(-6, 6, 4091), torch.tensor([0, 6e4, -6e4, 1e-3, 30])]).half()
    rounded = g.op("MatMul", g.input(x.float().numpy().reshape(-1, 8)), np.eye(8, dtype="f"))
    model, data = g.output(g.op("Erf", rounded)).save(tmp_path)
    (output,) = Program.compile(model, tmp_path / "p", **F16).infer(data).values()
    np.testing.assert_allclose(output.ravel(), torch.erf(x.double()), rtol=0, atol=3e-7)
