"""Compiles tiny-gpt.onnx into two stages, and trains it on gpipe's own manual.

Usage: python demo.py TOOLS_FOLDER WORK_FOLDER [STEPS]. It needs only Python's standard library.
"""

from __future__ import annotations

import os
import shlex
import struct
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
CONTEXT, STRIDE, STEPS = 64, 8, 400


def save_rows(path: Path, rows: list[bytes]) -> None:
    """Writes equally long rows as a .npy matrix of bytes."""
    fields = {"descr": "|u1", "fortran_order": False, "shape": (len(rows), len(rows[0]))}
    header = f"{fields!r:<117}\n".encode()
    path.write_bytes(b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + b"".join(rows))


def write_data(folder: Path) -> None:
    """A sample is a window of the text, and each byte's label is the byte after it."""
    root = HERE.parent.parent
    pages = [root / "README.md", *sorted((root / "docs").glob("*.md"))]
    text = b"\n".join(page.read_bytes() for page in pages)
    starts = range(0, len(text) - CONTEXT, STRIDE)
    folder.mkdir(parents=True, exist_ok=True)
    save_rows(folder / "tokens.npy", [text[at : at + CONTEXT] for at in starts])
    save_rows(folder / "labels.npy", [text[at + 1 : at + 1 + CONTEXT] for at in starts])
    print(f"Cut {len(text):,} bytes of gpipe's manual into {len(starts):,} samples.")


def show_and_run(*command: str | Path) -> None:
    shown = [os.path.relpath(word) if isinstance(word, Path) else word for word in command]
    print(f"\n$ {shlex.join(shown)}", flush=True)
    if status := subprocess.run(command).returncode:
        sys.exit(status)


def main(tools: Path, work: Path, steps: int) -> None:
    data, program = work / "data", work / "tiny-gpt"
    write_data(data)
    show_and_run(
        tools / "gpipe-compile",
        HERE / "tiny-gpt.onnx",
        "-o",
        program,
        *["--target", "cpu", "--stages", "2", "--batch", "16", "--loss", "cross-entropy"],
    )
    show_and_run(
        program,
        *("train", "--data", data, "--steps", str(steps), "--lr", "0.003"),
        *("--log", work / "log.jsonl"),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if len(sys.argv) > 3 else STEPS)
