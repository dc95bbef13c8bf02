"""Samples of uneven length, given as a list with a sequence for each."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from gpipe._arrays import Array, to_numpy
from gpipe._errors import ArgumentError

DECODER = "decoder_"
OFFSETS = {"offsets", DECODER + "offsets"}
IGNORED_LABEL = -100


def _lengths_of(value: object) -> list[int] | None:
    if not isinstance(value, list | tuple) or not value:
        return None
    is_nested = all(isinstance(x, Sized) and getattr(x, "ndim", 1) > 0 for x in value)
    return [len(sample) for sample in value] if is_nested else None


def prefix_of(name: str, has_decoder: bool) -> str:
    """That of the tokens, and so of the offsets, that an array goes with."""
    return DECODER if name.startswith(DECODER) or (has_decoder and name == "labels") else ""


def _uneven_groups(arrays: Mapping[str, object]) -> dict[str, tuple[list[int], list[str]]]:
    """By the prefix of their offsets: the lengths, and the arrays that have them."""
    lengths = {name: own for name, x in arrays.items() if (own := _lengths_of(x))}

    has_decoder = any(name.startswith(DECODER) for name in arrays)
    groups: dict[str, tuple[list[int], list[str]]] = {}
    for name, own in lengths.items():
        if len(set(own)) == 1:
            continue
        first, names = groups.setdefault(prefix_of(name, has_decoder), (own, []))
        if own != first:
            pairs = enumerate(zip(own, first, strict=False))
            sample = next((i for i, (x, y) in pairs if x != y), min(len(own), len(first)))
            raise ArgumentError(f"{name!r} and {names[0]!r} differ in length at sample {sample}")
        names.append(name)
    return groups


def _joined(name: str, samples: Any) -> Array:
    parts = [to_numpy(name, sample) for sample in samples if len(sample) > 0]
    if len({part.shape[1:] for part in parts}) > 1:
        raise ArgumentError(f"the samples of {name!r} differ in more than their length")
    joined: Array = np.concatenate(parts)
    return joined


def flattened(arrays: Mapping[str, object]) -> dict[str, object]:
    """As a data file holds them: one after another, with offsets."""
    result = dict(arrays)
    for prefix, (lengths, names) in _uneven_groups(arrays).items():
        result |= {name: _joined(name, arrays[name]) for name in names}
        result[prefix + "offsets"] = np.cumsum([0, *lengths])
    return result


def padded(arrays: Mapping[str, object]) -> dict[str, object]:
    """As a module takes them: padded on the right to the longest, with a mask."""
    result = dict(arrays)
    for prefix, (lengths, names) in _uneven_groups(arrays).items():
        mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
        for name in names:
            tokens = _joined(name, arrays[name])
            fill = IGNORED_LABEL if name == "labels" else 0
            result[name] = array = np.full(mask.shape + tokens.shape[1:], fill, tokens.dtype)
            array[mask] = tokens
        if prefix + "input_ids" in names:
            result.setdefault(prefix + "attention_mask", mask.astype(np.int64))
    return result
