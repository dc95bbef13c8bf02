"""The parts of `./dev bench` on text of uneven length.

The text is that of Python's own manual and docstrings, and the models come from huggingface.co.
"""

from __future__ import annotations

import importlib
import inspect
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download

import gpipe
from gpipe_reference import uneven
from gpipe_reference.tools import Program
from gpipe_reference.turns import Turns

ENCODER, DECODER = "Xenova/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENTED = ["argparse", "asyncio", "decimal", "difflib", "doctest", "email", "http.client"]
DOCUMENTED += ["inspect", "ipaddress", "logging", "pathlib", "statistics", "tarfile", "typing"]


def paragraphs(count: int) -> list[str]:
    texts = list(topics.values())
    for name in DOCUMENTED:
        members = inspect.getmembers(importlib.import_module(name), callable)
        texts += [inspect.getdoc(member) or "" for _, member in members]
    found = {" ".join(part.split()) for text in texts for part in text.split("\n\n")}
    chosen = sorted(text for text in found if len(text) >= 80)
    np.random.default_rng(0).shuffle(chosen)
    assert len(chosen) >= count
    return chosen[:count]


def compare(part: str, rivals: Mapping[str, Callable[[], object]], rounds: int) -> None:
    """Times each whole, in turns. The first is gpipe."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, run in rivals.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    ours, peer = rivals
    ratios = [theirs / own for own, theirs in zip(*seconds.values(), strict=True)]
    print(
        f"{part}: {statistics.median(seconds[ours]):.2f} s, and over {peer}: "
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def embedding(folder: Path, rounds: int) -> None:
    """Each side loads its model, and writes the means of 1,500 paragraphs to a file."""
    batch, longest = 32, 256
    model = Path(hf_hub_download(ENCODER, "onnx/model.onnx"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    options = {"padding": "max_length", "truncation": True, "max_length": longest}
    arrays = dict(tokenizer(paragraphs(1500), return_tensors="np", **options))
    np.savez(data := folder / "data.npz", **arrays)
    program = Program.compile(model, folder / "embed", pool="mean", batch=batch, example=data)
    (ours,) = program.infer(data).values()

    def peer() -> None:
        session, lengths = onnxruntime.InferenceSession(model), arrays["attention_mask"].sum(1)
        order, means = np.argsort(lengths), np.zeros_like(ours)
        for own in np.split(order, range(batch, len(order), batch)):
            inputs = {name: x[own, : lengths[own].max()] for name, x in arrays.items()}
            (hidden,) = session.run(None, inputs)
            mask = inputs["attention_mask"][..., None].astype(np.float32)
            means[own] = (hidden * mask).sum(1) / lengths[own, None]
        np.save(folder / "peer.npy", means)

    print(f"embedding: {arrays['attention_mask'].mean():.0%} of the tokens are real")
    compare(
        "embedding", {"gpipe": lambda: program.infer(data), "ONNX Runtime, sorted": peer}, rounds
    )

    np.testing.assert_allclose(ours, np.load(folder / "peer.npy"), atol=1e-4)


def conversations(folder: Path, rounds: int) -> None:
    """An epoch of LoRA on all projections. The peer pads each batch to its longest."""
    import peft

    batch, samples, longest, rate = 8, 32, 512, 1e-4
    tokenizer = transformers.AutoTokenizer.from_pretrained(DECODER)
    texts, chats = iter(paragraphs(1000)), []
    for turns in np.random.default_rng(0).geometric(0.7, samples):
        roles = ["user", "assistant"] * turns
        chat = tokenizer.apply_chat_template([{"role": x, "content": next(texts)} for x in roles])
        chats.append(chat["input_ids"][:longest])
    batches = [chats[first : first + batch] for first in range(0, samples, batch)]

    def padded(own: list[list[int]], **options: Any) -> dict[str, torch.Tensor]:
        data = dict(tokenizer.pad({"input_ids": own}, return_tensors="pt", **options))
        return data | {
            "labels": data["input_ids"].masked_fill(data["attention_mask"] == 0, uneven.IGNORED)
        }

    module = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32).train()
    example = padded(batches[0], padding="max_length", max_length=longest)
    model = gpipe.compile(
        module, example, loss="causal-lm", target="cpu", lora="*_proj.weight", lr=rate
    )
    tuned = peft.get_peft_model(
        module, peft.LoraConfig(r=8, lora_alpha=8, target_modules="all-linear")
    )
    factors = model.get_weights(model.trained_weights)
    for name, weight in tuned.named_parameters():
        if ".lora_A." in name:
            layer = name.removeprefix("base_model.model.").partition(".lora_A.")[0]
            weight.data.copy_(torch.from_numpy(factors[f"{layer}.weight.lora_A"]))
    optimizer = torch.optim.AdamW(
        [x for x in tuned.parameters() if x.requires_grad], rate, fused=True
    )
    losses: dict[str, list[float]] = {"ours": [], "peer": []}

    def ours() -> None:
        losses["ours"] += [model.step(input_ids=own) for own in batches]

    def peer() -> None:
        for own in batches:
            optimizer.zero_grad()
            loss = tuned(**padded(own), use_cache=False).loss
            loss.backward()
            optimizer.step()
            losses["peer"].append(loss.item())

    real = sum(map(len, chats)) / sum(batch * max(map(len, own)) for own in batches)
    print(f"conversations: {real:.0%} of the peer's tokens are real")
    compare("conversations", {"gpipe": ours, "Transformers with PEFT": peer}, rounds)
    np.testing.assert_allclose(losses["ours"], losses["peer"], rtol=1e-3)


def padding(folder: Path, rounds: int) -> None:
    """A Llama's step on lengths with a long tail, beside its step on a full batch."""
    batch, longest, words = 16, 512, 8192
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 704,
        "num_hidden_layers": 6,
        "vocab_size": words,
    }
    torch.manual_seed(0)
    module = uneven.MODELS["llama"](**sizes, initializer_range=0.02).train()
    data = {"uneven": uneven.long_tail(batch, longest), "full": [longest] * batch}
    for name, lengths in data.items():
        arrays = uneven.tokens(lengths, longest, words=words)
        np.savez(folder / f"{name}.npz", **{key: x.numpy() for key, x in arrays.items()})
    gpipe.export(
        module, uneven.tokens([longest, 9], longest), folder / "model.onnx", loss="causal-lm"
    )
    share = sum(data["uneven"]) / sum(data["full"])
    plans: list[dict[str, object]] = [{"stages": 1}, {"stages": 3}, {"stages": 1, "replicas": 2}]
    for plan in plans:
        program = Program.compile(
            folder / "model.onnx", folder / "llama", loss="causal-lm", batch=batch, **plan
        )
        turns = Turns.take(
            {name: partial(program.train_log, folder / f"{name}.npz", steps=3) for name in data},
            rounds,
        )
        ratio = turns.median("uneven") / turns.median("full")
        print(
            f"padding: {plan}: {share:.0%} of the tokens take {ratio:.0%} of the time,",
            f"{ratio / share:.2f} times their share",
            flush=True,
        )


PARTS = {"embedding": embedding, "conversations": conversations, "padding": padding}


def measure(part: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        PARTS[part](Path(folder), rounds)
