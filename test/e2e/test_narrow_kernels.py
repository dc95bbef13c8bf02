"""What a GPU computes in another way when it has 16 bits still gives PyTorch's answers."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import gpipe
from gpipe_reference.tools import Program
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
    ],
)
def test_a_first_layer_with_its_strides_folded(channels, sides, size, stride, padding):
    torch.manual_seed(0)
    kind = nn.Conv2d if len(sides) == 2 else nn.Conv1d
    module = nn.Sequential(kind(channels, channels, 1), kind(channels, 8, size, stride, padding))
    x = torch.randn(3, channels, *sides)
    y = torch.randn_like(module(x))
    assert_same_step(module, x, lambda m: nn.functional.mse_loss(m(x), y), y, loss="mse")


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_hoppers_attention_on_padded_text_with_a_window(attention):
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
    assert_same_step(
        transformers.MistralForCausalLM(config),
        batch,
        lambda m: m(**batch, labels=labels).loss,
        loss="causal-lm",
    )


def test_the_quick_erf_keeps_its_bound_and_its_limits(tmp_path):
    g = Graph()
    x = torch.cat([torch.linspace(-6, 6, 4091), torch.tensor([0, 6e4, -6e4, 1e-3, 30])]).half()
    rounded = g.op("MatMul", g.input(x.float().numpy().reshape(-1, 8)), np.eye(8, dtype="f"))
    model, data = g.output(g.op("Erf", rounded)).save(tmp_path)
    (output,) = Program.compile(model, tmp_path / "p", **F16).infer(data).values()
    np.testing.assert_allclose(output.ravel(), torch.erf(x.double()), rtol=0, atol=3e-7)
