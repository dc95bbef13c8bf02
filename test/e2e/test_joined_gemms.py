"""GEMMs that share an input run as one on a GPU, and still give PyTorch's answers."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import gpipe
from gpipe_reference import tensors
from gpipe_reference.tools import Program
from graphs import Graph, assert_close

pytestmark = pytest.mark.cuda


def joined_names(dump):
    """Of the weights that the last IR in `dump` has joined."""
    lines = max(dump.iterdir()).read_text().splitlines()
    return [line.split('"')[1] for line in lines if "pipe.global" in line and "nn.parts" in line]


def qwen():
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 4, "vocab_size": 50}
    config = transformers.Qwen2Config(num_attention_heads=4, num_key_value_heads=2, **sizes)
    module = transformers.Qwen2ForCausalLM(config).eval()
    for name, weight in module.named_parameters():
        nn.init.normal_(weight, mean=1 if "norm" in name else 0, std=0.05)
    return module


@pytest.mark.parametrize(
    "options",
    [{"stages": 2}, {"tensor_parallel": 2, "stages": 1}, {"quantize": "int8", "stages": 1}],
    ids=str,
)
def test_queries_keys_and_values_with_their_biases(options, tmp_path):
    module = qwen()
    tokens = torch.randint(50, (2, 12))
    gpipe.export(module, {"input_ids": tokens}, tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", input_ids=tokens)
    options |= {"target": "cuda-emulated", "batch": 2, "dump_ir": tmp_path / "ir"}
    program = Program.compile(tmp_path / "model.onnx", tmp_path / "p", **options)

    names = joined_names(tmp_path / "ir")
    assert sum("q_proj" in x and "k_proj" in x and "v_proj" in x for x in names) >= 4
    assert sum("gate_proj" in x and "up_proj" in x for x in names) >= 2
    expected = {"logits": module(tokens).logits.detach().numpy()}
    actual = program.infer(tmp_path / "data.npz")
    assert_close({"logits": actual["logits"]}, expected, 3e-2 if "quantize" in options else 1e-5)


def test_generation(tmp_path):
    module = qwen()
    tokens = torch.randint(50, (1, 12))
    expected = module.generate(tokens[:, :5], max_new_tokens=6, do_sample=False)[:, 5:]
    options = {"target": "cuda-emulated", "stages": 2, "generate": True, "dump_ir": tmp_path}
    with gpipe.compile(module, {"input_ids": tokens}, **options) as model:
        assert model.generate(tokens[:, :5].tolist(), max_new_tokens=6) == expected.tolist()
    assert len(joined_names(tmp_path)) >= 8


def test_joined_weights_keep_their_names_and_layouts_in_files(tmp_path):
    g = Graph()
    x = g.batched(g.normal(3, 10), "x")
    x = g.op(
        "Concat", *(g.op("MatMul", x, g.weight(g.normal(10, n), f"w{n}")) for n in [8, 24]), axis=1
    )
    for _ in range(14):
        x = g.op("Tanh", g.op("MatMul", x, g.weight(g.normal(32, 32) / 8)))
    g.output(x)
    model, data = g.save(tmp_path)
    options = {"target": "cuda-emulated", "stages": 1, "dump_ir": tmp_path / "ir"}
    program = Program.compile(model, tmp_path / "p", **options)
    assert joined_names(tmp_path / "ir") == ["w8 + w24"]
    assert_close(program.initial_weights(), g.weights, 0)

    others = {name: g.normal(*array.shape) / 6 for name, array in g.weights.items()}
    tensors.save(others, tmp_path / "others.safetensors")
    assert_close(program.infer(data, weights=tmp_path / "others.safetensors"), g.expected(**others))


def deep(width):
    """Enough layers that a few more are a small part of the model."""
    return nn.Sequential(
        *(x for _ in range(32) for x in [nn.Linear(width, width), nn.LayerNorm(width)])
    )


class Branches(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.first = first
        self.head, self.gate, self.up = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        return self.head(x), self.gate(x).sigmoid() * self.up(x)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_head_beside_other_gemms_keeps_its_bits(precision):
    torch.manual_seed(0)
    module, x = Branches(deep(64)).eval(), torch.randn(64, 64)
    with gpipe.compile(module, x, target="cuda-emulated", stages=1, precision=precision) as model:
        head = torch.as_tensor(model.infer(x)["output_0"])
    assert (head != head.bfloat16()).float().mean() > 0.9


@pytest.mark.parametrize(
    ("first", "options"),
    [
        (lambda: deep(64), {"replicas": 2, "shard_weights": True, "stages": 1}),
        (nn.Identity, {"stages": 3}),
    ],
    ids=["sharded", "a stage each"],
)
def test_joining_rules_out_no_plan(first, options):
    torch.manual_seed(0)
    module, x = Branches(first()).eval(), torch.randn(4, 64)
    with gpipe.compile(module, x, target="cuda-emulated", **options) as model:
        for actual, expected in zip(model.infer(x).values(), module(x), strict=True):
            torch.testing.assert_close(torch.as_tensor(actual), expected, atol=1e-4, rtol=1e-4)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = deep(96)
        self.heads = nn.ModuleList(nn.Linear(96, n, bias=n > 3) for n in [3, 8, 5])
        self.detached = nn.Linear(96, 1)

    def forward(self, x):
        x = self.first(x).tanh()
        y = torch.cat([(1 + i) * head(x).sin() for i, head in enumerate(self.heads)], -1)
        return y + self.detached(x).detach()


def test_thin_gemms_that_train(tmp_path):
    torch.manual_seed(0)
    module, x, y = Heads(), torch.randn(4, 40, 96), torch.randn(4, 40, 16)
    plain = copy.deepcopy(module)
    nn.functional.mse_loss(plain(x), y).backward()
    options = {"target": "cuda-emulated", "stages": 2, "micro_batches": 2, "loss": "mse"}
    with gpipe.compile(module, x, optimizer="sgd", lr=1, dump_ir=tmp_path, **options) as model:
        model.step(x, y)
        model.copy_to(module)
        assert "detached.weight" not in model.trained_weights
    assert "tensor<16x96xf32>" in next(tmp_path.glob("*join-thin-gemms*")).read_text()
    for after, before in zip(module.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(
            before - after,
            torch.zeros_like(before) if before.grad is None else before.grad,
            atol=1e-6,
            rtol=1e-4,
        )
