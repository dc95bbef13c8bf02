"""Writes a model's weights as a folder that Transformers' `from_pretrained` opens."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from gpipe import _hugging_face, _weights
from gpipe._capture.state import stored_tensors
from gpipe._errors import ArgumentError
from gpipe._files import new_folder
from gpipe._hugging_face import INDEX, WEIGHTS
from gpipe._model import Model

SHARD_BYTES = 2 << 30
"""About the most that is in memory at once."""
_TOKENIZER = ["tokenizer*", "special_tokens_map.json", "vocab.*", "merges.txt", "chat_template.*"]


def _in_shards(tensors: Mapping[str, Tensor]) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, tensor in tensors.items():
        if names and size + tensor.nbytes > SHARD_BYTES:
            yield names
            names, size = [], 0
        names.append(name)
        size += tensor.nbytes
    yield names


def _write_shards(
    folder: Path, tensors: Mapping[str, Tensor], read: Callable[[str], Tensor]
) -> None:
    shards = list(_in_shards(tensors))
    places: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else WEIGHTS
        save_file({name: read(name) for name in names}, folder / file, {"format": "pt"})
        places |= dict.fromkeys(names, file)
    if shards[1:]:
        size = sum(tensor.nbytes for tensor in tensors.values())
        (folder / INDEX).write_text(
            json.dumps({"metadata": {"total_size": size}, "weight_map": places})
        )


def save_pretrained(model: Model, folder: Path, base: Any) -> None:
    """`base` gives the configuration, the types, and the tensors that the model does not hold."""
    module, places, source = base, {}, None
    if not isinstance(base, torch.nn.Module):
        source = _hugging_face.find_folder(base)
        checkpoint = _hugging_face.read_checkpoint(source)
        module = _hugging_face.build_empty(source, checkpoint)
        places = _hugging_face.locate(module, checkpoint)
    elif not hasattr(base, "save_pretrained"):
        raise ArgumentError(f"{type(base).__name__} is no model of Transformers; use copy_to")
    pairing = _weights.pair_by_name(module, model)
    # A tied tensor is written once, unless the model has it apart.
    kept = module.state_dict().keys() & (stored_tensors(module).keys() | pairing.keys())
    tensors = {name: x for name, x in _weights.tensors_of(module).items() if name in kept}

    def read(name: str) -> Tensor:
        if name in pairing:
            return _weights.read_like(model, pairing[name], tensors[name])
        if not tensors[name].is_meta:
            return tensors[name].detach().cpu().clone(memory_format=torch.contiguous_format)
        if name not in places:
            raise ArgumentError(f"neither the model nor '{base}' has the tensor {name!r}")
        with safe_open(places[name].shard, "pt") as shard:
            tensor: Tensor = shard.get_tensor(places[name].key)
        return tensor

    with new_folder(folder) as pending:
        _write_shards(pending, tensors, read)
        config = type(module.config).from_dict(module.config.to_dict())
        config.architectures, config.dtype = [type(module).__name__], module.dtype
        config.save_pretrained(pending)
        if module.can_generate():
            module.generation_config.save_pretrained(pending)
        for pattern in [*_TOKENIZER, "generation_config.json"]:
            for file in source.glob(pattern) if source else []:
                shutil.copyfile(file, pending / file.name)
