"""The binaries that the GPU kit carries, since a GPU host has neither GoogleTest nor gpipe."""

from __future__ import annotations

import json
import re
from pathlib import Path

from gpipe_kit.bundle import HOSTS_OWN, NVIDIAS
from gpipe_kit.suites import SUITES
from gpipe_reference.tools import BIN, configured, run

TARGETS = {"gpu": "cuda", "emulated": "cuda-emulated"}


def add_suite(folder: Path, suite: str) -> None:
    """`folder` is named after the kind of device."""
    target = SUITES[suite][folder.name]
    run(configured("CMAKE_COMMAND"), "--build", BIN.parent, target=target)
    binary = BIN.parent / "test" / target
    (folder / "lib").mkdir(parents=True, exist_ok=True)
    run(configured("CMAKE_STRIP"), binary, "-o", folder / suite)
    for name, library in re.findall(r"(\S+) => (/.*) \(0x", run("ldd", binary)):
        if not NVIDIAS.match(name) and not HOSTS_OWN.match(Path(name).name):
            run(configured("CMAKE_STRIP"), library, "-o", folder / "lib" / name)


def add_bundle(folder: Path, model: Path, **options: object) -> None:
    bundle = folder / "bundle"
    folder.mkdir(parents=True, exist_ok=True)
    options |= {"bundle": bundle, "output": "program", "target": TARGETS[folder.name]}
    run(BIN / "gpipe-compile", model, **options)
    left_out = sorted(x for x in (bundle / "lib").iterdir() if NVIDIAS.match(x.name))
    (bundle / "left-out.json").write_text(json.dumps([x.name for x in left_out]))
    for file in [*left_out, bundle / "program.weights"]:
        file.unlink()
    run(configured("CMAKE_STRIP"), bundle / "program", *(bundle / "lib").iterdir())
