"""From a PyTorch module to an ONNX file that has been checked against it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gpipe._call import Call
from gpipe._capture.batching import capture
from gpipe._check.check import check
from gpipe._errors import CompileError
from gpipe._graph import Place
from gpipe._writer import DataFile, Writer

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
def _naming_lines(places: Mapping[str, Place]) -> Iterator[None]:
    """The compiler names nodes, which the module's author has never seen."""
    try:
        yield
    except CompileError as error:
        nodes = [name for name in re.findall(r"node '([^']*)'", str(error)) if name in places]
        if not nodes or not str(places[nodes[0]]):
            raise
        raise type(error)(f"{error}\n  at {places[nodes[0]]}") from None


def export(
    call: Call, loss: object, batch: int | None, path: Path, meanwhile: Callable[[Exported], None]
) -> Exported:
    """Writes `path` and its data in a scratch folder. `meanwhile` runs beside the check."""
    own_loss = str(loss).removeprefix(OWN_LOSS) if str(loss).startswith(OWN_LOSS) else None
    captured = capture(call, trains=bool(loss), batch=batch)
    data_path = Path(f"{path}.data")
    with data_path.open("wb") as file, ThreadPoolExecutor(1) as pool:
        data = DataFile(data_path, file)
        writer = Writer(call, captured, data, own_loss)
        writer.write(path)
        exported = Exported(
            OWN_LOSS + writer.loss if writer.loss else loss,
            batch or call.batch,
            call.inputs,
            writer.weights,
            writer.places,
        )
        other = pool.submit(meanwhile, exported)
        try:
            # The compiler is reading the model's file, which therefore must not grow.
            with Path(f"{path}.check.data").open("wb") as rest:
                check(call, captured, own_loss, data.continued_in(rest), Path(f"{path}.check.onnx"))
        finally:
            # Its errors are about the model itself, and so say more.
            with _naming_lines(writer.places):
                other.result()
    return exported
