"""LoRA's adapters, as the folders that the PEFT library writes and opens."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from gpipe import _hugging_face, _weights
from gpipe._arrays import Array
from gpipe._errors import ArgumentError
from gpipe._files import new_folder
from gpipe._model import Model

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
# Each of these changes what the two factors mean.
_VARIANTS = ["use_dora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens", "use_qalora"]
_VARIANTS += ["layer_replication", "arrow_config"]
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")


@dataclass(frozen=True)
class Adapter:
    """On one layer. A tied weight has one for each of its layers."""

    weight: str
    path: str
    layer: nn.Module

    @property
    def is_transposed(self) -> bool:
        """Whether the layer stores its inputs first, where PEFT's factors have them last."""
        return isinstance(self.layer, nn.Embedding) or type(self.layer).__name__ == "Conv1D"

    def keys(self) -> dict[str, str]:
        """Ours by PEFT's."""
        form = "lora_embedding_{}" if isinstance(self.layer, nn.Embedding) else "lora_{}.weight"
        pairs = zip("AB", "BA" if self.is_transposed else "AB", strict=True)
        return {
            f"base_model.model.{self.path}.{form.format(theirs)}": f"{self.weight}.lora_{ours}"
            for theirs, ours in pairs
        }

    def turned(self, factor: Array) -> Array:
        return np.ascontiguousarray(factor.T if self.is_transposed else factor)


def _module_of(base: Any) -> Any:
    if isinstance(base, nn.Module):
        return base
    return _hugging_face.build_empty(_hugging_face.find_folder(base), {})


def _adapters_of(model: Model, module: nn.Module) -> Iterator[Adapter]:
    tensors, pairing = _weights.tensors_of(module), _weights.pair_by_name(module, model)
    weights = {id(tensors[key]): source.weight for key, source in reversed(pairing.items())}
    for key, tensor in tensors.items():
        weight = pairing[key].weight if key in pairing else weights.get(id(tensor), key)
        if f"{weight}.lora_A" not in model.weights:
            continue
        path, _, name = key.rpartition(".")
        adapter = Adapter(weight, path, module.get_submodule(path))
        if name != "weight" or not (isinstance(adapter.layer, nn.Linear) or adapter.is_transposed):
            raise ArgumentError(
                f"{key!r} is the weight of no linear layer or embedding, as PEFT's folders need; "
                "merge its adapter with save_pretrained or copy_to"
            )
        yield adapter


def _scale_of(model: Model) -> float:
    if _weights.LORA_SCALE not in model.weights:
        raise ArgumentError("the model has no adapters; compile it with lora=")
    return float(model.get_weights(_weights.LORA_SCALE)[_weights.LORA_SCALE].item())


def save(model: Model, folder: Path, base: Any) -> None:
    module, scale = _module_of(base), _scale_of(model)
    adapters = list(_adapters_of(model, module))
    tensors, held = {}, set()
    for adapter in adapters:
        for theirs, ours in adapter.keys().items():
            tensors[theirs] = torch.from_numpy(adapter.turned(model.get_weights(ours)[ours]))
            held.add(ours)
    if lost := model.trained_weights.keys() - held:
        raise ArgumentError(f"{min(lost)!r} trains too, and is no adapter; use save_pretrained")
    rank = model.weights[f"{adapters[0].weight}.lora_A"].shape[0]
    name = getattr(base, "name_or_path", None) if isinstance(base, nn.Module) else str(base)
    config = {
        "peft_type": "LORA",
        "task_type": _task_of(module),
        "base_model_name_or_path": name or None,
        "r": rank,
        "lora_alpha": float(np.float32(scale * rank)),
        "target_modules": [adapter.path for adapter in adapters],
        "fan_in_fan_out": any(type(x.layer).__name__ == "Conv1D" for x in adapters),
    }
    with new_folder(folder) as pending:
        save_file(tensors, pending / TENSORS, {"format": "pt"})
        (pending / CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def _task_of(module: Any) -> str | None:
    """PEFT's other tasks expect a trained head in the folder."""
    if not hasattr(module, "can_generate") or not module.can_generate():
        return None
    return "SEQ_2_SEQ_LM" if module.config.is_encoder_decoder else "CAUSAL_LM"


def _read(folder: Path) -> tuple[float, dict[str, Tensor]]:
    """The scale and the factors."""
    try:
        config, tensors = json.loads((folder / CONFIG).read_bytes()), load_file(folder / TENSORS)
        unknown = [key for key in _VARIANTS if config.get(key)]
        unknown += ["peft_type"] if config["peft_type"] != "LORA" else []
        # The others, such as PiSSA, change the base's weights too.
        if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
            unknown.append("init_lora_weights")
        divisor = math.sqrt(config["r"]) if config.get("use_rslora") else config["r"]
        scale = float(config["lora_alpha"] / divisor)
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        SafetensorError,
    ) as error:
        raise ArgumentError(f"cannot read the adapters in '{folder}': {error!r}") from None
    if unknown:
        raise ArgumentError(f"'{folder / CONFIG}' sets {unknown[0]}, and gpipe has only plain LoRA")
    return scale, tensors


def load(model: Model, folder: Path, base: Any) -> None:
    own_scale, (scale, tensors) = _scale_of(model), _read(folder)
    weights: dict[str, Array] = {}
    for adapter in _adapters_of(model, _module_of(base)):
        for theirs, ours in adapter.keys().items():
            if theirs not in tensors:
                raise ArgumentError(f"'{folder}' has no adapter for {adapter.path!r}")
            factor = adapter.turned(tensors.pop(theirs).float().numpy())
            if factor.shape != model.weights[ours].shape:
                raise ArgumentError(
                    f"the adapter for {adapter.path!r} has another rank or size than the model's; "
                    "compile with its lora_rank"
                )
            factor = factor * (scale / own_scale) if ours.endswith("B") else factor
            if not np.array_equal(weights.setdefault(ours, factor), factor):
                raise ArgumentError(
                    f"the layers that share {adapter.weight!r} have unequal adapters"
                )
    if tensors:
        raise ArgumentError(f"the model has no adapter for {min(tensors)!r}; add it to lora=")
    model.set_weights(weights)
