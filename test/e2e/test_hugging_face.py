"""Folders of Transformers and PEFT go in and come out, and those libraries give the answers."""

import copy
import sys

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

import gpipe
from gpipe import _data, _from_hf, _to_hf
from gpipe_reference.tools import BIN, Program, attempt, run

WORDS = 90
SIZES = {"vocab_size": WORDS, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.2}
MODELS = {
    "LlamaForCausalLM": SIZES | {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "MistralForCausalLM": SIZES | {"num_key_value_heads": 2, "sliding_window": 15},
    "MixtralForCausalLM": SIZES | {"num_key_value_heads": 2, "num_local_experts": 4},
    "GPT2LMHeadModel": {"vocab_size": WORDS, "n_embd": 32, "n_layer": 2, "n_head": 2},
    "BertForSequenceClassification": SIZES,
    "T5ForConditionalGeneration": {"vocab_size": WORDS, "d_model": 32, "d_kv": 8, "num_layers": 1},
}


def build(name="LlamaForCausalLM"):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**MODELS[name])).eval()


def tokens(length=12):
    mask = torch.arange(length) < torch.tensor([[length], [3], [length - 1], [5]])
    return {"input_ids": torch.randint(WORDS, (4, length)), "attention_mask": mask.long()}


def assert_same_logits(model, module, batch, tolerance=1e-4):
    actual, expected = torch.from_numpy(model.infer(batch)["logits"]), module.eval()(**batch).logits
    real = batch["attention_mask"] == 1 if actual.shape[:2] == batch["input_ids"].shape else ...
    assert (actual - expected)[real].abs().max() <= tolerance * expected.abs().max()


@pytest.mark.filterwarnings("ignore:Transformers converts")
@pytest.mark.parametrize("name", MODELS)
def test_a_folder_gives_its_models_results_at_any_length(name, tmp_path):
    module, graph = build(name), tmp_path / "model.onnx"
    module.save_pretrained(tmp_path / "folder", max_shard_size="20KB")
    _from_hf.write_graph(tmp_path / "folder", graph)
    assert (tmp_path / "model.onnx.shards").exists() != name.startswith("Mixtral")
    for length in [6, 40]:
        batch = tokens(length)
        if name.startswith("T5"):
            batch["decoder_input_ids"] = torch.randint(WORDS, (4, length - 2))
        if name.startswith("Bert"):
            batch["token_type_ids"] = torch.randint(2, (4, length))
        with gpipe.compile(graph, batch, stages=2, batch=4, micro_batches=2) as model:
            model.save_pretrained(saved := tmp_path / f"saved-{length}", tmp_path / "folder")
            assert_same_logits(model, module, batch)
            assert_same_logits(model, type(module).from_pretrained(saved), batch)


@pytest.mark.filterwarnings("ignore:Transformers converts")
def test_tied_weights_that_a_checkpoint_has_apart(tmp_path):
    module, batch = build(), tokens()
    module.lm_head.weight = torch.nn.Parameter(torch.randn_like(module.lm_head.weight))
    module.config.save_pretrained(tmp_path)
    safetensors.torch.save_file(module.state_dict(), tmp_path / "model.safetensors")
    _from_hf.write_graph(tmp_path, tmp_path / "model.onnx")
    with gpipe.compile(tmp_path / "model.onnx", batch) as model:
        assert_same_logits(model, module, batch)
        model.save_pretrained(tmp_path / "saved", tmp_path)
        assert_same_logits(model, type(module).from_pretrained(tmp_path / "saved"), batch)


def test_a_folder_is_tuned_and_saved_as_a_folder(monkeypatch, tmp_path):
    base, graph, batch = tmp_path / "base", tmp_path / "model.onnx", tokens()
    build().bfloat16().save_pretrained(base)
    (base / "tokenizer.json").write_text("{}")
    run(sys.executable, "-m", "gpipe", "from-hf", base, "-o", graph)
    module = transformers.AutoModelForCausalLM.from_pretrained(base).float()
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    loss = module(**batch, labels=labels).loss
    loss.backward()
    torch.optim.SGD(module.parameters(), 0.5).step()

    monkeypatch.setattr(_to_hf, "SHARD_BYTES", 10_000)
    options = {"loss": "causal-lm", "optimizer": "sgd", "lr": 0.5, "precision": "f32", "batch": 4}
    with gpipe.compile(graph, batch, **options) as model:
        assert model.step(batch) == pytest.approx(loss.item(), rel=5e-3)
        model.save_pretrained(tmp_path / "tuned", base)
        with pytest.raises(gpipe.ArgumentError, match="not empty"):
            model.save_pretrained(base, base)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert tuned.lm_head.weight is tuned.model.embed_tokens.weight
    torch.testing.assert_close(
        tuned.state_dict(), module.bfloat16().state_dict(), rtol=0.01, atol=0.01
    )
    assert len(list((tmp_path / "tuned").glob("model-*.safetensors"))) > 2
    assert (tmp_path / "tuned" / "tokenizer.json").exists()


def test_a_configuration_and_a_module_without_weights_get_one_plan(tmp_path):
    module, graph = build(), tmp_path / "model.onnx"
    module.config.save_pretrained(tmp_path)
    _from_hf.write_graph(tmp_path, graph)
    options = {"devices": "2xH100", "loss": "causal-lm", "stages": 2, "batch": 4}
    with torch.device("meta"):
        empty, example = (
            type(module)(module.config),
            dict.fromkeys(tokens(), torch.empty(4, 12).long()),
        )
    plans = [
        gpipe.plan(graph, dim={"sequence": 12}, **options),
        gpipe.plan(empty, example, **options),
    ]
    assert plans[0]["flops"] == plans[1]["flops"] > 6 * 48 * 2 * 3 * 32 * 48
    assert "H100" in str(plans[1])
    refusal = attempt(BIN / "gpipe-compile", graph, "-o", tmp_path / "program", dim="sequence=12")
    assert "weights-that-were-not-given" in refusal.stderr
    with pytest.raises(gpipe.ArgumentError, match="meta device"):
        gpipe.compile(empty, tokens())


@pytest.mark.parametrize(
    "damage, phrase",
    [
        (lambda x: (x / "config.json").write_text("{"), "config.json"),
        (lambda x: (x / "model.safetensors").write_bytes(b"\xff" * 20), "model.safetensors"),
        (lambda x: (y := x / "model.safetensors").write_bytes(y.read_bytes()[:-1]), "cut short"),
        (lambda x: (x / "model.safetensors").rename(x / "pytorch_model.bin"), "pickle"),
        (
            lambda x: (
                build().model.save_pretrained(x)
                or build("MistralForCausalLM").config.save_pretrained(x)
            ),
            "lacks the weight 'lm_head",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Transformers converts")
def test_a_damaged_folder_is_refused(damage, phrase, tmp_path):
    build().save_pretrained(tmp_path / "base")
    damage(tmp_path / "base")
    with pytest.raises(gpipe.ArgumentError, match=phrase):
        _from_hf.write_graph(tmp_path / "base", tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "name, lora",
    [
        ("LlamaForCausalLM", ["*_proj.weight", "*.embed_tokens.weight"]),
        ("GPT2LMHeadModel", "*.c_*.weight"),
    ],
)
def test_peft_opens_adapters(name, lora, tmp_path):
    module, batch = build(name), tokens()
    options = {"lora": lora, "lora_rank": 4, "lora_alpha": 6, "lr": 0.03}
    with gpipe.compile(module, batch, loss="causal-lm", **options) as model:
        losses = [model.step(batch) for _ in range(4)]
        assert losses[-1] < 0.95 * losses[0]
        model.save_adapters(tmp_path / "adapters")
        model.save_pretrained(tmp_path / "merged")
        assert_same_logits(model, type(module).from_pretrained(tmp_path / "merged"), batch)
        assert_same_logits(
            model, peft.PeftModel.from_pretrained(module, tmp_path / "adapters"), batch
        )


def test_adapters_from_peft_load(tmp_path):
    module, batch = build(), tokens()

    def adapt(folder, **changes):
        settings = {"r": 4, "lora_alpha": 9, "target_modules": ["q_proj", "v_proj"]} | changes
        config = peft.LoraConfig(init_lora_weights=False, **settings)
        adapted = peft.get_peft_model(copy.deepcopy(module), config)
        adapted.save_pretrained(tmp_path / folder)
        return adapted

    lora = ["*.q_proj.weight", "*.v_proj.weight"]
    with gpipe.compile(module, batch, loss="causal-lm", lora=lora, lora_rank=4) as model:
        adapted = adapt("right", use_rslora=True)
        model.load_adapters(tmp_path / "right")
        for changes, phrase in [
            ({"use_dora": True}, "use_dora"),
            ({"r": 2}, "lora_rank"),
            ({"target_modules": ["q_proj"]}, "no adapter for .*v_proj"),
            ({"modules_to_save": ["norm"]}, "no adapter for .*norm"),
        ]:
            adapt("wrong", **changes)
            with pytest.raises(gpipe.ArgumentError, match=phrase):
                model.load_adapters(tmp_path / "wrong")
        assert_same_logits(model, adapted, batch)


def test_samples_become_data(monkeypatch, tmp_path):
    module, random = build("BertForSequenceClassification"), np.random.default_rng(0)
    rows = [
        {
            "input_ids": random.integers(WORDS, size=length).tolist(),
            "labels": length % 2,
            "text": "a",
        }
        for length in [5, 5, 12, 1, 7, 9, 3]
    ]
    monkeypatch.setattr(_data, "SHARD_BYTES", 90)
    assert gpipe.write_data(iter(rows), tmp_path / "data", ["input_ids", "labels"]) == 7
    assert len(list((tmp_path / "data").iterdir())) > 2
    gpipe.export(module, tokens(), tmp_path / "model.onnx")
    program = Program.compile(
        tmp_path / "model.onnx", tmp_path / "program", loss="cross-entropy", batch=7
    )
    losses = [
        module(torch.tensor([x["input_ids"]]), labels=torch.tensor([x["labels"]])).loss.item()
        for x in rows
    ]
    assert program.train(tmp_path / "data", steps=1) == pytest.approx([np.mean(losses)], rel=1e-4)

    for wrong, phrase in [
        (rows, "'text'"),
        ([], "no samples"),
        ([{"input_ids": [1]}, {"labels": [1]}], "sample 1"),
        ([{"input_ids": [1], "labels": [1]}, {"input_ids": [1], "labels": [1, 2]}], "sample 1"),
    ]:
        with pytest.raises(gpipe.ArgumentError, match=phrase):
            gpipe.write_data(wrong, tmp_path / "wrong")
        assert not (tmp_path / "wrong").exists()
