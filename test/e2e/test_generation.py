"""Generated tokens are those of Transformers, whatever the plan and the other requests."""

import json

import numpy as np
import pytest
import torch
import transformers

import gpipe
from gpipe_reference.decoders import (
    CONFIGS,
    CONTEXT,
    WORDS,
    build,
    example_for,
    greedy,
    prompts_of,
    requests_for,
)
from gpipe_reference.tools import BIN, Program, run

LENGTHS, NEW = [5, 1, 17, 33, 2, 16, 9], 12


def check(kind, **options):
    module = build(kind)
    inputs, expected = requests_for(module, NEW)
    assert len({token for tokens in expected for token in tokens}) >= 10
    with gpipe.compile(
        module, example_for(module), generate=True, **{"batch": 3} | options
    ) as model:
        assert model.generate(inputs, max_new_tokens=NEW) == expected
        assert not [note for note in model.plan["notes"] if "generate" in note]


@pytest.mark.parametrize("kind", CONFIGS)
def test_greedy_tokens_are_those_of_transformers(kind):
    check(kind, stages=3 if list(CONFIGS).index(kind) % 2 else 1)


@pytest.mark.cuda
@pytest.mark.parametrize(("kind", "stages"), [("gemma2", 3), ("bloom", 1), ("lfm2", 1), ("t5", 3)])
def test_under_emulation(kind, stages):
    check(kind, stages=stages, target="cuda-emulated")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"stages": 2, "tensor_parallel": 2, "target": "cpu"}),
        ("gpt2", {"stages": 1, "tensor_parallel": 3, "replicas": 2, "target": "cpu"}),
        pytest.param(
            "t5", {"tensor_parallel": 2, "target": "cuda-emulated"}, marks=pytest.mark.cuda
        ),
    ],
)
def test_with_tensor_parallelism(kind, options):
    check(kind, **{"stages": 1} | options)


def padded(prompts, side):
    longest = max(map(len, prompts))
    mask = np.arange(longest) < np.array([len(x) for x in prompts])[:, None]
    mask = mask[:, ::-1] if side == "left" else mask
    tokens = np.full(mask.shape, -5)
    tokens[mask] = np.concatenate(prompts)
    return {"input_ids": tokens, "attention_mask": mask.astype(np.int32)}


def test_long_prompts_go_in_chunks_and_wait_for_pages(tmp_path, target):
    """A context is longer than a step's rows, and the cache holds little more than one."""
    context, module = 600, build("mistral", sliding_window=300, num_hidden_layers=2)
    gpipe.export(module, example_for(module, context), tmp_path / "model.onnx")
    options = {"generate": True, "cache_tokens": 700, "batch": 4, "stages": 2, "target": target}
    program = Program.compile(tmp_path / "model.onnx", tmp_path / "program", **options)
    prompts = prompts_of([590, 3, 140, 30])
    expected = [greedy(module, x, 6) for x in prompts]
    np.savez(data := tmp_path / "data.npz", **padded(prompts, "left"))
    assert program.generate(data, max_new_tokens=6).tolist() == expected
    if target == "cpu":
        np.savez(data, **padded(prompts, "right"))
        assert program.generate(data, max_new_tokens=6, processes=True).tolist() == expected


@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_in_16_bits_each_token_is_nearly_the_likeliest(precision, target):
    module, prompts = build("llama"), prompts_of(LENGTHS[:4])
    options = {"precision": precision, "target": target, "batch": 2, "stages": 1}
    with gpipe.compile(module, example_for(module), generate=True, **options) as model:
        results = model.generate(prompts, max_new_tokens=NEW)
    for prompt, tokens in zip(prompts, results, strict=True):
        logits = module(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        behind = logits.amax(1) - logits[range(NEW), tokens]
        assert behind.max() < 0.1 * logits.std()


def test_a_file_with_a_cache_of_its_own(tmp_path):
    module = build("llama", attn_implementation="eager")
    layers = range(module.config.num_hidden_layers)
    pasts = [f"past_key_values.{n}.{part}" for n in layers for part in ["key", "value"]]

    class WithCache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = module

        def forward(self, input_ids, attention_mask, position_ids, past):
            cache = transformers.DynamicCache()
            for layer in layers:
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.inner(input_ids, attention_mask, position_ids, cache).logits
            return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    tokens, past = torch.ones(2, 4).long(), [torch.zeros(2, 2, 3, 12) for _ in pasts]
    text = {0: "batch", 1: "sequence"}
    torch.onnx.export(
        WithCache().eval(),
        (tokens, torch.ones(2, 7).long(), tokens.cumsum(1) + 2, past),
        tmp_path / "model.onnx",
        input_names=["input_ids", "attention_mask", "position_ids", *pasts],
        output_names=["logits", *(x.replace("past_key_values", "present") for x in pasts)],
        dynamic_shapes=(text, {0: "batch", 1: "all"}, text, [{0: "batch", 2: "past"}] * len(pasts)),
        verbose=False,
    )
    options = {"generate": True, "dim": f"sequence={CONTEXT}", "batch": 2}
    program = Program.compile(tmp_path / "model.onnx", tmp_path / "program", **options)
    prompts = prompts_of(LENGTHS)
    np.savez(data := tmp_path / "data.npz", **padded(prompts, "left"))
    expected = [greedy(module, x, NEW) for x in prompts]
    assert program.generate(data, max_new_tokens=NEW).tolist() == expected


def test_a_model_that_trains_generates_with_its_present_weights():
    module, prompts = build("llama", hidden_size=64), prompts_of([4, 9])
    batch = {"input_ids": torch.randint(WORDS, (2, CONTEXT))}
    options = {"loss": "causal-lm", "lora": "*_proj*", "quantize": "int8", "lr": 0.03, "stages": 2}
    with gpipe.compile(module, batch, generate=True, **options) as model:
        before = model.generate(prompts, max_new_tokens=NEW)
        stream = model.generate(prompts[:1], max_new_tokens=NEW, stream=True)
        begun = [next(stream)[1] for _ in range(4)]
        for _ in range(3):
            model.step(**batch)
        rest = [token for _, token in stream]
        after = model.generate(prompts, max_new_tokens=NEW)
        model.copy_to(module)
    assert after == [greedy(module, x, NEW) for x in prompts]
    assert after != before
    assert begun == before[0][:4]
    assert rest == greedy(module, prompts[0] + begun, NEW - 4)


def test_the_cache_takes_what_memory_is_left(tmp_path):
    module = build("llama")
    gpipe.export(module, example_for(module, 256), tmp_path / "model.onnx")

    def plan(**options):
        options |= {"generate": True, "batch": 512, "stages": 1, "devices": "L4"}
        text = run(
            BIN / "gpipe-plan", tmp_path / "model.onnx", plan=tmp_path / "plan.json", **options
        )
        assert "Predicted after a prompt of 128 tokens: the first token in" in text
        return json.loads((tmp_path / "plan.json").read_text())["generation"]

    # Keys and values of 3 layers and 2 heads, whose 12 floats are padded to 16.
    token_bytes, cap = 2 * 3 * 2 * 16 * 4, 64 << 20
    roomy, tight = plan(), plan(memory=cap)
    assert roomy["cache_bytes"] == [512 * 256 * token_bytes]
    assert tight["cache_bytes"] == [tight["cache_tokens"] * token_bytes]
    assert cap - 16 * token_bytes < tight["peak_bytes"][0] <= cap
    assert (
        tight["tokens_per_second"]
        < tight["busy_tokens_per_second"]
        < roomy["busy_tokens_per_second"]
    )
