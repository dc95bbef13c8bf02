"""Runs `gpipe-compile`."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from gpipe._errors import ArgumentError, CompileError
from gpipe._options import as_flags

TOOL = "gpipe-compile"
WRONG_USAGE = 2


def _find_compiler() -> str:
    # This file is in CHECKOUT/python/gpipe, in PREFIX/lib/pythonX/site-packages/gpipe, or apart.
    above = Path(__file__).resolve().parents
    places = [*(p / "build" / "bin" for p in above[2:3]), *(p / "bin" for p in above[4:5])]
    path = os.environ.get("GPIPE_BIN") or os.pathsep.join([*map(str, places), *os.get_exec_path()])
    if found := shutil.which(TOOL, path=path):
        return found
    raise CompileError(f"cannot find {TOOL}; put its folder on PATH, or name that in GPIPE_BIN")


def run_compiler(source: Path, flags: Mapping[str, object]) -> None:
    command = [_find_compiler(), str(source.absolute()), "--library", *as_flags(flags)]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace"
    ) as process:
        try:
            errors = process.communicate()[1]
        except BaseException:
            process.terminate()  # Unlike a kill, that lets it remove its partial files.
            process.wait()
            raise
    if process.returncode != 0:
        message = errors.strip().removeprefix(f"{TOOL}: error: ")
        kind = ArgumentError if process.returncode == WRONG_USAGE else CompileError
        raise kind(message or f"{TOOL} ended with status {process.returncode}")
