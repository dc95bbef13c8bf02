"""Samples of uneven length give the results of their padded batch, at the cost of their tokens."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import gpipe
from eager import seeded
from gpipe_reference import uneven
from gpipe_reference.tools import BIN, Program, checkpoint_weights, run
from gpipe_reference.uneven import IGNORED, MODELS, WORDS
from helpers import assert_refused
from runs import assert_is_a_good_step, bits_of, running, train

LENGTH, SAMPLES, RATE = 80, 8, 0.05
PLAN = {"target": "cpu", "stages": 1, "micro_batches": 2, "optimizer": "sgd", "lr": RATE}


def batch_for(name, seed, side="right", samples=SAMPLES):
    batch = uneven.tokens(uneven.long_tail(SAMPLES, LENGTH, seed=seed)[:samples], LENGTH, side)
    if name in ["bert", "llama-classifier"]:
        batch["labels"] = torch.randint(2, (samples,))
    if name == "roberta":
        batch["labels"][torch.rand(samples, LENGTH) > 0.3] = IGNORED
    if name == "t5":
        batch["labels"] = uneven.tokens(uneven.long_tail(SAMPLES, 70, 0.3)[:samples], 70)["labels"]
    return batch


def check_training(make, batches, tolerance=1e-4, **options):
    """`make` gives a module whose result has a `loss`."""
    module, reference = seeded(make).train(), seeded(make).train()
    optimizer = torch.optim.SGD(reference.parameters(), RATE)
    model = gpipe.compile(module, batches[0], **PLAN | {"loss": "output:loss"} | options)
    for batch in batches:
        optimizer.zero_grad()
        loss = reference(**batch)["loss"]
        loss.backward()
        optimizer.step()
        assert model.step(batch) == pytest.approx(loss.item(), rel=tolerance)
    expected = reference.eval()(**batches[0])["loss"].item()
    assert model.evaluate(batches[0]).loss == pytest.approx(expected, rel=tolerance)
    model.copy_to(module)
    torch.testing.assert_close(
        module.state_dict(), reference.state_dict(), rtol=tolerance, atol=tolerance / 10
    )
    return model


@pytest.mark.parametrize("name", MODELS)
def test_transformers_train_as_on_the_padded_batch(name):
    torch.manual_seed(0)
    batches = [batch_for(name, 0), batch_for(name, 1, "left"), batch_for(name, 2, samples=5)]
    assert check_training(MODELS[name], batches).plan["skips_padding"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"stages": 3, "micro_batches": 4}),
        ("llama", {"stages": 2, "replicas": 2, "recompute": "always"}),
        pytest.param("llama", {"stages": 3, "target": "cuda-emulated"}, marks=pytest.mark.cuda),
        pytest.param("t5", {"replicas": 2, "target": "cuda-emulated"}, marks=pytest.mark.cuda),
        ("llama", {"tensor_parallel": 3, "stages": 2, "split_vocabulary": True}),
        ("t5", {"context_parallel": 2, "micro_batches": 8, "shard_weights": True}),
        pytest.param(
            "gemma2",
            {"tensor_parallel": 2, "context_parallel": 2, "target": "cuda-emulated"},
            marks=pytest.mark.cuda,
        ),
    ],
    ids=str,
)
def test_plans_and_targets_agree_with_pytorch(name, options):
    torch.manual_seed(0)
    check_training(MODELS[name], [batch_for(name, 0), batch_for(name, 1, "left")], **options)


@pytest.mark.parametrize("name", ["bloom", "t5"])
def test_ranks_that_split_ops_skip_padding_too(name):
    """One has a gradient of its own, and the other an empty tensor."""
    torch.manual_seed(0)
    batches = [batch_for(name, 0), batch_for(name, 2, samples=5)]
    plan = check_training(MODELS[name], batches, tensor_parallel=2, context_parallel=2).plan
    assert not any("computes its padding" in note for note in plan["notes"])


def test_a_program_that_cannot_skip_its_padding_takes_a_short_batch():
    import transformers

    def make():
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": WORDS}
        config = transformers.Phi3Config(use_cache=False, pad_token_id=0, **sizes)
        return transformers.Phi3ForCausalLM(config)

    torch.manual_seed(0)
    batches = [batch_for("phi3", 0), batch_for("phi3", 2, samples=5)]
    plan = check_training(make, batches, tensor_parallel=3, context_parallel=2).plan
    assert any("computes its padding" in note for note in plan["notes"])


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_16_bits_follow_pytorch(name, target):
    torch.manual_seed(0)
    batches = [
        batch_for(name, 0),
        batch_for(name, 1, "left"),
        uneven.tokens([LENGTH] * SAMPLES, LENGTH),
    ]
    check_training(MODELS[name], batches, 5e-2, precision="bf16", target=target)


@pytest.mark.parametrize("tied", [False, True])
def test_the_loss_in_chunks_is_exact(tied, target):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 32768,
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "tie_word_embeddings": tied,
    }
    batches = [uneven.tokens(lengths, LENGTH, words=32768) for lengths in [[80, 70, 9, 41], [3, 9]]]
    batches[0]["labels"][0, :20] = IGNORED
    check_training(lambda: MODELS["llama"](**sizes), batches, target=target, micro_batches=1)


def test_a_batch_that_its_micro_batches_do_not_divide():
    torch.manual_seed(0)
    batches = [batch_for("gpt2", seed, samples=7) for seed in range(2)]
    batches.append(uneven.tokens([LENGTH, LENGTH, 2, LENGTH, LENGTH, 3], LENGTH))
    check_training(MODELS["gpt2"], batches, stages=3, micro_batches=4)


def test_a_label_at_a_padded_position_counts():
    torch.manual_seed(0)
    batch = batch_for("llama", 0)
    batch["labels"][1, -3] = 7
    batch["attention_mask"][2, 1] = 0
    check_training(MODELS["llama-eager"], [batch, batch])


def test_padding_is_not_computed(target):
    """The padding's embedding is NaN, which PyTorch would spread to every loss."""
    torch.manual_seed(0)
    module, batch = seeded(MODELS["llama"]), batch_for("llama", 0)
    expected = module(**batch).loss.item()
    model = gpipe.compile(module, batch, **PLAN | {"loss": "causal-lm", "target": target})
    table = "model.embed_tokens.weight"
    weights = model.get_weights(table)
    weights[table][0] = np.nan
    model.set_weights(weights)
    assert model.evaluate(batch).loss == pytest.approx(expected, rel=1e-5)
    assert model.step(batch) == pytest.approx(expected, rel=1e-5)


def test_rows_that_the_user_packed_keep_their_samples_apart(target):
    torch.manual_seed(0)
    lengths = [[30, 7, 43], [80], [1, 79], [20] * 4]
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    ids = torch.randint(2, WORDS, positions.shape)
    batch = {
        "input_ids": ids,
        "position_ids": positions,
        "labels": ids.masked_fill(positions == 0, IGNORED),
    }
    check_training(MODELS["llama"], [batch, batch], target=target)


class Tagger(nn.Module):
    """Labels each token, after `mix(self, embeddings, mask)` has mixed the positions."""

    def __init__(self, mix, **members):
        super().__init__()
        self.embedding, self.head, self.mix = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS), mix
        for name, member in members.items():
            setattr(self, name, nn.Buffer(member) if torch.is_tensor(member) else member)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.mix(self, self.embedding(input_ids), attention_mask))
        return {"loss": nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


def over_time(net, x, mask):
    return net.layers(x.transpose(1, 2)).transpose(1, 2)


def outer_mask(net, x, mask):
    scores = net.query(x) @ x.transpose(1, 2)
    return scores.masked_fill(mask[:, :, None] * mask[:, None] == 0, -1e9).softmax(-1) @ x


def stored_mask(net, x, mask):
    scores = (net.query(x) @ x.transpose(1, 2)).masked_fill(
        net.lower[:LENGTH, :LENGTH] == 0, -torch.inf
    )
    return scores.softmax(-1) @ x


def pooled(net, x, mask):
    x = net.layer(x, src_key_padding_mask=mask == 0)
    mean = (x * mask[..., None]).sum(1, keepdim=True) / mask.sum(1)[:, None, None]
    return x + mean + x.masked_fill(mask[..., None] == 0, -1e9).amax(1, keepdim=True)


def shifted(net, x, mask):
    x = net.layer(x + nn.functional.pad(x, (0, 0, 1, -1))).transpose(1, 2)
    return net.causal(nn.functional.pad(x, (3, 0))).transpose(1, 2)


def convolutions(*between):
    first, last = nn.Conv1d(16, 16, 5, padding=2), nn.Conv1d(16, 16, 3, padding=2, dilation=2)
    return Tagger(over_time, layers=nn.Sequential(first, *between, nn.Tanh(), last))


def recurrent(kind, width=16, **options):
    return Tagger(lambda net, x, _: net.rnn(x)[0], rnn=kind(16, width, batch_first=True, **options))


TAGGERS = {
    "convolutions": convolutions,
    "shifted": lambda: Tagger(shifted, layer=nn.Linear(16, 16), causal=nn.Conv1d(16, 16, 4)),
    "pooled": lambda: Tagger(
        pooled, layer=nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True)
    ),
    "batch_norm": lambda: convolutions(nn.BatchNorm1d(16)),
    "lstm": lambda: recurrent(nn.LSTM, num_layers=2),
    "reverse_gru": lambda: recurrent(nn.GRU, 8, bidirectional=True),
    "running_sum": lambda: Tagger(lambda net, x, _: x.flip(1).cumsum(1).flip(1) / LENGTH),
    "outer_mask": lambda: Tagger(outer_mask, query=nn.Linear(16, 16)),
}


@pytest.mark.parametrize("name", TAGGERS)
def test_what_reads_padding_computes_it(name, target):
    torch.manual_seed(0)
    options = {"micro_batches": 1} if name == "batch_norm" else {}
    check_training(
        TAGGERS[name], [batch_for(name, 0), batch_for(name, 1, "left")], target=target, **options
    )


def test_a_stored_causal_mask_is_seen_for_what_it_is():
    torch.manual_seed(0)

    def make():
        return Tagger(stored_mask, query=nn.Linear(16, 16), lower=torch.ones(100, 100).tril())

    model = check_training(make, [batch_for("", 0), batch_for("", 1, "left")])
    assert "lower" not in model.weights
    weights = model.get_weights("embedding.weight")
    weights["embedding.weight"][0] = np.nan
    model.set_weights(weights)
    assert np.isfinite(model.evaluate(batch_for("", 0)).loss)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """A file with dropout, and 21 samples for it."""
    folder = tmp_path_factory.mktemp("decoder")
    module = seeded(lambda: MODELS["llama"](attention_dropout=0.1))
    data = uneven.tokens(uneven.long_tail(21, LENGTH), LENGTH)
    gpipe.export(module.train(), data, folder / "model.onnx", loss="causal-lm")
    np.savez(folder / "padded.npz", **data)
    lengths = data["attention_mask"].sum(1)
    flat = {
        "input_ids": data["input_ids"][data["attention_mask"] == 1],
        "offsets": np.cumsum([0, *lengths]),
    }
    np.savez(folder / "flat.npz", **flat)
    return folder, module, data, flat


def compile_decoder(decoder, path, **options):
    options = {
        "loss": "causal-lm",
        "stages": 1,
        "batch": 8,
        "micro_batches": 4,
        "example": decoder[0] / "flat.npz",
    } | options
    program = Program.compile(decoder[0] / "model.onnx", path, **options)
    program.options = {"data": decoder[0] / "padded.npz", "threads": 1, "lr": 0.01}
    return program


def weights_of(folder):
    return {name: x.tobytes() for name, x in checkpoint_weights(folder).items()}


def test_every_plan_gives_the_same_bits(decoder, tmp_path):
    plans = [
        {},
        {"stages": 3},
        {"stages": 2, "schedule": "zb-v"},
        {"stages": 2, "schedule": "gpipe", "recompute": "always"},
    ]
    for number, plan in enumerate(plans):
        program = compile_decoder(decoder, tmp_path / "program", **plan)
        train(program, tmp_path / str(number), steps=4)
        assert weights_of(tmp_path / str(number)) == weights_of(tmp_path / "0")
    train(program, tmp_path / "processes", steps=4, processes=True)
    train(program, tmp_path / "flat", steps=4, data=decoder[0] / "flat.npz")
    assert (
        bits_of(tmp_path / "processes")
        == bits_of(tmp_path / "flat")
        == bits_of(tmp_path / str(number))
    )


def test_dropout_follows_a_sample_into_any_micro_batch(decoder, tmp_path, target):
    sizes = [{"micro_batches": 8}, {"micro_batches": 2, "target": target}]
    data = decoder[0] / "padded.npz"
    first, second = (
        compile_decoder(decoder, tmp_path / "program", **x).train(data, steps=3) for x in sizes
    )
    assert first == pytest.approx(second, rel=1e-5)


def test_a_killed_run_resumes_with_the_same_bits(decoder, tmp_path):
    program, folder = compile_decoder(decoder, tmp_path / "program", stages=3), tmp_path / "run"
    with running(program, folder, tmp_path / "log", checkpoint_every=1):
        pass
    step = json.loads((folder / "checkpoint.json").read_text())["step"]
    train(program, folder, steps=step + 4, resume=True)
    assert_is_a_good_step(program, folder)


def test_inference_skips_padding_only_when_asked(decoder, tmp_path):
    folder, module, data, _ = decoder
    expected = module.eval()(data["input_ids"], data["attention_mask"]).logits.detach().numpy()
    options = {"stages": 2, "batch": 8, "micro_batches": 2}
    for skips in [{}, {"skip_padding": True}]:
        program = Program.compile(folder / "model.onnx", tmp_path / "program", **options | skips)
        shown = data["attention_mask"].numpy()[..., None] if skips else 1
        for file in ["padded.npz", "flat.npz"]:
            np.testing.assert_allclose(
                program.infer(folder / file)["logits"], expected * shown, atol=1e-4
            )


@pytest.mark.parametrize("pool", ["mean", "cls", "last"])
def test_pooling_skips_padding(pool):
    import transformers

    module = seeded(
        lambda: transformers.BertModel(MODELS["bert"]().config, add_pooling_layer=False)
    ).eval()
    data = uneven.tokens(uneven.long_tail(21, LENGTH), LENGTH)
    del data["labels"]
    lengths, hidden = data["attention_mask"].sum(1), module(**data)[0].detach()
    rows = [sample[:length] for sample, length in zip(hidden, lengths, strict=True)]
    expected = torch.stack([{"mean": x.mean(0), "cls": x[0], "last": x[-1]}[pool] for x in rows])
    lists = {"input_ids": [x[:n].tolist() for x, n in zip(data["input_ids"], lengths, strict=True)]}
    model = gpipe.compile(
        module, lists, pool=pool, target="cpu", stages=2, batch=8, micro_batches=2
    )
    assert model.plan["skips_padding"]
    for given in [data, lists]:
        np.testing.assert_allclose(next(iter(model.infer(given).values())), expected, atol=1e-4)
    with pytest.raises(gpipe.ArgumentError, match="sample 1 of array 'input_ids'.* has 81 tokens"):
        model.infer(input_ids=[[3], [4] * 81])
    with pytest.raises(gpipe.ArgumentError, match="differ in length at sample 1"):
        model.infer(input_ids=[[3], [4] * 8], attention_mask=[[1], [1] * 7])


def test_an_encoder_and_a_decoder_have_lengths_of_their_own():
    torch.manual_seed(0)
    batch, module = batch_for("t5", 0), seeded(MODELS["t5"])
    batch["decoder_input_ids"] = module._shift_right(batch["labels"])
    model = gpipe.compile(module, batch, **PLAN | {"loss": "cross-entropy"})
    real = {"input_ids": batch["attention_mask"] == 1} | dict.fromkeys(
        ["decoder_input_ids", "labels"], batch["labels"] >= 0
    )
    lists = {
        name: [x[own].tolist() for x, own in zip(batch[name], real[name], strict=True)]
        for name in real
    }
    assert model.step(lists) == pytest.approx(module(**batch).loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("offsets", "phrase"),
    [
        ([0, 5, 90, 100], "sample 1 of array 'input_ids'"),
        ([0, 50, 40, 100], "falls from 50 to 40 at sample 1"),
        ([1, 50, 100], "must start at 0"),
        ([0, 50, 99], "ends at 99, and array 'input_ids' has 100 tokens"),
        ([0.0, 50.0, 100.0], "must list an integer"),
    ],
)
def test_bad_offsets_are_refused(offsets, phrase, decoder, tmp_path):
    program = decoder[0] / "program"
    if not program.exists():
        compile_decoder(decoder, program)
    np.savez(tmp_path / "data.npz", input_ids=np.full(100, 3), offsets=offsets)
    assert_refused(tmp_path, [program, "eval", "--data", tmp_path / "data.npz"], phrase)


def test_a_model_without_a_mask_is_not_padded_for():
    module = nn.Sequential(nn.Embedding(WORDS, 4), nn.Flatten(), nn.Linear(16, 2))
    model = gpipe.compile(module, torch.ones(2, 4, dtype=torch.long), target="cpu", stages=1)
    with pytest.raises(gpipe.ArgumentError, match="takes no 'attention_mask'"):
        model.infer([[1, 2], [3]])


def plan_of(model, folder, **options):
    text = run(
        BIN / "gpipe-plan",
        model,
        plan=folder / "plan.json",
        **{"loss": "causal-lm", "stages": 1} | options,
    )
    return json.loads((folder / "plan.json").read_text()), text


def test_the_plan_counts_the_tokens_of_the_example(decoder, tmp_path):
    folder, _, data, _ = decoder
    options = {"batch": 256, "micro_batches": 1, "devices": "1xA100", "precision": "bf16"}
    whole, _ = plan_of(folder / "model.onnx", tmp_path, **options)
    for file in ["padded.npz", "flat.npz"]:
        plan, text = plan_of(folder / "model.onnx", tmp_path, example=folder / file, **options)
        assert plan["mean_length"] == pytest.approx(data["attention_mask"].sum().item() / 21)
        assert plan["tokens_per_second"] == pytest.approx(
            plan["samples_per_second"] * plan["mean_length"]
        )
        assert (plan["length"], plan["precision"]) == (LENGTH, "bf16")
        assert plan["step_us"] < whole["step_us"] and 0 < plan["share_of_peak"] < 1
        assert "tokens a second" in text and "peak in bf16" in text


def peak_for(length, folder, device, **sizes):
    module = MODELS["llama"](attention_dropout=0.1, max_position_embeddings=length, **sizes)
    model = folder / f"{length}.onnx"
    if not model.exists():
        gpipe.export(module.train(), uneven.tokens([length], length), model, loss="causal-lm")
    options = {"batch": 1, "recompute": "never", "devices": device, "memory": "1TiB"}
    return plan_of(model, folder, **options)[0]["stages"][0]


def test_memory_grows_in_line_with_the_length(tmp_path):
    for device in ["1xcpu", "1xH100"]:
        short, long = (peak_for(x, tmp_path, device)["peak_bytes"] for x in [32768, 131072])
        assert long <= 4.4 * short


def test_the_loss_holds_few_of_its_logits(tmp_path):
    stage = peak_for(8192, tmp_path, "1xcpu", vocab_size=131072)
    assert stage["activation_bytes"] + stage["workspace_bytes"] <= 0.15 * 4 * 8192 * 131072
