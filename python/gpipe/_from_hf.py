"""Writes the graph of a model from Transformers, which reads that model's shards in place."""

from __future__ import annotations

import inspect
import shutil
import warnings
from pathlib import Path
from typing import IO, Any

import onnx
import torch
from torch import Tensor

from gpipe import _hugging_face
from gpipe._call import Call
from gpipe._capture.batching import BATCH, capture
from gpipe._capture.lengths import capture_for_any_length
from gpipe._errors import ArgumentError
from gpipe._files import folder_beside
from gpipe._hugging_face import Stored
from gpipe._options import StrPath
from gpipe._writer import DataFile, Writer, external_tensor

_LONGEST_BY_DEFAULT = 4096


class _InShards(DataFile):
    """External data must lie in the graph's folder, so `links` has a link to each shard."""

    def __init__(self, path: Path, file: IO[bytes], places: dict[str, Stored], links: Path) -> None:
        super().__init__(path, file)
        self._stored, self._links = places, links

    def store(self, name: str, tensor: Tensor, is_shared: bool) -> onnx.TensorProto:
        if not tensor.is_meta or not (stored := self._stored.get(name)):
            return super().store(name, tensor, is_shared)
        if not (link := self._links / stored.shard.name).is_symlink():
            self._links.mkdir(exist_ok=True)
            link.symlink_to(stored.shard.absolute())
        place = {"offset": str(stored.offset), "length": str(stored.length)}
        return external_tensor(
            name, tensor, {"location": f"{self._links.name}/{link.name}"} | place
        )


def _symbols_of(module: Any) -> dict[str, list[str]]:
    if module.main_input_name != "input_ids":
        raise ArgumentError(
            f"{type(module).__name__} takes {module.main_input_name}, and not tokens; load it, and "
            "give it to gpipe.export with an example"
        )
    taken = inspect.signature(module.forward).parameters
    names = [x for x in ["input_ids", "attention_mask"] if x in taken]
    names += ["token_type_ids"] if getattr(module.config, "type_vocab_size", 0) > 1 else []
    symbols = {name: [BATCH, "sequence"] for name in names if name in taken}
    if module.config.is_encoder_decoder:
        symbols["decoder_input_ids"] = [BATCH, "decoder_sequence"]
    return symbols


def _replace_links(pending: Path, links: Path) -> None:
    if links.exists() and not all(each.is_symlink() for each in links.iterdir()):
        raise ArgumentError(f"'{links}' holds files of its own; choose another name for the graph")
    shutil.rmtree(links, ignore_errors=True)
    pending.replace(links)


def write_graph(name: StrPath, path: Path, length: int | None = None) -> None:
    folder = _hugging_face.find_folder(name)
    checkpoint = _hugging_face.read_checkpoint(folder)
    module = _hugging_face.build_empty(folder, checkpoint)
    symbols, places = _symbols_of(module), _hugging_face.locate(module, checkpoint)
    if checkpoint and _hugging_face.lacks_any(module, places):
        warnings.warn(
            f"Transformers converts these weights, so they are copied to '{path}.data'",
            stacklevel=2,
        )
        module = _hugging_face.load_whole(folder, module)

    example = {each: torch.zeros(2, length or 2, dtype=torch.int64) for each in symbols}
    call = Call.of(module.train(), example, labels=None, loss=None)
    if length:
        captured = capture(call, trains=True, batch=None)
    else:
        longest = getattr(module.config, "max_position_embeddings", None) or _LONGEST_BY_DEFAULT
        # Some models count their positions from 2.
        captured = capture_for_any_length(call, symbols, longest - 2)

    with folder_beside(path) as pending:
        data, links = (pending / f"{path.name}.{suffix}" for suffix in ["data", "shards"])
        with data.open("wb") as file:
            Writer(call, captured, _InShards(data, file, places, links)).write(pending / path.name)
        if links.exists():
            _replace_links(links, path.with_name(links.name))
        if data.stat().st_size > 0:
            data.replace(path.with_name(data.name))
        (pending / path.name).replace(path)
