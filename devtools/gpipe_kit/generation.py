"""Checks generated tokens against stored ones, and times decoding beside PyTorch."""

from __future__ import annotations

import json
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpipe_kit import decoding, models
from gpipe_kit.kit import Kit
from gpipe_kit.language_models import LlamaShape
from gpipe_kit.report import Failure
from gpipe_reference import tensors
from gpipe_reference.tools import read_log

NEW_TOKENS = 8
SAMPLING: dict[str, Any] = {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "seed": 5}
# A kind of gpipe_reference.decoders, and gpipe-compile's flags.
CHECKS: dict[str, tuple[str, dict[str, Any]]] = {
    "gemma2-3-stages": ("gemma2", {"stages": 3}),
    "bloom": ("bloom", {}),
    "t5-2-stages": ("t5", {"stages": 2}),
    "llama-long": ("llama", {"cache_tokens": 700}),
    "llama-tensor-2": ("llama", {"tensor_parallel": 2}),
    "llama-int4": ("llama", {"quantize": "int4"}),
    "llama-int8": ("llama", {"quantize": "int8"}),
}
FORMS: dict[str, dict[str, str]] = {"bf16": {}} | {x: {"quantize": x} for x in ["int8", "int4"]}
REQUESTS = 16


def shape_of(small: bool) -> LlamaShape:
    return LlamaShape(64, 1, 4, 2, 128, 64, 32) if small else models.LLAMA_1B


def timed_name(form: str, small: bool) -> str:
    return f"decode-{form}{'-small' if small else ''}"


def check_tokens(kit: Kit, name: str) -> None:
    folder = kit.host.kit / "programs" / f"generate-{name}"
    program = kit.host.program(folder.name, folder / "weights.safetensors")
    for answer, source, options in [
        ("greedy", "Transformers", {}),
        ("sampled", "the CPU target", SAMPLING),
    ]:
        with kit.report.check(f"{name} {answer} tokens") as result:
            expected = np.load(folder / "answers.npz")[answer]
            tokens = program.generate(folder / "data.npz", max_new_tokens=NEW_TOKENS, **options)
            if wrong := np.flatnonzero((tokens != expected).any(1)).tolist():
                raise Failure(f"prompts {wrong} get other tokens than from {source}")
            result.summary = f"{tokens.size} tokens, as from {source}"


def draw_weights(folder: Path, path: Path) -> None:
    """Their values do not matter to the time, as long as the logits stay finite."""
    random, arrays = np.random.default_rng(0), {}
    for name, (shape, is_bytes) in json.loads((folder / "weights.json").read_text()).items():
        if is_bytes:
            arrays[name] = random.integers(256, size=shape, dtype=np.uint8)
        else:
            scale = 1e-4 if name.endswith("scales") else 0.02
            arrays[name] = (scale * random.random(shape, np.float32) - scale / 2).astype(np.float16)
    tensors.save(arrays, path)


def time_steps(kit: Kit, form: str, peers: dict[int, float]) -> None:
    shape, name = shape_of(kit.host.emulated), timed_name(form, kit.host.emulated)
    weights, data, log = (kit.host.work / f"decode.{x}" for x in ["safetensors", "npz", "jsonl"])
    draw_weights(kit.host.kit / "programs" / name, weights)
    prompt, count = decoding.lengths_of(shape)
    for requests, peer_ms in peers.items():
        with kit.report.check(f"decoding {requests} in {form}") as result:
            np.savez(data, input_ids=np.zeros((requests, prompt), np.int64))
            kit.host.program(name, weights).generate(data, max_new_tokens=count, log=log)
            steps = [x["seconds"] for x in read_log(log) if x["rows"] == x["tokens"] == requests]
            own_ms = 1e3 * statistics.median(steps)
            plan = kit.plan_of(name)["generation"]
            result.figures = {"median_ms": own_ms, "pytorch_bf16_ms": peer_ms, "plan": plan}
            unit = "emulated ms" if kit.host.emulated else "ms"
            result.summary = (
                f"{own_ms:8.3f} {unit} a step, {own_ms / peer_ms:.3f} of PyTorch's bf16"
            )


def run(kit: Kit) -> None:
    small = kit.host.emulated
    kit.build([*(f"generate-{x}" for x in CHECKS), *(timed_name(x, small) for x in FORMS)])
    with kit.pool() as pool:
        list(pool.map(lambda name: check_tokens(kit, name), CHECKS))
    device = "cpu" if small else "cuda"
    peers = {n: decoding.step_ms(shape_of(small), n, device) for n in [1, REQUESTS]}
    torch.cuda.empty_cache()
    for form in FORMS:
        time_steps(kit, form, peers)
