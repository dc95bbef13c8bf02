"""Names a step's arguments, and refuses those that the compiled module would have heeded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpipe._errors import ArgumentError
from gpipe._sequences import OFFSETS


def _is_scalar(value: object) -> bool:
    return isinstance(value, bool | int | float | str | np.generic | None)


@dataclass(frozen=True)
class Arguments:
    """Those of a module's `forward`. An ONNX file has none."""

    example: list[str] = field(default_factory=list)
    """The names of the example's, in order."""
    tensors: list[str] = field(default_factory=list)
    constants: dict[str, Any] = field(default_factory=dict)
    """The example's that are no tensors, and the defaults of the others."""
    names: list[str] = field(default_factory=list)
    takes_any: bool = False

    def bind(
        self, arrays: Iterable[str], positional: Sequence[object], named: Mapping[str, object]
    ) -> dict[str, object]:
        """`arrays` are what the model reads. By position, constants may be left out."""
        order = list(dict.fromkeys([*self.example, *arrays]))
        given, rest = {}, list(positional)
        for name in order:
            is_constant = name in self.example and name not in self.tensors
            if rest and (not is_constant or _is_scalar(rest[0])):
                given[name] = rest.pop(0)
        if rest:
            taken = [name for name in order if name in self.tensors or name not in self.example]
            raise ArgumentError(f"{len(positional)} arrays were given, and the model takes {taken}")
        if twice := given.keys() & named.keys():
            raise ArgumentError(f"array {min(twice)!r} was given by position and by name")
        given |= named
        for name, value in given.items():
            if name != "labels" and name not in OFFSETS and name not in self.tensors:
                self._check(name, value)
        return {
            n: x
            for n, x in given.items()
            if n not in self.constants or not _is_scalar(x) or n in self.tensors
        }

    def _check(self, name: str, value: object) -> None:
        if name in self.constants and _is_scalar(value) and value == self.constants[name]:
            return
        if name in self.example:
            raise ArgumentError(
                f"the module was compiled with {name}={self.constants[name]!r}, and Python's "
                "values are constants; compile it again, or make that argument a tensor"
            )
        if name in self.names or (self.takes_any and value is not None):
            raise ArgumentError(
                f"{name!r} is an argument of forward that the example lacked, so the compiled "
                "module would ignore it; add it to the example"
            )
