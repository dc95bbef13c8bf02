"""Runs commands and built programs within the time that a part has."""

from __future__ import annotations

import math
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpipe_kit.report import Failure
from gpipe_reference.tools import Program, flags

CORES = len(os.sched_getaffinity(0))
# A program that takes longer on a GPU has stalled.
STALL_SECONDS = 90.0


@contextmanager
def child(command: Sequence[object], **options: Any) -> Iterator[subprocess.Popen[str]]:
    """A process that ends with the block, and with it those that it started."""
    words = [str(word) for word in command]
    with subprocess.Popen(
        words, text=True, errors="replace", start_new_session=True, **options
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def excerpt(output: str, lines: int = 30) -> str:
    """Starts with the first line that tells of an error, since a table shows only one."""
    rows = output.strip().splitlines() or ["no output"]
    headline = next((row for row in rows if "error" in row.lower()), rows[-1])
    return headline if len(rows) == 1 else "\n".join([headline, *rows[-lines:]])


@dataclass
class Host:
    kit: Path
    work: Path
    emulated: bool
    seconds_a_part: float
    deadline: float = 0
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))

    def start_part(self) -> None:
        self.deadline = time.monotonic() + self.seconds_a_part

    def seconds_left(self) -> float:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise Failure("the part is out of time; raise --time-limit, or select less")
        return left

    def attempt(
        self, *command: object, limit: float = math.inf, environment: dict[str, str] | None = None
    ) -> tuple[int, str]:
        """Returns the exit status, and both output streams together."""
        environment = self.environment if environment is None else environment
        limit = min(limit, self.seconds_left())
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with child(command, env=environment, stdin=subprocess.DEVNULL, **pipes) as process:
            try:
                output, _ = process.communicate(timeout=limit)
            except subprocess.TimeoutExpired as late:
                printed = (late.output or b"").decode(errors="replace")
                raise Failure(f"no end after {limit:.0f} s\n{excerpt(printed)}") from None
        return process.returncode, output

    @property
    def stall_seconds(self) -> float:
        return math.inf if self.emulated else STALL_SECONDS

    @property
    def carried(self) -> Path:
        """The binaries that were built where the kit was made."""
        return self.work / "carried" / ("emulated" if self.emulated else "gpu")

    def program(self, name: str, weights: Path) -> BuiltProgram:
        path = self.work / name
        link = Path(f"{path}.weights")
        link.unlink(missing_ok=True)
        link.symlink_to(weights)
        return BuiltProgram(path, self)


@dataclass
class BuiltProgram(Program):
    host: Host
    output: str = ""
    options: dict[str, object] = field(default_factory=dict)
    """Flags for every command."""
    environment: dict[str, str] | None = None
    """In place of the host's."""

    def executable(self) -> Path:
        if not self.path.exists():
            raise Failure(f"{self.path.name} was not built; see build.log")
        return self.path

    def call(self, command: str, **options: object) -> str:
        words = [self.executable(), command, *flags(**self.options | options)]
        status, self.output = self.host.attempt(
            *words, limit=self.host.stall_seconds, environment=self.environment
        )
        if status != 0:
            raise Failure(f"exit status {status}: {excerpt(self.output)}")
        return self.output
