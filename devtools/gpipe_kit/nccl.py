"""Runs NCCL, with a process for each rank. They share GPUs if the host has too few."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpipe_kit.cases import EXPERT_CASE, EXPERT_LAYOUT, LAYOUTS, Case, ranks_of
from gpipe_kit.checks import check_losses, check_variant
from gpipe_kit.host import BuiltProgram, Host, child, excerpt
from gpipe_kit.kit import Kit
from gpipe_kit.report import Failure, Result, Skip
from gpipe_kit.suites import run_suite
from gpipe_kit.timing import Steps, record_own
from gpipe_reference.tools import flags

# The abort ends its job. That the two ends of a message agree, only the emulator checks.
CONFORMANCE = {"conformance": "Communicator.*", "abort": "*.AbortReleasesEveryRank"}
SECONDS_TO_END = 30


def children_of(parent: int) -> list[int]:
    """In the order of their start."""
    children = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = file.read_text().rpartition(")")[2].split()
            if int(fields[1]) == parent:
                children.append((int(fields[19]), int(file.parent.name)))
    return [process for _, process in sorted(children)]


def kill_a_rank(host: Host, case: Case, program: BuiltProgram) -> str:
    log, messages = host.work / "killed.jsonl", host.work / "killed.txt"
    log.write_text("")
    command = [program.executable(), "train"]
    command += flags(data=case.data, steps=10**9, lr=0, log=log, processes=True)
    deadline = time.monotonic() + min(host.stall_seconds, host.seconds_left())
    with (
        messages.open("w") as errors,
        child(command, env=host.environment, stdout=subprocess.DEVNULL, stderr=errors) as job,
    ):
        while log.read_text().count("\n") < 2:
            if job.poll() is not None or time.monotonic() > deadline:
                raise Failure(f"it took no steps: {excerpt(messages.read_text())}")
            time.sleep(0.05)
        ranks, start = children_of(job.pid), time.monotonic()
        os.kill(ranks[-1], signal.SIGKILL)
        try:
            status = job.wait(SECONDS_TO_END)
        except subprocess.TimeoutExpired:
            raise Failure(f"the job outlived the rank by {SECONDS_TO_END} s") from None
    seconds = time.monotonic() - start
    if status == 0 or f"rank {len(ranks) - 1}" not in messages.read_text():
        raise Failure(f"exit status {status}, and the rank is not named\n{messages.read_text()}")
    return f"the others ended in {seconds:.1f} s, and named it"


def time_links(kit: Kit, result: Result, program: BuiltProgram) -> None:
    if kit.gpus == 1:
        raise Skip("it takes several GPUs")
    output, largest = kit.report.folder / "link.json", "4KiB" if kit.host.emulated else "256MiB"
    program.call("links", ranks=kit.gpus, largest=largest, output=output, processes=True)
    link = json.loads(output.read_text())["link"]
    result.figures = {"value": link["gb_per_s"], "unit": "GB/s", "latency_us": link["latency_us"]}
    result.summary = f"{link['gb_per_s']:.4g} GB/s and {link['latency_us']:.3g} us for a send"
    result.summary += " (emulated)" if kit.host.emulated else ""


def layout_cases(kit: Kit) -> list[Case]:
    return [case for case in kit.cases if case.name in kit.contents["layout_cases"]]


def run(kit: Kit) -> None:
    host, report = kit.host, kit.report
    for name, tests in CONFORMANCE.items():
        with report.check(f"the communicator's {name}") as result:
            result.summary = run_suite(host, "communicator", tests, "--processes=3")

    spread = [(case, EXPERT_LAYOUT) for case in kit.cases if case.name == EXPERT_CASE]
    for case, layout, program in kit.programs(spread) if spread else []:
        check_variant(report, case, layout, replace(program, options={"processes": True}))

    runs = kit.programs([(case, layout) for case in layout_cases(kit) for layout in LAYOUTS])
    if not runs:
        raise Skip("the kit's layouts are for " + ", ".join(kit.contents["layout_cases"]))
    forked = [(case, x, replace(program, options={"processes": True})) for case, x, program in runs]
    with kit.pool(processes_each=4) as pool:
        list(pool.map(lambda each: check_variant(report, *each), forked))
    case, _, program = runs[len(LAYOUTS) - 1]
    with report.check("a killed rank") as result:
        result.summary = kill_a_rank(host, case, program)
    with report.check("links") as result:
        time_links(kit, result, program)

    for (case, layout, threads), (*_, processes) in zip(runs, forked, strict=True):
        if ranks_of(layout) <= kit.gpus:
            with report.check(f"{case.name} {layout} in threads") as result:
                check_losses(result, case, threads, is_exact=True)
            with report.check(f"{case.name} {layout} step") as result:
                name = processes.path.name
                log = processes.train_log(case.data, steps=Steps.of(kit, name).total, lr=0)
                record_own(kit, result, log, name)
