"""The parts of `./dev bench` on generation, with the decoder and the text of uneven_text.py."""

from __future__ import annotations

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import gpipe
from gpipe_reference.tools import run
from gpipe_reference.turns import SETTLING_SECONDS, Log, Turns
from low_bit import CORES, peer_tool, write_ggufs
from uneven_text import DECODER, paragraphs

PROMPT, NEW, REQUESTS, CONTEXT = 64, 128, 16, 256


def decoding(generate: Callable[[int], object], requests: int = 1) -> Callable[[], Log]:
    """The seconds for each token after the first, which the prompt gives."""

    def turn() -> Log:
        seconds = []
        for count in [1, NEW + 1]:
            start = time.perf_counter()
            generate(count)
            seconds.append(time.perf_counter() - start)
        time.sleep(SETTLING_SECONDS)
        return [{"seconds": (seconds[1] - seconds[0]) / NEW / requests, "first": seconds[0]}]

    return turn


def llama_cpp(file: Path) -> Log:
    """Its own benchmark, which does not sample."""
    words = ["-m", file, "-p", 0, "-n", NEW, "-d", PROMPT, "-t", CORES, "-r", 1, "-o", "json"]
    return [{"seconds": 1 / json.loads(run(peer_tool("llama-bench"), *words))[0]["avg_ts"]}]


def decode(folder: Path, rounds: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(DECODER)
    module = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32)
    for saved in [tokenizer, module]:
        saved.save_pretrained(folder)
    tokens = tokenizer(" ".join(paragraphs(100)), return_tensors="pt")["input_ids"][0]
    prompts = tokens[: REQUESTS * PROMPT].view(REQUESTS, PROMPT)
    gpipe.export(module, {"input_ids": tokens[: 2 * CONTEXT].view(2, -1)}, folder / "model.onnx")
    floats = gpipe.compile(folder / "model.onnx", generate=True, batch=REQUESTS)
    int4 = gpipe.compile(folder / "model.onnx", generate=True, batch=REQUESTS, quantize="int4")

    def peer(count: int, requests: int = 1) -> Any:
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": len(tokenizer)}
        given = prompts[:requests]
        return module.generate(given, attention_mask=torch.ones_like(given), **options)[:, PROMPT:]

    def ours(model: gpipe.Model, requests: int) -> Callable[[], Log]:
        return decoding(lambda n: model.generate(prompts[:requests], max_new_tokens=n), requests)

    assert floats.generate(prompts[:4], max_new_tokens=32) == peer(32, 4).tolist()
    int4.generate(prompts, max_new_tokens=2)
    quantized = write_ggufs(folder)[1]
    rivals = {
        "gpipe": ours(floats, 1),
        "Transformers": decoding(peer),
        "gpipe, 16 requests": ours(floats, REQUESTS),
        "Transformers, 16 requests": decoding(lambda count: peer(count, REQUESTS), REQUESTS),
        "gpipe int4": ours(int4, 1),
        "llama.cpp Q4_0": lambda: llama_cpp(quantized),
        "gpipe int4, 16 requests": ours(int4, REQUESTS),
    }
    turns = Turns.take(rivals, rounds, warm_up=0)
    for name, logs in turns.logs.items():
        first = np.median([log[0].get("first", np.nan) for log in logs])
        after = "" if np.isnan(first) else f", the first after {1e3 * first:.0f} ms"
        print(f"decode: {name}: {1 / turns.median(name):.1f} tokens a second{after}")
    for name, over in [
        ("gpipe", "Transformers"),
        ("gpipe, 16 requests", "Transformers, 16 requests"),
        ("gpipe int4", "llama.cpp Q4_0"),
        ("gpipe, 16 requests", "gpipe"),
        ("gpipe int4, 16 requests", "gpipe int4"),
    ]:
        print(f"decode: {name} over {over}: {turns.speed_up(name, over)}")
    for name, model in [("gpipe", floats), ("gpipe int4", int4)]:
        plan = model.plan["generation"]
        rates = f"{plan['tokens_per_second']:.1f} and {plan['busy_tokens_per_second']:.1f}"
        first = f"{plan['first_token_us'] / 1e3:.0f} ms after {plan['prompt_tokens']} tokens"
        print(f"decode: {name} predicts {rates} tokens a second, and the first in {first}")


PARTS = {"decode": decode}


def measure(part: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        PARTS[part](Path(folder), rounds)
