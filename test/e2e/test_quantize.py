"""`--quantize` holds frozen matrices in fewer bits, and computes exactly with what they become."""

import copy
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from torch import nn

import gpipe
from gpipe_reference.llama import SHAPES
from gpipe_reference.tools import BIN, Program, attempt, run
from graphs import Graph, assert_close
from planner import Planner, peak

WORDS, LENGTH, RATE = 101, 12, 0.5


def decoder(kind):
    """Llama's matrices are [outputs, inputs], and GPT-2's the other way round, with a tied head."""
    torch.manual_seed(0)
    sizes = {"vocab_size": WORDS, "hidden_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "initializer_range": 0.1, "bos_token_id": 0}
    more = {"intermediate_size": 192, "num_key_value_heads": 2} if kind == "llama" else {}
    config = transformers.AutoConfig.for_model(kind, eos_token_id=0, **sizes, **more)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tokens(samples=4):
    return {"input_ids": torch.randint(WORDS, (samples, LENGTH))}


def test_the_rounding_error_is_less_than_that_of_scaling_by_the_largest(tmp_path):
    """An identity shows the matrix. llama.cpp's Q4_0 maps each group's largest element to -8."""
    g = Graph()
    matrix = g.random.standard_t(5, (256, 128)).astype(np.float32)
    matrix[:32, 0], matrix[:32, 1] = 0, 1e-42
    g.output(g.op("MatMul", g.input(np.eye(256, dtype=np.float32)), g.weight(matrix)))
    model, data = g.save(tmp_path)
    groups = matrix[:, 2:].T.reshape(-1, 32)
    largest = np.take_along_axis(groups, np.abs(groups).argmax(1)[:, None], 1)
    for name, half in [("int4", 8), ("int8", 128)]:
        program = Program.compile(model, tmp_path / name, quantize=name, stages=1)
        (held,) = program.infer(data).values()
        plain = np.clip(np.round(groups / largest * -half), -half, half - 1) * largest / -half
        assert np.square(held - matrix)[:, 2:].sum() < np.square(plain - groups).sum()
        assert not held[:32, :2].any()
        assert len(np.unique(held[:32, 5])) <= 2 * half


@pytest.mark.parametrize(("kind", "form"), [("llama", "int4"), ("gpt2", "int4"), ("llama", "int8")])
def test_inference_is_pytorchs_on_the_dequantised_weights(kind, form, target):
    module, batch = decoder(kind), tokens()
    floats = copy.deepcopy(module)
    # A sample alone has few enough rows for the kernels that read the codes.
    for micro_batches in [1, 4]:
        model = gpipe.compile(
            floats, batch, quantize=form, target=target, batch=4, micro_batches=micro_batches
        )
        model.copy_to(module)
        expected = module(**batch).logits.detach().numpy()
        assert_close(model.infer(**batch), {"logits": expected})
    for (name, before), after in zip(floats.named_parameters(), module.parameters(), strict=True):
        error = (after - before).norm() / before.norm().clamp(min=1e-9)
        is_table = before is floats.get_input_embeddings().weight
        if before.ndim == 1:
            assert error == 0
        elif "wpe" not in name:
            assert 0 < error < (0.1 if form == "int4" and not is_table else 0.006), name


class Adapted(nn.Module):
    def __init__(self, up, down):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.from_numpy(x)) for x in (up, down))

    def forward(self, weight):
        return weight + self.up @ self.down


@pytest.mark.parametrize(
    "options",
    [
        {"stages": 2, "micro_batches": 2},
        pytest.param({"stages": 1, "target": "cuda-emulated"}, marks=pytest.mark.cuda),
        {"stages": 1, "tensor_parallel": 2},
        {"stages": 1, "tensor_parallel": 3},
        {"stages": 2, "split_vocabulary": True, "micro_batches": 2},
        {"stages": 1, "replicas": 2, "shard_weights": True},
        {"stages": 2, "precision": "bf16"},
        pytest.param(
            {"stages": 1, "precision": "f16", "target": "cuda-emulated"}, marks=pytest.mark.cuda
        ),
    ],
    ids=lambda x: "-".join(f"{k}={v}" for k, v in x.items()),
)
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_qlora_follows_pytorch(kind, options):
    module = decoder(kind)
    options = {"target": "cpu", "optimizer": "sgd", "lr": RATE, "batch": 4} | options
    model = gpipe.compile(
        module, tokens(), loss="causal-lm", quantize="int4", lora="*mlp*", **options
    )
    model.copy_to(module.requires_grad_(False))
    adapters = model.get_weights(model.trained_weights)
    for name in [x.removesuffix(".weight.lora_A") for x in adapters if x.endswith("lora_A")]:
        factors = (adapters[f"{name}.weight.lora_{x}"] for x in "BA")
        nn.utils.parametrize.register_parametrization(
            module.get_submodule(name), "weight", Adapted(*factors)
        )
    optimizer = torch.optim.SGD([x for x in module.parameters() if x.requires_grad], RATE)
    batch, losses = tokens(), []
    for _ in range(4):
        optimizer.zero_grad()
        loss = module(**batch, labels=batch["input_ids"]).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        tolerance = 1e-2 if "precision" in options else 2e-5
        assert model.step(**batch) == pytest.approx(losses[-1], rel=tolerance)
    assert losses[-1] < 0.95 * losses[0]


def test_an_export_computes_what_was_trained(tmp_path):
    batch, model, data = tokens(), tmp_path / "model.onnx", tmp_path / "data.npz"
    gpipe.export(decoder("gpt2"), batch, model)
    np.savez(data, **batch)
    options = {"loss": "causal-lm", "lora": "*c_attn*", "batch": 4}
    program = Program.compile(model, tmp_path / "program", quantize="int4", **options)
    program.train(data, steps=3, lr=0.01, checkpoint=tmp_path / "tuned")
    run(
        BIN / "gpipe-export",
        model,
        tmp_path / "tuned",
        "--for-inference",
        output=tmp_path / "t.onnx",
    )
    (exported,) = onnxruntime.InferenceSession(tmp_path / "t.onnx").run(None, dict(np.load(data)))
    assert_close(program.infer(data, weights=tmp_path / "tuned"), {"logits": exported})

    other = Program.compile(model, tmp_path / "other", quantize="int8", **options)
    refusal = attempt(other.path, "eval", data=data, weights=tmp_path / "tuned")
    assert "trained on other weights" in refusal.stderr


@pytest.mark.parametrize(
    ("options", "element", "cause"),
    [({"loss": "mse"}, 0, "add --lora"), ({}, np.inf, "'weight0': it has an element that is not")],
)
def test_what_cannot_be_quantised_is_refused(options, element, cause, tmp_path):
    g = Graph()
    g.output(g.op("MatMul", g.batched(g.normal(2, 64)), g.weight(g.normal(64, 64))))
    g.weights["weight0"][3, 4] = element
    model, _ = g.save(tmp_path)
    refusal = attempt(
        BIN / "gpipe-compile", model, quantize="int4", output=tmp_path / "p", **options
    )
    assert cause in refusal.stderr
    assert not list(tmp_path.glob("p*"))


def test_qlora_on_8b_fits_the_memory_that_torchtune_publishes(tmp_path):
    planner, cap = Planner(tmp_path, replace(SHAPES["8B"], length=2048)), int(7.4 * 2**30)
    options = {"loss": "causal-lm", "precision": "bf16", "lora": "*_proj*", "quantize": "int4"}
    plan = planner(devices="RTX4090", batch=2, micro_batches=None, memory=cap, **options)
    assert 8e9 / 2 < plan["stages"][0]["weight_bytes"] < peak(plan) <= cap
