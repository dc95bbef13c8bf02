"""Fine-tunes a pretrained GPT-2 on two stages, and checks it against PyTorch and ONNX Runtime.

The text is the Python language reference, which comes with Python.
"""

from __future__ import annotations

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnxruntime
import safetensors
import torch
import transformers
from shell import TOOLS, losses_in, run
from torch import Tensor, nn

VALIDATION_SAMPLES, SHORTEST_PARAGRAPH = 16, 80
RANK, ALPHA = 8, 16

Data = dict[str, np.ndarray]


@dataclass
class Results:
    gpipe_losses: list[float]
    pytorch_losses: list[float]
    validation: dict[str, float]


def make_data(tokenizer: Any, length: int, padded: bool) -> Data:
    """A sample is a paragraph if it may be padded, and otherwise a window of the text."""
    paragraphs = [" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n")]
    # Topics repeat each other, and no validation text may be trained on.
    texts = sorted({text for text in paragraphs if len(text) >= SHORTEST_PARAGRAPH})
    np.random.default_rng(0).shuffle(texts)
    if padded:
        tokenizer.pad_token = tokenizer.eos_token
        options = {"padding": "max_length", "truncation": True, "max_length": length}
        return dict(tokenizer(texts, return_tensors="np", **options))
    tokens = np.concatenate(tokenizer([text + "\n" for text in texts], verbose=False)["input_ids"])
    windows = tokens[: len(tokens) // length * length].reshape(-1, length)
    return {"input_ids": windows, "attention_mask": np.ones_like(windows)}


class Decoder(nn.Module):
    """Takes and returns plain tensors, with a key-value cache as Optimum exports one."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, mask: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        if not rest:
            return (self.model(tokens, attention_mask=mask, use_cache=False).logits,)
        positions, past, cache = rest[0], rest[1:], transformers.DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        result = self.model(
            tokens, attention_mask=mask, position_ids=positions, past_key_values=cache
        )
        present = (x for layer in result.past_key_values.layers for x in (layer.keys, layer.values))
        return result.logits, *present


def past_of(config: Any, samples: int, length: int) -> dict[str, Tensor]:
    shape = (samples, config.n_head, length, config.n_embd // config.n_head)
    names = (f"{layer}.{kind}" for layer in range(config.n_layer) for kind in ["key", "value"])
    return {f"past_key_values.{name}": torch.zeros(shape) for name in names}


def export(decoder: Decoder, path: Path, cache: bool) -> None:
    past = past_of(decoder.model.config, samples=2, length=4) if cache else {}
    lengths = {"input_ids": 3, "attention_mask": 7, "position_ids": 3}
    if not cache:
        lengths = {"input_ids": 3, "attention_mask": 3}
    inputs = {name: torch.ones(2, n, dtype=torch.int64) for name, n in lengths.items()} | past
    axes = {name: {0: "batch", 1: "length" if n == 3 else "total"} for name, n in lengths.items()}
    torch.onnx.export(
        decoder,
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["logits", *(name.replace("past_key_values", "present") for name in past)],
        dynamic_axes=axes | {name: {0: "batch", 2: "past_length"} for name in past},
        dynamo=False,
        do_constant_folding=False,
    )


class Adapter(nn.Module):
    def __init__(self, b: Tensor, a: Tensor) -> None:
        super().__init__()
        self.b, self.a = nn.Parameter(b), nn.Parameter(a)

    def forward(self, weight: Tensor) -> Tensor:
        return weight + ALPHA / RANK * self.b @ self.a


def add_adapters(decoder: Decoder, initial_weights: Path) -> None:
    """The same LoRA in PyTorch, from the same random start."""
    decoder.requires_grad_(False)
    with safetensors.safe_open(initial_weights, "pt") as initial:
        for name, layer in list(decoder.named_modules()):
            if name.endswith("c_attn"):
                b, a = (initial.get_tensor(f"{name}.weight.lora_{factor}") for factor in "BA")
                nn.utils.parametrize.register_parametrization(layer, "weight", Adapter(b, a))


def next_token_loss(logits: Tensor, data: Data) -> Tensor:
    labels = torch.tensor(np.where(data["attention_mask"], data["input_ids"], -100))
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def pytorch_loss(decoder: Decoder, data: Data) -> Tensor:
    (logits,) = decoder(torch.tensor(data["input_ids"]), torch.tensor(data["attention_mask"]))
    return next_token_loss(logits, data)


def onnx_runtime_loss(path: Path, config: Any, data: Data) -> float:
    session, (samples, length) = onnxruntime.InferenceSession(path), data["input_ids"].shape
    known = data | {name: x.numpy() for name, x in past_of(config, samples, length=0).items()}
    known["position_ids"] = np.tile(np.arange(length), (samples, 1))
    (logits,) = session.run(["logits"], {x.name: known[x.name] for x in session.get_inputs()})
    return float(next_token_loss(torch.tensor(logits), data))


def rows(data: Data, start: int, count: int) -> Data:
    return {name: array[start : start + count] for name, array in data.items()}


def train_in_pytorch(decoder: Decoder, data: Data, batch: int, rate: float) -> list[float]:
    optimizer = torch.optim.AdamW([p for p in decoder.parameters() if p.requires_grad], rate)
    losses = []
    for start in range(0, len(data["input_ids"]), batch):
        optimizer.zero_grad()
        loss = pytorch_loss(decoder, rows(data, start, batch))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def fine_tune(options: argparse.Namespace) -> Results:
    work = options.folder.resolve()
    work.mkdir(parents=True, exist_ok=True)
    model, program, tuned = work / "gpt.onnx", work / "gpt", work / "tuned.onnx"
    train_file, validation_file = work / "train.npz", work / "validation.npz"
    checkpoint, log = work / "checkpoint", work / "log.jsonl"

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    data = make_data(tokenizer, options.length, options.padded)
    validation = rows(data, 0, VALIDATION_SAMPLES)
    training = rows(data, VALIDATION_SAMPLES, options.steps * options.batch)
    np.savez(validation_file, allow_pickle=False, **validation)
    np.savez(train_file, allow_pickle=False, **training)
    # Without dropout, since PyTorch and gpipe would drop different elements.
    decoder = Decoder(transformers.AutoModelForCausalLM.from_pretrained(options.model)).eval()
    export(decoder, model, options.cache)

    flags = ["--loss", "causal-lm", "--optimizer", "adamw", "--stages", 2, "--batch", options.batch]
    if options.lora:
        flags += ["--lora", "*.c_attn.weight", "--lora-rank", RANK, "--lora-alpha", ALPHA]
    rate = 1e-3 if options.lora else 5e-5
    run(TOOLS / "gpipe-compile", model, "--example", train_file, *flags, "-o", program)

    def evaluate(*flags: object) -> float:
        printed = run(program, "eval", "--data", validation_file, *flags, capture=True)
        return float(json.loads(printed)["loss"])

    losses = {"before tuning": evaluate()}
    flags = ["--epochs", 1, "--no-shuffle", "--lr", rate, "--log", log]
    flags += ["--checkpoint", checkpoint, "--overwrite"]
    run(program, "train", "--data", train_file, *flags)
    losses["gpipe"] = evaluate("--weights", checkpoint)
    run(TOOLS / "gpipe-export", model, checkpoint, "-o", tuned)
    losses["ONNX Runtime"] = onnx_runtime_loss(tuned, decoder.model.config, validation)

    print("\nTraining the same model in PyTorch.", flush=True)
    if options.lora:
        add_adapters(decoder, work / "gpt.weights")
    expected = train_in_pytorch(decoder, training, options.batch, rate)
    with torch.no_grad():
        losses["PyTorch"] = float(pytorch_loss(decoder, validation))
    return Results(losses_in(log), expected, losses)


def main(arguments: list[str] | None = None) -> Results:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the files that it writes")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--lora", action="store_true", help="train only adapters on attention")
    parser.add_argument("--padded", action="store_true", help="a sample is a padded paragraph")
    parser.add_argument("--cache", action="store_true", help="export with a key-value cache")
    parser.add_argument("--steps", type=int, default=50, help="at most, since it takes one epoch")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64)
    results = fine_tune(parser.parse_args(arguments))

    gaps = np.abs(np.divide(results.gpipe_losses, results.pytorch_losses) - 1)
    print(f"Over {len(gaps)} steps, the loss is within {gaps.max():.5%} of PyTorch's.")
    for name, loss in results.validation.items():
        print(f"Validation loss, {name}: {loss:.6f}")
    return results


if __name__ == "__main__":
    main()
