"""A model's folder from Transformers, read without loading its weights."""

from __future__ import annotations

import json
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import nn

from gpipe._capture.state import stored_tensors
from gpipe._errors import ArgumentError
from gpipe._options import StrPath
from gpipe._weights import tensors_of

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_BLOCK = 1 << 24
# The format's own limit.
_LONGEST_HEADER = 100_000_000


@dataclass(frozen=True)
class Stored:
    """Where a shard has a tensor."""

    shard: Path
    key: str
    dtype: torch.dtype | None
    shape: tuple[int, ...]
    offset: int
    length: int

    def equals(self, other: Stored) -> bool:
        with self.shard.open("rb") as first, other.shard.open("rb") as second:
            first.seek(self.offset)
            second.seek(other.offset)
            sizes = (min(_BLOCK, self.length - start) for start in range(0, self.length, _BLOCK))
            return all(first.read(size) == second.read(size) for size in sizes)


def find_folder(name: StrPath) -> Path:
    if Path(name).is_dir():
        return Path(name)
    try:
        wanted = ["*.json", "*.jinja", "model*.safetensors"]
        return Path(huggingface_hub.snapshot_download(str(name), allow_patterns=wanted))
    except (OSError, ValueError) as error:
        raise ArgumentError(
            f"{str(name)!r} is no folder, and no model of the Hub: {error}"
        ) from None


def _read_header(shard: Path) -> dict[str, Stored]:
    with shard.open("rb") as file:
        (size,) = struct.unpack("<Q", file.read(8))
        entries = json.loads(file.read(min(size, _LONGEST_HEADER, shard.stat().st_size)))
    entries.pop("__metadata__", None)
    tensors = {}
    for key, entry in entries.items():
        start, end = entry["data_offsets"]
        if 8 + size + end > shard.stat().st_size:
            raise ValueError("it is cut short")
        dtype, shape = _DTYPES.get(entry["dtype"]), tuple(entry["shape"])
        tensors[key] = Stored(shard, key, dtype, shape, 8 + size + start, end - start)
    return tensors


def read_checkpoint(folder: Path) -> dict[str, Stored]:
    """Empty for a folder without weights."""
    path = folder / INDEX
    tensors: dict[str, Stored] = {}
    try:
        if path.exists():
            names = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
        else:
            names = [WEIGHTS] if (folder / WEIGHTS).exists() else []
        for name in names:
            tensors |= _read_header(path := folder / Path(name).name)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, struct.error) as error:
        raise ArgumentError(f"cannot read '{path}': {error}") from None
    if not tensors and (pickled := next(folder.glob("pytorch_model*.bin"), None)):
        raise ArgumentError(f"'{pickled}' is a pickle; save the model as safetensors")
    return tensors


def build_empty(folder: Path, checkpoint: dict[str, Stored]) -> Any:
    """The model on the meta device, but for the buffers that no checkpoint holds."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot read '{folder / 'config.json'}': {error}") from None
    if getattr(config, "quantization_config", None):
        raise ArgumentError(f"'{folder}' is quantised; take the model in floats, and --quantize it")
    largest = max(checkpoint.values(), key=lambda each: each.length, default=None)
    dtype = (largest and largest.dtype) or config.dtype or torch.float32
    name = (config.architectures or [None])[0]
    if name and not hasattr(transformers, name):
        raise ArgumentError(f"this version of Transformers has no {name}")
    build = getattr(transformers, name)._from_config if name else None
    with torch.device("meta"):
        module = (build or transformers.AutoModelForCausalLM.from_config)(config, dtype=dtype)
    # As `from_pretrained` does it.
    for path, buffer in list(module.named_non_persistent_buffers()):
        owner, _, own = path.rpartition(".")
        setattr(module.get_submodule(owner), own, torch.zeros_like(buffer, device="cpu"))
    module.initialize_weights()
    return module


def locate(module: nn.Module, checkpoint: dict[str, Stored]) -> dict[str, Stored]:
    """Those of the module's tensors that the checkpoint has just as the module does."""
    prefix = f"{getattr(module, 'base_model_prefix', '')}."
    first_names = {id(tensor): name for name, tensor in stored_tensors(module).items()}
    found: dict[str, list[Stored]] = {}
    for name, tensor in tensors_of(module).items():
        for key in [name, name.removeprefix(prefix), prefix + name]:
            stored = checkpoint.get(key)
            if stored and (stored.shape, stored.dtype) == (tensor.shape, tensor.dtype):
                found.setdefault(first_names[id(tensor)], []).append(stored)
                break
    # Transformers unties the weights that a checkpoint has with different values.
    return {name: own[0] for name, own in found.items() if all(map(own[0].equals, own[1:]))}


def load_whole(folder: Path, empty: Any) -> Any:
    """For a checkpoint that Transformers converts as it loads, as by stacking its experts."""
    module, report = type(empty).from_pretrained(
        folder, dtype=empty.dtype, output_loading_info=True
    )
    if missing := report["missing_keys"]:
        raise ArgumentError(f"'{folder}' lacks the weight {min(missing)!r}")
    return module


def lacks_any(module: nn.Module, places: dict[str, Stored]) -> bool:
    return any(x.is_meta and name not in places for name, x in stored_tensors(module).items())
