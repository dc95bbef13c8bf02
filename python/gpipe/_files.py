"""Files take their places only once they are whole."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpipe._errors import ArgumentError, CompileError


@contextmanager
def folder_beside(path: Path) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix=".gpipe-", dir=path.absolute().parent) as folder:
            yield Path(folder)
    except OSError as error:
        raise CompileError(f"cannot write '{path}': {error.strerror}") from error


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Gives the folder to fill, which then becomes `path`."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ArgumentError(
            f"'{path}' exists and is not empty; remove it, or choose another folder"
        )
    with folder_beside(path) as pending:
        (filled := pending / "folder").mkdir()
        yield filled
        filled.replace(path)
