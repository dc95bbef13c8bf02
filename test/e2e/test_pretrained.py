"""Models as they are published. Each test is skipped if its files cannot be downloaded."""

import copy
import runpy
import sys
from functools import partial
from pydoc_data.topics import topics

import huggingface_hub
import numpy as np
import onnxruntime
import peft
import pytest
import torch
import transformers

import gpipe
from gpipe_reference.decoders import greedy
from gpipe_reference.tools import ROOT, Program
from graphs import assert_close

MINILM = "Xenova/all-MiniLM-L6-v2"


def download(load, *names):
    try:
        return load(*names)
    except OSError as error:
        pytest.skip(f"huggingface.co does not serve the model: {error}")


def test_minilm_matches_onnx_runtime(tmp_path):
    model = download(huggingface_hub.hf_hub_download, MINILM, "onnx/model.onnx")
    random = np.random.default_rng(0)
    inputs = {
        "input_ids": random.integers(1000, 30000, (11, 27)),
        "attention_mask": (np.arange(27) < random.integers(3, 28, (11, 1))).astype(np.int64),
        "token_type_ids": random.integers(0, 2, (11, 27)),
    }
    np.savez(tmp_path / "data.npz", **inputs)

    program = Program.compile(model, tmp_path / "minilm", stages=2, dim="sequence_length=27")
    (expected,) = onnxruntime.InferenceSession(model).run(None, inputs)
    assert_close(program.infer(tmp_path / "data.npz"), {"last_hidden_state": expected})


def test_quantised_minilm_matches_onnx_runtime():
    """Rounding to bytes turns last bits into whole steps, so each layer adds to a difference."""
    floats, quantised = (
        download(huggingface_hub.hf_hub_download, MINILM, f"onnx/{name}.onnx")
        for name in ["model", "model_quantized"]
    )
    load = transformers.AutoTokenizer.from_pretrained
    tokenizer = download(load, "sentence-transformers/all-MiniLM-L6-v2")
    texts = [topics[name][:length] for length, name in enumerate(sorted(topics)[:8], 150)]
    batch = dict(tokenizer(texts, padding=True, return_tensors="np"))
    with gpipe.compile(quantised, batch, batch=8, stages=2) as model:
        results = [model.infer(batch)["last_hidden_state"]]
    results += [onnxruntime.InferenceSession(x).run(None, batch)[0] for x in [quantised, floats]]
    ours, theirs, exact = (torch.tensor(x * batch["attention_mask"][..., None]) for x in results)
    assert torch.cosine_similarity(ours.sum(1), theirs.sum(1)).min() > 0.99
    assert (ours - exact).norm() < 1.1 * (theirs - exact).norm()


@pytest.mark.parametrize("stages", [1, 3])
def test_whisper_writes_what_it_does_in_transformers(stages, pytestconfig):
    name = "openai/whisper-tiny"
    module = download(transformers.WhisperForConditionalGeneration.from_pretrained, name)
    module.generation_config = transformers.GenerationConfig(pad_token_id=0)
    processor = download(transformers.WhisperProcessor.from_pretrained, name)
    seconds = np.arange(48_000) / 16_000
    chirps = [np.sin(pitch * seconds * (1 + seconds)) for pitch in [700, 1900, 300]]
    sounds = list(processor.feature_extractor(chirps, sampling_rate=16_000).input_features)
    texts = [" The capital of", "", " Once upon a time there was a little"]
    starts = [x[:-1] for x in processor.tokenizer(texts).input_ids]
    expected = [greedy(module, x, 8, input_features=y) for x, y in zip(starts, sounds, strict=True)]
    assert len({token for tokens in expected for token in tokens}) >= 8

    example = {"input_features": torch.tensor(np.stack(sounds[:2]))}
    example["decoder_input_ids"] = torch.ones(2, 32).long()
    target = "cuda-emulated" if pytestconfig.getoption("emulate_pretrained") else "cpu"
    with gpipe.compile(module, example, generate=True, stages=stages, target=target) as model:
        assert model.generate(sounds, decoder_input_ids=starts, max_new_tokens=8) == expected


def test_a_piper_voice_speaks_as_in_onnx_runtime():
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path = download(huggingface_hub.hf_hub_download, "rhasspy/piper-voices", voice)
    phonemes = np.random.default_rng(0).integers(3, 60, (1, 24))
    inputs = {"input": phonemes, "input_lengths": np.array([24]), "scales": np.float32([0, 1, 0])}
    session = onnxruntime.InferenceSession(path)
    with gpipe.compile(path, inputs, batch=1, stages=2, bound=150) as model:
        for inputs["scales"][1] in [1, 0.6]:
            assert_close(model.infer(inputs), {"output": session.run(None, inputs)[0]}, 1e-3)
        inputs["scales"][1] = 9
        with pytest.raises(gpipe.Error, match="bound"):
            model.infer(inputs)


def check_training_step(module, batch):
    """One step of SGD, whose change to the weights is the gradient."""
    start = copy.deepcopy(module.train())
    with gpipe.compile(module, batch, loss="output:loss", stages=2, optimizer="sgd", lr=1) as model:
        loss = model.step(batch)
        model.copy_to(module)
    expected = start(**batch).loss
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    pairs = zip(start.parameters(), module.parameters(), strict=True)
    errors = [(x - y - x.grad).norm() for x, y in pairs if x.grad is not None]
    gradients = [x.grad for x in start.parameters() if x.grad is not None]
    assert max(errors) < 1e-3 * torch.nn.utils.get_total_norm(gradients)


def test_whisper_takes_a_training_step():
    load = transformers.WhisperForConditionalGeneration.from_pretrained
    torch.manual_seed(0)
    batch = {"input_features": torch.randn(2, 80, 3000), "labels": torch.randint(50_000, (2, 9))}
    check_training_step(download(load, "openai/whisper-tiny"), batch)


def test_wav2vec2_takes_a_training_step():
    """Nothing is dropped or masked at random, so that PyTorch's step is the same."""
    name = "facebook/wav2vec2-base-960h"
    config = download(transformers.Wav2Vec2Config.from_pretrained, name)
    config.update({key: 0.0 for key in config.to_dict() if key.endswith(("dropout", "layerdrop"))})
    config.update({"apply_spec_augment": False, "num_hidden_layers": 2})
    module = download(partial(transformers.Wav2Vec2ForCTC.from_pretrained, config=config), name)
    torch.manual_seed(0)
    labels = torch.randint(1, 32, (4, 7))
    batch = {
        "input_values": torch.randn(4, 8000),
        "attention_mask": (torch.arange(8000) < torch.randint(6000, 8000, (4, 1))).long(),
        "labels": labels.masked_fill(torch.arange(7) > torch.randint(7, (4, 1)), -100),
    }
    check_training_step(module, batch)


def test_the_example_learns_a_conversation(capsys, monkeypatch, tmp_path):
    """With the tokenizer of a chat model, and a small model in its place."""
    load = transformers.AutoTokenizer.from_pretrained
    tokenizer = download(load, "HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(base := tmp_path / "base")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    (module := transformers.LlamaForCausalLM(config)).save_pretrained(base)
    example, folder = ROOT / "examples" / "chat", tmp_path / "adapters"
    monkeypatch.setattr(sys, "argv", ["", str(base), example / "conversations.jsonl", folder])
    prompt = runpy.run_path(str(example / "tune.py"))["prompt"]
    *losses, answer = capsys.readouterr().out.split("\n", 20)
    assert float(losses[-1].split()[1]) < float(losses[0].split()[1]) - 0.3

    tuned = peft.PeftModel.from_pretrained(module, folder)
    tokens = tuned.generate(torch.tensor([prompt]), max_new_tokens=50, do_sample=False)
    pieces = [tokenizer.decode(x, skip_special_tokens=True) for x in tokens[0, len(prompt) :]]
    assert answer == "".join(pieces)
