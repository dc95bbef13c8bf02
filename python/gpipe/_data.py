"""Writes samples as a folder of data files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from gpipe._arrays import Array, save_arrays, to_numpy
from gpipe._errors import ArgumentError
from gpipe._files import new_folder
from gpipe._options import StrPath
from gpipe._sequences import DECODER, prefix_of

SHARD_BYTES = 64 << 20
Sample = dict[str, Array]


def _shards_of(
    samples: Iterable[Mapping[str, object]], names: Sequence[str] | None
) -> Iterator[list[Sample]]:
    shard: list[Sample] = []
    size, wanted = 0, None
    for number, given in enumerate(samples):
        wanted = wanted or list(names or given)
        if odd := set(wanted) - given.keys() or (not names and given.keys() - set(wanted)):
            raise ArgumentError(f"sample {number} and the first differ in having {min(odd)!r}")
        shard.append({name: to_numpy(name, given[name]) for name in wanted})
        size += sum(array.nbytes for array in shard[-1].values())
        if size >= SHARD_BYTES:
            yield shard
            shard, size = [], 0
    if shard:
        yield shard


def _follows(name: str, first: Sample) -> str | None:
    """The prefix of the tokens that the array has an entry for each of, if any."""
    prefix = prefix_of(name, has_decoder=DECODER + "input_ids" in first)
    return prefix if first[name].ndim > 0 and prefix + "input_ids" in first else None


def _joined(shard: list[Sample], start: int) -> dict[str, Array]:
    arrays: Sample = {}
    for name in shard[0]:
        parts, prefix = [sample[name] for sample in shard], _follows(name, shard[0])
        lengths = [x[f"{prefix}input_ids"].shape[:1] for x in shard] if prefix is not None else []
        if lengths and all(x.shape[:1] == n for x, n in zip(parts, lengths, strict=True)):
            arrays[f"{prefix}offsets"] = np.cumsum([0, *map(len, parts)])
            arrays[name] = np.concatenate([x for x in parts if len(x)] or parts)
        elif odd := [n for n, x in enumerate(parts) if x.shape != parts[0].shape]:
            raise ArgumentError(
                f"{name!r} has neither one shape nor the length of the tokens, as at sample "
                f"{start + odd[0]}"
            )
        else:
            arrays[name] = np.stack(parts)
    return arrays


def write_data(
    samples: Iterable[Mapping[str, object]], folder: StrPath, names: Sequence[str] | None = None
) -> int:
    """Writes a new folder for a program's `--data`, a shard at a time, and counts the samples.

    Args:
        samples: Each maps names to arrays or lists, as a tokenised data set's rows do. Those with
            an entry for each of `input_ids` may differ in length.
        names: The arrays to keep, by default all.
    """
    count = 0
    with new_folder(Path(folder)) as pending:
        for number, shard in enumerate(_shards_of(samples, names)):
            save_arrays(_joined(shard, count), pending / f"{number:08}.npz")
            count += len(shard)
        if count == 0:
            raise ArgumentError("there are no samples")
    return count
