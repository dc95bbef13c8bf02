"""Finds the module and the line of the user's code that are running."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import torch
from torch import nn

from gpipe._graph import PLACE, Place

_TORCH = str(Path(torch.__file__).parent) + os.sep
_LIBRARIES = (
    _TORCH,
    str(Path(__file__).parents[1]) + os.sep,
    contextmanager.__code__.co_filename,
    "<",
)
_CALL = nn.Module._call_impl.__code__


def line_of(filename: str, number: int) -> str:
    text = linecache.getline(filename, number).strip()
    return f"{filename}:{number}" + (f" ({text})" if text else "")


def is_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES) or filename.startswith(
        ("<string", "<stdin", "<ipython")
    )


class Places:
    """Looks no further up the stack than the function that made it."""

    def __init__(self, module: nn.Module) -> None:
        self._paths = {id(each): path for path, each in module.named_modules()}
        self._top: FrameType | None = None

    def start(self) -> None:
        self._top = sys._getframe(1)

    def of(self, frames: Iterable[tuple[FrameType, int]]) -> Place:
        """`frames` start with the innermost. PyTorch's own lines count if there are no others."""
        line = layer = ""
        for frame, number in frames:
            code = frame.f_code
            if frame is self._top:
                break
            if not line and is_users(code.co_filename):
                line = line_of(code.co_filename, number)
            elif not layer and code.co_name == "forward":
                layer = line_of(code.co_filename, number)
            if code is _CALL and (path := self._paths.get(id(frame.f_locals["self"]))) is not None:
                return Place(path, line or self._first_users(frames) or layer)
        return Place("", line or layer)

    def _first_users(self, frames: Iterable[tuple[FrameType, int]]) -> str:
        for frame, number in frames:
            if frame is self._top:
                break
            if is_users(frame.f_code.co_filename):
                return line_of(frame.f_code.co_filename, number)
        return ""

    def current(self) -> Place:
        def frames() -> Iterator[tuple[FrameType, int]]:
            frame: FrameType | None = sys._getframe()
            while frame:
                yield frame, frame.f_lineno
                frame = frame.f_back

        return self.of(frames())

    @contextmanager
    def here(self, nested: bool = False) -> Iterator[None]:
        with self.at(PLACE.get() if nested else self.current()):
            yield

    @staticmethod
    @contextmanager
    def at(place: Place) -> Iterator[None]:
        token = PLACE.set(place)
        try:
            yield
        finally:
            PLACE.reset(token)
