"""GEMMs in 8 bits round as PyTorch's types do, and train nearly as bf16 does."""

import numpy as np
import pytest
import torch
import transformers

import gpipe
from gpipe_reference.tools import BIN, Program
from graphs import Graph
from helpers import assert_refused

pytestmark = pytest.mark.cuda
FP8 = {"target": "cuda-emulated", "precision": "fp8"}


def in_bf16(x):
    return x.bfloat16().float()


def in_8_bits(x, is_gradient=False):
    dtype, top = (torch.float8_e5m2, 15) if is_gradient else (torch.float8_e4m3fn, 8)
    scale = 2.0 ** (top - torch.frexp(in_bf16(x).abs().max()).exponent.item())
    return (in_bf16(x) * scale).to(dtype).float() / scale


def three_layers(rows):
    g = Graph()
    x = g.batched(g.normal(rows, 40) * 1e-4, "x")
    for name, shape in {"a": (40, 80), "b": (80, 48), "c": (48, 32)}.items():
        x = g.op("MatMul", x, g.weight(g.normal(*shape), name))
    return g.output(x)


def test_each_operand_has_its_own_scale_and_a_gradient_more_range(tmp_path):
    g, labels = three_layers(77), torch.zeros(77, 32)
    model, data = g.save(tmp_path, labels=labels.numpy())
    plan = {"loss": "mse", "optimizer": "sgd", "stages": 1, "batch": 77, "micro_batches": 1}
    program = Program.compile(model, tmp_path / "p", **FP8, **plan)

    x, (a, b, c) = torch.from_numpy(np.load(data)["x"]), map(torch.from_numpy, g.weights.values())
    first = in_8_bits(x) @ in_8_bits(a)
    y = in_bf16(in_8_bits(first) @ in_8_bits(b)) @ in_bf16(c)
    (output,) = program.infer(data).values()
    assert np.linalg.norm(output - y.numpy()) < 2e-3 * y.norm() < 0.1 * (y - x @ a @ b @ c).norm()

    behind = in_8_bits(in_bf16(2 * y / 32) @ in_bf16(c).T, is_gradient=True)
    expected = {
        "b": in_8_bits(first).T @ behind / 77,
        "a": in_8_bits(x).T @ in_8_bits(behind @ in_8_bits(b).T, is_gradient=True) / 77,
    }
    gradients = program.gradients(data)
    for name, right in expected.items():
        assert np.linalg.norm(gradients[name] - right.numpy()) < 1e-2 * right.norm(), name


def test_the_earliest_sixteenth_keeps_16_bits_only_in_the_forward_pass(tmp_path):
    g, labels = Graph(), torch.zeros(32, 32)
    x = g.batched(g.normal(32, 32), "x")
    for layer in range(17):
        # Signed permutations pass on their input unchanged, so only the first rounds anew.
        turn = np.roll(np.eye(32, dtype="f"), layer, 0) * np.sign(g.normal(32))
        x = g.op("MatMul", x, g.weight(turn if layer else g.normal(32, 32), f"w{layer}"))
    model, data = g.output(x).save(tmp_path, labels=labels.numpy())
    plan = {"loss": "mse", "optimizer": "sgd", "stages": 1, "batch": 32, "micro_batches": 1}
    program = Program.compile(model, tmp_path / "p", **FP8, **plan)

    x, (first, *rest) = torch.from_numpy(np.load(data)["x"]), map(torch.tensor, g.weights.values())
    turns = torch.linalg.multi_dot(rest)
    y = in_8_bits(in_bf16(x) @ in_bf16(first)) @ turns
    rounded = in_8_bits(in_8_bits(x) @ in_8_bits(first)) @ turns
    (output,) = program.infer(data).values()
    assert np.linalg.norm(output - y.numpy()) < 0.1 * (y - rounded).norm()

    right = in_8_bits(x).T @ in_8_bits(2 * y / 32 @ turns.T, is_gradient=True) / 32
    assert np.linalg.norm(program.gradients(data)["w0"] - right.numpy()) < 1e-2 * right.norm()


def test_losses_stay_near_those_of_bf16_with_the_same_bits_from_every_plan():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 96}
    config = transformers.Qwen2Config(num_attention_heads=4, num_key_value_heads=2, **sizes)
    module = transformers.Qwen2ForCausalLM(config)
    mask = (torch.arange(40) < torch.tensor([[40], [9], [23], [31]])).long()
    batch = {"input_ids": torch.randint(96, (4, 40)), "attention_mask": mask}

    def losses(**options):
        plan = FP8 | {"loss": "causal-lm", "lr": 2e-3, "micro_batches": 2} | options
        with gpipe.compile(module, batch, **plan) as model:
            return [model.step(batch) for _ in range(12)]

    narrow, wide = losses(stages=1), losses(stages=1, precision="bf16")
    assert narrow == losses(stages=3, recompute="always") != wide
    assert narrow == pytest.approx(wide, rel=0.02) and narrow[-1] < 0.8 * narrow[0]


def test_an_infinity_is_not_hidden_and_old_gpus_are_refused(monkeypatch, tmp_path):
    model, data = three_layers(32).save(tmp_path)
    program = Program.compile(model, tmp_path / "p", stages=1, batch=32, micro_batches=1, **FP8)
    np.savez(data, x=np.where(np.eye(32, 40), np.inf, 1).astype("f"))
    (output,) = program.infer(data).values()
    assert not np.isfinite(output).any()

    monkeypatch.setenv("GPIPE_EMULATOR_CAPABILITY", "80")
    with pytest.raises(RuntimeError, match=r"compute capability 8\.9"):
        program.infer(data)
    command = [BIN / "gpipe-plan", model, "--precision", "fp8"]
    assert_refused(tmp_path, [*command, "--devices", "A100"], "cannot multiply in fp8")
    assert_refused(tmp_path, [*command, "--target", "cpu"], "is for GPUs", status=2)
