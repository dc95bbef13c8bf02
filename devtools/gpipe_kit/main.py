"""Builds gpipe's programs for this host's GPUs, checks them, and times them beside PyTorch.

It goes on after a failure, and exits with 1 if there was any.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import shutil
import signal
import sys
from pathlib import Path
from typing import Any

import torch

from gpipe_kit import calibration
from gpipe_kit.build import prefer_pip_libraries
from gpipe_kit.cases import Case
from gpipe_kit.host import Host
from gpipe_kit.kit import Kit
from gpipe_kit.parts import PARTS
from gpipe_kit.peer import DEFAULT_PEERS, PEERS
from gpipe_kit.report import PASSED, Report


def parse_arguments(folder: Path, contents: dict[str, Any]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, parts = parser.add_argument, contents["parts"]
    add("--emulated", action="store_true", help="rehearse without a GPU, on small shapes")
    add("--parts", nargs="+", choices=parts, default=parts, help="what to do (default: all)")
    add("--cases", nargs="+", metavar="GLOB", help="check only: " + ", ".join(contents["cases"]))
    add("--models", nargs="+", metavar="GLOB", help="time only: " + ", ".join(contents["models"]))
    add(
        "--peers",
        nargs="+",
        choices=PEERS,
        default=DEFAULT_PEERS,
        help="time beside these (default: all but the last)",
    )
    add("--no-peers", action="store_const", const=[], dest="peers", help="time only gpipe")
    add("--output", type=Path, default=folder / "results", metavar="DIR", help="for the results")
    add("--work", type=Path, default=folder / "build", metavar="DIR", help="for all other files")
    add("--time-limit", type=float, metavar="SECONDS", help="of a part: 570, or 7200 if emulated")
    arguments = parser.parse_args()

    for kind in ["cases", "models"]:
        names, globs = contents[kind], getattr(arguments, kind)
        for glob in globs or []:
            if not fnmatch.filter(names, glob):
                parser.error(f"--{kind} {glob} matches none of: {', '.join(names)}")
        chosen = [x for x in names if any(fnmatch.fnmatch(x, glob) for glob in globs or ["*"])]
        setattr(arguments, kind, chosen)
    if not shutil.which("cmake"):
        sys.exit("The programs are built with CMake, and it is not on the path.")
    if not arguments.emulated and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU. To rehearse without one, add --emulated.")
    if not arguments.emulated and contents["small"]:
        for part in arguments.parts:
            if PARTS[part].needs - {"cases", "variants"}:
                parser.error(
                    f"this kit was made with --small, so it runs {part} only if --emulated"
                )
    return arguments


def stop_on_signals(host: Host) -> None:
    """Unwinds, which ends the processes that run, and lets no other start."""

    def stop(number: int, _: object) -> None:
        host.deadline = 0
        sys.exit(128 + number)

    for number in [signal.SIGINT, signal.SIGTERM]:
        signal.signal(number, stop)


def prepare_host(folder: Path, arguments: argparse.Namespace) -> Host:
    limit = arguments.time_limit or (7200 if arguments.emulated else 570)
    host = Host(folder, arguments.work.resolve(), arguments.emulated, limit)
    host.work.mkdir(parents=True, exist_ok=True)
    shutil.unpack_archive(folder / "carried.tar.gz", host.work / "carried", filter="data")
    stop_on_signals(host)
    prefer_pip_libraries(host)
    host.environment.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if host.emulated:
        host.environment.setdefault("GPIPE_EMULATOR_GPUS", "1")
    else:
        # The runtime's watchdog then names a stalled rank before the program is killed.
        host.environment.setdefault("GPIPE_TIMEOUT", "60")
    return host


def main(folder: Path) -> int:
    contents = json.loads((folder / "kit.json").read_text())
    arguments = parse_arguments(folder, contents)
    host = prepare_host(folder, arguments)
    facts = {"commit": contents["commit"], "planned_for": contents["device"]}
    report = Report(arguments.output, host.emulated, facts | calibration.describe(host.emulated))
    (report.folder / "build.log").write_text("")
    cases = [Case(folder / "cases" / name) for name in arguments.cases]
    kit = Kit(host, report, contents, cases, arguments.models, arguments.peers)

    for name, part in PARTS.items():
        if name in arguments.parts:
            host.start_part()
            with report.part(name):
                part.run(kit)

    notable = [x for x in report.results if x.status != PASSED or x.is_measurement()]
    print(f"\n{report.table(notable)}\n\n{report.totals()} All results are in {report.folder}.")
    return 1 if report.failures() else 0
