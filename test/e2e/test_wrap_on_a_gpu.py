"""`gpipe.wrap` with PyTorch's own tensors on a GPU, which the emulator cannot stand in for."""

import copy

import pytest
import torch
import transformers
from torch import nn

import gpipe
from wrapping import assert_near, pair_of, train_both

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU"),
]


@pytest.fixture(autouse=True)
def seeded_and_exact(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def images():
    layers = [nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(72, 4))


def llama():
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 320}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes, **heads)
    return transformers.LlamaForCausalLM(config).cuda()


def text(*lengths):
    mask = torch.arange(max(lengths), device="cuda") < torch.tensor(lengths, device="cuda")[:, None]
    tokens = torch.randint(320, mask.shape, device="cuda")
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


@pytest.mark.parametrize("stages", [1, 2])
def test_a_wrapped_module_trains_as_the_plain_one(stages):
    batches = [torch.randn(samples, 3, 12, 12, device="cuda") for samples in (6, 6, 4)]
    options = {"target": "cuda", "stages": stages, "micro_batches": 1}
    train_both(*pair_of(images().cuda(), batches[0], **options), batches)


def test_a_module_on_the_host_moves_to_the_gpu():
    plain = images()
    x = torch.randn(6, 3, 12, 12)
    wrapped = gpipe.wrap(copy.deepcopy(plain), x, target="cuda", stages=2, micro_batches=1)
    train_both(wrapped, plain.cuda(), [x], lambda m, _: m(x if m is wrapped else x.cuda()).std())


def test_a_pass_waits_for_the_callers_stream():
    x = torch.zeros(6, 3, 12, 12, device="cuda")
    wrapped, plain = pair_of(images().cuda(), x, target="cuda", micro_batches=1)
    wrapped(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        assert_near(wrapped(x.normal_()), plain(x))


@pytest.mark.parametrize(("precision", "tolerance"), [("f32", 1e-4), ("bf16", 1e-2)])
def test_a_wrapped_language_model_on_padded_text(precision, tolerance):
    batches = [text(192, 7, 130, 64), text(100, 192, 65)]
    pair = pair_of(llama(), batches[0], target="cuda", precision=precision)
    train_both(*pair, batches, lambda m, batch: m(**batch).loss, tolerance)
