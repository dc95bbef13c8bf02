"""The parts of `./dev bench` on quantised models, with the text and models of uneven_text.py."""

from __future__ import annotations

import json
import math
import os
import re
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download

import gpipe
from gpipe_reference.tools import Program, attempt, run
from uneven_text import DECODER, ENCODER, compare, paragraphs

IGNORED, CORES = -100, len(os.sched_getaffinity(0))


def integers(folder: Path, rounds: int) -> None:
    """Each side loads the published file, and writes its outputs for the same full batches."""
    batch, length, batches = 32, 128, 16
    model = Path(hf_hub_download(ENCODER, "onnx/model_quantized.onnx"))
    texts = paragraphs(1500)
    texts = [" ".join(texts[first : first + 4]) for first in range(batch * batches)]
    options = {"padding": "max_length", "truncation": True, "max_length": length}
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    arrays = dict(tokenizer(texts, return_tensors="np", **options))
    np.savez(data := folder / "data.npz", **arrays)
    program = Program.compile(model, folder / "embed", batch=batch, example=data)

    def infer(file: Path) -> np.ndarray:
        session = onnxruntime.InferenceSession(file)
        parts = [
            {k: x[at : at + batch] for k, x in arrays.items()} for at in range(0, len(texts), batch)
        ]
        outputs: np.ndarray = np.concatenate([session.run(None, inputs)[0] for inputs in parts])
        return outputs

    rivals = {
        "gpipe": lambda: program.call("infer", data=data, output=folder / "ours.npz"),
        "ONNX Runtime": lambda: np.save(folder / "peer.npy", infer(model)),
    }
    compare("integers", rivals, rounds)
    (ours,), theirs = program.infer(data).values(), np.load(folder / "peer.npy")
    floats = infer(Path(hf_hub_download(ENCODER, "onnx/model.onnx")))
    for name, one, other in [
        ("gpipe from ONNX Runtime", ours, theirs),
        ("gpipe from float32", ours, floats),
        ("ONNX Runtime from float32", theirs, floats),
    ]:
        print(f"integers: {name}: {np.linalg.norm(one - other) / np.linalg.norm(other):.2%}")
    assert np.linalg.norm(ours - theirs) < np.linalg.norm(theirs - floats)


def peer_tool(name: str) -> Path:
    return Path(os.environ["GPIPE_PEERS"], "bin", name)


def write_ggufs(folder: Path) -> list[Path]:
    """In float32 and in Q4_0, from the model and the tokenizer that are saved in `folder`."""
    floats, quantized = folder / "float32.gguf", folder / "Q4_0.gguf"
    run(peer_tool("python"), Path(__file__).with_name("write_gguf.py"), folder, floats)
    run(peer_tool("llama-quantize"), floats, quantized, "Q4_0")
    return [floats, quantized]


def llama_cpp_perplexities(folder: Path, text: str, length: int) -> dict[str, float]:
    (folder / "text").write_text(text)
    found = {}
    for file in write_ggufs(folder):
        words = ["-m", file, "-f", folder / "text", "-c", length, "-t", CORES]
        printed = attempt(peer_tool("llama-perplexity"), *words)
        found[file.stem] = float(re.findall(r"PPL = ([\d.]+)", printed.stdout + printed.stderr)[0])
    return found


def perplexity(folder: Path, _: int) -> None:
    """As llama.cpp measures it: on the second half of each piece of 512 tokens."""
    length, text = 512, "\n".join(paragraphs(400))
    tokenizer = transformers.AutoTokenizer.from_pretrained(DECODER)
    module = transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=torch.float32)
    for saved in [tokenizer, module]:
        saved.save_pretrained(folder)
    tokens = np.array(tokenizer(text)["input_ids"])
    pieces = tokens[: len(tokens) // length * length].reshape(-1, length)
    labels = np.where(np.arange(length) > length // 2, pieces, IGNORED)
    np.savez(data := folder / "data.npz", input_ids=pieces, labels=labels)
    gpipe.export(module, {"input_ids": torch.tensor(pieces[:2])}, folder / "model.onnx")

    ours = {}
    for name, flags in [("float32", {}), *((x, {"quantize": x}) for x in ["int8", "int4"])]:
        # Adapters start at zero, and freeze all else.
        options = {"loss": "causal-lm", "lora": "*.0.*q_proj*", "batch": 4, **flags}
        program = Program.compile(folder / "model.onnx", folder / name, **options)
        ours[name] = math.exp(json.loads(program.call("eval", data=data))["loss"])
    print(f"perplexity: on {(labels != IGNORED).sum():,} tokens")
    for side, found in [
        ("gpipe", ours),
        ("llama.cpp", llama_cpp_perplexities(folder, text, length)),
    ]:
        for name, value in found.items():
            print(f"perplexity: {side} {name}: {value:.3f}, {value / found['float32'] - 1:+.1%}")


PARTS = {"integers": integers, "perplexity": perplexity}


def measure(part: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        PARTS[part](Path(folder), rounds)
