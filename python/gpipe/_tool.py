"""Runs the compiler's tools."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from gpipe._errors import ArgumentError, CompileError
from gpipe._options import as_flags

WRONG_USAGE = 2


def _find(tool: str) -> str:
    # This file is in CHECKOUT/python/gpipe, in PREFIX/lib/pythonX/site-packages/gpipe, or apart.
    above = Path(__file__).resolve().parents
    places = [*(p / "build" / "bin" for p in above[2:3]), *(p / "bin" for p in above[4:5])]
    path = os.environ.get("GPIPE_BIN") or os.pathsep.join([*map(str, places), *os.get_exec_path()])
    if found := shutil.which(tool, path=path):
        return found
    raise CompileError(f"cannot find {tool}; put its folder on PATH, or name that in GPIPE_BIN")


def run_tool(tool: str, source: Path, flags: Mapping[str, object]) -> str:
    """Returns what it prints."""
    command = [_find(tool), str(source.absolute()), *as_flags(flags)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, errors="replace"
    ) as process:
        try:
            printed, errors = process.communicate()
        except BaseException:
            process.terminate()  # Unlike a kill, that lets it remove its partial files.
            process.wait()
            raise
    if process.returncode != 0:
        message = errors.strip().removeprefix(f"{tool}: error: ")
        kind = ArgumentError if process.returncode == WRONG_USAGE else CompileError
        raise kind(message or f"{tool} ended with status {process.returncode}")
    return printed


def run_compiler(source: Path, flags: Mapping[str, object]) -> None:
    run_tool("gpipe-compile", source, {"library": True, **flags})
