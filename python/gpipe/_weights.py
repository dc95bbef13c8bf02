"""Takes a model's weights back into a PyTorch module."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from hashlib import sha256

import numpy as np
import torch
from torch import Tensor, nn

from gpipe import _quantized
from gpipe._arrays import Array, to_numpy
from gpipe._errors import ArgumentError
from gpipe._model import Model, load

LORA_SCALE = "gpipe.lora_scale"
ADVICE = "compile the module itself, or export it with optimize=False"


@dataclass(frozen=True)
class Source:
    weight: str
    transposed: bool = False


Pairing = dict[str, Source]
"""For each tensor of a module that a model holds, where."""


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """A tied tensor is there under each of its names."""
    return dict(module.named_parameters(remove_duplicate=False)) | dict(
        module.named_buffers(remove_duplicate=False)
    )


def _base_of(name: str) -> str:
    return name.removesuffix(".lora_A").removesuffix(".lora_B")


def _shapes_of(model: Model) -> dict[str, tuple[int, ...]]:
    """Of its weights, with each quantised matrix in place of its parts."""
    matrices = _quantized.matrices_of(model)
    shapes = {name: spec.shape for name, spec in model.weights.items()}
    return {n: s for n, s in shapes.items() if not _quantized.is_part(n)} | {
        name: matrix.shape for name, matrix in matrices.items()
    }


def _read(model: Model, name: str) -> Array:
    if name in model.weights:
        return model.get_weights([name])[name]
    return _quantized.matrices_of(model)[name].read(model)


def _read_merged(model: Model, name: str) -> Array:
    weight = _read(model, name)
    if f"{name}.lora_A" not in model.weights:
        return weight
    up, down, scale = model.get_weights([f"{name}.lora_B", f"{name}.lora_A", LORA_SCALE]).values()
    merged: Array = weight + scale * (up @ down).reshape(weight.shape)
    return merged


def _fingerprint(array: Array) -> tuple[tuple[int, ...], bytes]:
    return array.shape, sha256(np.ascontiguousarray(array, np.float32).data).digest()


def _pair_by_name(keys: Iterable[str], weights: Mapping[str, object]) -> Pairing:
    """A module that was wrapped for its export has a prefix on each name."""
    prefixed: dict[str, Pairing] = defaultdict(dict)
    known = set(keys)
    for weight in weights:
        for start in [0, *(at + 1 for at, letter in enumerate(weight) if letter == ".")]:
            if weight[start:] in known:
                prefixed[weight[:start]][weight[start:]] = Source(weight)
    return max(prefixed.values(), key=len, default={})


def _pair(module: nn.Module, model: Model) -> Pairing:
    """An exporter's optimiser renames, transposes and merges tensors. Their values give them away,
    as long as the module still has those that were exported."""
    tensors = tensors_of(module)
    pairing = _pair_by_name(tensors, _shapes_of(model))
    # The compiler names a merged weight that it has separated, if that was transposed, `NAME.T`.
    flipped = {name.removesuffix(".T"): name for name in model.weights if name.endswith(".T")}
    for key, source in _pair_by_name(tensors, flipped).items():
        pairing.setdefault(key, Source(flipped[source.weight], transposed=True))
    paired = {id(tensors[key]) for key in pairing}
    rest = {k: t for k, t in tensors.items() if id(t) not in paired and t.is_floating_point()}
    if not rest:
        return pairing

    with load(model.path) as initial:
        prints = {name: _fingerprint(initial.get_weights([name])[name]) for name in model.weights}
    holders = defaultdict(list)
    for name, fingerprint in prints.items():
        if name not in {source.weight for source in pairing.values()}:
            holders[fingerprint].append(name)
    for key, tensor in rest.items():
        array = to_numpy(key, tensor)
        for transposed in [False, True] if array.ndim == 2 else [False]:
            if len(names := holders[_fingerprint(array.T if transposed else array)]) == 1:
                pairing.setdefault(key, Source(names[0], transposed))

    # A convolution keeps its name when a batch normalisation is folded into it.
    lost = [key for key in rest if key.endswith("running_var") and key not in pairing]
    if lost and any(
        _fingerprint(to_numpy(key, tensors[key])) != prints[source.weight]
        for key, source in pairing.items()
        if tensors[key].ndim > 2
    ):
        raise ArgumentError(f"the exporter folded {lost[0]!r} into another weight; {ADVICE}")
    return pairing


def _check_pairing(module: nn.Module, model: Model, pairing: Pairing) -> Pairing:
    tensors, placed = tensors_of(module), {source.weight for source in pairing.values()}
    for name in model.trained_weights:
        if name not in placed and _base_of(name) not in placed:
            raise ArgumentError(f"the module has no tensor for the weight {name!r}; {ADVICE}")
    shapes = _shapes_of(model)
    for key, source in pairing.items():
        shape = shapes[source.weight][:: -1 if source.transposed else 1]
        own = tuple(tensors[key].shape)
        # Quantised experts lie one below another.
        if shape != own and not (len(own) == 3 and shape == (own[0] * own[1], own[2])):
            raise ArgumentError(f"{key!r} has shape {own} in the module, and {shape} in the model")
    return pairing


def pair_by_name(module: nn.Module, model: Model) -> Pairing:
    """For a module that may have no values."""
    return _check_pairing(module, model, _pair_by_name(tensors_of(module), _shapes_of(model)))


def read_like(model: Model, source: Source, like: Tensor) -> Tensor:
    """With its adapter merged."""
    array = _read_merged(model, source.weight)
    tensor = torch.from_numpy(array.T if source.transposed else array)
    return tensor.reshape(like.shape).to(like.dtype).contiguous()


def copy_to(module: nn.Module, model: Model, pairing: Pairing | None) -> Pairing:
    """Changes nothing on an error. Returns the pairing, which the new values no longer show."""
    tensors = tensors_of(module)
    if pairing is None or not pairing.keys() <= tensors.keys():
        pairing = _pair(module, model)
    with torch.no_grad():
        for key, source in _check_pairing(module, model, pairing).items():
            tensors[key].copy_(read_like(model, source, tensors[key]))
    return pairing
