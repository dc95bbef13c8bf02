"""Trains under NVIDIA's compute-sanitizer."""

from __future__ import annotations

import re
import shutil

from gpipe_kit.build import toolkit
from gpipe_kit.cases import Case
from gpipe_kit.host import BuiltProgram, excerpt
from gpipe_kit.kit import Kit
from gpipe_kit.report import Failure, Skip
from gpipe_reference.tools import flags

RUN_SECONDS = 240
VARIANTS = ["bf16", "f32-4-stages"]
# Enough for a step to be captured as a graph and replayed.
STEPS = 3
FOUND_ERRORS = 99
RACE_IN_CUDNN = re.compile(r"Race reported between \w+ access at cudnn_")


def judge(status: int, output: str) -> str:
    lines = [line.strip("= ") for line in output.splitlines() if line.startswith("=========")]
    if any("device not supported" in line.lower() for line in lines):
        raise Skip("compute-sanitizer does not support this device")
    summary = next((line for line in lines if "SUMMARY" in line), None)
    # PyTorch's own call of cuDNN's attention gets these reports too.
    errors = [line for line in lines if "error" in line.lower() and line != summary]
    only_cudnn = errors and all(RACE_IN_CUDNN.search(line) for line in errors)
    if status == FOUND_ERRORS and summary and only_cudnn:
        return f"only in cuDNN's kernels: {summary}"
    if status != 0 or summary is None:
        first_findings = "\n".join(lines[:40])
        raise Failure(f"exit status {status}: {summary}; {excerpt(output, 10)}\n{first_findings}")
    return summary


def sanitize(kit: Kit, name: str, tool: str, command: list[object]) -> None:
    with kit.report.check(f"{name} {tool}") as result:
        if kit.host.emulated:
            status, output = kit.host.attempt(*command)
            if status != 0:
                raise Failure(f"exit status {status}: {excerpt(output)}")
            raise Skip("it runs, and compute-sanitizer needs a GPU")
        places = ["compute-sanitizer", str(toolkit() / "bin" / "compute-sanitizer")]
        executable = next(filter(shutil.which, places), None)
        if executable is None:
            raise Skip("compute-sanitizer is not installed")
        # The runtime checks each call itself, and the libraries probe with calls that fail.
        words = flags(tool=tool, error_exitcode=FOUND_ERRORS, report_api_errors="no")
        if tool == "racecheck":  # Reports from cuDNN must not crowd out one of ours.
            words += flags(print_limit=0)
        attempt = kit.host.attempt(executable, *words, *command, limit=RUN_SECONDS)
        result.summary = judge(*attempt)


def training(case: Case, program: BuiltProgram) -> list[object]:
    return [program.path, "train", *flags(data=case.data, steps=STEPS, lr=0)]


def check_memory(kit: Kit) -> None:
    runs = kit.programs([(case, variant) for variant in VARIANTS for case in kit.cases])
    with kit.pool() as pool:
        for case, x, program in runs:
            pool.submit(sanitize, kit, f"{case.name} {x}", "memcheck", training(case, program))


def find_races(kit: Kit) -> None:
    """Racecheck is slow, so it gets the least data. It checks every kernel, since with a filter on
    their names it fails inside itself."""
    attending = [case for case in kit.cases if case.name in kit.contents["attending_cases"]]
    smallest = min(attending or kit.cases, key=lambda case: case.data.stat().st_size)
    with kit.pool() as pool:
        for case, x, program in kit.programs([(smallest, variant) for variant in VARIANTS]):
            pool.submit(sanitize, kit, f"{case.name} {x}", "racecheck", training(case, program))
