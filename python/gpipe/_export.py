"""From a PyTorch module to an ONNX file that has been checked against it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gpipe._call import Call
from gpipe._capture.batching import Capture, capture
from gpipe._check.check import check
from gpipe._errors import ArgumentError, CompileError
from gpipe._graph import Place
from gpipe._weights import tensors_of
from gpipe._writer import DataFile, WithoutParameters, Writer

OWN_LOSS = "output:"


@dataclass
class Exported:
    loss: object
    """As `gpipe-compile` takes it."""
    batch: int | None
    example: Mapping[str, object]
    weights: list[str]
    """The module's tensors that the file holds."""
    places: Mapping[str, Place]
    """Of the file's nodes."""


@contextmanager
def naming_lines(places: Mapping[str, Place]) -> Iterator[None]:
    """The compiler names nodes, which the module's author has never seen."""
    try:
        yield
    except CompileError as error:
        nodes = [name for name in re.findall(r"node '([^']*)'", str(error)) if name in places]
        if not nodes or not str(places[nodes[0]]):
            raise
        raise type(error)(f"{error}\n  at {places[nodes[0]]}") from None


def _own_loss(loss: object) -> str | None:
    return str(loss).removeprefix(OWN_LOSS) if str(loss).startswith(OWN_LOSS) else None


def _write(
    call: Call, captured: Capture, loss: object, batch: int | None, data: DataFile, path: Path
) -> Exported:
    writer = Writer(call, captured, data, _own_loss(loss))
    writer.write(path)
    loss = OWN_LOSS + writer.loss if writer.loss else loss
    return Exported(loss, batch or call.batch, call.inputs, writer.weights, writer.places)


def export_to_plan(call: Call, loss: object, batch: int | None, path: Path) -> Exported:
    """Without the parameters, and so without the check."""
    captured, data_path = capture(call, trains=bool(loss), batch=batch), Path(f"{path}.data")
    with data_path.open("wb") as file:
        return _write(call, captured, loss, batch, WithoutParameters(data_path, file), path)


def export(
    call: Call, loss: object, batch: int | None, path: Path, meanwhile: Callable[[Exported], None]
) -> Exported:
    """Writes `path` and its data in a scratch folder. `meanwhile` runs beside the check."""
    if empty := [name for name, x in tensors_of(call.module).items() if x.is_meta]:
        raise ArgumentError(f"{empty[0]!r} is on the meta device; only gpipe.plan needs no weights")
    own_loss, captured = _own_loss(loss), capture(call, trains=bool(loss), batch=batch)
    data_path = Path(f"{path}.data")
    with data_path.open("wb") as file, ThreadPoolExecutor(1) as pool:
        data = DataFile(data_path, file)
        exported = _write(call, captured, loss, batch, data, path)
        other = pool.submit(meanwhile, exported)
        try:
            # The compiler is reading the model's file, which therefore must not grow.
            with Path(f"{path}.check.data").open("wb") as rest:
                check(call, captured, own_loss, data.continued_in(rest), Path(f"{path}.check.onnx"))
        finally:
            # Its errors are about the model itself, and so say more.
            with naming_lines(exported.places):
                other.result()
    return exported
