"""Times a training step by the number of experts, and plans two published shapes."""

from __future__ import annotations

import argparse
import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers

import gpipe
from gpipe_kit.make.timed import write_without_weights
from gpipe_reference.tools import BIN, run

ROUNDS, SAMPLES, LENGTH = 9, 8, 256
# Transformers' default configurations are those of Mixtral 8x7B and DeepSeek-V3.
SHAPES = {
    "Mixtral": {"length": 8192, "gpus": 64, "batch": 128},
    "DeepseekV3": {"length": 4096, "gpus": 1024, "batch": 4096},
}


def seconds_of(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def time_steps(optimizer_name: str) -> None:
    tokens = torch.randint(2000, (SAMPLES, LENGTH))
    batch = {"input_ids": tokens, "labels": tokens}
    steps: dict[tuple[str, int], Callable[[], object]] = {}
    for experts in [4, 32]:
        config = transformers.MixtralConfig(
            vocab_size=2000, hidden_size=256, intermediate_size=512, num_hidden_layers=4,
            num_attention_heads=4, num_key_value_heads=2, num_local_experts=experts,
        )  # fmt: skip
        module = transformers.MixtralForCausalLM(config).train()
        model = gpipe.compile(module, batch, loss="output:loss", optimizer=optimizer_name, lr=1e-4)
        steps["gpipe", experts] = partial(model.step, batch)
        own = copy.deepcopy(module)
        kind = torch.optim.SGD if optimizer_name == "sgd" else torch.optim.AdamW
        optimizer = kind(own.parameters(), 1e-4, fused=True)
        steps["PyTorch", experts] = partial(step_eagerly, own, optimizer, batch)
    rounds = [{key: seconds_of(step) for key, step in steps.items()} for _ in range(ROUNDS)][1:]
    for who in ["gpipe", "PyTorch"]:
        few, many = (statistics.median(x[who, experts] for x in rounds) for experts in [4, 32])
        print(
            f"{optimizer_name}, {who}: {few:.3f} s with 4, {many:.3f} s with 32: {many / few:.2f}"
        )


def step_eagerly(
    module: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: dict[str, torch.Tensor]
) -> None:
    optimizer.zero_grad()
    module(**batch).loss.backward()
    optimizer.step()


class Logits(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.inner(input_ids, use_cache=False).logits
        return logits


def plan(name: str, folder: Path) -> None:
    shape, kind = SHAPES[name], getattr(transformers, f"{name}ForCausalLM")
    with torch.device("meta"):
        module = Logits(kind(kind.config_class())).train()
    tokens = torch.zeros(shape["batch"], shape["length"], dtype=torch.int64)
    write_without_weights(module, tokens, folder)
    start = time.perf_counter()
    options = {"loss": "causal-lm", "precision": "bf16", "batch": shape["batch"]}
    text = run(
        BIN / "gpipe-plan", folder / "train.onnx", devices=f"{shape['gpus']}xH100", **options
    )
    print(f"{text}{name} took {time.perf_counter() - start:.0f} s to plan.\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["sgd", "adamw", *SHAPES])
    with tempfile.TemporaryDirectory() as folder:
        for part in parser.parse_args().parts:
            if part in SHAPES:
                plan(part, Path(folder, part))
            else:
                time_steps(part)


if __name__ == "__main__":
    main()
