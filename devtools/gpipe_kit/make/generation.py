"""The programs that the kit generates with, and their answers."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gpipe
from gpipe._sequences import flattened
from gpipe_kit import generation
from gpipe_kit.language_models import Llama
from gpipe_kit.make.timed import emit_plan, write_without_weights
from gpipe_reference import decoders, tensors
from gpipe_reference.tensors import Arrays

LONG_CONTEXT = 600
# In a program's table of residents: a weight's name, the kind of its elements, and its shape.
WEIGHT = re.compile(
    r"""\{"([^"]*)", '(.)', \d, \{[^{]*\{([^}]*)\}, \d\}\}, GPIPE_(?!CACHE|CONSTANT)"""
)


def add_check(name: str, folder: Path, emit: Callable[..., Arrays]) -> None:
    """`emit` writes the program's sources to `folder`, and returns its weights."""
    kind, own = generation.CHECKS[name]
    options: dict[str, Any] = {"generate": True, "batch": 3, "stages": 1} | own
    is_long, count = "cache_tokens" in own, generation.NEW_TOKENS
    module = decoders.build(kind, **{"hidden_size": 64} if "quantize" in own else {})
    example = decoders.example_for(module, LONG_CONTEXT if is_long else decoders.CONTEXT)
    with tempfile.TemporaryDirectory() as temporary:
        gpipe.export(module, example, file := Path(temporary, "model.onnx"))
        tensors.save(emit(folder.name, file, **options), folder / "weights.safetensors")
    with gpipe.compile(module, example, target="cpu", **options) as model:
        model.copy_to(module)
        inputs, greedy = decoders.requests_for(module, count)
        if is_long:
            inputs = {"input_ids": decoders.prompts_of([LONG_CONTEXT - count, 3, 140])}
            greedy = [decoders.greedy(module, x, count) for x in inputs["input_ids"]]
        sampled = model.generate(inputs, max_new_tokens=count, **generation.SAMPLING)
    arrays: dict[str, Any] = flattened(inputs)
    np.savez(folder / "data.npz", **arrays)
    np.savez(folder / "answers.npz", greedy=greedy, sampled=sampled)


def export_decoder(small: bool, folder: Path) -> None:
    shape = generation.shape_of(small)
    with torch.device("meta"):
        module = Llama(shape).eval()
    write_without_weights(module, torch.zeros(generation.REQUESTS, shape.length).long(), folder)


def emit_decoder(export: Path, form: str, folder: Path, device: str) -> dict[str, Any]:
    """Writes the program's sources and the shapes of its weights, and returns its plan."""
    options = {"generate": True, "batch": generation.REQUESTS, "precision": "bf16", "stages": 1}
    plan = emit_plan(export, folder, devices=device, **options | generation.FORMS[form])
    weights = {
        name: ([int(size) for size in sizes.split(",")], kind == "u")
        for name, kind, sizes in WEIGHT.findall((folder / "host.c").read_text())
    }
    (folder / "weights.json").write_text(json.dumps(weights))
    return plan
