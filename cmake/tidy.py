"""Runs clang-tidy on every C++ file of a build: python tidy.py BUILD_FOLDER CACHE_FOLDER.

It checks what the build compiles, so a folder that is built as one unit is parsed once. A file
that passed is not checked again until it, a header that it includes, its flags or the
checks change.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parent.parent


def compiler_and_flags(entry: dict[str, str]) -> list[str]:
    """Leaves out the files, GCC's precompiled header and own flags, and flags for code alone."""
    words = shlex.split(entry["command"])
    words = words[: words.index("-o")]
    for index, word in enumerate(words):
        if word.endswith("cmake_pch.hxx"):
            words[index - 1 : index + 1] = ["", ""]
    unwanted = r"-[fW].*pch.*|-fno-tree-sra|-Wno-(tsan|subobject-linkage)|--param=.*|-O.|-fPI[CE]"
    return [word for word in words if word and not re.fullmatch(unwanted, word)]


def fingerprint(command: list[str], file: str) -> str:
    """Covers the file and all that it includes, with their comments since they can hold NOLINT."""
    expand = [*command, "-E", "-P", "-fdirectives-only", file]
    text = subprocess.run(expand, capture_output=True).stdout
    text += " ".join(command).encode() + (ROOT / ".clang-tidy").read_bytes()
    text += (ROOT / "environments" / "lint.yml").read_bytes()
    return hashlib.sha256(text.replace(bytes(ROOT), b"")).hexdigest()


def clang_flags(compiler: str, *flags: str) -> tuple[str, ...]:
    """Adds what Clang needs to find the compiler's own C and C++ libraries."""
    prefix, target = Path(compiler).parent.parent, Path(compiler).name.rpartition("-")[0]
    return (
        *flags,
        f"--target={target}",
        f"--gcc-toolchain={prefix}",
        f"--sysroot={prefix / target / 'sysroot'}",
        # Only GCC has omp.h, whose one attribute that Clang lacks is dropped here.
        *(f"-idirafter{folder}" for folder in prefix.glob(f"lib/gcc/{target}/*/include")),
        "-D__malloc__(deallocator)=__malloc__",
    )


class Preludes:
    """Precompiles tidy_prelude.h on demand, once for each set of flags that changes it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files: dict[tuple[str, ...], Path] = {}
        self.lock = threading.Lock()

    def flags_to_use(self, flags: tuple[str, ...]) -> list[str]:
        # Only the sources read the project's own macros.
        flags = tuple(flag for flag in flags if not flag.upper().startswith("-DGPIPE_"))
        key = tuple(flag for flag in flags if flag.startswith(("-D", "-f", "-m")))
        with self.lock:
            if key not in self.files:
                file = self.files[key] = self.folder / f"{len(self.files)}.pch"
                source = ["-x", "c++-header", str(ROOT / "cmake" / "tidy_prelude.h")]
                command = ["clang++-22", *flags, "-w", "-fpch-instantiate-templates", *source]
                subprocess.run([*command, "-o", file], check=True)
        return ["-include-pch", str(self.files[key])]


def check(entry: dict[str, str], cache: Path, preludes: Preludes) -> bool:
    command = compiler_and_flags(entry)
    stamp = cache / fingerprint(command, entry["file"])
    if stamp.exists():
        return True
    flags = clang_flags(*command)
    if "cmake_pch" in entry["command"]:
        flags += ("-DTIDY_WITH_MLIR",)
    prelude = [] if entry["file"].endswith(".c") else preludes.flags_to_use(flags)
    tidy = [
        "clang-tidy",
        "--quiet",
        f"--config-file={ROOT / '.clang-tidy'}",
        entry["file"],
        "--",
        *flags,
        *prelude,
    ]
    result = subprocess.run(tidy, capture_output=True, text=True)
    if result.returncode == 0:
        stamp.touch()
    else:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def is_unity(file: Path) -> bool:
    return file.parent.name == "Unity"


def is_ours(file: Path, build: Path) -> bool:
    return is_unity(file) or not file.is_relative_to(build)


def main(build: Path, cache: Path) -> int:
    cache.mkdir(parents=True, exist_ok=True)
    entries = json.loads((build / "compile_commands.json").read_text())
    # The largest go first, so that no core is left alone with one at the end.
    ours = [entry for entry in entries if is_ours(Path(entry["file"]), build)]
    ours.sort(key=lambda entry: not is_unity(Path(entry["file"])))
    with TemporaryDirectory() as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        preludes = Preludes(Path(folder))
        passed = list(pool.map(lambda entry: check(entry, cache, preludes), ours))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} files are clean")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), Path(sys.argv[2])))
